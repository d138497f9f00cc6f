"""Lowers a linalg module: it is read whole, then planned, then emitted. What has no schedule is left to IREE."""

import contextlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from iree.compiler import ir

from ckiree.dialects import attributes
from ckiree.dialects.tile import ReduceTile, Tile
from ckiree.errors import CompileError, TileError
from ckiree.limits import MOST_BUFFERS, MOST_LAUNCHED_BUFFERS
from ckiree.lowering.model import Model, Weights
from ckiree.lowering.module import backend, constants, host, source
from ckiree.lowering.module.calls import Calls, Executables
from ckiree.lowering.module.launches import launch_list, program_of
from ckiree.lowering.module.orders import restore_orders, store_gathered_slices
from ckiree.lowering.module.signature import inputs_of, outputs_of
from ckiree.lowering.module.special_values import keep_nan
from ckiree.lowering.normalising import functions_of, is_relaxed
from ckiree.lowering.normalising.parsing import invalid
from ckiree.lowering.planning.choice import plan_for, tile_notes
from ckiree.lowering.planning.folding import fold_constants
from ckiree.lowering.planning.specialization import recognise
from ckiree.lowering.planning.steps import Chooser, Planner, Step, anonymous
from ckiree.lowering.reading import Reading, line_of, read_function
from ckiree.lowering.reading.operations import Unsupported, walk
from ckiree.lowering.reading.weights import holding
from ckiree.lowering.spec.specs import Convolution, Spec, tile_of
from ckiree.lowering.targets import Target
from ckiree.ops import problem_from_dict
from ckiree.runtime.manifest import REFLECTION_KEY, LeftOp, Manifest

Progress = Callable[[str, int, int], None]  # Takes a stage, how much of it is done, and of how much.


@dataclass(frozen=True)
class Lowered:
    model: Model
    manifest: Manifest  # The default function's.
    tagged: tuple[bytes, ...] = ()  # That function's constants.
    needed_early: frozenset[str] = frozenset()  # The weights that IREE's compiler may read.

    @property
    def text(self) -> str:
        return self.model.inlined()

    @property
    def constants(self) -> bytes:
        """As a compiled file would hold them."""
        return b"".join(self.tagged)

    def compiled(self, target: Target) -> bytes:
        """The vmfb."""
        text, weights = self.model.text, self.model.weights
        # Checking the module again after each pass takes a third of the time, and our kernels pass through few changes.
        flags = ["--verify=false"] * bool(self.manifest.direct)
        if not weights:
            return backend.compile_vmfb(text, target, *flags)
        early = Model(text, {name: weights[name] for name in self.needed_early}).whole_text()
        return constants.serialised(backend.compile_vmfb(early, target, "--compile-to=vm", *flags), weights)


@contextlib.contextmanager
def _opened(given: str | Model, tile: Tile | ReduceTile | None) -> Iterator[tuple[ir.Module, list[Any], Weights]]:
    """The module, its entry functions and its weights."""
    model = given if isinstance(given, Model) else Model.of(given)
    with attributes.new_context(), ir.Location.unknown(), holding(model.weights) as weights:
        yield *source.prepared(model.text, tile), weights


def linalg_of(model: Model) -> str:
    """The module as the reader gets it."""
    with _opened(model, None) as (module, _, weights):
        return Model(module.operation.get_asm(), weights).whole_text()


def specs_of(text: str | Model, target: Target, tile: Tile | ReduceTile | None = None) -> list[Spec]:
    """What a module asks for, as its plans are chosen for it."""
    with _opened(text, tile) as (module, entries, _):
        return [anonymous(match)[0] for reading in _read(module, entries, target).values() for match in reading.matches]


def lower(
    text: str | Model,
    target: Target,
    tile: Tile | ReduceTile | None = None,
    choose: Chooser | None = None,
    progress: Progress = lambda *_: None,
) -> Lowered:
    """A `tile` takes the place of the module's own, and `choose` that of the cost model."""
    with _opened(text, tile) as (module, entries, weights):
        manifests = {entry.name.value: _signature(module, entry, target) for entry in entries}
        readings = _read(module, entries, target)

        planner = Planner(replace(target, most_buffers=_most_buffers(module)), choose or plan_for)
        plans = {each: planner.steps(reading, partial(progress, "planning")) for each, reading in readings.items()}
        if tile is not None and not any(tile_of(step.match.spec) for steps in plans.values() for step in steps):
            raise TileError(f"the module has no op that a {type(tile).__name__} applies to")
        for entry in manifests:
            own = [each for each in readings if each == entry or each not in manifests]
            steps = [step for each in own for step in plans[each]]
            manifests[entry] = _with_choices(manifests[entry], steps, [readings[each] for each in own])

        executables, tagged = Executables(target), dict[str, tuple[bytes, ...]]()
        for name, reading in readings.items():
            function, calls = reading.buffers.body.owner, []
            for number, step in enumerate(plans[name]):
                progress("writing kernels", number, len(plans[name]))
                with ir.InsertionPoint(function):
                    calls.append(executables.calls(step))
            if name in manifests and (direct := _as_launches(function, reading, calls, manifests[name])):
                manifests[name], tagged[name] = direct
            elif calls:
                restore_orders(reading)
                host.replace_matches(function, reading, calls)
                store_gathered_slices(function)
        finished = Model.using(_finished(module, manifests, target), weights)
        early = frozenset(constants.weights_for_iree(module) if finished.weights else ())
        default = entries[0].name.value
        return Lowered(finished, manifests[default], tagged.get(default, ()), early)


def _read(module: ir.Module, entries: list[Any], target: Target) -> dict[str, Reading]:
    """On a GPU, a module that is all ours need not wait for IREE's stream. A CPU gains only a model's layouts."""
    relaxed = is_relaxed(module)
    takes_leftovers = relaxed or not target.is_cpu or "ck.all_launches" in module.operation.attributes
    readings = {
        each.name.value: read_function(each, _most_buffers(module), takes_leftovers=takes_leftovers and each in entries)
        for each in functions_of(module)
    }
    for reading in readings.values():
        fold_constants(reading, target, relaxed=relaxed)
    return readings


def _most_buffers(module: ir.Module) -> int:
    return MOST_LAUNCHED_BUFFERS if "ck.all_launches" in module.operation.attributes else MOST_BUFFERS


def _signature(module: ir.Module, entry: Any, target: Target) -> Manifest:
    try:
        problem = dict(json.loads(attributes.read(module.operation.attributes, "ck.problem", "{}")))
        problem = problem and problem_from_dict(problem).to_dict()
    except (KeyError, TypeError, ValueError, RecursionError):
        raise CompileError("ck.problem does not describe a problem; delete it from an edited module") from None
    return Manifest(
        target=target.name,
        driver=target.driver,
        cpu_features=list(target.cpu_features),
        function=entry.name.value,
        inputs=inputs_of(entry),
        outputs=outputs_of(entry),
        table_multiples=attributes.read(entry.attributes, "ck.table_multiples"),
        problem=problem or None,
    )


def _with_choices(manifest: Manifest, steps: list[Step], readings: list[Reading]) -> Manifest:
    tiled = [(tile, step.plan) for step in steps if (tile := tile_of(step.match.spec))]
    convolutions = [step.match.spec for step in steps if isinstance(step.match.spec, Convolution)]
    left = (each for reading in readings for each in reading.left_to_iree().items())
    return replace(
        manifest,
        tile=tiled[0][0].given() if tiled else None,
        tile_notes=tile_notes(*tiled[0]) if tiled else {},
        specialization=recognise(convolutions[0]) if len(convolutions) == 1 else None,
        schedules=[record for step in steps for record in step.plan.records],
        left_to_iree=[LeftOp(op=op.name, line=line_of(op), reason=reason) for op, reason in left],
    )


def _as_launches(
    entry: Any, reading: Reading, calls: list[Calls], manifest: Manifest
) -> tuple[Manifest, tuple[bytes, ...]] | None:
    """Rebuilds a function that needs nothing but our kernels. Gives the new manifest, and the constants."""
    try:
        program = program_of(reading, calls, manifest.inputs)
    except Unsupported:
        return None
    symbols, into = ir.SymbolTable(entry.operation.parent), f"{manifest.function}_into"
    while into in symbols:
        into += "_"
    direct, outputs = launch_list(program, into, manifest.inputs, manifest.outputs)
    host.build_functions(entry, into, replace(program, constants=constants.stand_ins(program.constants)))
    constants.replace_stand_ins([entry, ir.SymbolTable(entry.operation.parent)[into]], program.constants)
    return replace(manifest, direct=direct, outputs=outputs), tuple(program.constants.values())


def _finished(module: ir.Module, manifests: dict[str, Manifest], target: Target) -> str:
    hosts = (each for each in module.body if each.operation.name != "hal.executable.source")
    if unused := next((op for each in hosts for op in walk(each) if "ck.tile" in op.attributes), None):
        raise TileError(f"{unused.name} has a ck.tile, but no schedule can take it where it stands")
    for name, manifest in manifests.items():
        entry = ir.SymbolTable(module.operation)[name]
        reflection = attributes.read(entry.attributes, "iree.reflection", {}) | {REFLECTION_KEY: manifest.to_json()}
        entry.attributes["iree.reflection"] = attributes.to_attribute(reflection)
    if not target.is_cpu:
        keep_nan(module)
    if target.is_cuda:
        module.operation.attributes["hal.device.targets"] = backend.cuda_device_attribute(target)
    try:
        module.operation.verify()
    except ir.MLIRError as error:
        raise invalid("the module cannot be lowered", error) from error
    return module.operation.get_asm(assume_verified=True)

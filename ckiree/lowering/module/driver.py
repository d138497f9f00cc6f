"""Lowers a linalg module: it is read whole, then planned, then emitted. What has no schedule is left to IREE."""

import json
from dataclasses import dataclass, replace
from typing import Any

from iree.compiler import ir

from ckiree.dialects import attributes
from ckiree.dialects.tile import ReduceTile, Tile
from ckiree.errors import CompileError, TileError
from ckiree.lowering.module import backend, host, source
from ckiree.lowering.module.calls import Calls, Executables
from ckiree.lowering.module.launches import launch_list, program_of
from ckiree.lowering.module.signature import inputs_of, outputs_of
from ckiree.lowering.module.special_values import keep_nan
from ckiree.lowering.planning.choice import plan_for, tile_notes
from ckiree.lowering.planning.specialization import recognise
from ckiree.lowering.planning.steps import Chooser, Planner, Step, anonymous
from ckiree.lowering.reading import Reading, line_of, read_function
from ckiree.lowering.reading.operations import Unsupported, walk
from ckiree.lowering.spec.specs import Convolution, Spec, tile_of
from ckiree.lowering.targets import Target
from ckiree.ops import problem_from_dict
from ckiree.runtime.manifest import REFLECTION_KEY, LeftOp, Manifest


@dataclass(frozen=True)
class Lowered:
    text: str
    manifest: Manifest
    constants: bytes = b""  # As a compiled file would hold them.


def specs_of(text: str, target: Target, tile: Tile | ReduceTile | None = None) -> list[Spec]:
    """What a module asks for, as its plans are chosen for it."""
    with attributes.new_context(), ir.Location.unknown():
        module, entry = source.prepared(text, tile)
        return [anonymous(match)[0] for _, reading in _read(module, entry, target) for match in reading.matches]


def lower(text: str, target: Target, tile: Tile | ReduceTile | None = None, choose: Chooser | None = None) -> Lowered:
    """A `tile` takes the place of the module's own, and `choose` that of the cost model."""
    with attributes.new_context(), ir.Location.unknown():
        module, entry = source.prepared(text, tile)
        manifest = _signature(module, entry, target)
        readings = _read(module, entry, target)

        planner = Planner(target, choose or plan_for)
        plans = [planner.steps(reading) for _, reading in readings]
        steps = [step for each in plans for step in each]
        if tile is not None and not any(tile_of(step.match.spec) for step in steps):
            raise TileError(f"the module has no op that a {type(tile).__name__} applies to")
        manifest = _with_choices(manifest, steps, [reading for _, reading in readings])

        executables, constants = Executables(target), b""
        for (function, reading), its_steps in zip(readings, plans):
            with ir.InsertionPoint(function):
                calls = list(map(executables.calls, its_steps))
            if function == entry and (direct := _as_launches(entry, reading, calls, manifest)):
                manifest, constants = direct
            elif calls:
                host.replace_matches(function, reading, calls)
        return Lowered(_finished(module, entry, manifest, target), manifest, constants)


def _read(module: ir.Module, entry: Any, target: Target) -> list[tuple[Any, Reading]]:
    """On a GPU, a module that is all ours need not wait for IREE's stream. A CPU gains nothing by that."""
    return [
        (each, read_function(each, takes_leftovers=each == entry and not target.is_cpu))
        for each in source.functions_of(module)
    ]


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


def _as_launches(entry: Any, reading: Reading, calls: list[Calls], manifest: Manifest) -> tuple[Manifest, bytes] | None:
    """Rebuilds a function that needs nothing but our kernels. Gives the new manifest, and the constants."""
    try:
        program = program_of(reading, calls, manifest.inputs)
    except Unsupported:
        return None
    direct, outputs = launch_list(program, f"{manifest.function}_into", manifest.inputs, manifest.outputs)
    host.build_functions(entry, direct.into, program)
    return replace(manifest, direct=direct, outputs=outputs), b"".join(program.constants.values())


def _finished(module: ir.Module, entry: Any, manifest: Manifest, target: Target) -> str:
    if unused := next((op for op in walk(module.operation) if "ck.tile" in op.attributes), None):
        raise TileError(f"{unused.name} has a ck.tile, but no schedule can take it where it stands")
    reflection = attributes.read(entry.attributes, "iree.reflection", {}) | {REFLECTION_KEY: manifest.to_json()}
    entry.attributes["iree.reflection"] = attributes.to_attribute(reflection)
    if not target.is_cpu:
        keep_nan(module)
    if target.is_cuda:
        module.operation.attributes["hal.device.targets"] = backend.cuda_device_attribute(target)
    try:
        module.operation.verify()
    except ir.MLIRError as error:
        raise source.invalid("the module cannot be lowered", error) from error
    return module.operation.get_asm(assume_verified=True)

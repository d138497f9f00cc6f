"""Lowers a linalg module: each op that has a schedule becomes dispatches, and the rest is left to IREE."""

import json
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

from iree.compiler import ir

from ckiree.dialects import attributes
from ckiree.dialects.tile import ReduceTile, Tile
from ckiree.errors import CompileError, TileError
from ckiree.lowering import backend, host
from ckiree.lowering.choice import plan_for, tile_notes, tile_of
from ckiree.lowering.executables import Interface, allocated_shared_bytes, build_executable
from ckiree.lowering.expressions import Load, Poly, nodes_of
from ckiree.lowering.plan import Plan
from ckiree.lowering.reading import read
from ckiree.lowering.reading.fusion import Match
from ckiree.lowering.reading.tracer import Tracer, Unsupported, producer, without_reshapes
from ckiree.lowering.targets import Target
from ckiree.runtime import devices
from ckiree.runtime.manifest import REFLECTION_KEY, Direct, Launch, Manifest, Scratch

_MOST_BINDINGS = 16


@dataclass(frozen=True)
class Lowered:
    text: str
    manifest: Manifest


@dataclass(frozen=True)
class _Replacement:
    """The dispatches that stand where a match was."""

    match: Match
    calls: host.Calls
    shapes: list[list[Poly]]
    results: list[ir.Value]
    alone: bool  # Whether they read only the function's arguments.


def lower(source: str, target: Target, tile: Tile | ReduceTile | None = None) -> Lowered:
    """A `tile` takes the place of the module's own."""
    with attributes.new_context(), ir.Location.unknown():
        module = _parse(source)
        functions = [op for op in module.body if op.operation.name == "func.func" and not op.is_external]
        entry = _entry_function(functions)
        if tile is not None:
            _set_tile(module, tile)
        replacements: list[_Replacement] = []
        for function in functions:
            for match, tracer in _matches(function):
                replacements.append(_replace(function, match, tracer, target, len(replacements)))
        if tile is not None and not any(tile_of(each.match.spec) for each in replacements):
            raise TileError(f"the module has no op that a {type(tile).__name__} applies to")
        manifest = _describe(module, entry, replacements, target)
        reflection = attributes.read(entry.attributes, "iree.reflection", {}) | {REFLECTION_KEY: manifest.to_json()}
        entry.attributes["iree.reflection"] = attributes.to_attribute(reflection)
        if target.is_cuda:
            module.operation.attributes["hal.device.targets"] = backend.cuda_device_attribute(target)
        module.operation.verify()
        return Lowered(module.operation.get_asm(assume_verified=True), manifest)


def _parse(source: str) -> ir.Module:
    try:
        return ir.Module.parse(source)
    except ir.MLIRError as error:
        first = error.error_diagnostics[0]
        line = re.search(r":(\d+):\d+", str(first.location))
        message = " ".join(first.message.split())[:300]
        raise CompileError(f"the module is not valid MLIR{f' at line {line[1]}' if line else ''}: {message}") from None


def _entry_function(functions: list[Any]) -> Any:
    public = {
        each.name.value: each for each in functions if attributes.read(each.attributes, "sym_visibility") != "private"
    }
    if "main" not in public and len(public) != 1:
        raise CompileError(f"the module needs a func.func @main, or just one public function; it has {len(public)}")
    return public.get("main") or next(iter(public.values()))


def _walk(op: Any) -> Iterator[Any]:
    yield op.operation
    for region in op.regions:
        for block in region:
            for inner in block:
                yield from _walk(inner)


def _set_tile(module: ir.Module, tile: Tile | ReduceTile) -> None:
    """Marks every op, so that whichever is the root of a match finds the tile."""
    for op in _walk(module.operation):
        if op.name.startswith("linalg.") and op.regions:
            op.attributes["ck.given_tile"] = attributes.to_attribute({type(tile).__name__: tile.given()})


def _matches(function: Any) -> Iterator[tuple[Match, Tracer]]:
    """Each match, read after the one before it has been replaced."""
    passed: list[Any] = []
    while op := next((op.operation for op in function.entry_block if op.operation not in passed), None):
        passed.append(op)
        tracer = Tracer(function)
        try:
            match = read(tracer, op)
        except Unsupported as reason:
            if any("ck.tile" in inner.attributes for inner in _walk(op)):
                raise TileError(f"{op.name} has a ck.tile, but no schedule can take {reason}") from None
            continue
        # Ops that the replacement adds or erases are all before its results' users.
        later = [each.operation for each in function.entry_block if op.is_before_in_block(each)]
        yield match, tracer
        remaining = [each.operation for each in function.entry_block]
        passed = [each for each in remaining if each not in later]


def _replace(function: Any, match: Match, tracer: Tracer, target: Target, number: int) -> _Replacement:
    plan = plan_for(match.spec, target)
    shapes = [tracer.shape(result) for result in match.results]
    nodes = [*nodes_of(match.spec), *(size for shape in shapes for size in shape)]
    sizes = sorted({name for each in nodes for name in each.names if "." in name})
    used = {load.buffer for each in nodes for load in each.find(Load)} | {name.split(".")[0] for name in sizes}
    arguments = list(tracer.buffers)[: len(function.arguments)]
    alone = used & tracer.buffers.keys() <= set(arguments) and len(arguments) <= _MOST_BINDINGS // 2 + 2
    order = _returned_order(function, match.results)
    interface = Interface(
        reads=arguments if alone else [name for name in tracer.buffers if name in used],
        writes=[*(f"out{index}" for index in order), *plan.scratch],
        dimensions=sizes,
    )
    if len(interface.reads) + len(interface.writes) > _MOST_BINDINGS:
        raise CompileError(f"a fused kernel would need more than {_MOST_BINDINGS} buffers")

    with ir.InsertionPoint(function):
        names = _symbols(plan, number)
        entry_points = [build_executable(name, each, interface, target) for name, each in zip(names, plan.dispatches)]
    calls = host.Calls(plan, interface, entry_points)
    with ir.InsertionPoint(match.last_op):
        destinations = [
            host.copy_of(match.initial)
            if match.initial
            else host.new_tensor(match.results[i].type, shapes[i], tracer.buffers)
            for i in order
        ]
        results = calls.emit(tracer.buffers, destinations)
    for index, new in zip(order, results):
        match.results[index].replace_all_uses_with(new)
    _erase_unused(function)
    return _Replacement(match, calls, [shapes[index] for index in order], results, alone)


def _symbols(plan: Plan, number: int) -> list[str]:
    return [f"{dispatch.name}_{number}_{position}" for position, dispatch in enumerate(plan.dispatches)]


def _returned(function: Any) -> list[ir.Value]:
    operations = function.entry_block.operations
    return [without_reshapes(value) for value in operations[len(operations) - 1].operands]


def _returned_order(function: Any, results: list[ir.Value]) -> list[int]:
    returned = _returned(function)
    return sorted(
        range(len(results)), key=lambda i: returned.index(results[i]) if results[i] in returned else len(returned)
    )


def _erase_unused(function: Any) -> None:
    for op in reversed([each.operation for each in function.entry_block]):
        pure = op.name.startswith(("linalg.", "tensor.", "arith.", "math.", "scf.for", "flow.tensor.reshape"))
        if pure and op.results and not any(True for result in op.results for _ in result.uses):
            op.erase()


def _describe(module: ir.Module, entry: Any, replacements: list[_Replacement], target: Target) -> Manifest:
    inputs, outputs = host.arguments_of(entry, "arg"), host.arguments_of(entry, "res")
    direct = None
    if len(replacements) == 1 and _is_whole_function(entry, replacements[0], inputs):
        calls, into = replacements[0].calls, f"{entry.name.value}_into"
        with ir.InsertionPoint(module.body):
            host.build_in_place_function(into, entry, calls)
        outputs = [_with_sizes(*each, inputs) for each in zip(outputs, replacements[0].shapes)]
        direct = Direct(
            into=into,
            scratch=[_scratch(size, inputs) for size in calls.plan.scratch.values()],
            sizes=[host.size_name(name, inputs) for name in calls.interface.dimensions],
            launches=[
                Launch(name=name, blocks=d.blocks, threads=d.threads, shared_bytes=allocated_shared_bytes(d))
                for name, d in zip(_symbols(calls.plan, 0), calls.plan.dispatches)
            ],
        )
    tiled = [(tile, each.calls.plan) for each in replacements if (tile := tile_of(each.match.spec))]
    problem = attributes.read(module.operation.attributes, "ck.problem")
    return Manifest(
        target=target.name,
        driver=target.driver,
        cpu_features=devices.cpu_features() if target.is_cpu else [],
        function=entry.name.value,
        inputs=inputs,
        outputs=outputs,
        table_multiples=attributes.read(entry.attributes, "ck.table_multiples"),
        problem=problem and json.loads(problem),
        tile=tiled[0][0].given() if tiled else None,
        tile_notes=tile_notes(*tiled[0]) if tiled else {},
        schedules=[
            {"schedule": type(schedule).__name__, **asdict(schedule)}
            for each in replacements
            for schedule in each.calls.plan.schedules
        ],
        direct=direct,
    )


def _is_whole_function(entry: Any, only: _Replacement, inputs: list[Any]) -> bool:
    if not only.alone or _returned(entry) != only.results:
        return False
    returned = entry.type.results
    for type_, result, shape in zip(returned, only.results, only.shapes):
        if not type_.has_static_shape and (type_ != result.type or any(s.static is None and not s.name for s in shape)):
            return False
    initial = only.match.initial
    return initial is None or producer(initial) is None and inputs[initial.arg_number].name == "out"


def _with_sizes(output: Any, shape: list[Poly], inputs: list[Any]) -> Any:
    """Names the run-time sizes of a hand-written function's result."""
    if "?" not in output.shape:
        return output
    return replace(output, shape=[host.size_name(size.name, inputs) if size.name else size.static for size in shape])


def _scratch(size: Poly, inputs: list[Any]) -> Scratch:
    ((factors, scale),) = size.terms or [((), 0)]
    return Scratch(bytes=scale, times=[host.size_name(repr(factor), inputs) for factor in factors])

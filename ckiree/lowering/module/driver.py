"""Lowers a linalg module: each op that has a schedule becomes dispatches, and the rest is left to IREE."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from iree.compiler import ir

from ckiree.dialects import attributes
from ckiree.dialects.tile import ReduceTile, Tile
from ckiree.errors import CompileError, TileError
from ckiree.lowering.module import backend, host, source
from ckiree.lowering.module.executables import Interface, allocated_shared_bytes, build_executable
from ckiree.lowering.module.signature import inputs_of, outputs_of, size_name
from ckiree.lowering.planning.choice import plan_for, tile_notes, tile_of
from ckiree.lowering.reading import may_be_root, read
from ckiree.lowering.reading.fusion import Match
from ckiree.lowering.reading.operations import Unsupported, producer, without_reshapes
from ckiree.lowering.reading.tracer import Tracer
from ckiree.lowering.schedules.plan import Plan
from ckiree.lowering.spec.expressions import Load, Name, Poly, nodes_of
from ckiree.lowering.spec.specs import Spec
from ckiree.lowering.targets import Target
from ckiree.ops import problem_from_dict
from ckiree.runtime import devices
from ckiree.runtime.manifest import REFLECTION_KEY, Argument, Launch, LaunchList, Manifest, Scratch

Chooser = Callable[[Spec, Target], Plan]
_MOST_BINDINGS = 16
# Ops that may be dropped with their results. The runtime checks shapes itself, and a kernel cannot assert.
_PURE = (
    "linalg.",
    "tensor.",
    "arith.",
    "math.",
    "affine.apply",
    "flow.tensor.reshape",
    "util.assume",
    "scf.",
    "cf.assert",
)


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
    alone: bool  # Whether they read the function's arguments, all of them and nothing else.


def lower(text: str, target: Target, tile: Tile | ReduceTile | None = None, choose: Chooser | None = None) -> Lowered:
    """A `tile` takes the place of the module's own, and `choose` that of the cost model."""
    with attributes.new_context(), ir.Location.unknown():
        module = source.parse(text)
        functions = [op for op in module.body if op.operation.name == "func.func" and not op.is_external]
        entry = source.entry_function(functions)
        source.prepare(module, entry, tile)
        inputs, outputs = inputs_of(entry), outputs_of(entry)
        pure = all(map(_is_pure, _ops(entry)[:-1]))

        replacements: list[_Replacement] = []
        for function in functions:
            _lower_function(function, target, choose or plan_for, replacements)
        if unused := next((op for op in source.walk(module.operation) if "ck.tile" in op.attributes), None):
            raise TileError(f"{unused.name} has a ck.tile, but no schedule can take it where it stands")
        if tile is not None and not any(tile_of(each.match.spec) for each in replacements):
            raise TileError(f"the module has no op that a {type(tile).__name__} applies to")

        manifest = _describe(module, entry, inputs, outputs, replacements, target)
        if pure and len(replacements) == 1 and _is_whole_function(entry, replacements[0], inputs):
            manifest = _with_direct(manifest, module, entry, replacements[0])
        reflection = attributes.read(entry.attributes, "iree.reflection", {}) | {REFLECTION_KEY: manifest.to_json()}
        entry.attributes["iree.reflection"] = attributes.to_attribute(reflection)
        if target.is_cuda:
            module.operation.attributes["hal.device.targets"] = backend.cuda_device_attribute(target)
        try:
            module.operation.verify()
        except ir.MLIRError as error:
            raise source.invalid("the module cannot be lowered", error) from error
        return Lowered(module.operation.get_asm(assume_verified=True), manifest)


def _ops(function: Any) -> list[Any]:
    return [each.operation for each in function.entry_block]


def _is_pure(op: Any) -> bool:
    return all(each.name.startswith(_PURE) for each in source.walk(op))


def _lower_function(function: Any, target: Target, choose: Chooser, replacements: list[_Replacement]) -> None:
    """Each op is read after those before it have been replaced. A function with branches is left to IREE."""
    pending = list(filter(may_be_root, _ops(function))) if len(function.body.blocks) == 1 else []
    while pending:
        op, tracer = pending.pop(0), Tracer(function)
        try:
            replacements.append(_replace(function, read(tracer, op), tracer, target, choose, len(replacements)))
        except Unsupported as reason:
            if any("ck.tile" in inner.attributes for inner in source.walk(op)):
                raise TileError(f"{op.name} has a ck.tile, but no schedule can take {reason}") from None
            continue
        for each in reversed(_ops(function)):
            unused = each.results and not any(True for result in each.results for _ in result.uses)
            if unused and _is_pure(each):
                pending = [other for other in pending if other != each]
                each.erase()


def _replace(function: Any, match: Match, tracer: Tracer, target: Target, choose: Chooser, number: int) -> _Replacement:
    """Raises Unsupported, if at all, before it changes anything."""
    shapes = [tracer.shape(result) for result in match.results]
    plan = choose(match.spec, target)
    nodes = [*nodes_of(match.spec), *(size for shape in shapes for size in shape)]
    allocated = [*plan.scratch.values(), *(size for shape in shapes for size in shape if not match.initial)]
    if not all(isinstance(factor, Name) for size in allocated for factor in size.children):
        raise Unsupported("a result whose shape is no polynomial in other tensors' shapes")
    sizes = sorted({name for each in nodes for name in each.names if "." in name})
    used = {load.buffer for each in nodes for load in each.find(Load)} | {name.split(".")[0] for name in sizes}
    reads, arguments = (
        [name for name in tracer.buffers if name in used],
        list(tracer.buffers)[: len(function.arguments)],
    )
    order = _returned_order(function, match.results)
    writes = [*(f"out{index}" for index in order), *plan.scratch]
    if len(reads) + len(writes) > _MOST_BINDINGS:
        raise Unsupported(f"a kernel that needs more than {_MOST_BINDINGS} buffers")
    all_tensors = all(isinstance(each.type, ir.RankedTensorType) for each in function.arguments)
    alone = all_tensors and set(reads) <= set(arguments) and len(arguments) + len(writes) <= _MOST_BINDINGS
    interface = Interface(reads=arguments if alone else reads, writes=writes, dimensions=sizes)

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
    return _Replacement(match, calls, [shapes[index] for index in order], results, alone)


def _symbols(plan: Plan, number: int) -> list[str]:
    return [f"{dispatch.name}_{number}_{position}" for position, dispatch in enumerate(plan.dispatches)]


def _returned(function: Any) -> list[ir.Value]:
    return [without_reshapes(value) for value in _ops(function)[-1].operands]


def _returned_order(function: Any, results: list[ir.Value]) -> list[int]:
    returned = _returned(function)
    return sorted(
        range(len(results)), key=lambda i: returned.index(results[i]) if results[i] in returned else len(returned)
    )


def _describe(
    module: ir.Module,
    entry: Any,
    inputs: list[Argument],
    outputs: list[Argument],
    replacements: list[_Replacement],
    target: Target,
) -> Manifest:
    tiled = [(tile, each.calls.plan) for each in replacements if (tile := tile_of(each.match.spec))]
    try:
        problem = dict(json.loads(attributes.read(module.operation.attributes, "ck.problem", "{}")))
        problem = problem and problem_from_dict(problem).to_dict()
    except (KeyError, TypeError, ValueError, RecursionError):
        raise CompileError("ck.problem does not describe a problem; delete it from an edited module") from None
    return Manifest(
        target=target.name,
        driver=target.driver,
        cpu_features=devices.cpu_features() if target.is_cpu else [],
        function=entry.name.value,
        inputs=inputs,
        outputs=outputs,
        table_multiples=attributes.read(entry.attributes, "ck.table_multiples"),
        problem=problem or None,
        tile=tiled[0][0].given() if tiled else None,
        tile_notes=tile_notes(*tiled[0]) if tiled else {},
        schedules=[record for each in replacements for record in each.calls.plan.records],
        direct=None,
    )


def _is_whole_function(entry: Any, only: _Replacement, inputs: list[Argument]) -> bool:
    """Whether the dispatches are all that the function does, in buffers whose sizes a manifest can state."""
    if not only.alone or _returned(entry) != only.results:
        return False
    for type_, result, shape in zip(entry.type.results, only.results, only.shapes):
        if not type_.has_static_shape and (type_ != result.type or any(s.static is None and not s.name for s in shape)):
            return False
    if any(len(size.terms) > 1 for size in only.calls.plan.scratch.values()):
        return False
    initial = only.match.initial
    return initial is None or producer(initial) is None and inputs[initial.arg_number].name == "out"


def _with_direct(manifest: Manifest, module: ir.Module, entry: Any, only: _Replacement) -> Manifest:
    """Adds what it takes to run the dispatches on the caller's buffers, with or without IREE's VM."""
    plan, inputs, into = only.calls.plan, manifest.inputs, f"{entry.name.value}_into"
    with ir.InsertionPoint(module.body):
        host.build_in_place_function(into, entry, only.calls)
    direct = LaunchList(
        into=into,
        scratch=[_scratch(size, inputs) for size in plan.scratch.values()],
        sizes=[size_name(name, inputs) for name in only.calls.interface.dimensions],
        launches=[
            Launch(name=name, blocks=each.blocks, threads=each.threads, shared_bytes=allocated_shared_bytes(each))
            for name, each in zip(_symbols(plan, 0), plan.dispatches)
        ],
    )
    outputs = [_with_sizes(*each, inputs) for each in zip(manifest.outputs, only.shapes)]
    return replace(manifest, outputs=outputs, direct=direct)


def _with_sizes(output: Argument, shape: list[Poly], inputs: list[Argument]) -> Argument:
    """Names the run-time sizes of a hand-written function's result."""
    if "?" not in output.shape:
        return output
    return replace(output, shape=[size_name(size.name, inputs) if size.name else size.static or 0 for size in shape])


def _scratch(size: Poly, inputs: list[Argument]) -> Scratch:
    ((factors, scale),) = size.terms or [((), 0)]
    return Scratch(bytes=scale, times=[size_name(repr(factor), inputs) for factor in factors])

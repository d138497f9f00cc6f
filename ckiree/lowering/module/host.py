"""The host side of a lowered module: calls of executables in place of linalg ops."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, cf, flow, func, tensor

from ckiree.dialects import tensors
from ckiree.dialects.dtypes import BY_MLIR, I8, I32, INTEGERS
from ckiree.dialects.tensors import DYNAMIC
from ckiree.dialects.values import Value, value_of
from ckiree.lowering.module import source
from ckiree.lowering.module.calls import Calls
from ckiree.lowering.module.host_sizes import HostSizes
from ckiree.lowering.module.launches import Program
from ckiree.lowering.reading import Reading
from ckiree.lowering.reading.operations import in_order_of_need, inputs_of, producer
from ckiree.lowering.spec.expressions import Poly
from ckiree.lowering.spec.sizes import Limit
from ckiree.lowering.spec.specs import limits_of

Tensors = dict[str, ir.Value]


def replace_matches(function: Any, reading: Reading, steps: Sequence[Calls]) -> None:
    """Calls the executables among the ops that are left to IREE."""
    block, values = function.entry_block, reading.buffers.tensors()
    for calls in steps:
        match = calls.match
        old = [values[name] for name in match.writes]
        with ir.InsertionPoint.at_block_terminator(block):
            for name, result in zip(match.writes, old):
                values[name] = (
                    copy_of(values[match.initial]) if match.initial else _new(result.type, reading.shapes[name], values)
                )
            _call(calls, values)
        for name, result in zip(match.writes, old):
            result.replace_all_uses_with(values[name])
    source.drop_unused(function)

    def needs(op: Any) -> list[Any]:
        return [each for each in map(producer, inputs_of(op)) if each is not None and each.block == block]

    *ops, end = (each.operation for each in block)
    for op in in_order_of_need(ops, needs):
        op.move_before(end)


def build_functions(entry: Any, into: str, program: Program) -> None:
    """For a function that is nothing but calls: its new body, and a twin that writes to its last arguments."""
    signature, count = entry.type, len(entry.type.inputs)
    with ir.InsertionPoint(entry.operation.parent.regions[0].blocks[0]):
        twin = func.FuncOp(into, ([*signature.inputs, *signature.results], signature.results))
    with ir.InsertionPoint(twin.add_entry_block()):
        arguments = list(twin.arguments)
        _run(program, _named(arguments[:count]), arguments[count:])

    for op in reversed([each.operation for each in entry.entry_block]):
        op.erase()
    with ir.InsertionPoint(entry.entry_block):
        values = _named(list(entry.arguments))
        outputs = [_new(type_, shape, values) for type_, shape in zip(signature.results, program.output_shapes)]
        if program.updated:
            outputs[0] = copy_of(values[program.updated])
        _run(program, values, outputs)


def _named(arguments: Sequence[ir.Value]) -> Tensors:
    return {f"in{number}": value for number, value in enumerate(arguments)}


def _run(program: Program, values: Tensors, outputs: Sequence[ir.Value]) -> None:
    values |= dict(zip(program.outputs, outputs))
    for name, data in program.constants.items():
        attribute = ir.DenseElementsAttr.get(data, type=tensors.tensor_type([len(data)], I8))
        values[name] = arith.constant(attribute.type, attribute)
    for calls in program.steps:
        values |= {name: _bytes(program.sizes[name], values) for name in calls.writes if name not in values}
        _call(calls, values)
    func.ReturnOp([values[name] for name in program.outputs])


def _call(calls: Calls, values: Tensors) -> None:
    """Replaces the written buffers' `values` by their new contents."""
    values |= {name: _bytes(size, values) for name, size in calls.scratch.items()}
    host = HostSizes(values)
    _check(limits_of(calls.match.spec), host)
    for each in calls.launches:
        reads, writes = ([values[name] for name in names] for names in (each.reads, each.writes))
        words = [*map(host.value, each.sizes), *(_word(values[name], number) for name, number in each.scalars)]
        sizes = [value_of(word).resize(I32).ir for word in words]
        write_sizes = _dynamic_sizes(writes)
        dispatch = flow.DispatchOp(
            [value.type for value in writes],
            [host.index(each.blocks.applied("max", each.dispatch.cluster))] if each.blocks.names else [],
            ir.ArrayAttr.get([ir.SymbolRefAttr.get([each.name, each.name])]),
            [*reads, *writes, *sizes],
            _dynamic_sizes(reads) + write_sizes,
            write_sizes,
            tied_operands=ir.ArrayAttr.get(
                [ir.IntegerAttr.get(ir.IndexType.get(), len(reads) + n) for n in range(len(writes))]
            ),
        )
        values.update(zip(each.writes, dispatch.results))


def _dynamic_sizes(values: Sequence[ir.Value]) -> list[ir.Value]:
    axes = ((value, axis) for value in values for axis, size in enumerate(value.type.shape) if size == DYNAMIC)
    return [tensor.dim(value, tensors.index(axis)) for value, axis in axes]


def _check(limits: Iterable[Limit], host: HostSizes) -> None:
    for limit in limits:
        size, least, most = (host.value(Poly.of(each)) for each in (limit.size, limit.least, limit.most))
        cf.assert_(((size >= least) & (size <= most)).ir, f"{limit.what} is out of this kernel's bounds")


def _word(scalar: ir.Value, number: int) -> Value:
    dtype = BY_MLIR[str(scalar.type.element_type)]
    return Value(tensor.extract(scalar, []), dtype).bitcast(INTEGERS[dtype.bits]) >> 32 * number


def _new(type_: ir.Type, shape: Sequence[Poly], inputs: Mapping[str, ir.Value]) -> ir.Value:
    # IREE would merge equal `flow.tensor.empty` ops into one buffer.
    return flow.tensor_alloca(
        type_, [HostSizes(inputs).index(size) for size, fixed in zip(shape, type_.shape) if fixed == DYNAMIC]
    )


def copy_of(value: ir.Value) -> ir.Value:
    return flow.tensor_clone(value, _dynamic_sizes([value]))


def _bytes(size: Poly, inputs: Mapping[str, ir.Value]) -> ir.Value:
    return _new(tensors.tensor_type([None], I8), [size.applied("max", 1)], inputs)

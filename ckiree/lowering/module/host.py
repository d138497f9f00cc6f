"""The host side of a lowered module: dispatches in place of linalg ops."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, flow, func, tensor

from ckiree.dialects import tensors
from ckiree.dialects.dtypes import I8, I32
from ckiree.dialects.tensors import DYNAMIC
from ckiree.dialects.values import ir_type
from ckiree.lowering.module.executables import Interface
from ckiree.lowering.schedules.plan import Plan
from ckiree.lowering.spec.expressions import Poly


@dataclass(frozen=True)
class Calls:
    """The dispatches of a plan, ready to be called on tensors."""

    plan: Plan
    interface: Interface
    entry_points: list[ir.Attribute]

    def emit(self, inputs: Mapping[str, ir.Value], destinations: Sequence[ir.Value]) -> list[ir.Value]:
        """Fills the destinations in place, and returns them."""
        scratch = [new_tensor(tensors.tensor_type([None], I8), [size], inputs) for size in self.plan.scratch.values()]
        reads, writes = [inputs[name] for name in self.interface.reads], [*destinations, *scratch]
        sizes = [arith.index_cast(ir_type(I32), _size(Poly.of(name), inputs)) for name in self.interface.dimensions]
        read_sizes, write_sizes = _dynamic_sizes(reads), _dynamic_sizes(writes)
        tied = ir.ArrayAttr.get([ir.IntegerAttr.get(ir.IndexType.get(), len(reads) + n) for n in range(len(writes))])
        for entry_point in self.entry_points:
            dispatch = flow.DispatchOp(
                [each.type for each in writes],
                [],
                ir.ArrayAttr.get([entry_point]),
                [*reads, *writes, *sizes],
                read_sizes + write_sizes,
                write_sizes,
                tied_operands=tied,
            )
            writes = list(dispatch.results)
        return writes[: len(destinations)]


def _dynamic_sizes(values: Sequence[ir.Value]) -> list[ir.Value]:
    axes = ((value, axis) for value in values for axis, size in enumerate(value.type.shape) if size == DYNAMIC)
    return [tensor.dim(value, tensors.index(axis)) for value, axis in axes]


def _size(size: Poly, inputs: Mapping[str, ir.Value]) -> ir.Value:
    total = tensors.index(0)
    for factors, scale in size.terms:
        product = tensors.index(scale)
        for factor in factors:
            buffer, axis = repr(factor).split(".")
            product = arith.muli(product, tensor.dim(inputs[buffer], tensors.index(int(axis))))
        total = arith.addi(total, product)
    return total


def new_tensor(type_: ir.Type, shape: Sequence[Poly], inputs: Mapping[str, ir.Value]) -> ir.Value:
    # IREE would merge equal `flow.tensor.empty` ops into one buffer.
    return flow.tensor_alloca(
        type_, [_size(size, inputs) for size, fixed in zip(shape, type_.shape) if fixed == DYNAMIC]
    )


def copy_of(value: ir.Value) -> ir.Value:
    return flow.tensor_clone(value, _dynamic_sizes([value]))


def build_in_place_function(name: str, function: Any, calls: Calls) -> None:
    """A twin of `function` that writes to its last arguments."""
    signature = function.type
    twin = func.FuncOp(name, ([*signature.inputs, *signature.results], signature.results))
    with ir.InsertionPoint(twin.add_entry_block()):
        arguments, count = list(twin.arguments), len(signature.inputs)
        inputs = {f"in{number}": value for number, value in enumerate(arguments[:count])}
        func.ReturnOp(calls.emit(inputs, arguments[count:]))

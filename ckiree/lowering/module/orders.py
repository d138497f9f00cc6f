"""Gives the ops that are left to IREE their operands in the module's order of axes."""

import math
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import linalg, tensor

from ckiree.dialects import tensors
from ckiree.lowering.module.host import copy_of
from ckiree.lowering.normalising.building import sizes_of
from ckiree.lowering.reading import Reading
from ckiree.lowering.reading.operations import dtype_of, is_structured, producer, walk

_RESHAPES = ("tensor.collapse_shape", "tensor.expand_shape", "tensor.cast")


def restore_orders(reading: Reading) -> None:
    """After each result that a kernel stores in its own order, a transposition. Those that no op uses are dropped."""
    for value, order in reading.buffers.orders.items():
        uses = [(use.owner, use.operand_number) for use in value.uses if use.owner.name != "tensor.dim"]
        with ir.InsertionPoint.after(producer(value)):
            sizes, dtype = sizes_of(value), dtype_of(value)
            flat = tensor.collapse_shape(_flat_type(value), value, [list(range(len(sizes)))])
            stored = {str(axis): sizes[axis] for axis in order}
            permuted = tensors.expand(flat, [list(stored)], stored).ir
            whole = tensors.empty(dict(zip(map(str, range(len(sizes))), sizes)), dtype).ir
            restored = linalg.transpose(permuted, outs=[whole], permutation=[*map(order.index, range(len(order)))])
        for user, number in uses:
            user.operands[number] = restored.results[0]


def store_gathered_slices(function: Any) -> None:
    """IREE would make one strided view of a transposition and a slice, and cannot gather from that."""
    for op in [each.operation for each in function.entry_block if is_structured(each.operation)]:
        for gather in (each for each in walk(op) if each.name == "tensor.extract" and _is_slice(each.operands[0])):
            with ir.InsertionPoint(op):
                gather.operands[0] = copy_of(gather.operands[0])


def _is_slice(value: ir.Value) -> bool:
    name = getattr(source := producer(value), "name", "")
    return _is_slice(source.operands[0]) if name in _RESHAPES else name == "tensor.extract_slice"


def _flat_type(value: ir.Value) -> ir.Type:
    return tensors.tensor_type([math.prod(value.type.shape) if value.type.has_static_shape else None], dtype_of(value))

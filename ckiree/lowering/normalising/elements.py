"""Tidies the elementwise ops of an imported model."""

import functools
import math
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg, tensor

from ckiree.dialects import tensors
from ckiree.dialects.dtypes import BOOL
from ckiree.dialects.tensors import index
from ckiree.lowering.normalising.building import body_of, cone, replace_op, sizes_of
from ckiree.lowering.reading.operations import dtype_of, is_structured, reduces

_MOST_PARTS = 6


def drop_assertions(op: Any) -> bool:
    """IREE runs none inside a kernel. Importers put them on divisors, where IEEE's rule holds, and on indices."""
    for each in [each.operation for each in body_of(op) if each.operation.name == "cf.assert"]:
        each.erase()
    return False


def guard_gathers(op: Any) -> bool:
    """An index from data, such as a token's, reads nothing out of bounds. If it is out of range, a float is NaN."""
    body = body_of(op)
    for gather in [each.operation for each in body if each.operation.name == "tensor.extract"]:
        with ir.InsertionPoint(op):
            sizes = [index(size) for size in sizes_of(gather.operands[0])]
        for number, size in enumerate(sizes, 1):
            ops, values = cone(body, [gather.operands[number]])
            if not values.isdisjoint(body.arguments) or any(each.name == "tensor.extract" for each in ops):
                _guard(gather, number, size)
    return False


def _guard(gather: Any, number: int, size: ir.Value) -> None:
    with ir.InsertionPoint(gather):
        is_inside = arith.cmpi(arith.CmpIPredicate.ult, gather.operands[number], size)
        gather.operands[number] = arith.select(is_inside, gather.operands[number], index(0))
    if isinstance(gather.result.type, ir.FloatType):
        with ir.InsertionPoint.after(gather):
            checked = arith.select(is_inside, gather.result, arith.constant(gather.result.type, math.nan))
        gather.result.replace_all_uses_except(checked, checked.owner.operation)


def guard_scatter(op: Any) -> None:
    """A negative index counts from the end, and an update whose index is out of range is dropped."""
    if len(op.operands) != 3:
        return
    updates, indices, whole = op.operands
    sizes = [index(sizes_of(whole)[axis]) for axis in op.attributes["dimension_map"]]
    axes = {str(axis): size for axis, size in enumerate(sizes_of(indices))}
    has_depth = indices.type.rank > updates.type.rank - whole.type.rank + len(sizes)
    batch = dict(list(axes.items())[: len(axes) - has_depth])

    def place(at: list[ir.Value], size: ir.Value) -> ir.Value:
        given = arith.index_cast(size.type, tensor.extract(indices, at))
        return arith.select(arith.cmpi(arith.CmpIPredicate.slt, given, index(0)), arith.addi(given, size), given)

    def wrapped() -> ir.Value:
        at, size = [linalg.IndexOp(axis).result for axis in range(len(axes))], sizes[0]
        for depth, other in enumerate(sizes[1:], 1):
            size = arith.select(arith.cmpi(arith.CmpIPredicate.eq, at[-1], index(depth)), other, size)
        return arith.index_cast(indices.type.element_type, place(at, size))

    def is_inside() -> ir.Value:
        at = [linalg.IndexOp(axis).result for axis in range(len(batch))]
        places = (place(at + [index(depth)] * has_depth, size) for depth, size in enumerate(sizes))
        return functools.reduce(arith.andi, map(functools.partial(arith.cmpi, arith.CmpIPredicate.ult), places, sizes))

    places, mask = (
        tensors.elementwise(axes, dtype_of(indices), [], wrapped),
        tensors.elementwise(batch, BOOL, [], is_inside),
    )
    attributes = {name: op.attributes[name] for name in ("dimension_map", "unique_indices")}
    masked = ir.Operation.create(
        op.name, [whole.type], [updates, places.ir, mask.ir, _own_copy(whole)], attributes, regions=1
    )
    body_of(op).append_to(masked.regions[0])
    replace_op(op, masked.results)


def _own_copy(whole: ir.Value) -> ir.Value:
    """One that IREE cannot drop or share. It would let two scatters change the same zeros, or one what it reads."""
    source, dtype = tensors.named(whole, list(map(str, range(whole.type.rank)))), dtype_of(whole)
    true, zero = (
        ir.Operation.create("util.optimization_barrier", [each.type], [each]).result
        for each in (tensors.scalar(1, BOOL), tensors.scalar(0, dtype))
    )
    return tensors.elementwise(source.axes, dtype, [source], lambda each: arith.select(true, each, zero)).ir


def convert_by_way_of_32_bits(op: Any) -> bool:
    """Importers convert to unsigned bytes as to signed ones, which leaves 128 and more undefined."""
    for each in [each.operation for each in body_of(op) if each.operation.name == "arith.fptosi"]:
        if 1 < each.result.type.width < 32:
            with ir.InsertionPoint(each):
                wide = arith.fptosi(ir.IntegerType.get_signless(32), each.operands[0])
                replace_op(each, [arith.trunci(each.result.type, wide)])
    return False


def name_unit_axes(op: Any) -> bool:
    """An input of the result's own shape takes its subscripts, and no 0 for an axis of size 1."""
    if op.name != "linalg.generic" or not is_structured(op) or reduces(op):
        return False
    maps, shape = list(linalg.get_indexing_maps(op)), op.operands[len(op.operands) - 1].type.shape
    whole = list(maps[-1].value.results)
    for number, operand in enumerate(op.operands):
        given = list(maps[number].value.results)
        pairs = zip(given, whole, shape)
        agree = (old == new or size == 1 and isinstance(old, ir.AffineConstantExpr) for old, new, size in pairs)
        if getattr(operand.type, "shape", None) == shape and all(agree):
            maps[number] = maps[-1]
    op.attributes["indexing_maps"] = ir.ArrayAttr.get(maps)
    return False


def nest_concatenations(op: Any, earlier: dict[tuple[Any, ...], ir.Value]) -> None:
    """A kernel reads every part for each element, so a long list starts from an `earlier` one, or is done in pieces."""
    axis, parts = op.attributes["dim"].value, list(op.operands)
    whole = (axis, *parts)
    for count in reversed(range(2, len(parts))):
        if (axis, *parts[:count]) in earlier:
            parts[:count] = [earlier[axis, *parts[:count]]]
            break
    while len(parts) > _MOST_PARTS:
        parts = [_joined(axis, parts[at : at + _MOST_PARTS]) for at in range(0, len(parts), _MOST_PARTS)]
    earlier[whole] = op.result
    if len(parts) < len(op.operands):
        earlier[whole] = tensor.concat(op.result.type, axis, parts)
        op.result.replace_all_uses_with(earlier[whole])
        op.erase()


def _joined(axis: int, parts: list[ir.Value]) -> ir.Value:
    shape = list(parts[0].type.shape)
    shape[axis] = sum(each.type.shape[axis] for each in parts)
    return tensor.concat(ir.RankedTensorType.get(shape, parts[0].type.element_type), axis, parts)

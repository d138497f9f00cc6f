"""Rewrites the forms in which importers print reductions as those that the reader knows."""

from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, tensor

from ckiree.dialects import tensors
from ckiree.dialects.combiners import identity, takes_over
from ckiree.dialects.dtypes import BOOL, BY_MLIR, I32
from ckiree.dialects.tensors import Tensor
from ckiree.lowering.normalising.building import (
    Indexed,
    body_of,
    cone,
    generic,
    is_used,
    loops_in,
    loops_read,
    made_by,
    replace_op,
    replayed,
    sizes_of,
    yields_of,
)
from ckiree.lowering.reading.operations import dtype_of, reduces, subscripts
from ckiree.lowering.spec.expressions import Poly

_LOGICAL = {"arith.ori": "arith.maxsi", "arith.andi": "arith.minsi"}
_COMPARISONS = {  # The combiner that keeps what wins each.
    ("arith.cmpf", int(arith.CmpFPredicate.OGT)): "arith.maximumf",
    ("arith.cmpf", int(arith.CmpFPredicate.OLT)): "arith.minimumf",
    ("arith.cmpi", int(arith.CmpIPredicate.sgt)): "arith.maxsi",
    ("arith.cmpi", int(arith.CmpIPredicate.slt)): "arith.minsi",
}


def operands_of(op: Any) -> tuple[list[Indexed], list[Indexed]]:
    """A linalg op's inputs and outputs."""
    operands: list[Indexed] = list(zip(op.operands, subscripts(op) or []))
    return operands[: -len(op.results)], operands[-len(op.results) :]


def separate_results(op: Any) -> bool:
    """Drops unused results, and gives results with different subscripts an op each."""
    if op.name != "linalg.generic" or len(op.results) < 2:
        return False
    (inputs, outputs), arguments = operands_of(op), list(body_of(op).arguments)
    cones = [cone(body_of(op), [value]) for value in yields_of(op)]
    needs = [{n for n in range(len(outputs)) if arguments[len(inputs) + n] in values} for _, values in cones]
    kept = {number for number, result in enumerate(op.results) if is_used(result)}
    for _ in outputs:
        kept = kept.union(*(needs[number] for number in kept))
    groups: dict[tuple[Poly, ...], list[int]] = {}
    for number in sorted(kept):
        groups.setdefault(tuple(outputs[number][1]), []).append(number)
    if len(kept) == len(outputs) and len(groups) == 1:
        return False

    chosen = []
    for indices, numbers in groups.items():
        read = loops_read(each for number in numbers for each in cones[number][0])
        is_filled = read <= loops_in([indices]) and all(cones[n][1].isdisjoint(arguments) for n in numbers)
        plain = {index.name for _, each in inputs for index in each} | {index.name for index in indices}
        if not is_filled and not loops_in(subscripts(op) or []) <= plain or any(needs[n] - {*numbers} for n in numbers):
            return False
        chosen.append(([] if is_filled else list(range(len(inputs))), numbers))
    for taken, numbers in chosen:
        old = [arguments[number] for number in (*taken, *(len(inputs) + number for number in numbers))]
        results = generic(
            [inputs[number] for number in taken],
            [outputs[number] for number in numbers],
            lambda new, loop: replayed(op, [yields_of(op)[number] for number in numbers], dict(zip(old, new)), loop),
            op,
        )
        for number, result in zip(numbers, results):
            op.results[number].replace_all_uses_with(result)
    op.erase()
    return True


def drop_unit_axes(op: Any) -> bool:
    """An axis of size 1 that a reduction subscripts by 0, as `keepdim` makes it, is reshaped away."""
    if op.name != "linalg.generic" or not reduces(op):
        return False
    inputs, outputs = operands_of(op)
    if not any(_unit_axes(*each) for each in inputs + outputs):
        return False
    old = list(body_of(op).arguments)
    results = generic(
        [_without_unit_axes(*each) for each in inputs],
        [_without_unit_axes(*each) for each in outputs],
        lambda new, loop: replayed(op, yields_of(op), dict(zip(old, new)), loop),
        op,
    )
    replace_op(op, [_with_unit_axes(result, *output) for result, output in zip(results, outputs)])
    return True


def _unit_axes(value: ir.Value, indices: Any) -> list[int]:
    return [axis for axis, index in enumerate(indices) if index.static == 0 and value.type.shape[axis] == 1]


def _groups(rank: int, units: list[int]) -> list[list[int]]:
    """Each unit axis joins the axis before it, or else the first."""
    starts = [axis for axis in range(rank) if axis not in units]
    return [list(range(start, end)) for start, end in zip([0, *starts[1:]], [*starts[1:], rank])][: len(starts)]


def _without_unit_axes(value: ir.Value, indices: Any) -> Indexed:
    if not (units := _unit_axes(value, indices)):
        return value, indices
    kept = [axis for axis in range(len(indices)) if axis not in units]
    type_ = ir.RankedTensorType.get([value.type.shape[axis] for axis in kept], value.type.element_type)
    return tensor.collapse_shape(type_, value, _groups(len(indices), units)), [indices[axis] for axis in kept]


def _with_unit_axes(result: ir.Value, output: ir.Value, indices: Any) -> ir.Value:
    if not (units := _unit_axes(output, indices)):
        return result
    run_time = [size for size in sizes_of(output) if not isinstance(size, int)]
    return tensor.expand_shape(output.type, result, _groups(len(indices), units), run_time, output.type.shape)


def split_multiply_adds(op: Any) -> bool:
    """The reader looks for a sum of products. Kernels fuse the two again."""
    found = [each.operation for each in body_of(op) if each.operation.name == "math.fma"] if reduces(op) else []
    for each in found:
        with ir.InsertionPoint(each):
            replace_op(each, [arith.addf(each.operands[2], arith.mulf(each.operands[0], each.operands[1]))])
    return False  # The op is still there.


def count_booleans(op: Any) -> bool:
    """Any and all become the largest and the least of integers."""
    if len(op.results) != 1 or not reduces(op) or not (test := made_by(yields_of(op)[0], *_LOGICAL)):
        return False
    (inputs, ((initial, at),)), (*elements, so_far) = operands_of(op), body_of(op).arguments
    element = test.operands[test.operands[0] == so_far]
    if dtype_of(so_far) != BOOL or so_far not in test.operands or so_far in cone(body_of(op), [element])[1]:
        return False
    axes, integer = {str(axis): size for axis, size in enumerate(sizes_of(initial))}, ir.Type.parse(I32.mlir)
    combiner = _LOGICAL[test.name]

    def body(new: list[ir.Value], loop: Any) -> list[ir.Value]:
        (holds,) = replayed(op, [element], dict(zip(elements, new)), loop)
        return [ir.Operation.create(combiner, [integer], [new[-1], arith.extui(integer, holds)]).result]

    def finish(extreme: ir.Value, start: ir.Value) -> ir.Value:
        holds = arith.cmpi(arith.CmpIPredicate.sgt, extreme, arith.constant(integer, 0))
        return ir.Operation.create(test.name, [start.type], [start, holds]).result

    (extremes,) = generic(inputs, [(tensors.filled(axes, I32, identity(combiner, I32)).ir, at)], body, op)
    replace_op(op, [tensors.elementwise(axes, BOOL, [Tensor(extremes, axes), Tensor(initial, axes)], finish).ir])
    return True


def find_extremes(op: Any) -> bool:
    """An importer's argmax would pass over NaN, where PyTorch and NumPy give its position. Ours does that."""
    if op.name == "iree_linalg_ext.arg_compare" and len(op.operands) == 3:
        axis, test = op.attributes["dimension"].value, made_by(yields_of(op)[0], "arith.cmpf", "arith.cmpi")
        new, best = body_of(op).arguments
    elif op.name == "linalg.generic" and (len(op.operands), len(op.results)) == (3, 2):
        new, best, position = body_of(op).arguments
        choice = made_by(yields_of(op)[1], "arith.select")
        cast = choice and choice.operands[2] == position and made_by(choice.operands[1], "arith.index_cast")
        if not cast or not (counter := made_by(cast.operands[0], "linalg.index")):
            return False
        axis, test = counter.attributes["dim"].value, made_by(choice.operands[0], "arith.cmpf", "arith.cmpi")
    else:
        return False
    loops = [Poly.of(f"d{number}") for number in range(op.operands[0].type.rank)]
    kept, dtype = loops[:axis] + loops[axis + 1 :], BY_MLIR.get(str(new.type))
    combiner = test and list(test.operands) == [new, best] and _COMPARISONS.get(_comparison(test))
    if (
        not combiner
        or not dtype
        or dtype.is_fp8
        or op.name == "linalg.generic"
        and not (
            subscripts(op) == [loops, kept, kept]
            and (extreme := made_by(yields_of(op)[0], combiner))
            and set(extreme.operands) == {new, best}
        )
    ):
        return False

    def body(elements: list[ir.Value], loop: Any) -> list[ir.Value]:
        new, best, position = elements
        here = arith.index_cast(position.type, loop(f"d{axis}"))
        extreme = ir.Operation.create(combiner, [new.type], [best, new]).result
        return [extreme, arith.select(takes_over(combiner, new, best), here, position)]

    starts = list(op.operands)[1:]
    if op.name != "linalg.generic":  # That op starts from its first element.
        axes = [dict(enumerate(sizes_of(each))) for each in starts]
        types, numbers = (dtype, BY_MLIR[str(starts[1].type.element_type)]), (identity(combiner, dtype), 0)
        starts = [tensors.filled(*each).ir for each in zip(axes, types, numbers)]  # type: ignore[arg-type]
    replace_op(op, generic([(op.operands[0], loops)], [(each, kept) for each in starts], body, op))
    return True


def _comparison(test: Any) -> tuple[str, int]:
    return test.name, test.attributes["predicate"].value

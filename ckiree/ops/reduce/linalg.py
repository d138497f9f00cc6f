"""A reduction in linalg: one generic that combines the elements, then the elementwise steps that finish it."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, func, linalg
from iree.compiler.dialects import math as math_ops

from ckiree.dialects import tensors
from ckiree.dialects.combiners import identity, takes_over
from ckiree.dialects.dtypes import BY_NAME, F64, I64, DType
from ckiree.dialects.tensors import Size, Tensor, cast
from ckiree.dialects.tile import ReduceTile
from ckiree.dialects.values import Value, constant, select
from ckiree.ops import arithmetic
from ckiree.ops.reduce.moments import variance_and_mean
from ckiree.ops.reduce.problem import EXTREMES, MOMENTS, Reduce
from ckiree.ops.signature import Slot, begin_function, old_output, scalar_slots


def build(problem: Reduce, tile: ReduceTile | None) -> None:
    source = Slot("x", problem.x, problem.size_class)
    results = [
        Slot(name, array)
        for name, array in zip(("out", "indices" if problem.return_indices else "mean"), problem.outputs())
    ]
    block, arguments = begin_function([source, *old_output(problem, results[0]), *scalar_slots(problem)], results)
    loops = [f"d{axis}" for axis in range(len(problem.x.shape))]
    reduced = [loops[axis] for axis in problem.axis]
    total = BY_NAME[problem.sum_dtype]
    combiner = _combiner(problem, total)

    def combine(x: ir.Value, so_far: ir.Value, *second: ir.Value) -> list[ir.Value]:
        element, combined = _combined(problem, total, x, so_far)
        if problem.may_overflow:
            return [combined, _combined(problem, F64, x, second[0])[1]]
        if second:
            position = _flat_index(problem.axis, lengths)
            return [combined, arith.select(takes_over(combiner, element, so_far), position, second[0])]
        return [combined]

    marks: dict[str, Any] = {"ck.tile": tile and tile.given(), "ck.reduction": None if problem.axis else 1}
    if any(problem.x.shape[axis] is None for axis in problem.axis):
        marks["ck.length"] = [int(problem.needs_elements), problem.length]
    with ir.InsertionPoint(block):
        x = tensors.named(arguments["x"], source.stored(loops))
        kept, lengths = (
            {name: x.axes[name] for name in loops if name not in reduced},
            [x.axes[name] for name in reduced],
        )
        shape = {name: kept.get(name, 1) for name in loops} if problem.keepdims else kept
        if problem.op in MOMENTS:
            values, mean = variance_and_mean(problem, loops, x, kept, marks)
            others = [arithmetic.finish(problem, mean, None) for _ in results[1:]]
        else:
            initial = [tensors.filled(kept, total, identity(combiner, total))]
            initial += [tensors.filled(kept, I64, 0) for _ in results[1:]]
            initial += [tensors.filled(kept, F64, problem.op == "prod")] if problem.may_overflow else []
            values, *others = tensors.generic(loops, [x], initial, combine, attributes=marks)
        if problem.may_overflow:
            values = _unwrapped(problem, values, others.pop())
        old = None
        if problem.beta:
            old = tensors.without_ones(tensors.expand(arguments["out"], [[name] for name in shape], shape), kept)
        values = arithmetic.finish(problem, arithmetic.scale(problem, _complete(problem, values, lengths)), old)
        func.ReturnOp([tensors.with_ones(each, shape) for each in (values, *others)])


def _combiner(problem: Reduce, dtype: DType) -> str:
    if problem.op not in EXTREMES:
        return f"arith.{'mul' if problem.op == 'prod' else 'add'}{'f' if dtype.is_float else 'i'}"
    ending = "si" if not dtype.is_float else "numf" if problem.nan == "skip" else "imumf"
    return f"arith.{problem.op[-3:]}{ending}"


def _combined(problem: Reduce, dtype: DType, x: ir.Value, so_far: ir.Value) -> tuple[ir.Value, ir.Value]:
    """What an element counts as, and the result with it."""
    element = arithmetic.widened(x, problem.x.element, dtype)
    if problem.op == "absmax" and problem.x.element == I64:
        element = arith.maxsi(element, tensors.scalar(-I64.limits[1], I64))  # The least has no opposite.
    if problem.op in ("absmax", "norm1"):
        element = (math_ops.absf if dtype.is_float else math_ops.absi)(element)
    elif problem.op in ("norm2", "sum_squares"):
        element = (Value(element, dtype) * Value(element, dtype)).ir
    return element, ir.Operation.create(_combiner(problem, dtype), [so_far.type], [so_far, element]).result


def _unwrapped(problem: Reduce, wrapped: Tensor, rough: Tensor) -> Tensor:
    """The 64-bit result is exact unless the same in f64 is far from it. That one is then used, or else the limit."""
    stays_whole = (problem.alpha, problem.beta) == (1, 0) and problem.op != "mean" and "int" in problem.out_dtype

    def body(exact: ir.Value, estimate: ir.Value) -> ir.Value:
        near, far = Value(cast(exact, F64), F64), Value(estimate, F64)
        has_wrapped = Value(math_ops.absf((far - near).ir), F64) > 2.0**63
        limit = select(far > 0, constant(I64.limits[1], I64), I64.limits[0])
        return (select(has_wrapped, limit, Value(exact, I64)) if stays_whole else select(has_wrapped, far, near)).ir

    return tensors.elementwise(wrapped.axes, I64 if stays_whole else F64, [wrapped, rough], body)


def _flat_index(axes: Sequence[int], lengths: Sequence[Size]) -> ir.Value:
    flat = tensors.index(0)
    for axis, length in zip(axes, lengths):
        flat = arith.addi(arith.muli(flat, tensors.index(length)), linalg.IndexOp(axis).result)
    return arith.index_cast(ir.Type.parse(I64.mlir), flat)


def _complete(problem: Reduce, sums: Tensor, lengths: Sequence[Size]) -> Tensor:
    """The mean's division and the norm's root."""
    if problem.op not in ("mean", "norm2"):
        return sums
    real = sums.dtype if sums.dtype.is_float else F64

    def body(total: ir.Value) -> ir.Value:
        if problem.op == "norm2":
            return math_ops.sqrt(total)
        if all(isinstance(each, int) for each in lengths):
            return (Value(cast(total, real), real) / (float(problem.length) or math.nan)).ir
        length = arith.index_cast(ir.Type.parse(I64.mlir), functools.reduce(arith.muli, map(tensors.index, lengths)))
        return arith.divf(cast(total, real), cast(length, real))

    return tensors.elementwise(sums.axes, real, [sums], body)

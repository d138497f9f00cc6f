"""A variance and its mean in linalg, from one pass over the elements."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith

from ckiree.dialects import tensors
from ckiree.dialects.dtypes import F64, I64
from ckiree.dialects.tensors import Size, Tensor, cast
from ckiree.dialects.values import Value, select
from ckiree.ops import arithmetic
from ckiree.ops.reduce.problem import Reduce


def variance(total: Value, squares: Value, count: Any) -> Value:
    """From the sums of some elements and of their squares. NaN stays NaN."""
    spread = (squares - total * (total / count)) / count
    return select(spread < 0, 0, spread)


def variance_and_mean(
    problem: Reduce, loops: Sequence[str], x: Tensor, kept: Mapping[str, Size], marks: Mapping[str, Any]
) -> list[Tensor]:
    """Sums in f64 have bits to spare for a large mean. Elements that are as wide are taken from the first."""
    lengths = {name: size for name, size in x.axes.items() if name not in kept}
    firsts = [tensors.part(x, **dict.fromkeys(lengths, 0))] if problem.x.element.bits == 64 else []

    def wide(element: ir.Value) -> Value:
        return Value(arithmetic.widened(element, problem.x.element, F64), F64)

    def origin(first: Sequence[ir.Value]) -> Any:
        return select(((value := wide(first[0])) - value).eq(0), value, 0) if first else 0.0

    def add(element: ir.Value, *others: ir.Value) -> list[ir.Value]:
        *first, total, squares = others
        distance = wide(element) - origin(first)
        return [arith.addf(total, distance.ir), arith.addf(squares, (distance * distance).ir)]

    def count() -> Value:
        length = functools.reduce(arith.muli, map(tensors.index, lengths.values()), tensors.index(1))
        return Value(cast(arith.index_cast(ir.Type.parse(I64.mlir), length), F64), F64)

    sums = tensors.generic(loops, [x, *firsts], [tensors.filled(kept, F64, 0)] * 2, add, attributes=marks)
    return [
        tensors.elementwise(
            kept, F64, sums, lambda total, squares: variance(Value(total, F64), Value(squares, F64), count()).ir
        ),
        tensors.elementwise(
            kept, F64, [sums[0], *firsts], lambda total, *first: (Value(total, F64) / count() + origin(first)).ir
        ),
    ]

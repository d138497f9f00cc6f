"""Sorts the tokens' choices by expert, in linalg. Each step only counts, and lowering finds the sort in that."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg, tensor

from ckiree.dialects import tensors
from ckiree.dialects.dtypes import I32, DType, sum_type
from ckiree.dialects.tensors import Size, Tensor, as_index, cast, scalar
from ckiree.dialects.values import Value, select
from ckiree.ops.experts.layer import own_kernel


def loop_index(number: int) -> Value:
    return Value(arith.index_cast(ir.Type.parse(I32.mlir), linalg.IndexOp(number).result), I32)


def flat(matrix: Tensor) -> ir.Value:
    return tensors.collapse(matrix, [list(matrix.axes)], tensors.tensor_type([None], matrix.dtype))


def _sums(axes: Mapping[str, Size], dtype: DType, inputs: list[Tensor], term: Callable[..., Value]) -> Tensor:
    """Over the choices, which are the axis c."""

    def body(*elements: ir.Value) -> list[ir.Value]:
        return [(Value(elements[-1], dtype) + term(*elements[:-1])).ir]

    return tensors.generic([*axes, "c"], inputs, [tensors.filled(axes, dtype, 0)], body)[0]


def _by_row(rows: Tensor, dtype: DType, inputs: list[Tensor], value: Callable[..., Value]) -> Tensor:
    """A value of each choice, in the order of their rows."""

    def term(*elements: ir.Value) -> Value:
        return select(Value(elements[-1], I32).eq(loop_index(0)), value(*elements[:-1]), 0)

    return _sums(rows.axes, dtype, [*inputs, tensors.renamed(rows, m="c")], term)


@dataclass(frozen=True)
class Routing:
    """Each choice has a row, along the axis m. Those of one expert are adjacent, and dropped ones come last."""

    index: Tensor  # [t, j]
    rows: Tensor  # Of each choice.
    tokens: Tensor  # Of each row.
    ends: Tensor  # Of each expert's rows.

    @staticmethod
    def of(index: Tensor, experts: int) -> "Routing":
        chosen = tensors.named(flat(index), "c")
        count = chosen.axes["c"]

        def key(element: ir.Value) -> Value:
            return Value(cast(arith.minui(element, scalar(experts, index.dtype)), I32), I32)

        def comes_first(own: ir.Value, other: ir.Value) -> Value:
            mine, theirs = key(own), key(other)
            return (theirs < mine) | theirs.eq(mine) & (loop_index(1) < loop_index(0))

        rows = _sums({"m": count}, I32, [Tensor(chosen.ir, {"m": count}), chosen], comes_first)
        ends = _sums({"g": experts}, I32, [chosen], lambda each: key(each) <= loop_index(0))
        return Routing(index, rows, _by_row(rows, I32, [], lambda: loop_index(1) // index.axes["j"]), ends)

    @property
    def top(self) -> int:
        return self.index.axes["j"]

    def spread(self, tokens: Tensor, axes: str) -> Tensor:
        """Each row's token, from a matrix. `axes` names the result's two, of which the first is m."""

        def body(token: ir.Value) -> ir.Value:
            return tensor.extract(tokens.ir, [as_index(token), linalg.IndexOp(1).result])

        sizes = dict(zip(axes, (self.rows.axes["m"], list(tokens.axes.values())[1])))
        return tensors.elementwise(sizes, tokens.dtype, [self.tokens], body)

    def by_row(self, of_choices: Tensor, dtype: DType) -> Tensor:
        """From [t, j]."""
        source = Tensor(flat(of_choices), {"c": self.rows.axes["m"]})
        return _by_row(self.rows, dtype, [source], lambda each: Value(cast(each, dtype), dtype))

    def row_of(self, token: ir.Value, choice: Size) -> ir.Value:
        number = arith.addi(arith.muli(token, tensors.index(self.top)), tensors.index(choice))
        return as_index(tensor.extract(self.rows.ir, [number]))

    def combined(self, matrix: Tensor, dtype: DType) -> Tensor:
        """The sum of each token's rows. Those of dropped choices must hold zeros."""
        total = sum_type(matrix.dtype)

        def body() -> ir.Value:
            token, column = (linalg.IndexOp(loop).result for loop in range(2))
            terms = [cast(tensor.extract(matrix.ir, [self.row_of(token, j), column]), total) for j in range(self.top)]
            while len(terms) > 1:
                terms = [*terms[2:], arith.addf(*terms[:2])]
            return cast(terms[0], dtype)

        return own_kernel(tensors.elementwise({"t": self.index.axes["t"], "n": matrix.axes["n"]}, dtype, [], body))

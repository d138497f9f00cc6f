"""Partial results in registers: reading elements, and combining them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar

from ckiree.dialects.combiners import apply_op, identity, takes_over
from ckiree.dialects.control import fold
from ckiree.dialects.dtypes import BOOL, I64, DType
from ckiree.dialects.values import Bool, Int, Value, constant, minimum, pack, select
from ckiree.lowering.kernel.scope import Scope
from ckiree.lowering.spec.expressions import Extent, Load, Poly
from ckiree.lowering.spec.sizes import typical
from ckiree.lowering.spec.specs import Reduction
from ckiree.lowering.spec.strides import step
from ckiree.lowering.targets import Target

# A value for each combiner and, if the reduction has positions, the least that holds it. All may be vectors.
Partial = tuple[Value, ...]
Item = TypeVar("Item")

_LONGEST_CHAIN = 32  # Of additions into one sum. Rounding errors grow with it.
_GROWTH = 2  # Of a run-time size in its class, over the typical one.


def _stride(position: Poly, name: str) -> int:
    return typical(stride) if (stride := position.stride(name)).is_size else 0


def combined(target: Target, op: str, left: Value, right: Value) -> Value:
    return Value(apply_op(op, left.ir.type, [left.ir, right.ir], on_gpu=not target.is_cpu), left.dtype, left.lanes)


@dataclass(frozen=True)
class Combiner:
    target: Target
    ops: tuple[str, ...]
    dtypes: tuple[DType, ...]  # Of a partial's parts.
    in_order: bool  # Whether positions grow as the reduced names do.

    @staticmethod
    def of(spec: Reduction, dtypes: tuple[DType, ...], target: Target) -> "Combiner":
        strides = [_stride(spec.position, name) for name in spec.reduced] if spec.position else []
        in_order = all(outer > inner for outer, inner in pairwise([*strides, 0]))
        return Combiner(target, spec.combiners, dtypes, in_order)

    def neutral(self, lanes: int = 1) -> Partial:
        """Its position matters only if every element is neutral, and then the first is the answer."""
        numbers = *map(identity, self.ops, self.dtypes), 0
        return tuple(constant(number, dtype, lanes) for number, dtype in zip(numbers, self.dtypes))

    def merge(self, left: Partial, right: Partial) -> Partial:
        """Combines any two partials."""
        if len(left) == len(self.ops):
            return tuple(combined(self.target, *each) for each in zip(self.ops, left, right))
        takes = self._beats(right, left) | ~self._beats(left, right) & (right[1] < left[1])
        return _selected(takes, right, left)

    def follow(self, earlier: Partial, later: Partial) -> Partial:
        """Combines partials in the order of the reduced names, which usually spares comparing their positions."""
        if len(earlier) == len(self.ops) or not self.in_order:
            return self.merge(earlier, later)
        return _selected(self._beats(later, earlier), later, earlier)

    def _beats(self, new: Partial, best: Partial) -> Value:
        return Value(takes_over(self.ops[0], new[0].ir, best[0].ir), BOOL, new[0].lanes)

    def sums(self, partial: Partial) -> list[Value]:
        """As an epilogue takes them."""
        return [*partial[: len(self.ops)], *(position.resize(I64) for position in partial[len(self.ops) :])]

    def across_lanes(self, partial: Partial) -> Partial:
        while (half := partial[0].lanes // 2) > 0:
            partial = self.merge(tuple(part[:half] for part in partial), tuple(part[half:] for part in partial))
        return partial

    def accumulate(
        self, start: Int, stop: Int, most: Extent, lanes: Sequence[int], batch: Callable[[Value], list[Partial]]
    ) -> list[Partial]:
        """Combines `batch(i)`, partials of `lanes`, for at most `most` values of i from `start` to `stop`.

        A long sum is taken as sums of sums, so that it is about as accurate as a pairwise one.
        """
        stride, most = 1, most if isinstance(most, int) else _GROWTH * typical(most)
        while "arith.addf" in self.ops and stride * _LONGEST_CHAIN < most:
            stride *= _LONGEST_CHAIN

        @fold(start, stop, [self.neutral(each) for each in lanes], stride)
        def totals(index: Value, totals: list[Partial]) -> list[Partial]:
            if stride == 1:
                return list(map(self.follow, totals, batch(index)))
            inner = self.accumulate(index, minimum(index + stride, stop), stride, lanes, batch)
            return list(map(self.follow, totals, inner))

        return totals

    def read(self, spec: Reduction, scope: Scope, along: str, lanes: int, where: Bool = True) -> Partial:
        """The elements at `lanes` steps of `along`, or neutral ones unless `where` holds."""
        partial = tuple(scope.evaluate(each, along=along, lanes=lanes, where=where) for each in spec.elements.values)
        if spec.position is not None:
            partial += (self._positions(spec.position, scope, along, lanes, where),)
        return partial if where is True else _selected(where, partial, self.neutral(lanes))

    def _positions(self, position: Poly, scope: Scope, along: str, lanes: int, where: Bool) -> Value:
        dtype, stride = self.dtypes[1], step(position, along, lanes)
        if stride is None:
            expr = position.factor if isinstance(position.factor, Load) else position
            return scope.evaluate(expr, along=along, lanes=lanes, where=where).resize(dtype)
        first = scope.evaluate(position, where=where).resize(dtype)
        return first + pack([constant(lane * stride, dtype) for lane in range(lanes)])


def pairwise_tree(combine: Callable[[Item, Item], Item], partials: Sequence[Item]) -> Item:
    if len(partials) == 1:
        return partials[0]
    half = len(partials) // 2
    return combine(pairwise_tree(combine, partials[:half]), pairwise_tree(combine, partials[half:]))


def lanes_of(partial: Partial) -> list[Partial]:
    return list(zip(*(part.elements() for part in partial)))


def _selected(condition: Bool, chosen: Partial, otherwise: Partial) -> Partial:
    return tuple(select(condition, *parts) for parts in zip(chosen, otherwise))

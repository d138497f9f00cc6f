"""Takes back a NaN that a convolution's sum owes only to a product with a kernel's own zeros.

A kernel pays one addition for each sum. If a sum is NaN, its terms are searched for a pixel that is not finite, which
ends at once where an image is full of those. Only if there is none is the sum taken again.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from ckiree.dialects import nvvm, simd
from ckiree.dialects.control import branch, fold, repeat
from ckiree.dialects.dtypes import F64, I32, sum_type
from ckiree.dialects.values import Bool, Int, Value, constant, look_up, pack, pick, select, value_of, within
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.combining import pairwise_tree
from ckiree.lowering.kernel.epilogue.fragments import Destination, Fragment
from ckiree.lowering.kernel.scope import Scope
from ckiree.lowering.spec.epilogues import TERM, Terms
from ckiree.lowering.spec.expressions import Operand, Poly, both
from ckiree.lowering.spec.strides import step

_MOST_INFINITIES = 1  # A sum that meets more stays NaN. Only all of its terms could tell that it is infinite.
_MOST_GLANCED = 32  # Vectors whose first pixels are read in straight code.

SumGrid = Mapping[tuple[int, ...], Value]  # Vectors of sums, at all combinations of some coordinates.


class Run(Protocol):
    """Where a vector of sums belongs: from the scope's `along` on."""

    @property
    def scope(self) -> Scope: ...

    @property
    def along(self) -> str: ...

    def existing(self) -> Int:
        """A bit for each lane that is a result."""

    def read_term(self, factor: Operand, term: Int) -> Value:
        """Zeros where the guard fails."""


@dataclass(frozen=True)
class WholeRun:
    """Its lanes exist all alike."""

    scope: Scope
    along: str
    lanes: int
    exists: Bool = True

    def existing(self) -> Int:
        return select(self.exists, (1 << self.lanes) - 1, 0)

    def read_term(self, factor: Operand, term: Int) -> Value:
        scope = self.scope.bind(**{TERM: term})
        if factor.guard and step(factor.guard, self.along, self.lanes) != 0:
            return pack([_read(_at_lane(scope, self.along, lane), factor, self.exists) for lane in range(self.lanes)])
        return _read(scope, factor, self.exists, self.along, self.lanes)


def mended_fragment(block: Block, terms: Terms, sums: Fragment, destination: Destination) -> Fragment:
    lanes = math.gcd(sums.run, Poly.of(destination.multiple).multiple())
    sums = replace(sums, run=lanes)

    def locate(at: Sequence[Int]) -> Run:
        row = destination.locate(sums.rows.first + at[0])
        column = row.first + sums.columns.first + at[1]
        exists = row.exists & within(column, destination.end)
        return WholeRun(row.scope.bind(**{destination.along: column}), destination.along, lanes, exists)

    runs = sums.runs()
    has_narrow_groups = terms.image and destination.along in terms.group.names and len(runs) <= _MOST_GLANCED
    runs = mended(block.scope, terms, runs, locate, glances=bool(has_narrow_groups))
    if block.target.is_cuda:
        nvvm.sync_warp()  # The matrix instructions that follow need whole warps.
    return sums.with_runs(runs)


def mended_vector(scope: Scope, terms: Terms | None, along: str, sums: Value) -> Value:
    if not terms:
        return sums
    return mended(scope, terms, {(0,): sums}, lambda _: WholeRun(scope, along, sums.lanes))[(0,)]


def mended(
    scope: Scope, terms: Terms, sums: SumGrid, locate: Callable[[Sequence[Int]], Run], *, glances: bool = False
) -> dict[Any, Value]:
    """`locate` takes coordinates as run-time values. Sums that differ only in the last one belong to one pixel.

    If it `glances`, it first reads each vector's first term, which spares the search where an image is full of NaN.
    """
    keys = sorted(sums)
    axes, vectors = [sorted(set(each)) for each in zip(*keys)], [sums[key] for key in keys]
    assert len(keys) == math.prod(map(len, axes))

    def has_suspects() -> Bool:
        runs = map(locate, keys)
        suspects = (
            lane_bits(scope, each.ne(each)) & run.existing() & _finite(terms, run, terms.first)
            for run, each in zip(runs, vectors)
        )
        return value_of(functools.reduce(operator.or_, suspects)).ne(0)

    def search() -> list[Value]:
        nan_bits = _packed_bits(scope, vectors)

        def each(axis: int, number: Int, at: list[Int], state: Any) -> Any:
            if axis == len(axes):
                return _mend_vector(terms, locate(at), number, nan_bits(number), *state)

            def one(index: Int, state: Any) -> Any:
                return each(axis + 1, number * len(axes[axis]) + index, [*at, look_up(index, axes[axis])], state)

            state = (state[0], -1)
            return one(0, state) if len(axes[axis]) == 1 else fold(0, len(axes[axis]), state)(one)

        return each(0, 0, [], (vectors, -1))[0]

    def mend() -> list[Value]:
        return branch(not glances or has_suspects(), search, lambda: vectors, vectors)

    probe = pairwise_tree(operator.add, vectors)
    return dict(zip(keys, branch(lane_bits(scope, probe.ne(probe)).ne(0), mend, lambda: vectors, vectors)))


def _mend_vector(terms: Terms, run: Run, number: Int, nan: Value, vectors: list[Value], settled_group: Int) -> Any:
    """Returns the vectors, and a group whose pixel is known to have a term that is not finite."""
    lanes, group = vectors[0].lanes, value_of(run.scope.size(terms.group))
    suspects = nan & run.existing()
    if terms.exists:
        results = (_at_lane(run.scope, run.along, lane).holds(terms.exists) for lane in range(lanes))
        suspects &= sum(select(exists, 1 << lane, 0) for lane, exists in enumerate(results))
    if terms.image:
        is_one_group = step(terms.group, run.along, lanes) == 0
        to_explain = select(is_one_group and group.eq(settled_group), 0, suspects)
        suspects = _unexplained(terms, run, to_explain)
        settled_group = select(is_one_group and to_explain.ne(0) & suspects.eq(0), group, settled_group)

    @repeat(lambda state: state[0].ne(0), (suspects, 0, vectors))
    def result(state: Any) -> Any:
        suspects, lane, vectors = state
        scope = _at_lane(run.scope, run.along, lane)

        def replaced() -> list[Value]:
            total, place = scope.convert(exact_sum(scope, terms), vectors[0].dtype), number * lanes + lane
            return [select(_numbers(first * lanes, lanes).eq(place), total, each) for first, each in enumerate(vectors)]

        return suspects >> 1, lane + 1, branch((suspects & 1).ne(0), replaced, lambda: vectors, vectors)

    return result[2], settled_group


def _unexplained(terms: Terms, run: Run, suspects: Value) -> Value:
    """Those of the lanes whose every pixel is finite."""

    @repeat(lambda state: state[0].ne(0) & (state[1] < terms.count), (suspects, 0))
    def left(state: Any) -> Any:
        return state[0] & _finite(terms, run, _rotated(terms, state[1])), state[1] + 1

    return left[0]


def _finite(terms: Terms, run: Run, term: Int) -> Value:
    """The lanes whose pixel in one term is finite."""
    assert terms.image
    pixels = run.read_term(Operand(terms.image, both(terms.exists, terms.product.guard)), term)
    pixels = run.scope.convert(pixels, sum_type(pixels.dtype) if pixels.dtype.is_float else F64)
    return lane_bits(run.scope, (pixels - pixels).eq(0))


def exact_sum(scope: Scope, terms: Terms) -> Value:
    """One result in f64, from its real terms alone. It stops as soon as it is NaN."""

    @repeat(lambda state: state[0].eq(state[0]) & (state[1] < terms.count), (constant(0, F64), 0, 0))
    def summed(state: Any) -> Any:
        total, count, infinities = state
        product = _read(scope.bind(**{TERM: _rotated(terms, count)}), terms.product)
        infinities += select((product - product).eq(0), 0, 1)
        return select(infinities > _MOST_INFINITIES, math.nan, total + product), count + 1, infinities

    return summed[0]


def lane_bits(scope: Scope, mask: Value) -> Value:
    if scope.target.is_cpu and mask.lanes > 1:
        return simd.mask_bits(mask)
    return functools.reduce(operator.or_, (select(each, 1 << lane, 0) for lane, each in enumerate(mask.elements())))


def _packed_bits(scope: Scope, vectors: list[Value]) -> Callable[[Int], Value]:
    """A function for the lanes of a vector that are NaN. It chooses among a few words, not among all the vectors."""
    lanes, bits = vectors[0].lanes, [lane_bits(scope, each.ne(each)) for each in vectors]
    per_word = I32.bits // lanes
    groups = (bits[first : first + per_word] for first in range(0, len(bits), per_word))
    words = [functools.reduce(operator.or_, (each << n * lanes for n, each in enumerate(group))) for group in groups]
    return lambda number: pick(number // per_word, words) >> number % per_word * lanes & (1 << lanes) - 1


def _rotated(terms: Terms, count: Value) -> Value:
    return select(count < terms.count - terms.first, count + terms.first, count - (terms.count - terms.first))


def _read(scope: Scope, factor: Operand, exists: Bool = True, along: str = "", lanes: int = 1) -> Value:
    holds = exists & scope.holds(factor.guard)
    if holds is False:
        return constant(0, factor.value.dtype, lanes)
    return select(holds, scope.evaluate(factor.value, along=along, lanes=lanes, where=holds), 0)


def _at_lane(scope: Scope, along: str, lane: Int) -> Scope:
    return scope.bind(**{along: scope.names[along] + lane})


def _numbers(first: int, lanes: int) -> Value:
    return pack([constant(first + lane, I32) for lane in range(lanes)])

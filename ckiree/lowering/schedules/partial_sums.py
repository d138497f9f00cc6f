"""Where a tile's sums go: through the epilogue to the output, or, under split-K, to partial sums added up later."""

import math
from dataclasses import dataclass
from functools import lru_cache, partial

from ckiree.dialects.control import fold, loop, when
from ckiree.dialects.dtypes import DType
from ckiree.dialects.memory import VECTOR_BYTES
from ckiree.dialects.values import Int, Value, ceil_div, constant, unravel
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.dispatch import Dispatch
from ckiree.lowering.kernel.epilogue import finish_vector
from ckiree.lowering.kernel.tile_walk import Grid, Work, walk
from ckiree.lowering.schedules import reductions
from ckiree.lowering.schedules.costs import Costs
from ckiree.lowering.schedules.plan import Plan, scratch_for
from ckiree.lowering.spec.epilogues import Epilogue
from ckiree.lowering.spec.expressions import Extent, Load, Poly, Sum, adder, converted
from ckiree.lowering.spec.sizes import extent, typical
from ckiree.lowering.spec.specs import Convolution, Elements, Gemm, Reduction
from ckiree.lowering.spec.strides import contiguous_axis, count, is_wide, row_major
from ckiree.lowering.targets import Target

PARTIALS = "partials"
WORKSPACE_BYTES = 64 << 20  # The most that a split chosen for the user may take.
_MOST_GROWTH = 64  # A result that may outgrow its typical size by more is not split.
_FINISH_ROWS, _FINISH_COLUMNS = 8, 128
_SPLITS_IN_FLIGHT = 16
_FEW_WAVES, _MOST_EVENING, _LEAST_EVENING_STEPS = 2, 6, 16


@dataclass(frozen=True)
class Partials:
    """A result's sums in `splits` shares, each stored under the name "split", in the order of `sizes`."""

    sizes: dict[str, Extent]
    splits: int
    dtype: DType
    final: Epilogue

    @staticmethod
    def of_weights(conv: Convolution, splits: int) -> "Partials":
        return Partials(conv.sizes("w"), splits, conv.sum_type, conv.epilogue)

    @property
    def _place(self) -> Load:
        wide = is_wide(self.splits * count(self.sizes))
        return Load(PARTIALS, self.dtype, _offset(tuple(self.sizes.items())), wide)

    @property
    def epilogue(self) -> Epilogue:
        """Of the kernel that takes the shares."""
        return Epilogue.storing(self._place) if self.splits > 1 else self.final

    def added_up(self, plan: Plan, target: Target) -> Plan:
        """`plan`, then a dispatch that adds the shares in a fixed order and applies the final epilogue."""
        if self.splits == 1:
            return plan
        dtype = _total_type(self.final, self.dtype)
        total = Reduction(
            kept=self.sizes,
            reduced={"split": self.splits},
            elements=Elements((converted(self._place, dtype),)),
            combiners=(adder(dtype),),
            epilogue=self.final,
        )
        scratch = scratch_for(self._place, self.splits * count(self.sizes))
        return plan.then(scratch).then(reductions.best(total, target))


def _total_type(epilogue: Epilogue, partial: DType) -> DType:
    """Shares of an integer sum may be narrower than their total."""
    return next((each.dtype for each in epilogue.find(Sum)), partial)


@lru_cache(maxsize=16)  # A cost model asks for thousands of candidates.
def _offset(sizes: tuple[tuple[str, Extent], ...]) -> Poly:
    return row_major({"split": 0, **dict(sizes)})


@dataclass(frozen=True)
class Results:
    """What a GEMM's tile does with its sums, whose first store takes vectors of `lanes` `along` "m" or "n"."""

    epilogue: Epilogue
    along: str
    lanes: int

    @staticmethod
    def of(gemm: Gemm, splits: int, most_lanes: int = VECTOR_BYTES) -> "Results":
        epilogue = Epilogue.storing(*_partials(gemm)) if splits > 1 else gemm.epilogue
        most = min(most_lanes, VECTOR_BYTES // epilogue.place.dtype.bytes)
        return Results(epilogue, *contiguous_axis(epilogue.place.offset, {"n": gemm.n, "m": gemm.m}, most))


def _partials(gemm: Gemm) -> list[Load]:
    """The place of each part's sum in split number "split"."""
    first = Poly.of("g") * gemm.m * gemm.n if gemm.m.is_size and gemm.n.is_size else Poly.of("first")
    place = first + Poly.of("m") * gemm.n + Poly.of("n")
    shares = (Poly.of("split") * gemm.parts + part for part in range(gemm.parts))
    return [Load(PARTIALS, gemm.sum_type, _share_elements(gemm) * share + place, wide=True) for share in shares]


def _share_elements(gemm: Gemm) -> Poly:
    exact = gemm.groups * gemm.m * gemm.n
    return exact if exact.is_size else gemm.elements


def split_choices(gemm: Gemm, tiles: int, steps: int, capacity: int) -> list[int]:
    """The given split-K, or the few that might fill `capacity` blocks with `tiles` tiles."""
    choices = {gemm.options.split_k or 1}
    elements = typical(gemm.elements)
    is_bounded = gemm.elements.static or 0 < (gemm.most_elements or 0) <= _MOST_GROWTH * elements
    if is_bounded and tiles < _FEW_WAVES * capacity and not gemm.options.split_k and not gemm.epilogue.totals:
        room = WORKSPACE_BYTES // (elements * gemm.parts * gemm.sum_type.bytes)
        choices |= {min(capacity // share // tiles, steps // 2, room) for share in (1, 2, 4)}
        if 2 * tiles > capacity:  # No split fits in one wave, but some fill their last one better.
            few = range(1, max(min(_MOST_EVENING, steps // _LEAST_EVENING_STEPS, room), 1) + 1)
            choices.add(min(few, key=lambda splits: ceil_div(tiles * splits, capacity) / splits))
    return sorted({max(each, gemm.least_splits) for each in choices})


@dataclass(frozen=True, kw_only=True)
class SummingCosts:
    """A rough model of the second dispatch. Planning that for every candidate would be too slow."""

    launch_us: float
    sums_per_us: float


def summing_microseconds(splits: int, elements: int, costs: Costs) -> float:
    fit = costs[SummingCosts]
    return (splits > 1) * (fit.launch_us + splits * elements / fit.sums_per_us)


def finish_microseconds(gemm: Gemm, splits: int, costs: Costs) -> float:
    return summing_microseconds(splits, math.prod(gemm.typical[:3]) * gemm.parts, costs)


def finish_splits(plan: Plan, gemm: Gemm, splits: int, target: Target) -> Plan:
    """`plan`, followed by whatever turns its partial sums into the results."""
    if splits == 1:
        return plan
    sizes = {name: extent(size) for name, size in zip("gmn", (gemm.groups, gemm.m, gemm.n)) if size.is_size}
    if len(sizes) == 3 and gemm.parts == 1 and not gemm.epilogue.names & {"start", "count"}:
        return Partials(sizes, splits, gemm.sum_type, gemm.epilogue).added_up(plan, target)
    plan = plan.then(scratch_for(_partials(gemm)[0], _share_elements(gemm) * (splits * gemm.parts)))
    threads, blocks = 1 if target.is_cpu else 256, 4 * target.processors
    finish = Dispatch(
        name="sum_splits",
        body=lambda block: _sum_splits(block, gemm, splits, blocks, threads),
        blocks=blocks,
        threads=threads,
    )
    return plan.then(Plan(schedules=(), dispatches=(finish,), estimates=(partial(finish_microseconds, gemm, splits),)))


def _sum_splits(block: Block, gemm: Gemm, splits: int, blocks: int, threads: int) -> None:
    """For groups whose sizes only the device knows."""
    dtype = _total_type(gemm.epilogue, gemm.sum_type)

    def tile(work: Work, _: None) -> None:
        for index in loop(block.thread, _FINISH_ROWS * _FINISH_COLUMNS, threads):
            row, column = unravel(index, (_FINISH_ROWS, _FINISH_COLUMNS))
            scope = work.scope.bind(m=work.row + row, n=work.column + column)
            with when((work.row + row < work.m) & (work.column + column < work.n)):

                def added(sums: list[Value], first: Int, splits: int) -> list[Value]:
                    for split in range(splits):
                        at = scope.bind(split=first + split)
                        sums = [
                            total + at.evaluate(converted(each, dtype)) for total, each in zip(sums, _partials(gemm))
                        ]
                    return sums

                whole, zeros = splits - splits % _SPLITS_IN_FLIGHT, [constant(0, dtype)] * gemm.parts
                sums = fold(0, whole, zeros, _SPLITS_IN_FLIGHT)(lambda at, sums: added(sums, at, _SPLITS_IN_FLIGHT))
                finish_vector(scope, gemm.epilogue, "n", added(sums, whole, splits - whole))

    walk(block, gemm, Grid(rows=_FINISH_ROWS, columns=_FINISH_COLUMNS, depth=1, blocks=blocks, numbered=True), tile)

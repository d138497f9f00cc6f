"""Where a tile's sums go: through the epilogue to the output, or, under split-K, to partial sums added up later."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ckiree.dialects.control import fold, loop, when
from ckiree.dialects.memory import VECTOR_BYTES
from ckiree.dialects.values import Int, Value, constant, unravel
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.scope import Scope
from ckiree.lowering.kernel.sides import contiguous_axis
from ckiree.lowering.kernel.tile_walk import Grid, Work, walk
from ckiree.lowering.schedules import reduce
from ckiree.lowering.schedules.plan import Dispatch, Plan
from ckiree.lowering.spec.expressions import Load, Poly, Sum
from ckiree.lowering.spec.specs import Gemm, Output, Reduction
from ckiree.lowering.targets import Target

PARTIALS = "partials"
WORKSPACE_BYTES = 64 << 20  # The most that a split chosen for the user may take.
_FINISH_ROWS, _FINISH_COLUMNS = 8, 128
_SPLITS_IN_FLIGHT = 16


@dataclass(frozen=True)
class Results:
    """Stores that take vectors of `lanes` sums `along` "m" or "n"."""

    outputs: tuple[Output, ...]
    along: str
    lanes: int

    @staticmethod
    def of(gemm: Gemm, splits: int, most_lanes: int = VECTOR_BYTES) -> "Results":
        outputs: tuple[Output, ...] = (gemm.output,)
        if splits > 1:
            outputs = tuple(Output(place, Sum(slot, gemm.sum_type)) for slot, place in enumerate(_partials(gemm)))
        place = outputs[0].place
        most = min(most_lanes, VECTOR_BYTES // place.dtype.bytes)
        return Results(outputs, *contiguous_axis(place.offset, {"n": gemm.n, "m": gemm.m}, most))

    def store(self, scope: Scope, sums: Sequence[Value]) -> None:
        for output in self.outputs:
            value = scope.evaluate(output.value, along=self.along, lanes=self.lanes, sums=sums)
            scope.pointer(output.place).store(value)


def _partials(gemm: Gemm) -> list[Load]:
    """The place of each of an output's sums in split number "split"."""
    first = Poly.of("first") if gemm.m.static is None or gemm.n.static is None else Poly.of("g") * gemm.m * gemm.n
    place = first + Poly.of("m") * gemm.n + Poly.of("n")
    slots = len(gemm.shifts)
    return [
        Load(PARTIALS, gemm.sum_type, gemm.elements * (Poly.of("split") * slots + n) + place, True)
        for n in range(slots)
    ]


def split_choices(gemm: Gemm, tiles: int, steps: int, capacity: int) -> Iterator[int]:
    """The given split-K, or the few that might fill `capacity` blocks with `tiles` tiles."""
    if gemm.options.split_k:
        yield gemm.options.split_k
        return
    yield 1
    if gemm.elements.static and tiles < capacity:
        room = WORKSPACE_BYTES // (gemm.elements.static * len(gemm.shifts) * gemm.sum_type.bytes)
        yield from sorted({min(capacity // share // tiles, steps // 2, room) for share in (1, 2, 4)} - {0, 1})


def summing_microseconds(splits: int, elements: int) -> float:
    """Roughly what `sum_partials` takes. Planning it for every candidate would be too slow."""
    return (splits > 1) * (1.4 + splits * elements / 1.3e6)


def finish_microseconds(gemm: Gemm, splits: int) -> float:
    return summing_microseconds(splits, math.prod(gemm.typical[:3]) * len(gemm.shifts))


def sum_partials(kept: dict[str, int], splits: int, partial: Load, output: Output, target: Target) -> Plan:
    """Adds up `partial` over the name "split", in a fixed order, and applies the epilogue."""
    combiner = "arith.addf" if partial.dtype.is_float else "arith.addi"
    total = Reduction(kept=kept, reduced={"split": splits}, element=partial, combiner=combiner, outputs=(output,))
    return min(reduce.candidates(total, target), key=lambda plan: plan.microseconds)


def finish_splits(plan: Plan, gemm: Gemm, splits: int, target: Target) -> Plan:
    """`plan`, followed by whatever turns its partial sums into the output."""
    if splits == 1:
        return plan
    scratch = {PARTIALS: gemm.elements * (splits * len(gemm.shifts) * gemm.sum_type.bytes)}
    plan = plan.then(Plan(schedules=(), dispatches=(), scratch=scratch))
    sizes = {"g": gemm.groups.static, "m": gemm.m.static, "n": gemm.n.static}
    if None not in sizes.values() and len(gemm.shifts) == 1 and not gemm.output.names & {"start", "count"}:
        return plan.then(sum_partials(sizes, splits, _partials(gemm)[0], gemm.output, target))  # type: ignore[arg-type]
    threads, blocks = 1 if target.is_cpu else 256, 4 * target.processors
    finish = Dispatch(
        name="sum_splits",
        body=lambda block: _sum_splits(block, gemm, splits, blocks, threads),
        blocks=blocks,
        threads=threads,
    )
    return plan.then(Plan(schedules=(), dispatches=(finish,), microseconds=finish_microseconds(gemm, splits)))


def _sum_splits(block: Block, gemm: Gemm, splits: int, blocks: int, threads: int) -> None:
    """For groups whose sizes only the device knows."""
    results = Results.of(gemm, 1, most_lanes=1)

    def tile(work: Work, _: None) -> None:
        for index in loop(block.thread, _FINISH_ROWS * _FINISH_COLUMNS, threads):
            row, column = unravel(index, (_FINISH_ROWS, _FINISH_COLUMNS))
            scope = work.scope.bind(m=work.row + row, n=work.column + column)
            with when((work.row + row < work.m) & (work.column + column < work.n)):

                def added(sums: list[Value], first: Int, count: int) -> list[Value]:
                    for split in range(count):
                        at = scope.bind(split=first + split)
                        sums = [total + at.evaluate(each) for total, each in zip(sums, _partials(gemm))]
                    return sums

                whole, zeros = splits - splits % _SPLITS_IN_FLIGHT, [constant(0, gemm.sum_type)] * len(gemm.shifts)
                sums = fold(0, whole, zeros, _SPLITS_IN_FLIGHT)(lambda at, sums: added(sums, at, _SPLITS_IN_FLIGHT))
                results.store(scope, added(sums, whole, splits - whole))

    walk(block, gemm, Grid(rows=_FINISH_ROWS, columns=_FINISH_COLUMNS, depth=1, blocks=blocks, numbered=True), tile)

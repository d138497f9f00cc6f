"""A thin GEMM on the CPU, as dot products of operands that stay in place. Packing would cost more than multiplying."""

from dataclasses import dataclass
from functools import partial

from ckiree.dialects import simd
from ckiree.dialects.control import fold, loop, when
from ckiree.dialects.values import Int, Value, minimum
from ckiree.lowering.block import Block
from ckiree.lowering.cpu.moves import Region
from ckiree.lowering.cpu.products import Multiplier, Sums
from ckiree.lowering.expressions import Poly
from ckiree.lowering.gemm.walk import Grid, Work, fill_spare_rows, walk
from ckiree.lowering.specs import Gemm, Operand


@dataclass(frozen=True, kw_only=True)
class CpuThinGemm:
    """A task's outputs, and those of a register tile. Each sum of that is a vector along K."""

    rows: int
    columns: int
    register_rows: int
    register_columns: int
    tasks: int


def emit(gemm: Gemm, multiplier: Multiplier, schedule: CpuThinGemm, block: Block) -> None:
    grid = Grid(rows=schedule.rows, columns=schedule.columns, depth=1, blocks=schedule.tasks, band=1)

    def task(work: Work, _: None) -> None:
        rows = partial(loop, work.row, work.row_end, schedule.register_rows)
        column_end = minimum(work.column + schedule.columns, work.n)
        columns = partial(loop, work.column, column_end, schedule.register_columns)
        # The wide operand is read once, while the thin one stays in the cache.
        is_short = gemm.typical[1] < gemm.typical[2]
        for outer in (columns if is_short else rows)():
            for inner in (rows if is_short else columns)():
                row, column = (inner, outer) if is_short else (outer, inner)
                _write(
                    gemm, multiplier, schedule, work, row, column, _dots(gemm, multiplier, schedule, work, row, column)
                )

    fill_spare_rows(block, gemm, walk(block, gemm, grid, task), grid.blocks, 0, 1)


def _dots(gemm: Gemm, multiplier: Multiplier, schedule: CpuThinGemm, work: Work, row: Int, column: Int) -> Sums:
    """Rows and columns past the end repeat the last."""
    run, columns = multiplier.lanes * multiplier.per_word, range(schedule.register_columns)
    lines: dict[tuple[int, ...], tuple[Operand, dict[str, Int]]] = {}
    for i in range(schedule.register_rows):
        lines[(i,)] = gemm.a, {"m": minimum(row + i, work.row_end - 1)}
    for half, shift in enumerate(gemm.shifts):
        b = gemm.b.rewrite({"n": Poly.of("n") + shift})
        lines |= {(half, j): (b, {"n": minimum(column + j, work.n - 1)}) for j in columns}
    scopes = {key: work.scope.bind(**index).hoist(operand) for key, (operand, index) in lines.items()}
    terms = [(left + right, left, right) for left in lines if len(left) == 1 for right in lines if len(right) == 2]

    def add(k: Int, count: Int, sums: Sums) -> Sums:
        def read(key: tuple[int, ...]) -> Value:
            operand = lines[key][0]
            guards = [operand.guard] if operand.guard else []
            region = Region(
                scope=scopes[key], multiplier=multiplier, origin={"k": k}, extents={"k": count}, conditions=guards
            )
            return region.words(operand.value, {"k": 0}, "k", "k")

        return multiplier.add_products(sums, terms, read, read)

    whole, zeros = work.k - work.k % run, {place: multiplier.zeros() for place, _, _ in terms}
    sums = fold(0, whole, zeros, run)(lambda k, sums: add(k, run, sums))
    if gemm.k.multiple() % run == 0:
        return sums
    return fold(whole, work.k, sums, run)(lambda k, sums: add(k, work.k - k, sums))


def _write(
    gemm: Gemm, multiplier: Multiplier, schedule: CpuThinGemm, work: Work, row: Int, column: Int, sums: Sums
) -> None:
    count, halves = schedule.register_columns, range(len(gemm.shifts))
    extents = {"n": minimum(work.n - column, count)}
    region = Region(scope=work.scope, multiplier=multiplier, origin={"m": row, "n": column}, extents=extents)
    for i in range(schedule.register_rows):
        with when(row + i < work.row_end):
            totals = [simd.sums_of([sums[i, half, j] for j in range(count)]) for half in halves]
            region.lanes({"m": i}, "n", multiplier.lanes).write(gemm.output, totals)

"""A thin GEMM on the CPU, as dot products of operands that stay in place. Packing would cost more than multiplying."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ckiree.dialects import simd
from ckiree.dialects.control import fold, when
from ckiree.dialects.values import Int, Value, minimum
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.tile_walk import Grid, Work, fill_spare_rows, walk
from ckiree.lowering.schedules.cpu.moves import Region, nested
from ckiree.lowering.schedules.cpu.products import Multiplier, Sums
from ckiree.lowering.spec.specs import Gemm, Operand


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
        extents = {"m": work.row_end - work.row, "n": minimum(work.n - work.column, schedule.columns)}
        # The long side is outermost, so that it is read once while the short one stays in the cache.
        order = "nm" if gemm.typical[1] < gemm.typical[2] else "mn"
        steps = {"m": schedule.register_rows, "n": schedule.register_columns}
        for at in nested({name: extents[name] for name in order}, steps):
            tile = _Tile(gemm, multiplier, schedule, work, work.row + at["m"], work.column + at["n"])
            tile.write(tile.multiply())

    fill_spare_rows(block, gemm, walk(block, gemm, grid, task).end, grid.blocks, 0, 1)


@dataclass(frozen=True)
class _Tile:
    gemm: Gemm
    multiplier: Multiplier
    schedule: CpuThinGemm
    work: Work
    row: Int
    column: Int

    def multiply(self) -> Sums:
        """The vectors of sums by row, part, and column. Rows and columns past the end repeat the last."""
        gemm, multiplier, work, schedule = self.gemm, self.multiplier, self.work, self.schedule
        rows = [self._line(gemm.a, m=minimum(self.row + i, work.row_end - 1)) for i in range(schedule.register_rows)]
        columns = {
            (part, j): self._line(gemm.b_of_part.rewrite({"part": part}), n=minimum(self.column + j, work.n - 1))
            for part in range(gemm.parts)
            for j in range(schedule.register_columns)
        }
        terms = [((i, *column), i, column) for i in range(len(rows)) for column in columns]

        def add(k: Int, count: Int, sums: Sums) -> Sums:
            return multiplier.add_products(sums, terms, lambda i: rows[i](k, count), lambda j: columns[j](k, count))

        run, zeros = multiplier.lanes * multiplier.per_word, {place: multiplier.zeros() for place, _, _ in terms}
        whole = work.k - work.k % run
        sums = fold(0, whole, zeros, run)(lambda k, sums: add(k, run, sums))
        if gemm.k.multiple() % run == 0:
            return sums
        return fold(whole, work.k, sums, run)(lambda k, sums: add(k, work.k - k, sums))

    def _line(self, operand: Operand, **index: Int) -> Callable[[Int, Int], Value]:
        """Reads `count` elements of one row or column from a depth, as a vector of words."""
        scope, guards = self.work.scope.bind(**index).hoist(operand), [operand.guard] if operand.guard else []
        region = partial(Region, scope=scope, multiplier=self.multiplier, conditions=guards)
        return lambda k, count: region(origin={"k": k}, extents={"k": count}).words(operand.value, {"k": 0}, "k", "k")

    def write(self, sums: Sums) -> None:
        work, count, parts = self.work, self.schedule.register_columns, range(self.gemm.parts)
        origin, extents = {"m": self.row, "n": self.column}, {"n": minimum(work.n - self.column, count)}
        region = Region(scope=work.scope, multiplier=self.multiplier, origin=origin, extents=extents)
        for i in range(self.schedule.register_rows):
            with when(self.row + i < work.row_end):
                totals = [simd.sums_of([sums[i, part, j] for j in range(count)]) for part in parts]
                region.lanes({"m": i}, "n", self.multiplier.lanes).write(self.gemm.epilogue.stores, totals)

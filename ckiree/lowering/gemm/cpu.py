"""GEMM on the CPU: each task packs panels of its operands, then sweeps them with a register tile of vector FMAs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from ckiree.dialects.control import fold, loop
from ckiree.dialects.convert import convert
from ckiree.dialects.memory import Pointer
from ckiree.dialects.tile import Tile
from ckiree.dialects.values import Int, Value, ceil_div, constant, fma, minimum, pack, round_up, select
from ckiree.errors import TileError
from ckiree.lowering.block import Block
from ckiree.lowering.gemm.results import Results, finish_splits, split_choices
from ckiree.lowering.gemm.sides import Side, sides_of
from ckiree.lowering.gemm.walk import Grid, Work, fill_spare_rows, walk
from ckiree.lowering.plan import Dispatch, Plan
from ckiree.lowering.specs import Gemm
from ckiree.lowering.targets import Target

_REGISTER_ROWS = 6
_TASKS_WORTH_SPLITTING = 8
_LINE_BYTES = 64


@dataclass(frozen=True, kw_only=True)
class CpuGemm:
    rows: int
    columns: int
    depth: int
    register_columns: int
    splits: int = 1

    def panels(self, element_bytes: int) -> tuple[int, int, int]:
        """The elements of the packed a, the packed b and the sums. Odd pitches keep rows out of one cache set."""
        line = _LINE_BYTES // element_bytes
        rows, columns = round_up(self.rows, _REGISTER_ROWS), round_up(self.columns, self.register_columns)
        return round_up((rows + line) * (self.depth + line), line), columns * self.depth, rows * columns


def candidates(gemm: Gemm, target: Target) -> Iterator[Plan]:
    groups, m, n, k = gemm.typical
    tile, halves, element_bytes = gemm.options.tile or Tile(), len(gemm.shifts), gemm.sum_type.bytes
    vector = target.vector_bytes // element_bytes
    widest = vector * (4 if target.vector_bytes == 64 else 2)  # AVX-512 has twice the registers.
    schedule = CpuGemm(
        rows=tile.m_per_block or 192,
        columns=tile.n_per_block or 128,
        depth=tile.k_step or 256,
        register_columns=min(widest, round_up(max(n * halves, 1), vector)),
    )
    scratch_bytes = sum(schedule.panels(element_bytes)) * element_bytes + _LINE_BYTES
    shape = f"a {schedule.rows}x{schedule.columns}x{schedule.depth} tile of {gemm.sum_type}"
    if scratch_bytes > target.shared_bytes:
        raise TileError(f"{shape} needs {scratch_bytes} bytes of scratch; cpu has {target.shared_bytes}")
    if schedule.columns % halves:
        raise TileError(f"{shape} must have an even width, to hold both halves of swiglu")
    tiles = max(1, groups * ceil_div(m, schedule.rows) * ceil_div(n * halves, schedule.columns))
    splits = max(split_choices(gemm, tiles, k // (8 * schedule.depth), _TASKS_WORTH_SPLITTING))
    schedule = replace(schedule, splits=splits)
    dispatch = Dispatch(
        name="gemm",
        body=partial(_kernel, gemm, schedule),
        blocks=target.processors,
        shared_bytes=scratch_bytes - _LINE_BYTES,
        shared_alignment=_LINE_BYTES,
    )
    kept = {name: getattr(tile, name) for name in ("m_per_block", "n_per_block", "k_per_block", "k0_per_block")}
    notes = dict.fromkeys(tile.given(), "a CPU task has one thread and no matrix unit") | kept
    yield finish_splits(Plan(schedules=(schedule,), dispatches=(dispatch,), tile=notes), gemm, splits, target)


def _kernel(gemm: Gemm, schedule: CpuGemm, block: Block) -> None:
    dtype, halves, width = gemm.sum_type, len(gemm.shifts), schedule.register_columns
    a_size, b_size, _ = schedule.panels(dtype.bytes)
    a_panel = block.shared.cast(dtype)
    b_panel, sums = a_panel + a_size, a_panel + (a_size + b_size)
    grid = Grid(
        rows=schedule.rows,
        columns=schedule.columns // halves,
        depth=schedule.depth,
        splits=schedule.splits,
        blocks=block.target.processors,
    )
    # A vector must not cross the end of a tile, nor a strip of b.
    run = _largest_power_of_two(grid.columns, width)
    a, b = (_limited(side, grid, run) for side in sides_of(gemm, block.target.vector_bytes // 2))
    results = Results.of(gemm, schedule.splits, _largest_power_of_two(run, grid.rows))
    line, sums_pitch = _LINE_BYTES // dtype.bytes, round_up(schedule.columns, width)

    def a_place(row: Int, k: Int) -> Pointer:
        return a_panel + (
            row * (grid.depth + line) + k if a.k_major else k * (round_up(grid.rows, _REGISTER_ROWS) + line) + row
        )

    def b_place(column: Int, k: Int) -> Pointer:
        return b_panel + ((column // width * grid.depth + k) * width + column % width)

    def pack_panel(work: Work, side: Side, count: Int, k_start: Int, depth: Int) -> None:
        def copy(index: Int, k: Int) -> None:
            scope, exists = side.at(work, index, run)
            scope = scope.bind(k=k_start + k)
            valid = exists & scope.holds(side.operand.guard)
            value = scope.evaluate(side.operand.value, along=side.along, lanes=side.lanes, where=valid)
            value = select(valid, convert(value, dtype), constant(0, dtype, side.lanes))
            if side is b and b.k_major:
                for lane, element in enumerate(value.elements()):
                    (b_place(index, k) + lane * width).store(element)
            else:
                (a_place if side is a else b_place)(index, k).store(value, aligned=1)

        if side.k_major:
            for index in loop(0, count):
                for k in loop(0, depth, side.lanes):
                    copy(index, k)
        else:
            for k in loop(0, depth):
                for index in loop(0, count, side.lanes):
                    copy(index, k)

    def multiply(row: Value, column: Value, depth: Int) -> None:
        places = [sums + ((row + i) * sums_pitch + column) for i in range(_REGISTER_ROWS)]
        strip = b_place(column, 0)

        @fold(0, depth, [constant(0, dtype, width)] * _REGISTER_ROWS)
        def totals(k: Value, totals: list[Value]) -> list[Value]:
            right = (strip + k * width).load(width)
            return [fma(a_place(row + i, k).load(), right, total) for i, total in enumerate(totals)]

        for place, total in zip(places, totals):
            place.store(place.load(width) + total)

    def write(work: Work, row: Value, column: Value) -> None:
        place = sums + (row * sums_pitch + column // run * (run * halves) + column % run)
        stride = 1 if results.along == "n" else sums_pitch
        values = [
            pack([(place + (half * run + i * stride)).load() for i in range(results.lanes)]) for half in range(halves)
        ]
        results.store(work.scope.bind(m=work.row + row, n=work.column + column), values)

    def tile(work: Work, _: None) -> None:
        rows, outputs = work.row_end - work.row, minimum(work.n - work.column, grid.columns)
        columns = round_up(outputs, run if halves > 1 else 1) * halves
        for row in loop(0, round_up(rows, _REGISTER_ROWS)):
            for column in loop(0, columns, width):
                (sums + (row * sums_pitch + column)).store(constant(0, dtype, width))
        for step in loop(0, work.steps):
            k_start = work.k_start + step * grid.depth
            depth = minimum(work.k - k_start, grid.depth)
            pack_panel(work, a, rows, k_start, depth)
            pack_panel(work, b, columns, k_start, depth)
            for column in loop(0, columns, width):
                for row in loop(0, rows, _REGISTER_ROWS):
                    multiply(row, column, depth)
        for row in loop(0, rows, results.lanes if results.along == "m" else 1):
            for column in loop(0, outputs, results.lanes if results.along == "n" else 1):
                write(work, row, column)

    fill_spare_rows(block, gemm, walk(block, gemm, grid, tile), grid.blocks, 0, 1)


def _largest_power_of_two(*sizes: int) -> int:
    """The largest that divides all the sizes."""
    return min(size & -size for size in sizes)


def _limited(side: Side, grid: Grid, run: int) -> Side:
    extent = {"k": grid.depth, "m": grid.rows, "n": run}[side.along]
    return replace(side, lanes=_largest_power_of_two(side.lanes, extent))

"""Deals the output tiles of all groups to the blocks in turn. Sizes and offsets are read on the device."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ckiree.dialects.control import fold, loop
from ckiree.dialects.dtypes import I32, I64
from ckiree.dialects.memory import VECTOR_BYTES
from ckiree.dialects.values import Int, Value, ceil_div, maximum, minimum, select, unravel, value_of
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.epilogue.stores import store_sums
from ckiree.lowering.kernel.scope import Scope
from ckiree.lowering.spec.expressions import Extent, Load
from ckiree.lowering.spec.sizes import extent
from ckiree.lowering.spec.specs import Gemm
from ckiree.lowering.spec.strides import vector_width


@dataclass(frozen=True, kw_only=True)
class Grid:
    """A tile's output rows and columns, the depth of one step, and how many blocks share the work."""

    rows: int
    columns: int
    depth: int
    splits: int = 1
    blocks: Extent
    band: int = 8  # Row tiles that are walked side by side, so that blocks share their operands in L2.
    numbered: bool = False  # Whether to bind "first", the number of output elements in the groups before.
    row_unit: int = 0  # If given, a group's rows are spread evenly over its tiles, in units of this.
    tail: Extent = 0  # If given, the last split has only so many steps, and the blocks without another split share it.


@dataclass(frozen=True, kw_only=True)
class Work:
    """`steps` steps of one tile, from depth `k_start`. The scope binds the group, and "split"."""

    scope: Scope
    m: Int
    n: Int
    k: Int
    row: Int
    row_end: Int
    column: Int
    k_start: Int
    steps: Int


class Walked(NamedTuple):
    end: Int  # Of the last ragged group.
    state: Any


def sizes_vary(gemm: Gemm) -> bool:
    return gemm.ragged is not None or any("g" in size.names for size in (gemm.m, gemm.n))


def most_tiles(gemm: Gemm, rows: int, columns: int) -> Extent | None:
    """The number of tiles, if the host knows it."""
    if not all(size.is_size for size in (gemm.groups, gemm.m, gemm.n)):
        return None
    return extent(gemm.groups * ceil_div(gemm.m, rows) * ceil_div(gemm.n, columns))


def walk(block: Block, gemm: Gemm, grid: Grid, body: Callable[[Work, Any], Any], state: Any = ()) -> Walked:
    """Runs `state = body(work, state)` on this block's tiles.

    Every lane of a warp must take part: each looks at one group, and a scan finds the owner of each tile.
    """
    groups, lanes = block.scope.size(gemm.groups), block.target.lanes

    def tiles_of(scope: Scope) -> Int:
        m, n = (maximum(scope.size(size), 0) for size in (gemm.m, gemm.n))
        return ceil_div(m, grid.rows) * ceil_div(n, grid.columns) * grid.splits

    def visit(scope: Scope, tile: Int, state: Any) -> Any:
        scope = scope.hoist(gemm.m, gemm.n, gemm.k, gemm.a, gemm.b, gemm.epilogue, gemm.column)
        result = body(_locate(scope, gemm, grid, tile), state)
        return () if result is None else result

    if not sizes_vary(gemm):
        tiles = tiles_of(block.scope)
        area = value_of(block.scope.size(gemm.m), I64) * block.scope.size(gemm.n)
        long_tiles = tiles - tiles // grid.splits
        stride = select(block.index < long_tiles, tiles, grid.blocks - long_tiles) if grid.tail else grid.blocks

        @fold(block.index, groups * tiles, state, stride)
        def last(tile: Value, state: Any) -> Any:
            g, within = unravel(tile, (groups, maximum(tiles, 1)))
            return visit(block.scope.bind(g=g, first=area * g), within, state)

        return Walked(0, last)

    @fold(0, groups, (block.index, 0, value_of(0, I64), state), lanes)
    def position(first_group: Value, position: Any) -> Any:
        next_tile, last_end, elements, state = position
        exists = first_group + block.lane < groups
        names = {"g": select(exists, first_group + block.lane, 0)}
        if gemm.ragged:
            names["start"], end = _clamped_range(block, gemm, block.scope.bind(**names), exists, last_end)
            names["count"], last_end = end - names["start"], block.from_lane(end, lanes - 1)
        mine = block.scope.bind(**names)
        # The whole of a table's row is read at once. To read the rest for the owner alone would be a second miss.
        entries = {entry: mine.evaluate(entry) for entry in _table_entries(gemm)}
        mine = replace(mine, hoisted=entries)
        tiles = value_of(select(exists, tiles_of(mine), 0))
        tiles_end = block.scan(tiles)
        if grid.numbered or grid.splits > 1:
            area = select(exists, value_of(mine.size(gemm.m), I64) * mine.size(gemm.n), value_of(0, I64))
            names["first"] = elements + block.scan(area) - area
            elements = block.from_lane(names["first"] + area, lanes - 1)
        total = block.from_lane(tiles_end, lanes - 1)

        @fold(next_tile, total, (next_tile, state), grid.blocks)
        def after(tile: Value, carried: Any) -> Any:
            owner = _first_lane_above(block, tiles_end, tile)
            scope = block.scope.bind(**{name: block.from_lane(value, owner) for name, value in names.items()})
            scope = replace(scope, hoisted={entry: block.from_lane(value, owner) for entry, value in entries.items()})
            return tile + grid.blocks, visit(scope, tile - block.from_lane(tiles_end - tiles, owner), carried[1])

        return after[0] - total, last_end, elements, after[1]

    return Walked(position[1], position[3])


def _table_entries(gemm: Gemm) -> list[Load]:
    places = (each.place for each in gemm.epilogue.stores)
    loads = (load for user in (gemm.m, gemm.n, gemm.k, gemm.a, gemm.b, *places) for load in user.find(Load))
    return list(dict.fromkeys(load for load in loads if load.names == {"g"}))


def _clamped_range(block: Block, gemm: Gemm, scope: Scope, exists: Value, last_end: Value) -> tuple[Value, Value]:
    """This lane's group's range. Whatever the offsets hold, ranges follow one another within the limit."""
    assert gemm.ragged
    given = select(exists, scope.evaluate(gemm.ragged.end), 0)
    end = minimum(maximum(given, last_end), scope.size(gemm.ragged.limit)).resize(I32)
    end = block.scan(end, maximum=True)
    return select(block.lane > 0, block.from_lane(end, block.lane - 1 & block.target.lanes - 1), last_end), end


def _first_lane_above(block: Block, ascending: Value, value: Value) -> Int:
    lane, distance = 0, block.target.lanes // 2
    while distance:
        lane = lane + select(block.from_lane(ascending, lane + (distance - 1)) <= value, distance, 0)
        distance //= 2
    return lane


def _locate(scope: Scope, gemm: Gemm, grid: Grid, tile: Int) -> Work:
    m, n, k = (scope.size(size) for size in (gemm.m, gemm.n, gemm.k))
    row_tiles, column_tiles = (maximum(ceil_div(size, step), 1) for size, step in ((m, grid.rows), (n, grid.columns)))
    split, tile = unravel(tile, (grid.splits, row_tiles * column_tiles)) if grid.splits > 1 else (0, tile)
    band, within = unravel(tile, (0, column_tiles * grid.band))
    band_tiles = minimum(row_tiles - band * grid.band, grid.band)
    column_tile, row_tile = unravel(within, (0, band_tiles))
    if gemm.m.name == "count" and grid.row_unit:
        # Else some blocks get every group's short tile, run ahead, and stop sharing b with the others in L2.
        row_tile = (row_tile + scope.names["g"]) % band_tiles
    row_tile += band * grid.band
    row, rows = row_tile * grid.rows, grid.rows
    if grid.row_unit:
        first_unit, units = share(ceil_div(m, grid.row_unit), row_tiles, row_tile)
        row, rows = first_unit * grid.row_unit, units * grid.row_unit
    first_step, steps = share(ceil_div(maximum(k, 0), grid.depth) - grid.tail, grid.splits - bool(grid.tail), split)
    if grid.tail:
        steps = select(split < grid.splits - 1, steps, grid.tail)
    return Work(
        scope=scope.bind(split=split),
        m=m,
        n=n,
        k=k,
        row=row,
        row_end=minimum(row + rows, m),
        column=column_tile * grid.columns,
        k_start=first_step * grid.depth,
        steps=steps,
    )


def share(total: Int, parts: Int, part: Int) -> tuple[Int, Int]:
    """The start and length of one of `parts` nearly equal runs."""
    each, extra = total // parts, total % parts
    return each * part + minimum(part, extra), each + select(part < extra, 1, 0)


def fill_spare_rows(block: Block, gemm: Gemm, start: Int, blocks: Int, thread: Int, threads: int) -> None:
    """Writes the rows after the last ragged group."""
    if not gemm.ragged or not (spare := gemm.ragged.spare):
        return
    scope = block.scope.bind(start=start)
    lanes = vector_width(spare[0].place.offset, "n", gemm.n, VECTOR_BYTES // spare[0].place.dtype.bytes)
    for row in loop(block.index, scope.size(gemm.ragged.limit) - start, blocks):
        for column in loop(thread * lanes, scope.size(gemm.n), threads * lanes):
            store_sums(scope.bind(m=row, n=column), spare, "n", (), lanes)

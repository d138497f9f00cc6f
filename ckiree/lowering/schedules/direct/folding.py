"""Shortens a table of threads' parts in shared memory, where few threads would each add up a long column."""

from collections.abc import Callable

from ckiree.dialects.control import when
from ckiree.dialects.memory import Pointer
from ckiree.dialects.values import Value
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.combining import pairwise_tree
from ckiree.lowering.schedules.direct.schedule import Division

_LEAST_TILES, _ROWS = 64, 16


def folded_rows(
    work: Division, block: Block, table: Pointer, width: int, combine: Callable[[Value, Value], Value]
) -> int:
    """The table has a row for each tile. Gives the number of rows that are left. All threads call this."""
    tiles = work.tiles_per_block
    if tiles < _LEAST_TILES or tiles % _ROWS or _ROWS * width > work.schedule.threads:
        return tiles
    with when(block.thread < _ROWS * width):
        own = table + block.thread
        own.store(pairwise_tree(combine, [(own + row * width).load() for row in range(0, tiles, _ROWS)]))
    block.sync()
    return _ROWS

"""Stores a warpgroup's sums for an epilogue that reads other matrices, as the gradient of an activation does.

The sums are regrouped before it, so that each thread loads and stores whole vectors, and computes all results at once.
"""

from collections.abc import Iterator

from ckiree.dialects import nvvm
from ckiree.dialects.control import fold, when
from ckiree.dialects.memory import VECTOR_BYTES, Pointer
from ckiree.dialects.values import Bool, Int, Value, minimum, pack, select, unravel, within
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.epilogue.fragments import Destination, Fragment, Team
from ckiree.lowering.kernel.epilogue.stores import store_sums
from ckiree.lowering.kernel.fetching import Fetch, Raw
from ckiree.lowering.kernel.scope import Scope
from ckiree.lowering.spec.epilogues import Epilogue
from ckiree.lowering.spec.expressions import Load, Poly

_LANES, _CHUNK_COLUMNS, _CHUNK_ROWS, _ROW_BYTES = 8, 64, 8, 256


def fetch_of(epilogue: Epilogue, along: str) -> Fetch:
    return Fetch(tuple(each.value for each in epilogue.stores), along, _LANES)


def matrices_read(epilogue: Epilogue, row: str, along: str) -> list[Load]:
    return [load for load in fetch_of(epilogue, along).loads if {row, along} <= load.names]


def suits(epilogue: Epilogue, row: str, along: str, multiple: Poly, columns: int) -> bool:
    """For a tile of one part, with sums of 32 bits."""
    is_whole = multiple.multiple() % _LANES == 0 and columns % _CHUNK_COLUMNS == 0
    return is_whole and bool(matrices_read(epilogue, row, along))


def store(block: Block, epilogue: Epilogue, sums: Fragment, destination: Destination, team: Team) -> None:
    """A warp takes a chunk at a time, four rows to an instruction, and loads for the next meanwhile.

    The loop is not unrolled, since ptxas would then move the loads as it likes.
    """
    lane, along, fetch = block.lane, destination.along, fetch_of(epilogue, destination.along)
    staging = team.memory + sums.rows.warp * (_CHUNK_ROWS * _ROW_BYTES)
    grid = len(sums.sums), sums.columns.count // _CHUNK_COLUMNS
    chunks = grid[0] * grid[1]

    def place(row: Int, column: Int) -> Pointer:
        """Neither the pairs that go in nor the fours that come out share a bank."""
        unit = column // 4 ^ (row % 4 * 2 + column // 32)
        return (staging + (row * _ROW_BYTES + unit * VECTOR_BYTES)).cast(sums.sums[0][0].dtype) + column % 4

    def vectors(chunk: Int) -> Iterator[tuple[Scope, Bool]]:
        down, across = unravel(chunk, grid)
        for row in (0, 4):
            scope, exists, first = destination.locate((sums.rows.warp * grid[0] + down) * _CHUNK_ROWS + lane // 8 + row)
            inside = within(column := first + across * _CHUNK_COLUMNS + lane % 8 * _LANES, destination.end)
            yield scope.bind(**{along: select(inside, column, 0)}), exists & inside

    def regrouped(chunk: Value) -> list[Value]:
        for number in range(chunks):
            down, across = divmod(number, grid[1])
            with when(chunk.eq(number)):
                for column in range(0, _CHUNK_COLUMNS, 8):
                    pair = sums.sums[down][(across * _CHUNK_COLUMNS + column) // 4 :][:2]
                    place(lane // 4, lane % 4 * 2 + column).store(pack(pair))
        nvvm.sync_warp()
        found = [pack([place(lane // 8 + row, lane % 8 * _LANES + at).load(4) for at in (0, 4)]) for row in (0, 4)]
        nvvm.sync_warp()
        return found

    @fold(0, chunks, [fetch.start(scope) for scope, _ in vectors(0)])
    def _(chunk: Value, loaded: list[Raw]) -> list[Raw]:
        following = [fetch.start(scope) for scope, _ in vectors(minimum(chunk + 1, chunks - 1))]
        for (scope, exists), raw, vector in zip(vectors(chunk), loaded, regrouped(chunk)):
            with when(exists):
                store_sums(fetch.finish(scope, raw), epilogue.stores, along, [vector])
        return following

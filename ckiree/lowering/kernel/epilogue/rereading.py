"""Stores a warpgroup's sums for an epilogue that reads other matrices, as the gradient of an activation does.

The sums are regrouped before it, so that each thread loads and stores whole vectors, and computes all results at once.
"""

from collections.abc import Sequence

from ckiree.dialects import nvvm, wgmma
from ckiree.dialects.control import when
from ckiree.dialects.memory import VECTOR_BYTES, Pointer
from ckiree.dialects.values import Bool, Int, Value, pack, select, within
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.epilogue.fragments import Destination, Fragment, Team
from ckiree.lowering.kernel.epilogue.stores import store_sums
from ckiree.lowering.kernel.fetching import Fetch, Raw
from ckiree.lowering.kernel.scope import Scope
from ckiree.lowering.spec.epilogues import Epilogue
from ckiree.lowering.spec.expressions import Load, Poly

_LANES, _CHUNK_COLUMNS, _WARP_ROWS, _ROW_BYTES = 8, 32, 16, 128
_REGISTERS_IN_FLIGHT = 32


def fetch_of(epilogue: Epilogue, along: str) -> Fetch:
    return Fetch(tuple(each.value for each in epilogue.stores), along, _LANES)


def matrices_read(epilogue: Epilogue, row: str, along: str) -> list[Load]:
    return [load for load in fetch_of(epilogue, along).loads if {row, along} <= load.names]


def suits(epilogue: Epilogue, row: str, along: str, multiple: Poly, columns: int) -> bool:
    """For a tile of one part, with sums of 32 bits."""
    is_whole = multiple.multiple() % _LANES == 0 and columns % _CHUNK_COLUMNS == 0
    return is_whole and bool(matrices_read(epilogue, row, along))


def store(block: Block, epilogue: Epilogue, sums: Fragment, destination: Destination, team: Team) -> None:
    lane, along, fetch = block.lane, destination.along, fetch_of(epilogue, destination.along)
    staging = team.memory + sums.rows.warp * (_WARP_ROWS * _ROW_BYTES)
    rows = [destination.locate(sums.rows.first + offset) for offset in sums.rows.offsets]
    chunks = range(sums.columns.count // _CHUNK_COLUMNS)

    def place(number: int, column: Int) -> Pointer:
        offset = (lane // 4 + 8 * number) * _ROW_BYTES + column * (_ROW_BYTES // _CHUNK_COLUMNS)
        return (staging + wgmma.swizzle(offset, _ROW_BYTES)).cast(sums.sums[0][0].dtype)

    def vectors(chunk: int) -> list[tuple[Scope, Bool]]:
        column = rows[0].first + lane % 4 * _LANES + chunk * _CHUNK_COLUMNS
        inside = within(column, destination.end)
        return [(row.scope.bind(**{along: select(inside, column, 0)}), row.exists & inside) for row in rows]

    def regrouped(chunk: int) -> Sequence[Value]:
        for number, held in enumerate(sums.sums):
            for pair in range(0, _LANES, 2):
                place(number, lane % 4 * 2 + 4 * pair).store(pack(held[chunk * _LANES + pair :][:2]))
        nvvm.sync_warp()
        quad = VECTOR_BYTES // 4
        found = [pack([place(number, lane % 4 * _LANES + at).load(quad) for at in (0, quad)]) for number in range(2)]
        nvvm.sync_warp()
        return found

    distance, fetched = max(1, _REGISTERS_IN_FLIGHT // (len(rows) * fetch.registers)), dict[int, list[Raw]]()
    for chunk in chunks:
        for later in chunks[len(fetched) : chunk + distance + 1]:
            fetched[later] = [fetch.start(scope) for scope, _ in vectors(later)]
        for (scope, exists), raw, vector in zip(vectors(chunk), fetched[chunk], regrouped(chunk)):
            with when(exists):
                store_sums(fetch.finish(scope, raw), epilogue.stores, along, [vector])

"""Stores a warpgroup's 64 rows of sums with no barrier: in pairs from the registers, or regrouped by each warp."""

from collections.abc import Sequence
from functools import partial

from ckiree.dialects import nvvm, wgmma
from ckiree.dialects.control import when
from ckiree.dialects.dtypes import I32
from ckiree.dialects.memory import VECTOR_BYTES, Pointer
from ckiree.dialects.values import Value, pack, select, within
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.epilogue import finish
from ckiree.lowering.kernel.epilogue.fragments import Destination, Fragment, Team
from ckiree.lowering.kernel.epilogue.regrouped import (
    CHUNK_COLUMNS,
    ROW_BYTES,
    VECTOR,
    WARP_ROWS,
    finish_regrouped,
    stage,
    staged_at,
    suits,
)
from ckiree.lowering.kernel.epilogue.stores import store_sums
from ckiree.lowering.spec.epilogues import Epilogue, Store
from ckiree.lowering.spec.expressions import Poly
from ckiree.lowering.spec.strides import vector_width
from ckiree.lowering.targets import Target

_FIRST_BARRIER = 2  # The block and the ring have those before.
STAGING_BYTES = wgmma.ROWS * ROW_BYTES  # For each consumer.

Parts = list[Sequence[Sequence[Value]]]  # The sums of each part, by row and column.


def finish_strip(block: Block, epilogue: Epilogue, sums: Fragment, destination: Destination, staging: Pointer) -> None:
    """The parts lie side by side. `staging` is that of all consumers, who on AMD must all make this call."""
    threads = sums.rows.warps * block.target.lanes
    warpgroup = block.thread // threads
    team = Team(
        thread=block.thread % threads,
        threads=threads,
        memory=staging + warpgroup * STAGING_BYTES,
        memory_bytes=STAGING_BYTES,
        sync=partial(sync_warpgroup, block) if block.target.is_cuda else block.sync,
    )
    if block.target.is_cuda and destination.parts == 1 and suits(epilogue, destination.along, destination.multiple):
        return finish_regrouped(block, epilogue, sums, destination, team)
    finish(block, epilogue, sums, destination, team, _store)


def sync_warpgroup(block: Block) -> None:
    nvvm.sync_threads(block.thread // wgmma.THREADS + _FIRST_BARRIER, wgmma.THREADS)


def staging_bytes(epilogue: Epilogue, target: Target) -> int:
    """For each consumer. A lane of AMD's holds runs that it can store as they are."""
    return STAGING_BYTES * bool(target.is_cuda or epilogue.totals)


def store_lanes(store: Store, along: str, multiple: int | Poly) -> int:
    return vector_width(store.place.offset, along, multiple, VECTOR)


def is_staged(store: Store, along: str, multiple: int | Poly) -> bool:
    """A thread holds pairs of columns. Only 16-bit pairs are too narrow to store as they are, and can be regrouped."""
    return store.place.dtype.bits == 16 and store_lanes(store, along, multiple) == VECTOR


def _store(block: Block, epilogue: Epilogue, sums: Fragment, destination: Destination, team: Team) -> None:
    """The first store comes last, since it alone may overwrite what the others read."""
    width = len(sums.columns.offsets) // destination.parts
    parts: Parts = [[row[part * width :][:width] for row in sums.sums] for part in range(destination.parts)]
    for store in reversed(epilogue.stores):
        if block.target.is_cuda and is_staged(store, destination.along, destination.multiple):
            staging = team.memory + sums.rows.warp * (WARP_ROWS * ROW_BYTES)
            _store_vectors(block, store, sums, parts, destination, staging)
        else:
            _store_pairs(block, store, sums, parts, destination)


def _store_pairs(block: Block, store: Store, sums: Fragment, parts: Parts, destination: Destination) -> None:
    """If it can, a thread first trades pairs with its neighbour, to store four columns."""
    count, widest = len(parts[0][0]), store_lanes(store, destination.along, destination.multiple)
    widest = min(widest, VECTOR_BYTES // store.place.dtype.bytes)
    trades, is_odd = sums.run == 2 and widest >= 4 and count % 4 == 0, (block.lane & 1).eq(1)
    lanes = 4 if trades else min(widest, sums.run)

    def run(held: Sequence[Value], first: int) -> Value:
        if not trades:
            return pack(held[first : first + lanes])
        left, right = pack(held[first : first + 2]), pack(held[first + 2 : first + 4])
        traded = block.from_opposite_lane(select(is_odd, left, right), 1)
        return pack([select(is_odd, traded, left), select(is_odd, right, traded)])

    for number, offset in enumerate(sums.rows.offsets):
        row = destination.locate(sums.rows.first + offset)
        for first in range(0, count, lanes):
            column = row.first + (sums.columns.first + sums.columns.offsets[first])
            column += select(is_odd, 6, 0) if trades else 0
            values = [run(each[number], first) for each in parts]
            with when(row.exists & within(column, destination.end)):
                store_sums(row.scope.bind(**{destination.along: column}), [store], destination.along, values)


def _store_vectors(
    block: Block, store: Store, sums: Fragment, parts: Parts, destination: Destination, staging: Pointer
) -> None:
    """Each warp finishes 64 columns at a time, and regroups them in shared memory into whole cache lines."""
    count, lane, along, chunk_sums = len(parts[0][0]), block.lane, destination.along, CHUNK_COLUMNS // 4
    held = [destination.locate(sums.rows.first + offset) for offset in sums.rows.offsets]
    stored = [destination.locate(sums.rows.warp * WARP_ROWS + lane // 8 + row) for row in range(0, WARP_ROWS, 4)]

    def finished(number: int, first: int) -> Value:
        column = held[number].first + (sums.columns.first + sums.columns.offsets[first])
        scope = held[number].scope.bind(**{along: select(within(column, destination.end), column, 0)})
        pairs = [pack(each[number][first : first + 2]) for each in parts]
        return scope.evaluate(store.value, along=along, lanes=2, sums=pairs).bitcast(I32)

    for chunk in range(0, count, chunk_sums):
        end = min(chunk + chunk_sums, count)
        stage(block, staging, ((finished(0, pair), finished(1, pair)) for pair in range(chunk, end, 2)))
        rows = range(0, WARP_ROWS, 4)
        vectors = [staged_at(staging, lane // 8 + row, lane % 8).cast(store.place.dtype).load(VECTOR) for row in rows]
        has_sums = end - chunk == chunk_sums or lane % 8 < (end - chunk) // 2
        for row, vector in zip(stored, vectors):
            column = row.first + lane % 8 * VECTOR + 4 * chunk
            where = row.exists & has_sums & within(column, destination.end)
            row.scope.bind(**{along: column}).pointer(store.place).store(vector, where=where)
        nvvm.sync_warp()

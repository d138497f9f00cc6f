"""The reduction kernel for CUDA and ROCm."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ckiree.dialects import nvvm
from ckiree.dialects.control import loop, when
from ckiree.dialects.dtypes import DType
from ckiree.dialects.memory import VECTOR_BYTES, Pointer
from ckiree.dialects.values import Bool, Int, Value, ceil_div, minimum, round_up, value_of
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.combining import Combiner, Partial, pairwise_tree
from ckiree.lowering.kernel.epilogue import finish_vector
from ckiree.lowering.schedules.reduce.forms import SPLIT, Form, flattened
from ckiree.lowering.schedules.reduce.rows import walk
from ckiree.lowering.schedules.reduce.schedule import KEPT, REDUCED, REST_LOADS, GpuReduce, Pair
from ckiree.lowering.spec.sizes import divides
from ckiree.lowering.spec.strides import count, index_type


def shared_rows(schedule: GpuReduce) -> int:
    """Shared memory has a row of partials for each warp along the reduced axis, then for each block of a cluster."""
    if schedule.in_cluster:
        return schedule.warps[REDUCED] + schedule.splits
    return schedule.warps[REDUCED] if schedule.warps[REDUCED] > 1 else 0


def shared_bytes(dtypes: Sequence[DType], schedule: GpuReduce) -> int:
    entries = round_up(shared_rows(schedule) * schedule.block_tile(KEPT), VECTOR_BYTES)
    return entries * sum(dtype.bytes for dtype in dtypes)


class ReduceKernel:
    """One block. It has a tile of results, which its threads, then its warps, then its cluster combine."""

    def __init__(self, form: Form, schedule: GpuReduce, block: Block) -> None:
        self.form, self.schedule, self.block = form, schedule, block
        self.spec = flattened(form.bulk, m=form.bulk.kept)
        self.combiner, self.results = Combiner.of(form.bulk, form.dtypes, block.target), count(form.bulk.kept)
        self.tile = schedule.block_tile(KEPT)

        # The blocks of a cluster are neighbours. Otherwise neighbours read adjacent memory.
        tiles = ceil_div(self.results, self.tile)
        if schedule.in_cluster or schedule.contiguous == REDUCED:
            tile_index, self.split = block.index // schedule.splits, block.index % schedule.splits
        else:
            tile_index, self.split = block.index % tiles, block.index // tiles if schedule.splits != 1 else 0
        self.first_result = value_of(tile_index, index_type(self.results)) * self.tile
        self.scope, self.tables = block.scope.bind(**{SPLIT: self.split}), self._tables()

        self.lane, self.warp = self._place(block.lane, schedule.lanes), self._place(block.warp, schedule.warps)
        offsets = schedule.offsets(KEPT, schedule.repeats[KEPT], schedule.span(KEPT))
        self.columns = [self._in_block(KEPT) * schedule.thread_tile[KEPT] + offset for offset in offsets]

    def emit(self) -> None:
        schedule = self.schedule
        if schedule.in_cluster:
            nvvm.arrive_in_cluster()
        partials = [self._across_warp(partial) for partial in self._thread_partials()]
        leads = _is_zero(self.lane[REDUCED])
        if not shared_rows(schedule):
            for column, partial in zip(self.columns, partials):
                self._finish(column, partial, leads)
            return

        with when(leads):
            for column, partial in zip(self.columns, partials):
                self._put(self.tables, self.warp[REDUCED], column, partial)
        self.block.sync()
        if schedule.in_cluster:
            self._across_cluster()
        else:
            for column in self._each_column():
                self._finish(column, self._total(range(schedule.warps[REDUCED]), column))

    def _place(self, index: Value, sizes: Pair) -> tuple[Int, Int]:
        """The (kept, reduced) coordinates of a lane or a warp."""
        inner = self.schedule.contiguous
        near, far = index % sizes[inner], index // sizes[inner] if sizes[1 - inner] > 1 else 0
        return (near, far) if inner == KEPT else (far, near)

    def _thread_partials(self) -> list[Partial]:
        schedule, form = self.schedule, self.form
        results = [self.first_result + column for column in self.columns]
        if not divides(self.tile, self.results):  # Spare threads repeat the last result.
            results = [minimum(m, self.results - schedule.width(KEPT)) for m in results]
        place = self.split * schedule.threads_along(REDUCED) + self._in_block(REDUCED)
        partials = walk(form.bulk, form.dtypes, schedule, self.scope, results, place)
        if form.rest is None:
            return partials
        if schedule.contiguous == REDUCED:
            schedule = replace(schedule, vector=1, thread_tile=(schedule.thread_tile[KEPT], 1))
        rests = walk(form.rest, form.dtypes, replace(schedule, repeats=(1, REST_LOADS)), self.scope, results, place)
        return list(map(self.combiner.merge, partials, rests))

    def _in_block(self, axis: int) -> Int:
        return self.warp[axis] * self.schedule.lanes[axis] + self.lane[axis]

    def _across_warp(self, partial: Partial) -> Partial:
        lanes = self.schedule.lanes
        nearest = lanes[KEPT] if self.schedule.contiguous == KEPT else 1
        for bit in range(lanes[REDUCED].bit_length() - 1):
            other = tuple(self.block.from_opposite_lane(part, nearest << bit) for part in partial)
            partial = self.combiner.merge(partial, other)
        return partial

    def _across_cluster(self) -> None:
        """Every block writes its totals into the first block's shared memory."""
        warps = self.schedule.warps[REDUCED]
        nvvm.wait_for_cluster()  # A block's memory may be written only once it has started.
        remote = [nvvm.in_block(part, 0) for part in self.tables]
        for column in self._each_column():
            self._put(remote, warps + self.split, column, self._total(range(warps), column))
        nvvm.sync_cluster()
        with when(self.split.eq(0)):
            for column in self._each_column():
                self._finish(column, self._total(range(warps, warps + self.schedule.splits), column))

    def _tables(self) -> list[Pointer]:
        dtypes = self.form.dtypes
        return [
            (self.block.shared + shared_bytes(dtypes[:i], self.schedule)).cast(each) for i, each in enumerate(dtypes)
        ]

    def _put(self, tables: list[Pointer], row: Int, column: Int, partial: Partial) -> None:
        for table, part in zip(tables, partial):
            (table + (row * self.tile + column)).store(part)

    def _total(self, rows: range, column: Int) -> Partial:
        partials = [tuple((table + column + row * self.tile).load() for table in self.tables) for row in rows]
        return pairwise_tree(self.combiner.merge, partials)

    def _each_column(self) -> Iterator[Value]:
        if self.tile > self.schedule.threads:
            yield from loop(self.block.thread, self.tile, self.schedule.threads)
        else:
            with when(self.block.thread < self.tile):
                yield self.block.thread

    def _finish(self, column: Int, partial: Partial, where: Bool = True) -> None:
        m = self.first_result + column
        if not divides(self.tile, self.results):
            where = (m < self.results) & where
        with when(where):
            finish_vector(self.scope.bind(m=m), self.spec.epilogue, "m", self.combiner.sums(partial))


def _is_zero(index: Int) -> Bool:
    return index.eq(0) if isinstance(index, Value) else index == 0

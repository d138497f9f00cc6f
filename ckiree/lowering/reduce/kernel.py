"""The reduction kernel for CUDA and ROCm."""

from collections.abc import Iterator

from ckiree.dialects import nvvm
from ckiree.dialects.control import loop, when
from ckiree.dialects.memory import VECTOR_BYTES, Pointer
from ckiree.dialects.values import Bool, Int, Value, ceil_div, minimum, round_up, value_of
from ckiree.lowering.block import Block
from ckiree.lowering.reduce.forms import SPLIT, flattened
from ckiree.lowering.reduce.partials import Combiner, Partial, lanes_of, pairwise_tree, write
from ckiree.lowering.reduce.schedule import KEPT, REDUCED, GpuReduce
from ckiree.lowering.specs import Reduction
from ckiree.lowering.strides import count, index_type


def blocks(spec: Reduction, schedule: GpuReduce) -> int:
    return ceil_div(count(spec.kept), schedule.block_tile(KEPT)) * schedule.splits


def shared_rows(schedule: GpuReduce) -> int:
    """Shared memory has a row of partials for each warp along the reduced axis, then for each block of a cluster."""
    if schedule.in_cluster:
        return schedule.warps[REDUCED] + schedule.splits
    return schedule.warps[REDUCED] if schedule.warps[REDUCED] > 1 else 0


def shared_bytes(combiner: Combiner, schedule: GpuReduce) -> int:
    return round_up(shared_rows(schedule) * schedule.block_tile(KEPT), VECTOR_BYTES) * combiner.bytes


class Kernel:
    """One block. Its threads count through the kept names as `m`, and through the reduced ones as `r`."""

    def __init__(self, spec: Reduction, schedule: GpuReduce, block: Block) -> None:
        self.spec, self.combiner = flattened(spec, m=spec.kept, r=spec.reduced), Combiner.of(spec)
        self.schedule, self.block = schedule, block
        self.results, self.length = count(spec.kept), count(spec.reduced)
        self.tile = schedule.block_tile(KEPT)

        # The blocks of a cluster are neighbours. Otherwise neighbours read adjacent memory.
        tiles = ceil_div(self.results, self.tile)
        if schedule.in_cluster or schedule.contiguous == REDUCED:
            tile_index, self.split = block.index // schedule.splits, block.index % schedule.splits
        else:
            tile_index, self.split = block.index % tiles, block.index // tiles if schedule.splits > 1 else 0
        self.first_result = value_of(tile_index, index_type(self.results)) * self.tile
        self.scope, self.tables = block.scope.bind(**{SPLIT: self.split}), self._tables()

        self.lane, self.warp = self._place(block.lane, schedule.lanes), self._place(block.warp, schedule.warps)
        first = self._first_in_block(KEPT)
        self.columns = [first + offset for offset in self._offsets(KEPT, schedule.repeats[KEPT], schedule.span(KEPT))]

    def emit(self) -> None:
        schedule = self.schedule
        if schedule.in_cluster:
            nvvm.arrive_in_cluster()
        partials = [self._across_warp(partial) for partial in self._walk()]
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

    def _place(self, index: Value, sizes: tuple[int, int]) -> tuple[Int, Int]:
        inner = self.schedule.contiguous
        near, far = index % sizes[inner], index // sizes[inner] if sizes[1 - inner] > 1 else 0
        return (near, far) if inner == KEPT else (far, near)

    def _first_in_block(self, axis: int) -> Int:
        return (self.warp[axis] * self.schedule.lanes[axis] + self.lane[axis]) * self.schedule.thread_tile[axis]

    def _offsets(self, axis: int, patches: int, stride: int) -> list[int]:
        """Where a thread's loads start along an axis, from its first."""
        within = range(0, self.schedule.thread_tile[axis], self.schedule.width(axis))
        return [patch * stride + offset for patch in range(patches) for offset in within]

    def _walk(self) -> list[Partial]:
        """This thread's part of each of its results. Only loads that can pass the end of the axis are guarded."""
        schedule, combiner = self.schedule, self.combiner
        span, repeats, lanes = schedule.span(REDUCED), schedule.repeats[REDUCED], schedule.width(KEPT)
        stride, dtype = span * schedule.splits, index_type(self.length)
        first = value_of(self.split * span + self._first_in_block(REDUCED), dtype)
        results = [self.first_result + column for column in self.columns]
        if self.results % self.tile:  # Spare threads repeat the last result.
            results = [minimum(m, self.results - lanes) for m in results]

        def batch(start: Value, patches: int, safe: int) -> list[Partial]:
            places = [(start + offset, offset < safe) for offset in self._offsets(REDUCED, patches, stride)]
            guarded = [(r, is_safe or r < self.length) for r, is_safe in places]
            reads = [[self._read(m, r, where) for r, where in guarded] for m in results]
            return [pairwise_tree(combiner.follow, each) for each in reads]

        def whole_batch(step: Int) -> list[Partial]:
            return batch(first + step * (repeats * stride), repeats, repeats * stride)

        steps, rest = divmod(self.length, repeats * stride)
        parts = []
        if steps > 1:
            parts.append(combiner.accumulate(0, value_of(steps, dtype), steps, [lanes] * len(results), whole_batch))
        elif steps:
            parts.append(whole_batch(0))
        if rest:
            parts.append(batch(first + (self.length - rest), ceil_div(rest, stride), rest - rest % stride))
        if not parts:
            return [combiner.neutral(lanes)] * len(results)
        return [pairwise_tree(combiner.follow, each) for each in zip(*parts)]

    def _read(self, m: Int, r: Int, where: Bool) -> Partial:
        along = "m" if self.schedule.contiguous == KEPT else "r"
        partial = self.combiner.read(self.spec, self.scope.bind(m=m, r=r), along, self.schedule.vector, where)
        return partial if along == "m" else pairwise_tree(self.combiner.follow, lanes_of(partial))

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
        entries = shared_bytes(self.combiner, self.schedule) // self.combiner.bytes
        starts = 0, entries * self.combiner.dtypes[0].bytes
        return [(self.block.shared + start).cast(dtype) for start, dtype in zip(starts, self.combiner.dtypes)]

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
        if self.results % self.tile:
            where = (m < self.results) & where
        write(self.spec, self.scope.bind(m=m), "m", partial, where)


def _is_zero(index: Int) -> Bool:
    return index.eq(0) if isinstance(index, Value) else index == 0

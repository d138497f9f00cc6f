"""A stable counting sort of few distinct keys, on every target.

Each warp counts a run of the keys in a row of its own, so nothing is atomic. A key's rank is then the count of smaller
keys, plus that of equal ones in earlier blocks, in earlier warps, and earlier in its run.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from ckiree.dialects.control import fold, loop, when
from ckiree.dialects.dtypes import I32
from ckiree.dialects.memory import Pointer
from ckiree.dialects.values import Int, Value, ceil_div, constant, select, value_of
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.dispatch import Dispatch
from ckiree.lowering.kernel.epilogue.stores import store_sums
from ckiree.lowering.schedules import copy
from ckiree.lowering.schedules.plan import Plan
from ckiree.lowering.spec.epilogues import Epilogue
from ckiree.lowering.spec.expressions import Poly, Sum
from ckiree.lowering.spec.sizes import typical
from ckiree.lowering.spec.specs import Sort
from ckiree.lowering.targets import Target

_WITHIN, _COUNTS = "ranks_in_block", "block_counts"
_MOST_THREADS, _MOST_BLOCKS, _MOST_SHARED_BYTES = 1024, 128, 48 << 10
_ROUNDS_OF_A_LAUNCH = 2  # One block takes so many more rounds in the time of a second launch.


@dataclass(frozen=True, kw_only=True)
class CountingSort:
    """One block counts and places in one launch. Several take two."""

    blocks: int
    warps: int


def candidates(sort: Sort, target: Target) -> Iterator[Plan]:
    count, room = typical(sort.count), _MOST_SHARED_BYTES // (I32.bytes * sort.bins) - 1
    wanted = ceil_div(max(count, sort.bins), target.lanes)
    warps = 1 if target.is_cpu else min(wanted, _MOST_THREADS // target.lanes, room)
    rounds = ceil_div(count, warps * target.lanes)
    blocks = 1 if target.is_cpu or rounds <= _ROUNDS_OF_A_LAUNCH else min(rounds, _MOST_BLOCKS, target.processors)
    schedule = CountingSort(blocks=blocks, warps=warps)

    def dispatch(name: str, *steps: str) -> Dispatch:
        def body(block: Block) -> None:
            for step in steps:
                getattr(_Kernel(sort, schedule, block), step)()

        shared_bytes = (warps + 1) * sort.bins * I32.bytes
        return Dispatch(name=name, body=body, blocks=blocks, threads=warps * target.lanes, shared_bytes=shared_bytes)

    alone = (dispatch("sort", "count", "place"),)
    dispatches = (dispatch("count", "count"), dispatch("place", "place")) if blocks > 1 else alone
    yield Plan(
        schedules=(schedule,),
        dispatches=dispatches,
        estimates=(partial(copy.microseconds, 3 * count * I32.bytes, target),) * len(dispatches),
        scratch={_WITHIN: (sort.count + 1) * I32.bytes, _COUNTS: Poly.of(blocks * sort.bins * I32.bytes)},
    )


@dataclass(frozen=True)
class _Kernel:
    sort: Sort
    schedule: CountingSort
    block: Block

    def count(self) -> None:
        """Leaves the block's count of each key, and each key's rank among its equals in the block."""
        block, bins, warps = self.block, self.sort.bins, self.schedule.warps
        within, own = block.buffer(_WITHIN, I32), self._row(block.warp)
        for entry in loop(block.thread, warps * bins, self._threads):
            (self._row(0) + entry).store(constant(0, I32))
        block.sync()
        for position, key, exists in self._keys():
            before, equals = self._among_lanes(select(exists, key, -1))
            so_far = (own + key).load()
            (within + position).store(so_far + before, where=exists)
            block.sync()
            (own + key).store(so_far + equals, where=exists & (before + 1).eq(equals))
            block.sync()

        for key in loop(block.thread, bins, self._threads):
            total = constant(0, I32)
            for warp, count in enumerate([(self._row(warp) + key).load() for warp in range(warps)]):
                (self._row(warp) + key).store(total)
                total += count
            (block.buffer(_COUNTS, I32) + (block.index * bins + key)).store(total)
        block.sync()
        if warps > 1:
            for position, key, exists in self._keys():
                with when(exists):
                    (within + position).store((within + position).load() + (own + key).load())
            block.sync()

    def place(self) -> None:
        block, sort, lanes = self.block, self.sort, self.block.target.lanes
        totals, starts = self._row(0), self._row(1)
        for key in loop(block.thread, sort.bins, self._threads):
            total = earlier = constant(0, I32)
            for number in range(self.schedule.blocks):
                count = (block.buffer(_COUNTS, I32) + key + number * sort.bins).load()
                total, earlier = total + count, earlier + select(block.index > number, count, 0)
            (totals + key).store(total)
            (starts + key).store(earlier)
        block.sync()

        with when(value_of(block.warp).eq(0)):

            @fold(0, sort.bins, constant(0, I32), lanes)
            def _(first: Value, smaller: Value) -> Value:
                key = first + block.lane
                count = (totals + key).load_if(key < sort.bins)
                end = smaller + block.scan(count)
                with when(key < sort.bins):
                    (starts + key).store((starts + key).load() + end - count)
                with when((key < sort.counted) & block.index.eq(0)):
                    self._store(sort.ends, key, end)
                return block.from_lane(end, lanes - 1)

        block.sync()
        for position, key, exists in self._keys():
            with when(exists):
                rank = (starts + key).load() + (block.buffer(_WITHIN, I32) + position).load()
                self._store(sort.ranks, position, rank)
                store_sums(block.scope.bind(i=rank, j=position), sort.order.stores, "i", (), 1)

    @property
    def _threads(self) -> int:
        return self.schedule.warps * self.block.target.lanes

    def _row(self, number: Int) -> Pointer:
        return self.block.shared.cast(I32) + number * self.sort.bins

    def _keys(self) -> Iterator[tuple[Value, Value, Value]]:
        """A loop over the warp's run, with equally many rounds in all warps: a position, its key, and if it exists."""
        block, lanes, count = self.block, self.block.target.lanes, self.block.scope.size(self.sort.count)
        rounds = value_of(ceil_div(count, self.schedule.blocks * self._threads))
        first = (block.index * self.schedule.warps + block.warp) * rounds * lanes + block.lane
        for number in loop(0, rounds):
            position = first + number * lanes
            exists = position.below(count)
            key = block.scope.bind(i=select(exists, position, 0)).evaluate(self.sort.key)
            yield position, key.resize(I32, signed=False), exists

    def _among_lanes(self, key: Value) -> tuple[Value, Value]:
        """How many lanes below this one have its key, and how many in all."""
        before = equals = constant(0, I32)
        for lane in range(self.block.target.lanes):
            before = select(value_of(self.block.lane).eq(lane), equals, before)
            equals += self.block.from_lane(key, lane).eq(key).resize(I32)
        return before, equals

    def _store(self, epilogue: Epilogue, index: Value, value: Value) -> None:
        dtype = next((each.dtype for each in epilogue.find(Sum)), I32)
        store_sums(self.block.scope.bind(i=index), epilogue.stores, "i", [value.resize(dtype)])

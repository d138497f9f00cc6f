"""Backward-weight on halo tiles: dw[k, tap, c] is the sum over positions p of dy[p, k] * x[p + tap, c].

One wgmma covers several taps. Its columns are copies of x a tap apart, and, when channels are few, its rows are
copies of dy a filter row apart. Narrow groups are multiplied several at a time; only the diagonal blocks are kept.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

from ckiree.dialects import nvvm, wgmma
from ckiree.dialects.dtypes import F32
from ckiree.dialects.memory import Pointer
from ckiree.dialects.values import Int, Value, ceil_div, pack, round_up, select, unravel
from ckiree.lowering.kernel import store
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.ring import Ring, Turn
from ckiree.lowering.schedules.halo.layout import VECTOR, HaloImage, Plane, Positions, Sets
from ckiree.lowering.spec.expressions import flatten, vector_width
from ckiree.lowering.spec.specs import Convolution, Output

STEP_POSITIONS = wgmma.DEPTH_BYTES // 2


@dataclass(frozen=True, kw_only=True)
class HaloWeights:
    """A block of threads has `sets` sets of channels. Each is `merged` whole groups, or a tile of one wide group."""

    k_width: int
    c_width: int
    merged: int
    sets: int
    sliding_axes: int
    strips: int
    positions: int  # In one stage.
    stages: int
    consumers: int
    producers: int
    cluster: int  # One block, or a pair that add their sums through shared memory.
    splits: int  # Partial sums in global memory.


class Patch(NamedTuple):
    """The taps of one instruction, by their numbers. Row r and column c reads `ahead + r * down + c * across`."""

    plane: int
    taps: list[list[int]]
    ahead: int
    down: int
    across: int

    @property
    def row_step(self) -> int:
        """In the taps' numbers."""
        return self.taps[1][0] - self.taps[0][0] if len(self.taps) > 1 else 0

    @property
    def column_step(self) -> int:
        return self.taps[0][1] - self.taps[0][0] if len(self.taps[0]) > 1 else 0


class Unit(NamedTuple):
    """One instruction's work."""

    set: int
    patch: Patch


def _own(warpgroup: Value, slot: list[Unit], number_of: Callable[[Unit], int]) -> Int:
    """A number that describes this warpgroup's unit."""
    first, *others = map(number_of, slot)
    return first + sum(select(warpgroup.eq(index), n - first, 0) for index, n in enumerate(others, 1) if n != first)


class Item(NamedTuple):
    """What a block of threads works on."""

    group: Int
    k: Int
    c: Int
    outer_taps: list[Int]
    share: Int


@dataclass(frozen=True)
class WeightsKernel:
    conv: Convolution
    schedule: HaloWeights
    positions: Positions
    dy: HaloImage
    x: HaloImage
    starts: list[tuple[int, ...]]  # Of each plane of x, along the sliding axes.
    patches: list[Patch]
    output: Output  # Binds "split" too.

    @property
    def lead(self) -> int:
        """How far dy starts before x, so that its last copy meets the first row of taps."""
        return max((len(patch.taps) - 1) * patch.down for patch in self.patches)

    @cached_property
    def dy_plane(self) -> Plane:
        return Plane(
            positions=self.schedule.positions + self.lead, slabs=self.schedule.sets, width=self.schedule.k_width
        )

    @cached_property
    def x_planes(self) -> list[Plane]:
        reaches = [
            max(
                patch.ahead + (len(patch.taps[0]) - 1) * patch.across for patch in self.patches if patch.plane == number
            )
            for number in range(len(self.starts))
        ]
        schedule = self.schedule
        return [
            Plane(positions=schedule.positions + reach, slabs=schedule.sets, width=schedule.c_width)
            for reach in reaches
        ]

    @cached_property
    def ring(self) -> Ring:
        stage_bytes = self.dy_plane.bytes + sum(plane.bytes for plane in self.x_planes)
        return Ring(
            stages=self.schedule.stages,
            stage_bytes=stage_bytes,
            arrivals=wgmma.THREADS,
            consumers=self.schedule.consumers,
            producers=self.schedule.producers,
        )

    @property
    def overrun_bytes(self) -> int:
        """How far past its plane an instruction's unused copies of dy and x may read."""
        schedule, widest = self.schedule, max(map(self.columns, self.slots))
        dy = max(patch.down for patch in self.patches) * (wgmma.ROWS - schedule.k_width)
        return round_up(2 * max(dy, max(patch.across for patch in self.patches) * widest), 1024)

    @cached_property
    def slots(self) -> list[list[Unit]]:
        """The consumers run the same code: in each slot, each has a unit of its own, or repeats one in vain."""
        units = [Unit(number, patch) for patch in self.patches for number in range(self.schedule.sets)]
        units.sort(key=lambda unit: -len(unit.patch.taps[0]))
        return [
            units[first : first + self.schedule.consumers] for first in range(0, len(units), self.schedule.consumers)
        ]

    def columns(self, slot: list[Unit]) -> int:
        return len(slot[0].patch.taps[0]) * self.schedule.c_width

    @property
    def filter(self) -> list[int]:
        return [axis.filter for axis in self.conv.axes]

    @cached_property
    def item_sizes(self) -> list[int]:
        conv, schedule = self.conv, self.schedule
        tiles = [ceil_div(conv.k, schedule.k_width), ceil_div(conv.c, schedule.c_width)]
        return [*self.filter[: self.positions.outer], ceil_div(conv.groups, schedule.merged * schedule.sets), *tiles]

    @property
    def shares(self) -> int:
        return self.schedule.splits * self.schedule.cluster

    @property
    def blocks(self) -> int:
        return math.prod(self.item_sizes) * self.shares

    @property
    def steps(self) -> int:
        """Of all shares together."""
        return ceil_div(self.positions.count + self.lead, self.schedule.positions)

    @property
    def sum_registers(self) -> int:
        return sum(map(self.columns, self.slots)) // 2

    @property
    def staging_bytes(self) -> int:
        return self.schedule.consumers * store.STAGING_BYTES * (self.output.place.dtype.bits == 16)

    @property
    def beside_ring_bytes(self) -> int:
        """The consumers' staging, and the half of a block's sums that its partner sends."""
        sent = (self.schedule.cluster - 1) * self.sum_registers // 2 * wgmma.THREADS * F32.bytes
        return max(self.staging_bytes + self.schedule.consumers * sent, self.overrun_bytes)

    @cached_property
    def tap_output(self) -> Output:
        """With the sliding axes' taps as one name, "tap"."""
        sliding = {f"f{axis}": size for axis, size in enumerate(self.filter) if axis >= self.positions.outer}
        return self.output.rewrite(flatten("tap", sliding, self.output))

    @cached_property
    def store_lanes(self) -> int:
        return vector_width(self.tap_output.place.offset, "c", self.conv.c, VECTOR)

    def emit(self, block: Block) -> None:
        schedule = self.schedule
        split, *outer_taps, group, k_tile, c_tile, rank = unravel(
            block.index, [schedule.splits, *self.item_sizes, schedule.cluster]
        )
        first_group = group * (schedule.merged * schedule.sets)
        item = Item(
            first_group,
            k_tile * schedule.k_width,
            c_tile * schedule.c_width,
            outer_taps,
            split * schedule.cluster + rank,
        )
        # Shares take steps in turn, so that all blocks read nearby pixels at one time, and meet in L2.
        steps = ceil_div(self.steps - item.share, self.shares)
        if schedule.cluster > 1:
            nvvm.arrive_in_cluster()
        self.ring.run(
            block,
            lambda producer: self._produce(block, producer, item, steps),
            lambda warpgroup: self._consume(block, warpgroup, item, steps, split, rank),
        )

    def _produce(self, block: Block, producer: Int, item: Item, steps: Value) -> None:
        positions, schedule = self.positions, self.schedule
        dy = self.dy.channels(
            block, self.dy_plane, Sets(schedule.sets, schedule.k_width, schedule.merged), item.group, item.k
        )
        x = self.x.channels(
            block, self.x_planes[0], Sets(schedule.sets, schedule.c_width, schedule.merged), item.group, item.c
        )
        outer_starts = [tap * axis.dilation - axis.padding for tap, axis in zip(item.outer_taps, self.conv.axes)]

        def copy(step: Value, to: Pointer) -> None:
            first = (step * self.shares + item.share) * schedule.positions
            self.dy_plane.copy(
                block, to, *dy, lambda row: self.dy.vectors_to(positions.output(first + row - self.lead))
            )
            to += self.dy_plane.bytes
            for plane, sliding_starts in zip(self.x_planes, self.starts):
                starts = [*outer_starts, *sliding_starts]
                plane.copy(block, to, *x, lambda row: self.x.vectors_to(positions.source(first + row, starts)))
                to += plane.bytes

        self.ring.fill(block, producer, steps, copy)
        if schedule.cluster > 1:
            nvvm.wait_for_cluster()
            nvvm.meet_cluster()

    def _consume(self, block: Block, warpgroup: Value, item: Item, steps: Value, split: Int, rank: Int) -> None:
        def multiply(stage: Pointer, sums: list[Value]) -> list[Value]:
            operands = [self._operands(stage, warpgroup, slot) for slot in self.slots]
            for row in range(0, self.schedule.positions, STEP_POSITIONS):
                moved = ((a.moved(row * a.row_bytes), b.moved(row * b.row_bytes)) for a, b in operands)
                sums = [wgmma.multiply(each, *pair) for each, pair in zip(sums, moved)]
            return sums

        zeros = [wgmma.zeros(F32, self.columns(slot)) for slot in self.slots]
        sums, _ = self.ring.accumulate(block, Turn(), steps, zeros, multiply)
        width = self.schedule.c_width // 2
        by_tap = [[each[first : first + width] for first in range(0, len(each), width)] for each in sums]
        if self.schedule.cluster > 1:
            by_tap = self._add_partner(block, rank, by_tap)
        for slot, taps in zip(self.slots, by_tap):
            self._write(block, warpgroup, slot, item._replace(c=item.c + rank * width), split, taps)

    def _operands(self, stage: Pointer, warpgroup: Value, slot: list[Unit]) -> tuple[wgmma.Matrix, wgmma.Matrix]:
        dy, x_row_bytes, own = self.dy_plane, self.x_planes[0].row_bytes, partial(_own, warpgroup, slot)

        def dy_start(unit: Unit) -> int:
            return unit.set * dy.slab_bytes + (self.lead - (len(unit.patch.taps) - 1) * unit.patch.down) * dy.row_bytes

        def x_start(unit: Unit) -> int:
            before = dy.bytes + sum(plane.bytes for plane in self.x_planes[: unit.patch.plane])
            return before + unit.set * self.x_planes[unit.patch.plane].slab_bytes + unit.patch.ahead * x_row_bytes

        def matrix(row_bytes: int, start: Int, next_run: Int) -> wgmma.Matrix:
            tile = stage.cast(self.x.load.dtype)
            return wgmma.Matrix.at(tile, row_bytes, transposed=True, next_run_bytes=next_run * row_bytes).moved(start)

        return (
            matrix(dy.row_bytes, own(dy_start), own(lambda unit: unit.patch.down)),
            matrix(x_row_bytes, own(x_start), own(lambda unit: unit.patch.across)),
        )

    def _add_partner(self, block: Block, rank: Value, sums: list[list[list[Value]]]) -> list[list[list[Value]]]:
        """Each block of a pair keeps one half of every tap's channels, and sends its partner the other."""
        threads, half = self.schedule.consumers * wgmma.THREADS, self.schedule.c_width // 4
        inbox = self.ring.memory(block, self.ring.stages) + self.staging_bytes
        inbox = inbox.cast(F32) + block.thread * 4

        def halves_of(owner: Value) -> list[Value]:
            pairs = (pair for taps in sums for tap in taps for pair in zip(tap[:half], tap[half:]))
            return [select(owner.eq(0), low, high) for low, high in pairs]

        sent, kept = halves_of(rank ^ 1), halves_of(rank)
        nvvm.wait_for_cluster()  # The partner has started.
        for first in range(0, len(sent), 4):
            (nvvm.in_block(inbox, rank ^ 1) + first * threads).store(pack(sent[first : first + 4]))
        nvvm.sync_cluster()
        received = [each for first in range(0, len(sent), 4) for each in (inbox + first * threads).load(4).elements()]
        totals = iter([own + other for own, other in zip(kept, received)])
        return [[[next(totals) for _ in range(half)] for _ in taps] for taps in sums]

    def _write(
        self, block: Block, warpgroup: Value, slot: list[Unit], item: Item, split: Int, taps: list[list[Value]]
    ) -> None:
        """Stores those of a slot's sums that are weights."""
        conv, schedule, own = self.conv, self.schedule, partial(_own, warpgroup, slot)
        scope = block.scope.bind(split=split, **{f"f{axis}": tap for axis, tap in enumerate(item.outer_taps)})
        is_own = len(slot) == schedule.consumers or warpgroup < len(slot)

        def locate(column: int, row: Value) -> store.Row:
            copy, channel = unravel(row, (wgmma.ROWS // schedule.k_width, schedule.k_width))
            member, k = unravel(channel, (0, conv.k)) if schedule.merged > 1 else (0, item.k + channel)
            group = item.group + own(lambda unit: unit.set) * schedule.merged + member
            # The first copy of dy has the patch's last row of taps, which alone can be short.
            tap = own(lambda unit: unit.patch.taps[-1][0] + column * unit.patch.column_step) - copy * own(
                lambda unit: unit.patch.row_step
            )
            width = select(
                copy > 0, own(lambda unit: len(unit.patch.taps[0])), own(lambda unit: len(unit.patch.taps[-1]))
            )
            has_tap = is_own & (copy < own(lambda unit: len(unit.patch.taps))) & (column < width)
            exists = has_tap & (member < schedule.merged) & (group < conv.groups) & (k < conv.k)
            names = {name: select(exists, value, 0) for name, value in {"g": group, "k": k, "tap": tap}.items()}
            return store.Row(scope.bind(**names), exists, item.c - member * conv.c)

        for column, registers in enumerate(taps):
            rows = store.Rows(locate=partial(locate, column), along="c", end=conv.c, lanes=self.store_lanes)
            store.store_sums(block, [self.tap_output], [registers], rows, self.ring.memory(block, self.ring.stages))

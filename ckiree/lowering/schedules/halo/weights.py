"""Backward-weight on halo tiles: dw[k, tap, c] is the sum over positions p of dy[p, k] * x[p + tap, c].

One product covers several taps. Its columns are copies of x a tap apart, and, when channels are few, its rows are
copies of dy a filter row apart. Narrow groups are multiplied several at a time; only the diagonal blocks are kept.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

from ckiree.dialects import nvvm, wgmma
from ckiree.dialects.dtypes import F32
from ckiree.dialects.memory import Pointer
from ckiree.dialects.values import Bool, Int, Value, ceil_div, pack, round_up, select, unravel
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.epilogue import registers
from ckiree.lowering.kernel.epilogue.fragments import Destination, Row
from ckiree.lowering.kernel.streams import Copy, Filling, Stream, Streams, streams_for
from ckiree.lowering.kernel.strips import STEP, Part, Strips, Sums
from ckiree.lowering.schedules.halo.images import Channels, HaloImage, Sets
from ckiree.lowering.schedules.halo.layout import Pixel, Positions
from ckiree.lowering.schedules.halo.planes import Plane, PlaneFilling, transform_registers
from ckiree.lowering.schedules.partial_sums import Partials
from ckiree.lowering.spec.epilogues import Epilogue
from ckiree.lowering.spec.sizes import typical
from ckiree.lowering.spec.specs import Convolution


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
    producers: int  # With none, the consumers copy too.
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


class Placement(NamedTuple):
    """A unit as plain numbers, among which consumers that run the same code can each choose their own."""

    set: Int
    dy_start: Int  # In bytes from the stage's start, as is the next.
    x_start: Int
    down: Int
    across: Int
    rows: Int
    columns: Int
    last_columns: Int  # Only the last row of taps can be short.
    last_row_tap: Int  # The first of that row.
    row_step: Int
    column_step: Int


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
    strips: Strips

    @cached_property
    def partials(self) -> Partials:
        return Partials.of_weights(self.conv, self.schedule.splits)

    @property
    def lead(self) -> int:
        """How far dy starts before x, so that its last copy meets the first row of taps."""
        return max((len(patch.taps) - 1) * patch.down for patch in self.patches)

    def _plane(self, image: HaloImage, width: int, reach: int) -> Plane:
        positions, slabs = self.schedule.positions + reach, self.schedule.sets
        return Plane(image=image, strips=self.strips, positions=positions, slabs=slabs, width=width, transposed=True)

    @cached_property
    def dy_plane(self) -> Plane:
        return self._plane(self.dy, self.schedule.k_width, self.lead)

    @cached_property
    def x_planes(self) -> list[Plane]:
        reaches = [
            max(
                patch.ahead + (len(patch.taps[0]) - 1) * patch.across for patch in self.patches if patch.plane == number
            )
            for number in range(len(self.starts))
        ]
        return [self._plane(self.x, self.schedule.c_width, reach) for reach in reaches]

    @cached_property
    def ring(self) -> Streams:
        stage_bytes = self.dy_plane.bytes + sum(plane.bytes for plane in self.x_planes)
        return streams_for(
            self.strips,
            stages=self.schedule.stages,
            stage_bytes=stage_bytes,
            consumers=self.schedule.consumers,
            producers=self.schedule.producers,
            transform_registers=transform_registers(self.dy, self.x),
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
        """Of all shares together, at typical sizes."""
        return ceil_div(typical(self.positions.count) + self.lead, self.schedule.positions)

    @property
    def sum_registers(self) -> int:
        return self.strips.register_count(sum(map(self.columns, self.slots)))

    @property
    def staging_bytes(self) -> int:
        is_narrow = self.schedule.splits == 1 and any(each.place.dtype.bits == 16 for each in self.conv.epilogue.stores)
        return self.schedule.consumers * registers.staging_bytes(self.conv.epilogue, self.strips.target) * is_narrow

    @property
    def beside_ring_bytes(self) -> int:
        """The consumers' staging, and the half of a block's sums that its partner sends."""
        sent = (self.schedule.cluster - 1) * self.sum_registers // 2 * wgmma.THREADS * F32.bytes
        return max(self.staging_bytes + self.schedule.consumers * sent, self.overrun_bytes)

    @cached_property
    def epilogue(self) -> Epilogue:
        """With the sliding axes' taps as one name, "tap"."""
        sliding = {f"f{axis}": size for axis, size in enumerate(self.filter) if axis >= self.positions.outer}
        return self.partials.epilogue.flattened("tap", sliding)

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
        all_steps = ceil_div(self.positions.count + self.positions.actual(self.lead), schedule.positions)
        steps = ceil_div(all_steps - item.share, self.shares)
        if schedule.cluster > 1:
            nvvm.arrive_in_cluster()

        def meet_partner() -> None:
            """Producers must reach the cluster's barriers too."""
            if schedule.cluster > 1:
                nvvm.wait_for_cluster()
                nvvm.meet_cluster()

        copier, consume = partial(self._copier, block, item), partial(self._consume, block, item, split, rank)
        self.ring.stream(block, steps, copier, consume, meet_partner)

    def _copier(self, block: Block, item: Item) -> Copy:
        positions, schedule = self.positions, self.schedule
        dy, x = (
            plane.image.channels(
                block, plane.first_channel(block), Sets(schedule.sets, plane.width, schedule.merged), item.group, first
            )
            for plane, first in ((self.dy_plane, item.k), (self.x_planes[0], item.c))
        )
        outer_starts = [tap * axis.dilation - axis.padding for tap, axis in zip(item.outer_taps, self.conv.axes)]

        def filling(plane: Plane, to: Pointer, channels: Channels, pixel_at: Callable[[Value], Pixel]) -> Filling:
            return PlaneFilling(
                block=block,
                warps=self.ring.copying_warps,
                plane=plane,
                to=to,
                channels=channels,
                pixel_at=lambda row: plane.image.vectors_to(pixel_at(row)),
                used=schedule.positions + positions.actual(plane.positions - schedule.positions),
            )

        def source(first: Int, starts: list[Int], row: Value) -> Pixel:
            return positions.source(first + row, starts)

        def copy(step: Int, to: Pointer) -> Iterator[Filling]:
            first, lead = (step * self.shares + item.share) * schedule.positions, positions.actual(self.lead)
            yield filling(self.dy_plane, to, dy, lambda row: positions.output(first + row - lead))
            to += self.dy_plane.bytes
            for plane, sliding_starts in zip(self.x_planes, self.starts):
                starts = [*outer_starts, *sliding_starts]
                yield filling(plane, to, x, partial(source, first, starts))
                to += plane.bytes

        return copy

    def _consume(self, block: Block, item: Item, split: Int, rank: Int, warpgroup: Value, stream: Stream) -> None:
        units = [self._own_placement(warpgroup, slot) for slot in self.slots]

        def multiply(stage: Pointer, sums: list[Sums]) -> list[Sums]:
            operands = [self._operands(stage, unit) for unit in units]
            for row in range(0, self.schedule.positions, STEP):
                moved = ((a.moved(row * a.row_bytes), b.moved(row * b.row_bytes)) for a, b in operands)
                sums = [self.strips.multiply(block, each, *pair) for each, pair in zip(sums, moved)]
            return sums

        sums = stream.accumulate([self.strips.zeros(self.columns(slot)) for slot in self.slots], multiply)
        width = self.strips.register_count(self.schedule.c_width)
        by_tap = [[each[first : first + width] for first in range(0, len(each), width)] for each in sums]
        if self.schedule.cluster > 1:
            by_tap = self._add_partner(block, rank, by_tap)
        for slot, unit, taps in zip(self.slots, units, by_tap):
            is_own = len(slot) == self.schedule.consumers or warpgroup < len(slot)
            self._write(block, unit, is_own, item._replace(c=item.c + rank * width), split, taps)

    def _own_placement(self, warpgroup: Value, slot: list[Unit]) -> Placement:
        def own(first: Int, *others: Int) -> Int:
            changes = (select(warpgroup.eq(n), each - first, 0) for n, each in enumerate(others, 1) if each != first)
            return first + sum(changes)

        return Placement(*map(own, *map(self._placement, slot)))

    def _placement(self, unit: Unit) -> Placement:
        patch, dy, x = unit.patch, self.dy_plane, self.x_planes[unit.patch.plane]
        before_x = dy.bytes + sum(plane.bytes for plane in self.x_planes[: patch.plane])
        lead, down, ahead = map(self.positions.actual, (self.lead, patch.down, patch.ahead))
        return Placement(
            set=unit.set,
            dy_start=unit.set * dy.slab_bytes + (lead - (len(patch.taps) - 1) * down) * dy.row_bytes,
            x_start=before_x + unit.set * x.slab_bytes + ahead * x.row_bytes,
            down=down,
            across=patch.across,
            rows=len(patch.taps),
            columns=len(patch.taps[0]),
            last_columns=len(patch.taps[-1]),
            last_row_tap=patch.taps[-1][0],
            row_step=patch.row_step,
            column_step=patch.column_step,
        )

    def _operands(self, stage: Pointer, unit: Placement) -> tuple[wgmma.Matrix, wgmma.Matrix]:
        def matrix(plane: Plane, start: Int, next_run: Int) -> wgmma.Matrix:
            tile, row_bytes = stage.cast(self.x.dtype), plane.row_bytes
            return wgmma.Matrix.at(tile, row_bytes, transposed=True, next_run_bytes=next_run * row_bytes).moved(start)

        return matrix(self.dy_plane, unit.dy_start, unit.down), matrix(self.x_planes[0], unit.x_start, unit.across)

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
        self, block: Block, unit: Placement, is_own: Bool, item: Item, split: Int, taps: list[list[Value]]
    ) -> None:
        """Stores those of a unit's sums that are weights."""
        conv, schedule = self.conv, self.schedule
        scope = block.scope.bind(split=split, **{f"f{axis}": tap for axis, tap in enumerate(item.outer_taps)})

        def locate(column: int, part: Part, row: Int) -> Row:
            copy, channel = unravel(part.row(row), (wgmma.ROWS // schedule.k_width, schedule.k_width))
            member, k = unravel(channel, (0, conv.k)) if schedule.merged > 1 else (0, item.k + channel)
            group = item.group + unit.set * schedule.merged + member
            # The first copy of dy meets the last row of taps.
            tap = unit.last_row_tap + column * unit.column_step - copy * unit.row_step
            has_tap = is_own & (copy < unit.rows) & (column < select(copy > 0, unit.columns, unit.last_columns))
            exists = has_tap & (member < schedule.merged) & (group < conv.groups) & (k < conv.k)
            names = {name: select(exists, value, 0) for name, value in {"g": group, "k": k, "tap": tap}.items()}
            return Row(scope.bind(**names), exists, item.c + part.column - member * conv.c)

        staging = self.ring.memory(block, self.ring.stages)
        for column, sums in enumerate(taps):
            for part in self.strips.parts(block, sums):
                destination = Destination(locate=partial(locate, column, part), along="c", end=conv.c, multiple=conv.c)
                registers.finish_strip(block, self.epilogue, part.sums, destination, staging)

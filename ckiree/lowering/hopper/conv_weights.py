"""Backward-weight on halo tiles: dw[k, tap, c] is the sum over positions p of dy[p, k] * x[p + tap, c].

One wgmma covers several taps. Its columns are copies of x a tap apart, and, when channels are few, its rows are
copies of dy a filter row apart. Narrow groups are multiplied several at a time; only the diagonal blocks are kept.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ckiree.dialects import nvvm, wgmma
from ckiree.dialects.control import fold, loop, when
from ckiree.dialects.dtypes import F32
from ckiree.dialects.memory import Pointer
from ckiree.dialects.values import Bool, Int, Value, ceil_div, pack, round_up, select, unravel
from ckiree.lowering.block import Block
from ckiree.lowering.expressions import Poly, digits, vector_width
from ckiree.lowering.hopper.halo import Image, Plane, Positions
from ckiree.lowering.hopper.ring import Ring
from ckiree.lowering.specs import Conv, Output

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
    cluster: int  # Blocks that add their sums through shared memory.
    splits: int  # Partial sums in global memory.


class Patch(NamedTuple):
    """The taps of one instruction, by their numbers. Row r and column c reads `ahead + r * down + c * across`."""

    plane: int
    taps: list[list[int]]
    ahead: int
    down: int
    across: int


class Item(NamedTuple):
    """What a block of threads works on."""

    group: Int
    k: Int
    c: Int
    outer_taps: list[Int]
    share: Int


@dataclass(frozen=True)
class WeightsKernel:
    conv: Conv
    schedule: HaloWeights
    positions: Positions
    dy: Image
    x: Image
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
        return Ring(stages=self.schedule.stages, stage_bytes=stage_bytes, consumers=self.schedule.consumers)

    @property
    def overrun_bytes(self) -> int:
        """How far past its plane an instruction's unused copies of dy may read."""
        copies = wgmma.ROWS // self.schedule.k_width
        return round_up(max((copies - 1) * patch.down for patch in self.patches) * self.dy_plane.row_bytes, 1024)

    @cached_property
    def units(self) -> list[list[tuple[int, Patch]]]:
        """For each consumer, the set and the patch of each instruction that it runs."""
        shares: list[list[tuple[int, Patch]]] = [[] for _ in range(self.schedule.consumers)]
        units = [(number, patch) for patch in self.patches for number in range(self.schedule.sets)]
        for unit in sorted(units, key=lambda unit: -self.columns(unit[1])):
            min(shares, key=lambda share: sum(self.columns(patch) for _, patch in share)).append(unit)
        return shares

    def columns(self, patch: Patch) -> int:
        return len(patch.taps[0]) * self.schedule.c_width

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

    @cached_property
    def staged_shape(self) -> tuple[int, int, int, int]:
        """Groups, k, taps and c of a block's sums."""
        conv, schedule = self.conv, self.schedule
        taps = math.prod(self.filter[self.positions.outer :])
        return schedule.sets * schedule.merged, min(conv.k, schedule.k_width), taps, min(conv.c, schedule.c_width)

    @property
    def staged_pitch(self) -> int:
        """Between values of k. The eight more keep a warp's rows in different banks."""
        _, _, taps, c = self.staged_shape
        return taps * c + 8 * (taps * c % 16 == 0)

    @property
    def staged_bytes(self) -> int:
        return math.prod(self.staged_shape[:2]) * self.staged_pitch * F32.bytes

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
        self.ring.run(
            block,
            lambda: self._produce(block, item, steps),
            lambda warpgroup: self._consume(block, warpgroup, item, steps, split, rank),
            arrivals=wgmma.THREADS,
            producer_registers=56,
        )

    def _channels(self, block: Block, item: Item, image: Image, plane: Plane, first: Int) -> tuple[Pointer, Bool]:
        """The channels that this thread copies, and whether they exist."""
        number, channel = unravel(plane.first_channel(block), (plane.slabs, plane.width))
        member, channel = unravel(channel, (0, image.width)) if self.schedule.merged > 1 else (0, first + channel)
        group = item.group + number * self.schedule.merged + member
        wanted = (group < self.conv.groups) & (member < self.schedule.merged) & (channel < image.width)
        return image.channels(block, group, channel), wanted

    def _produce(self, block: Block, item: Item, steps: Value) -> None:
        positions, ring = self.positions, self.ring
        dy_source = self._channels(block, item, self.dy, self.dy_plane, item.k)
        x_source = self._channels(block, item, self.x, self.x_planes[0], item.c)
        outer_starts = [tap * axis.dilation - axis.padding for tap, axis in zip(item.outer_taps, self.conv.axes)]
        for step in loop(0, steps):
            to, first = ring.acquire(block, step), (step * self.shares + item.share) * self.schedule.positions
            self.dy_plane.copy(
                block, to, *dy_source, lambda row: self.dy.vectors_to(positions.output(first + row - self.lead))
            )
            to += self.dy_plane.bytes
            for plane, sliding_starts in zip(self.x_planes, self.starts):
                starts = [*outer_starts, *sliding_starts]
                plane.copy(block, to, *x_source, lambda row: self.x.vectors_to(positions.source(first + row, starts)))
                to += plane.bytes
            nvvm.arrive_after_copies(ring.full(block, step))
        nvvm.finish_copies()
        if self.schedule.cluster > 1:
            nvvm.sync_cluster()
            nvvm.sync_cluster()

    def _consume(self, block: Block, warpgroup: Value, item: Item, steps: Value, split: Int, rank: Int) -> None:
        staged = self.ring.stage(block, 0).cast(F32)
        for number, units in enumerate(self.units):
            with when(warpgroup.eq(number)):
                sums = self._multiply(block, units, steps)
                self.ring.sync_consumers()  # The sums take the place of the stages.
                for unit, each in zip(units, sums):
                    self._stage(block, staged, *unit, wgmma.registers(each))
        nvvm.sync_cluster() if self.schedule.cluster > 1 else self.ring.sync_consumers()
        self._write(block, staged, item, split, rank)
        if self.schedule.cluster > 1:
            nvvm.sync_cluster()  # Others may still be reading this block's sums.

    def _operands(self, stage: Pointer, number: int, patch: Patch) -> tuple[wgmma.Matrix, wgmma.Matrix]:
        dy, x, dtype = self.dy_plane, self.x_planes[patch.plane], self.x.load.dtype
        dy_row = self.lead - (len(patch.taps) - 1) * patch.down
        x_start = dy.bytes + sum(plane.bytes for plane in self.x_planes[: patch.plane])
        a = wgmma.Matrix.at(stage.cast(dtype), dy.row_bytes, transposed=True, next_run_bytes=patch.down * dy.row_bytes)
        b = wgmma.Matrix.at(stage.cast(dtype), x.row_bytes, transposed=True, next_run_bytes=patch.across * x.row_bytes)
        return (
            a.moved(number * dy.slab_bytes + dy_row * dy.row_bytes),
            b.moved(x_start + number * x.slab_bytes + patch.ahead * x.row_bytes),
        )

    def _multiply(self, block: Block, units: list[tuple[int, Patch]], steps: Value) -> list[Value]:
        @fold(0, steps, [wgmma.zeros(F32, self.columns(patch)) for _, patch in units])
        def sums(step: Value, sums: list[Value]) -> list[Value]:
            stage = self.ring.wait(block, step, copied_by_threads=True)
            operands = [self._operands(stage, *unit) for unit in units]
            with wgmma.batch():
                for row in range(0, self.schedule.positions, STEP_POSITIONS):
                    moved = ((a.moved(row * a.row_bytes), b.moved(row * b.row_bytes)) for a, b in operands)
                    sums = [wgmma.multiply(each, *pair) for each, pair in zip(sums, moved)]
            wgmma.wait(0)
            self.ring.release(block, step)
            return sums

        return sums

    def _stage(self, block: Block, staged: Pointer, number: int, patch: Patch, registers: list[Value]) -> None:
        """Puts the sums that are weights in shared memory, in the weights' own order."""
        schedule, (_, k_size, _, c_size) = self.schedule, self.staged_shape
        lanes, rows = 2 - c_size % 2, patch.taps[::-1]
        for half in (0, 2):
            copy, channel = unravel(wgmma.row(block.thread, half), (wgmma.ROWS // schedule.k_width, schedule.k_width))
            member, k = unravel(channel, (0, k_size))
            # Each row of taps is as far from the one before it as the first two are.
            first_tap = rows[0][0] + copy * (rows[1][0] - rows[0][0]) if len(rows) > 1 else rows[0][0]
            line = staged + (
                ((number * schedule.merged + member) * k_size + k) * self.staged_pitch + first_tap * c_size
            )
            kept = (copy < len(rows)) & (member < schedule.merged)
            for register in (first + lane for first in range(half, len(registers), 4) for lane in range(0, 2, lanes)):
                column, within = divmod(register // 4 * 8, schedule.c_width)
                c = within + block.thread % 4 * 2 + register % 2 - member * c_size
                exists = column < len(rows[0]) or copy > 0  # Only the filter's last row of taps can be short.
                diagonal = c_size == schedule.c_width or c.below(c_size)
                place = line + ((patch.taps[0][column] - patch.taps[0][0]) * c_size + c)
                place.store(pack(registers[register : register + lanes]), where=kept & exists & diagonal)

    def _write(self, block: Block, staged: Pointer, item: Item, split: Int, rank: Int) -> None:
        """Each block of the cluster adds up, finishes and stores its part of the sums."""
        conv, schedule, outer, shape = self.conv, self.schedule, self.positions.outer, self.staged_shape
        output = self.output.rewrite(
            digits("tap", {f"f{axis}": size for axis, size in enumerate(self.filter) if axis >= outer})
        )
        lanes = vector_width(output.place.offset, "c", Poly.of(math.gcd(conv.c, shape[3])), 4)
        threads, vectors = schedule.consumers * wgmma.THREADS, math.prod(shape) // lanes
        copies = [nvvm.in_block(staged, each) for each in range(schedule.cluster)] if schedule.cluster > 1 else [staged]
        scope = block.scope.bind(split=split, **{f"f{axis}": tap for axis, tap in enumerate(item.outer_taps)})
        stride = threads * schedule.cluster
        batch = min(ceil_div(vectors, stride), max(12 // schedule.cluster, 2))  # Reads in flight.
        for first in loop(rank * threads + block.thread, vectors, stride * batch):
            pending = []
            for vector in (first + each * stride for each in range(batch)):
                member, k, tap, c = unravel(select(vector < vectors, vector, 0) * lanes, shape)
                offset = (member * shape[1] + k) * self.staged_pitch + tap * shape[3] + c
                parts = [(copy + offset).load(lanes) for copy in copies]
                names = {"g": item.group + member, "k": item.k + k, "c": item.c + c}
                exists = (vector < vectors) & (names["g"] < conv.groups) & (names["k"] < conv.k) & (names["c"] < conv.c)
                pending.append((scope.bind(tap=tap, **names), exists, sum(parts[1:], parts[0])))
            for at, exists, total in pending:
                with when(exists):
                    at.pointer(output.place).store(at.evaluate(output.value, along="c", lanes=lanes, sums=[total]))

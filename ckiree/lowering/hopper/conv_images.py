"""Forward and backward-data on halo tiles, with a block's weights resident in shared memory.

A tap is one wgmma on the same plane of pixels, a few rows further on. Narrow groups are multiplied several at a time,
with block-diagonal weights. Backward-data runs each phase of the strides on only the taps that reach it.
"""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ckiree.dialects import nvvm, wgmma
from ckiree.dialects.control import fold, loop
from ckiree.dialects.convert import convert
from ckiree.dialects.dtypes import F32, I32
from ckiree.dialects.memory import VECTOR_BYTES, Pointer
from ckiree.dialects.values import Int, Value, ceil_div, constant, minimum, round_up, select, unravel
from ckiree.lowering.block import Block
from ckiree.lowering.expressions import flatten, vector_width
from ckiree.lowering.gemm.panel import ALIGNMENT, Panel
from ckiree.lowering.hopper import store
from ckiree.lowering.hopper.halo import VECTOR, Image, Plane, Positions, Sets
from ckiree.lowering.hopper.ring import Ring, Turn
from ckiree.lowering.specs import Conv, Output

STEP_CHANNELS = wgmma.DEPTH_BYTES // 2
_LOADS_IN_FLIGHT = 8


@dataclass(frozen=True, kw_only=True)
class HaloImages:
    """A block of threads has `sets` sets of channels. Each is `merged` whole groups, or a tile of one group's outputs."""

    in_width: int
    out_width: int
    merged: int
    sets: int
    sliding_axes: int
    strips: int
    positions: int  # In one stage.
    stages: int
    consumers: int
    producers: int


class Phase(NamedTuple):
    """The results at `start` plus whole `steps`, and for each of their taps its number and its offsets."""

    start: tuple[int, ...]
    steps: tuple[int, ...]
    taps: list[tuple[int, tuple[int, ...]]]


@dataclass(frozen=True)
class ImagesKernel:
    conv: Conv
    schedule: HaloImages
    positions: Positions
    source: Image
    phases: list[Phase]
    processors: int

    @property
    def forward(self) -> bool:
        return self.conv.direction == "y"

    @property
    def out_channels(self) -> int:
        return self.conv.k if self.forward else self.conv.c

    @cached_property
    def planes(self) -> dict[tuple[int, ...], Plane]:
        """By the source coordinates at which each starts."""
        schedule, reaches = self.schedule, dict[tuple[int, ...], int]()
        for starts, ahead in (self.positions.tap(offsets) for phase in self.phases for _, offsets in phase.taps):
            reaches[starts] = max(ahead, reaches.get(starts, 0))
        channels = schedule.sets * schedule.in_width
        width = min(64, 1 << (channels - 1).bit_length())
        return {
            starts: Plane(positions=schedule.positions + reach, slabs=ceil_div(channels, width), width=width)
            for starts, reach in reaches.items()
        }

    @cached_property
    def ring(self) -> Ring:
        schedule, stage_bytes = self.schedule, sum(plane.bytes for plane in self.planes.values())
        return Ring(
            stages=schedule.stages, stage_bytes=stage_bytes, consumers=schedule.consumers, producers=schedule.producers
        )

    @cached_property
    def panel(self) -> Panel:
        """The weights of one tap of one set."""
        return Panel(
            dtype=self.source.load.dtype,
            count=self.schedule.out_width,
            depth=self.schedule.in_width,
            k_major=self.forward,
        )

    @property
    def weight_bytes(self) -> int:
        return round_up(self.schedule.sets * self.conv.taps * self.panel.bytes, ALIGNMENT)

    @property
    def resident_bytes(self) -> int:
        """The weights, and the consumers' staging."""
        return self.weight_bytes + self.schedule.consumers * store.STAGING_BYTES

    @property
    def set_columns(self) -> int:
        return min(self.schedule.merged * self.out_channels, self.schedule.out_width)

    @property
    def item_sizes(self) -> list[int]:
        schedule = self.schedule
        return [
            ceil_div(self.conv.groups, schedule.merged * schedule.sets),
            ceil_div(self.out_channels, schedule.out_width),
        ]

    @property
    def steps(self) -> int:
        """Of all shares together."""
        return ceil_div(self.positions.count, self.schedule.positions)

    @property
    def shares(self) -> int:
        return max(1, min(self.processors // math.prod(self.item_sizes), self.steps))

    @property
    def blocks(self) -> int:
        return self.shares * math.prod(self.item_sizes)

    @cached_property
    def output(self) -> Output:
        """With the groups and their channels as one name, "channel"."""
        sizes = {"g": self.conv.groups, "k" if self.forward else "c": self.out_channels}
        return self.conv.output.rewrite(flatten("channel", sizes, self.conv.output))

    @cached_property
    def store_lanes(self) -> int:
        channels = self.out_channels * (
            1 if self.item_sizes[1] > 1 else math.gcd(self.conv.groups, self.schedule.merged)
        )
        return vector_width(self.output.place.offset, "channel", channels, VECTOR)

    def emit(self, block: Block) -> None:
        schedule = self.schedule
        share, group, tile = unravel(block.index, [self.shares, *self.item_sizes])
        group, first_out = group * (schedule.merged * schedule.sets), tile * schedule.out_width
        # Shares take steps in turn, so that all blocks read nearby pixels at one time, and meet in L2.
        steps = ceil_div(self.steps - share, self.shares)

        def first_position(step: Value) -> Value:
            return (step * self.shares + share) * schedule.positions

        def produce(producer: Int) -> None:
            sets = Sets(schedule.sets, schedule.in_width, schedule.merged)
            channels = self.source.channels(block, next(iter(self.planes.values())), sets, group)

            def copy(step: Value, to: Pointer) -> None:
                first = first_position(step)
                for starts, plane in self.planes.items():
                    plane.copy(
                        block,
                        to,
                        *channels,
                        lambda row: self.source.vectors_to(self.positions.source(first + row, starts)),
                    )
                    to += plane.bytes

            self.ring.fill(block, producer, steps, copy)

        def consume(warpgroup: Value) -> None:
            self._load_weights(block, group, first_out)

            @fold(0, steps, Turn())
            def _(step: Value, turn: Turn) -> Turn:
                stage, stride = self.ring.wait(block, turn), schedule.consumers * wgmma.ROWS
                for row in loop(warpgroup * wgmma.ROWS, schedule.positions, stride):
                    for phase in self.phases:
                        sums = self._multiply(block, stage, row, phase)
                        self.ring.release(block, turn, phase is self.phases[-1] and row + stride >= schedule.positions)
                        self._write(block, phase, first_position(step) + row, group, first_out, sums)
                return self.ring.after(turn)

        self.ring.run(block, produce, consume, arrivals=wgmma.THREADS)

    def _load_weights(self, block: Block, group: Int, first_out: Int) -> None:
        conv, schedule, panel = self.conv, self.schedule, self.panel
        base, threads = self.ring.memory(block, schedule.stages), schedule.consumers * wgmma.THREADS
        outs = min(self.out_channels, schedule.out_width)
        k_size, c_size = (outs, conv.c) if self.forward else (conv.k, outs)
        if schedule.merged > 1 or self.source.width < schedule.in_width:
            for offset in loop(block.thread * VECTOR_BYTES, self.weight_bytes, threads * VECTOR_BYTES):
                (base + offset).cast(I32).store(constant(0, I32, 4))
            self.ring.sync_consumers()

        weights = conv.inputs["w"]
        weights = weights.rewrite(flatten("tap", {f"f{n}": axis.filter for n, axis in enumerate(conv.axes)}, weights))
        shape, lanes = (schedule.sets * schedule.merged, k_size, conv.taps, c_size), math.gcd(conv.c, c_size, VECTOR)
        vectors = math.prod(shape) // lanes
        batch = min(ceil_div(vectors, threads), _LOADS_IN_FLIGHT)
        for first in loop(block.thread, vectors, threads * batch):
            pending = []
            for vector in (first + number * threads for number in range(batch)):
                member, k, tap, c = unravel(vector * lanes, shape)
                names = {
                    "g": group + member,
                    "k": k + first_out * self.forward,
                    "c": c + first_out * (not self.forward),
                }
                exists = (vector < vectors) & (names["g"] < conv.groups) & (names["k"] < conv.k) & (names["c"] < conv.c)
                value = block.scope.bind(tap=tap, **names).evaluate(weights, along="c", lanes=lanes, where=exists)
                number, member = unravel(member, (0, schedule.merged))
                k, c = member * k_size + k, member * c_size + c
                offset = (number * conv.taps + tap) * panel.bytes + panel.unswizzled(
                    *((k, c) if self.forward else (c, k))
                )
                pending.append((base + wgmma.swizzle(offset, panel.row_bytes), exists, value))
            for place, exists, value in pending:
                place.cast(panel.dtype).store(convert(value, panel.dtype), where=exists)
        nvvm.fence_async_proxy()
        self.ring.sync_consumers()

    def _multiply(self, block: Block, stage: Pointer, row: Value, phase: Phase) -> list[Value]:
        """The registers of all sets, side by side."""
        schedule, panel, kept = self.schedule, self.panel, round_up(self.set_columns, VECTOR) // 2
        if not phase.taps:
            return [constant(0, F32)] * (kept * schedule.sets)
        plane_starts = dict(
            zip(self.planes, itertools.accumulate((plane.bytes for plane in self.planes.values()), initial=0))
        )
        row_bytes = next(iter(self.planes.values())).row_bytes
        pixels = wgmma.Matrix.at(stage.cast(panel.dtype), row_bytes).moved(row * row_bytes).opaque()
        weights = panel.matrix(self.ring.memory(block, schedule.stages)).opaque()
        sums = [wgmma.unset(F32, schedule.out_width)] * schedule.sets
        with wgmma.batch():
            for count, ((tap, offsets), depth) in enumerate(
                itertools.product(phase.taps, range(0, panel.depth, STEP_CHANNELS))
            ):
                starts, ahead = self.positions.tap(offsets)
                for number in range(schedule.sets):
                    slab, channel = divmod(number * schedule.in_width + depth, self.planes[starts].width)
                    a = pixels.moved(
                        plane_starts[starts] + slab * self.planes[starts].slab_bytes + ahead * row_bytes + 2 * channel
                    )
                    b = weights.moved((number * self.conv.taps + tap) * panel.bytes + panel.unswizzled(0, depth))
                    sums[number] = wgmma.multiply(sums[number], a, b, add=count > 0)
        wgmma.wait(0)
        return [register for each in sums for register in wgmma.registers(each)[:kept]]

    def _write(self, block: Block, phase: Phase, first: Value, group: Int, first_out: Int, sums: list[Value]) -> None:
        conv, schedule = self.conv, self.schedule
        sizes = {name: size for name, size in conv.sizes(conv.direction).items() if name[0] in "io"}

        def locate(row: Value) -> store.Row:
            pixel = self.positions.output(first + row)
            exists, names = pixel.exists, {"n": pixel.batch}
            for (name, size), coordinate, start, step in zip(
                sizes.items(), pixel.coordinates, phase.start, phase.steps
            ):
                names[name] = coordinate * step + start
                exists &= size % step == 0 or names[name] < size
            scope = block.scope.bind(**{name: select(exists, value, 0) for name, value in names.items()})
            return store.Row(scope, exists, group * self.out_channels + first_out)

        end = minimum(group + schedule.merged * schedule.sets, conv.groups) * self.out_channels
        rows = store.Rows(locate=locate, along="channel", end=end, lanes=self.store_lanes)
        store.store_sums(
            block, [self.output], [sums], rows, self.ring.memory(block, schedule.stages) + self.weight_bytes
        )

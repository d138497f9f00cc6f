"""Forward and backward-data on halo tiles, with a block's weights resident in shared memory.

A tap is one product on the same plane of pixels, a few rows further on. Narrow groups are multiplied several at a time,
with block-diagonal weights.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial

from ckiree.dialects import wgmma
from ckiree.dialects.control import loop
from ckiree.dialects.dtypes import F32, I32
from ckiree.dialects.memory import VECTOR_BYTES, Pointer
from ckiree.dialects.values import Int, Value, ceil_div, constant, minimum, round_up, unravel
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.epilogue.registers import staging_bytes
from ckiree.lowering.kernel.panel import Panel
from ckiree.lowering.kernel.streams import Copy, Filling, Release, Stream, Streams, streams_for
from ckiree.lowering.kernel.strips import Strips
from ckiree.lowering.rewrites.tf32 import nudged
from ckiree.lowering.schedules.halo.images import Sets
from ckiree.lowering.schedules.halo.planes import Plane, transform_registers
from ckiree.lowering.schedules.halo.sweep import Phase, Starts, Sweep
from ckiree.lowering.spec.expressions import flatten
from ckiree.lowering.spec.sizes import typical
from ckiree.lowering.spec.specs import Convolution

_LOADS_IN_FLIGHT = 8


@dataclass(frozen=True, kw_only=True)
class HaloResident:
    """A block has `sets` sets of channels. Each is `merged` whole groups, or a tile of one group's outputs."""

    in_width: int
    out_width: int
    merged: int
    sets: int
    sliding_axes: int
    strips: int
    positions: int  # In one stage. Without wgmma, a consumer multiplies all of its share at once.
    stages: int
    consumers: int
    producers: int  # With none, the consumers copy too.


@dataclass(frozen=True)
class ResidentKernel:
    sweep: Sweep
    schedule: HaloResident
    strips: Strips

    @property
    def conv(self) -> Convolution:
        return self.sweep.conv

    @property
    def height(self) -> int:
        """The strips that a consumer multiplies at once."""
        return 1 if self.strips.target.has_wgmma else self.schedule.positions // self.schedule.consumers // wgmma.ROWS

    @cached_property
    def planes(self) -> dict[Starts, Plane]:
        channels = self.schedule.sets * self.schedule.in_width
        width = min(self.sweep.source.line, 1 << (channels - 1).bit_length())
        plane = partial(Plane, image=self.sweep.source, strips=self.strips, slabs=ceil_div(channels, width))
        return {
            starts: plane(positions=self.schedule.positions + reach, width=width)
            for starts, reach in self.sweep.reaches.items()
        }

    @cached_property
    def plane_starts(self) -> dict[Starts, int]:
        return dict(zip(self.planes, itertools.accumulate((plane.bytes for plane in self.planes.values()), initial=0)))

    @cached_property
    def ring(self) -> Streams:
        schedule, stage_bytes = self.schedule, sum(plane.bytes for plane in self.planes.values())
        return streams_for(
            self.strips,
            stages=schedule.stages,
            stage_bytes=stage_bytes,
            consumers=schedule.consumers,
            producers=schedule.producers,
            transform_registers=transform_registers(self.sweep.source),
        )

    @cached_property
    def panel(self) -> Panel:
        """The weights of one tap of one set."""
        return Panel(
            dtype=self.sweep.source.dtype,
            count=self.schedule.out_width,
            depth=self.schedule.in_width,
            k_major=self.sweep.k_major,
        )

    @property
    def weight_bytes(self) -> int:
        return round_up(self.schedule.sets * self.conv.taps * self.panel.bytes, self.strips.alignment)

    @property
    def resident_bytes(self) -> int:
        """The weights, and the consumers' staging."""
        return self.weight_bytes + self.schedule.consumers * staging_bytes(self.conv.epilogue, self.strips.target)

    @property
    def set_columns(self) -> int:
        return min(self.schedule.merged * self.sweep.out_channels, self.schedule.out_width)

    @property
    def item_sizes(self) -> list[int]:
        schedule = self.schedule
        return [
            ceil_div(self.conv.groups, schedule.merged * schedule.sets),
            ceil_div(self.sweep.out_channels, schedule.out_width),
        ]

    @property
    def steps(self) -> int:
        """Of all shares together, at typical sizes."""
        return ceil_div(typical(self.sweep.positions.count), self.schedule.positions)

    @property
    def shares(self) -> int:
        most = self.strips.target.processors // math.prod(self.item_sizes)
        return max(1, most if self.sweep.positions.varies else min(most, self.steps))

    @property
    def blocks(self) -> int:
        return self.shares * math.prod(self.item_sizes)

    @property
    def group_run(self) -> int:
        return math.gcd(self.conv.groups, self.schedule.merged)

    def emit(self, block: Block) -> None:
        schedule = self.schedule
        share, group, tile = unravel(block.index, [self.shares, *self.item_sizes])
        group, first_out = group * (schedule.merged * schedule.sets), tile * schedule.out_width
        # Shares take steps in turn, so that all blocks read nearby pixels at one time, and meet in L2.
        steps = ceil_div(ceil_div(self.sweep.positions.count, schedule.positions) - share, self.shares)

        def first_position(step: Int) -> Value:
            return (step * self.shares + share) * schedule.positions

        def copier() -> Copy:
            sets, warps = Sets(schedule.sets, schedule.in_width, schedule.merged), self.ring.copying_warps
            own = next(iter(self.planes.values())).first_channel(block)
            channels = self.sweep.source.channels(block, own, sets, group)

            def copy(step: Int, stage: Pointer) -> Iterator[Filling]:
                first = first_position(step)
                for starts, plane in self.planes.items():
                    to = stage + self.plane_starts[starts]
                    yield self.sweep.filling(block, warps, plane, to, channels, first, starts, schedule.positions)

            return copy

        def consume(warpgroup: Value, stream: Stream) -> None:
            self._load_weights(block, group, first_out)
            outs, staging = self.sweep.out_channels, self.ring.memory(block, schedule.stages) + self.weight_bytes
            channels = (
                group * outs + first_out,
                minimum(group + schedule.merged * schedule.sets, self.conv.groups) * outs,
            )

            @stream.each
            def _(step: Value, stage: Pointer, release: Release) -> None:
                rows = self.height * wgmma.ROWS
                stride = schedule.consumers * rows
                for row in loop(warpgroup * rows, schedule.positions, stride):
                    first = first_position(step) + row
                    for phase in self.sweep.phases:
                        self.sweep.prefetch(block, phase, first, channels, schedule.sets * self.set_columns)
                    for phase in self.sweep.phases:
                        sums = self._multiply(block, stage, row, phase)
                        release(phase is self.sweep.phases[-1] and row + stride >= schedule.positions)
                        self.sweep.write(block, self.strips, phase, first, channels, self.group_run, sums, staging)

        self.ring.stream(block, steps, copier, consume)

    def _load_weights(self, block: Block, group: Int, first_out: Int) -> None:
        conv, schedule, panel = self.conv, self.schedule, self.panel
        base, threads = self.ring.memory(block, schedule.stages), schedule.consumers * self.strips.threads
        outs = min(self.sweep.out_channels, schedule.out_width)
        sizes = {"k": outs, "c": conv.c} if self.sweep.forward else {"k": conv.k, "c": outs}
        across, along = self.sweep.weight_names
        # What no weight overwrites must be zero, or its NaN would start a search.
        has_spare_outs = self.sweep.out_channels % schedule.out_width and self.sweep.epilogue.terms
        if schedule.merged > 1 or self.sweep.source.width < schedule.in_width or has_spare_outs:
            for offset in loop(block.thread * VECTOR_BYTES, self.weight_bytes, threads * VECTOR_BYTES):
                (base + offset).cast(I32).store(constant(0, I32, 4))
            self.ring.sync(block)

        weights = nudged(conv.inputs["w"]) if panel.dtype == F32 and not conv.options.tf32 else conv.inputs["w"]
        weights = weights.rewrite(flatten("tap", {f"f{n}": axis.filter for n, axis in enumerate(conv.axes)}, weights))
        shape = schedule.sets * schedule.merged, sizes[across], conv.taps, sizes[along]
        lanes = math.gcd(getattr(conv, along), sizes[along], self.sweep.source.vector)
        vectors = math.prod(shape) // lanes
        swizzle = self.strips.swizzle(panel.row_bytes, transposed=not panel.k_major)
        batch = min(ceil_div(vectors, threads), _LOADS_IN_FLIGHT)
        for first in loop(block.thread, vectors, threads * batch):
            pending = []
            for vector in (first + number * threads for number in range(batch)):
                member, row, tap, place = unravel(vector * lanes, shape)
                k, c = (row, place) if along == "c" else (place, row)
                names = {
                    "g": group + member,
                    "k": k + first_out * self.sweep.forward,
                    "c": c + first_out * (not self.sweep.forward),
                }
                exists = (vector < vectors) & (names["g"] < conv.groups) & (names["k"] < conv.k) & (names["c"] < conv.c)
                value = block.scope.bind(tap=tap, **names).evaluate(weights, along=along, lanes=lanes, where=exists)
                number, member = unravel(member, (0, schedule.merged))
                k, c = member * sizes["k"] + k, member * sizes["c"] + c
                offset = (number * conv.taps + tap) * panel.bytes + panel.unswizzled(
                    *((k, c) if self.sweep.forward else (c, self.strips.row_at(k)))
                )
                pending.append((base + swizzle(offset), exists, value))
            for place, exists, value in pending:
                swizzle.store(place, block.scope.convert(value, panel.dtype), exists)
        self.strips.publish()
        self.ring.sync(block)

    def _multiply(self, block: Block, stage: Pointer, row: Value, phase: Phase) -> list[list[Value]]:
        """For each strip, the registers of all sets, side by side."""
        schedule, panel, strips = self.schedule, self.panel, self.strips
        kept = strips.register_count(round_up(self.set_columns, strips.kept_unit))
        if not phase.taps:
            return [[constant(0, F32)] * (kept * schedule.sets)] * self.height
        row_bytes = next(iter(self.planes.values())).row_bytes
        pixels = strips.anew(wgmma.Matrix.at(stage.cast(panel.dtype), row_bytes).moved(row * row_bytes))
        weights = strips.anew(panel.matrix(self.ring.memory(block, schedule.stages)))
        sums = [[strips.unset(schedule.out_width)] * self.height] * schedule.sets
        taps = [(starts, tap) for starts, each in phase.taps.items() for tap in each]
        with strips.batch():
            for count, ((starts, tap), k) in enumerate(
                itertools.product(taps, range(0, panel.depth, self.sweep.source.step))
            ):
                plane = self.planes[starts]
                for number in range(schedule.sets):
                    slab, channel = divmod(number * schedule.in_width + k, plane.width)
                    a = self.sweep.positions.moved(pixels, tap.ahead)
                    a = a.moved(self.plane_starts[starts] + slab * plane.slab_bytes + channel * panel.dtype.bytes)
                    b = weights.moved((number * self.conv.taps + tap.number) * panel.bytes + panel.unswizzled(0, k))
                    sums[number] = strips.multiply_stack(block, sums[number], a, b, add=count > 0)
        strips.wait()
        return [[register for each in strip for register in strips.registers(each)[:kept]] for strip in zip(*sums)]

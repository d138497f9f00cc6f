"""Forward and backward-data on halo tiles for wide groups, whose weights stream through shared memory.

For each 128 bytes of source channels, a plane of pixels is loaded once, and then the weights of one tap after another.
This is what a block copies, multiplies and writes; `streamed_feeds` says which threads do that, and when.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ckiree.dialects import wgmma
from ckiree.dialects.memory import Pointer
from ckiree.dialects.values import Int, Value, ceil_div, maximum, minimum, round_up, unravel, value_of
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.panel import Panel
from ckiree.lowering.kernel.strips import Strips, Sums
from ckiree.lowering.schedules.halo.images import ROW_BYTES, Sets
from ckiree.lowering.schedules.halo.planes import Plane, PlaneFilling
from ckiree.lowering.schedules.halo.sweep import Phase, Starts, Sweep, Tap
from ckiree.lowering.spec.expressions import Load
from ckiree.lowering.spec.sizes import typical


@dataclass(frozen=True, kw_only=True)
class HaloStreamed:
    """Each consumer has 64 positions of a tile, or without wgmma, as many times that as fit."""

    consumers: int
    columns: int
    sliding_axes: int
    strips: int
    plane_stages: int
    weight_stages: int


class StreamedTile(NamedTuple):
    group: Int
    position: Int
    column: Int


@dataclass(frozen=True)
class StreamedKernel:
    sweep: Sweep
    schedule: HaloStreamed
    first_weight: Load
    weight_strides: list[int]  # Along the rows, the taps and the groups.
    strips: Strips
    height: int = 1  # The strips of one consumer.

    @property
    def rows(self) -> int:
        return self.schedule.consumers * self.height * wgmma.ROWS

    @property
    def depth(self) -> int:
        """Source channels in one step."""
        return self.sweep.source.line

    @cached_property
    def panel(self) -> Panel:
        count = self.schedule.columns if self.sweep.k_major else round_up(self.schedule.columns, self.depth)
        return Panel(dtype=self.sweep.source.dtype, count=count, depth=self.depth, k_major=self.sweep.k_major)

    def plane(self, taps: Sequence[Tap]) -> Plane:
        positions = self.rows + max(tap.ahead for tap in taps)
        return Plane(image=self.sweep.source, strips=self.strips, positions=positions, slabs=1, width=self.depth)

    @cached_property
    def plane_bytes(self) -> int:
        return max(self.plane(taps).bytes for phase in self.sweep.phases for taps in phase.taps.values())

    @property
    def tile_counts(self) -> list[int]:
        """At typical sizes."""
        return self._tile_counts(typical(self.sweep.positions.count))

    def _tile_counts(self, positions: Int) -> list[Int]:
        sweep = self.sweep
        return [sweep.conv.groups, ceil_div(positions, self.rows), ceil_div(sweep.out_channels, self.schedule.columns)]

    @property
    def tiles(self) -> Int:
        return math.prod(self._tile_counts(self.sweep.positions.count))

    def tile(self, number: Int) -> StreamedTile:
        group, row, column = unravel(number, self._tile_counts(self.sweep.positions.count))
        return StreamedTile(group, row * self.rows, column * self.schedule.columns)

    @property
    def blocks(self) -> int:
        whole, rest, sharers = self.waves(math.prod(self.tile_counts))
        return self.strips.target.processors if self.sweep.positions.varies or whole else rest * sharers

    def waves(self, tiles: Int) -> tuple[Int, Int, Int]:
        """The tiles of whole waves, and the rest. On rings, so many blocks share the phases of each of those."""
        target, phases = self.strips.target, len(self.sweep.phases)
        rest, shares = tiles % target.processors, phases > 1 and target.has_tma
        return tiles - rest, rest, minimum(target.processors // maximum(rest, 1), phases) if shares else 1

    def plane_filling(
        self, block: Block, warps: int, to: Pointer, tile: StreamedTile, channel: Int, phase: Phase, starts: Starts
    ) -> PlaneFilling:
        sweep, plane = self.sweep, self.plane(phase.taps[starts])
        channels = sweep.source.channels(block, plane.first_channel(block), Sets(1, self.depth, 1), tile.group, channel)
        # All planes' addresses would not fit in the registers, so they are worked out again each time.
        first = self.strips.opaque(value_of(tile.position))
        return sweep.filling(block, warps, plane, to, channels, first, starts, self.rows)

    def pixels(self, plane: Pointer, warpgroup: Int) -> wgmma.Matrix:
        """A consumer's part of a plane."""
        return wgmma.Matrix.at(
            plane.cast(self.panel.dtype) + warpgroup * (self.height * wgmma.ROWS * self.depth), ROW_BYTES
        )

    def zeros(self) -> list[Sums]:
        return [self.strips.zeros(self.schedule.columns)] * self.height

    def multiply(self, block: Block, sums: list[Sums], pixels: wgmma.Matrix, stage: Pointer) -> list[Sums]:
        """One tap, whose weights are in the stage."""
        with self.strips.batch():
            for k in range(0, self.depth, self.sweep.source.step):
                weights = self.panel.matrix(stage).moved(self.panel.unswizzled(0, k))
                sums = self.strips.multiply_stack(block, sums, pixels.moved(k * self.panel.dtype.bytes), weights)
        return sums

    def write(
        self, block: Block, sums: list[Sums], tile: StreamedTile, phase: Phase, warpgroup: Value, staging: Pointer
    ) -> None:
        first = tile.group * self.sweep.out_channels
        channels = (first + tile.column, first + self.sweep.out_channels)
        position = tile.position + warpgroup * (self.height * wgmma.ROWS)
        self.sweep.write(
            block, self.strips, phase, position, channels, 1, list(map(self.strips.registers, sums)), staging
        )

"""Forward and backward-data on halo tiles for wide groups, whose weights stream through a second ring.

For each 64 source channels, a plane of pixels is loaded once, and TMA brings the weights of one tap after another.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

from ckiree.dialects import nvvm, tma, wgmma
from ckiree.dialects.control import branch, fold, when
from ckiree.dialects.dtypes import F32, I8
from ckiree.dialects.memory import Pointer
from ckiree.dialects.values import Int, Value, ceil_div, maximum, minimum, round_up, select, unravel, value_of
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.epilogue.fragments import Fragment
from ckiree.lowering.kernel.panel import Panel
from ckiree.lowering.kernel.ring import SCRATCH_OFFSET, Ring, Turn
from ckiree.lowering.kernel.strips import WARPS
from ckiree.lowering.schedules.halo.layout import Plane, Sets
from ckiree.lowering.schedules.halo.sweep import Phase, Sweep
from ckiree.lowering.schedules.hopper_gemm.kernel import DESCRIPTORS
from ckiree.lowering.spec.expressions import Load
from ckiree.lowering.spec.sizes import typical

DEPTH = 64  # Source channels in one step.


@dataclass(frozen=True, kw_only=True)
class HaloStreamed:
    """Each consumer has 64 positions of a tile."""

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
    weight_strides: list[int]  # Along k, the taps and the groups.
    processors: int

    @property
    def rows(self) -> int:
        return self.schedule.consumers * wgmma.ROWS

    @cached_property
    def panel(self) -> Panel:
        count = self.schedule.columns if self.sweep.forward else round_up(self.schedule.columns, DEPTH)
        return Panel(dtype=self.sweep.source.load.dtype, count=count, depth=DEPTH, k_major=self.sweep.forward)

    def plane(self, reach: int) -> Plane:
        return Plane(positions=self.rows + reach, slabs=1, width=DEPTH)

    @cached_property
    def weights(self) -> Ring:
        return Ring(
            stages=self.schedule.weight_stages,
            stage_bytes=self.panel.bytes,
            consumers=self.schedule.consumers,
            arrivals=1,
            producer_registers=64,
        )

    @cached_property
    def planes(self) -> Ring:
        return self.weights.followed_by(
            self.schedule.plane_stages, self.plane(max(self.sweep.reaches.values())).bytes, wgmma.THREADS
        )

    @property
    def tile_counts(self) -> list[int]:
        """At typical sizes."""
        return self._tile_counts(typical(self.sweep.positions.count))

    def _tile_counts(self, positions: Int) -> list[Int]:
        sweep = self.sweep
        return [sweep.conv.groups, ceil_div(positions, self.rows), ceil_div(sweep.out_channels, self.schedule.columns)]

    @property
    def blocks(self) -> int:
        whole, rest, sharers = self.waves(math.prod(self.tile_counts))
        return self.processors if self.sweep.positions.varies or whole else rest * sharers

    def emit(self, block: Block) -> None:
        descriptor = block.buffer(DESCRIPTORS, I8) + block.index * tma.DESCRIPTOR_BYTES
        self.weights.run(
            block,
            lambda _: self._produce(block, descriptor),
            lambda warpgroup: self._consume(block, warpgroup),
            beside=self.planes,
        )

    def _walk(self, block: Block, body: Callable[[StreamedTile, Phase, Any], Any]) -> None:
        """Runs `body` on each phase of this block's tiles, with the turns of the two rings as its state."""
        counts, phases = self._tile_counts(self.sweep.positions.count), self.sweep.phases
        whole, rest, sharers = self.waves(math.prod(counts))

        @fold(block.index, whole + rest * sharers, (Turn(), Turn()), self.blocks)
        def _(number: Value, turns: Any) -> Any:
            is_whole, (last, turn) = len(phases) == 1 or number < whole, unravel(number - whole, (0, sharers))
            group, row, column = unravel(select(is_whole, number, whole + last), counts)
            tile = StreamedTile(group, row * self.rows, column * self.schedule.columns)
            for place, phase in enumerate(phases):
                is_own = is_whole is True or is_whole | value_of(turn).eq(place % sharers)
                turns = branch(is_own, partial(body, tile, phase, turns), partial(tuple, turns), turns)
            return turns

    def waves(self, tiles: Int) -> tuple[Int, Int, Int]:
        """The tiles of whole waves, and the rest. So many blocks share the phases of each of those."""
        rest = tiles % self.processors
        phases = len(self.sweep.phases)
        return tiles - rest, rest, minimum(self.processors // maximum(rest, 1), phases) if phases > 1 else 1

    def _produce(self, block: Block, descriptor: Pointer) -> None:
        sweep, panel, leads = self.sweep, self.panel, block.warp.eq(4 * self.schedule.consumers)

        def load_weights(tile: StreamedTile, channel: Value, tap: int, turn: Turn) -> None:
            to, full = self.weights.acquire(block, turn), self.weights.full(block, turn)
            with when(nvvm.elect()):
                nvvm.arrive_expecting(full, panel.bytes)
                for column in range(0, panel.count, panel.count if sweep.forward else DEPTH):
                    c, k = (channel, tile.column) if sweep.forward else (tile.column + column, channel)
                    tma.load_box(to + panel.unswizzled(column, 0), descriptor, [c, k, tap, tile.group], full)

        def load(tile: StreamedTile, phase: Phase, turns: Any) -> Any:
            @fold(0, sweep.source.width, turns, DEPTH)
            def after(channel: Value, turns: Any) -> Any:
                plane_turn, weight_turn = turns
                for starts, taps in phase.taps.items():
                    plane = self.plane(max(tap.ahead for tap in taps))
                    channels = sweep.source.channels(block, plane, Sets(1, DEPTH, 1), tile.group, channel)
                    # All planes' addresses would not fit in the registers, so they are worked out again each time.
                    first = nvvm.opaque(value_of(tile.position))
                    sweep.copy(
                        block, WARPS, plane, self.planes.acquire(block, plane_turn), channels, first, starts, self.rows
                    )
                    nvvm.arrive_after_copies(self.planes.full(block, plane_turn))
                    plane_turn = self.planes.after(plane_turn)
                    for tap in taps:
                        with when(leads):
                            load_weights(tile, channel, tap.number, weight_turn)
                        weight_turn = self.weights.after(weight_turn)
                return plane_turn, weight_turn

            return after

        with when(leads):
            conv, box = sweep.conv, [DEPTH, panel.count if sweep.forward else DEPTH, 1, 1]
            tensor = tma.TensorMap(
                base=block.scope.pointer(self.first_weight),
                sizes=[conv.c, conv.k, conv.taps, conv.groups],
                strides=self.weight_strides,
                box=box,
            )
            tma.write_descriptor(tensor, descriptor, block.shared + SCRATCH_OFFSET, block.lane)
        self._walk(block, load)
        nvvm.finish_copies()

    def _consume(self, block: Block, warpgroup: Value) -> None:
        sweep, panel = self.sweep, self.panel

        def multiply(pixels: wgmma.Matrix, stage: Pointer, sums: Value) -> Value:
            with wgmma.batch():
                for k in range(0, DEPTH, wgmma.DEPTH_BYTES // 2):
                    sums = wgmma.multiply(sums, pixels.moved(2 * k), panel.matrix(stage).moved(panel.unswizzled(0, k)))
            return sums

        def run(tile: StreamedTile, phase: Phase, turns: Any) -> Any:
            @fold(0, sweep.source.width, (wgmma.zeros(F32, self.schedule.columns), *turns), DEPTH)
            def after(_: Value, state: Any) -> Any:
                sums, plane_turn, weight_turn = state
                for taps in phase.taps.values():
                    plane = self.planes.wait(block, plane_turn).cast(panel.dtype) + warpgroup * (wgmma.ROWS * DEPTH)
                    previous = weight_turn
                    for tap in taps:
                        pixels = sweep.positions.moved(wgmma.Matrix.at(plane, 2 * DEPTH), tap.ahead)
                        sums = multiply(pixels, self.weights.wait(block, weight_turn), sums)
                        if tap is not taps[0]:
                            wgmma.wait(1)
                            self.weights.release(block, previous)
                        previous, weight_turn = weight_turn, self.weights.after(weight_turn)
                    wgmma.wait(0)
                    self.weights.release(block, previous)
                    self.planes.release(block, plane_turn)
                    plane_turn = self.planes.after(plane_turn)
                return sums, plane_turn, weight_turn

            first, staging = tile.group * sweep.out_channels, self.planes.memory(block, self.planes.stages)
            channels, position = (
                (first + tile.column, first + sweep.out_channels),
                tile.position + warpgroup * wgmma.ROWS,
            )
            sweep.write(
                block, phase, position, channels, 1, Fragment.of_wgmma(block.thread, wgmma.registers(after[0])), staging
            )
            return after[1:]

        self._walk(block, run)

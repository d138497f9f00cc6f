"""How a `HaloStreamed` block gets its planes and weights: through Hopper's two rings, or with all threads in step."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from ckiree.dialects import nvvm, tma, wgmma
from ckiree.dialects.control import branch, fold, when
from ckiree.dialects.dtypes import I8, I64
from ckiree.dialects.memory import VECTOR_BYTES, Pointer
from ckiree.dialects.values import Bool, Int, Value, look_up, pick, select, unravel, value_of
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.ring import SCRATCH_OFFSET, Ring, Turn
from ckiree.lowering.kernel.streams import Filling, LockstepStreams, Stores, producer_registers
from ckiree.lowering.kernel.strips import WARPS, Sums
from ckiree.lowering.schedules.halo.planes import transform_registers
from ckiree.lowering.schedules.halo.streamed import StreamedKernel, StreamedTile
from ckiree.lowering.schedules.halo.sweep import Phase, Starts
from ckiree.lowering.schedules.hopper_gemm.kernel import DESCRIPTORS

_LEAST_PRODUCER_REGISTERS = 64


@dataclass(frozen=True)
class RingFeed:
    """The producer's threads copy planes into one ring, and its leading warp has TMA bring weights into another.

    If planes are transformed, the other warps copy them alone, so that the weights go on while those wait.
    """

    kernel: StreamedKernel

    @cached_property
    def weights(self) -> Ring:
        kernel = self.kernel
        registers = producer_registers(transform_registers(kernel.sweep.source))
        return Ring(
            stages=kernel.schedule.weight_stages,
            stage_bytes=kernel.panel.bytes,
            consumers=kernel.schedule.consumers,
            arrivals=1,
            producer_registers=max(_LEAST_PRODUCER_REGISTERS, registers),
        )

    @cached_property
    def planes(self) -> Ring:
        kernel = self.kernel
        arrivals = self.copying_warps * kernel.strips.target.lanes
        return self.weights.followed_by(kernel.schedule.plane_stages, kernel.plane_bytes, arrivals)

    @property
    def copying_warps(self) -> int:
        return WARPS - bool(self.kernel.sweep.source.transform)

    @property
    def streams(self) -> Ring:
        return self.weights

    @property
    def bytes(self) -> int:
        return self.weights.bytes + self.planes.bytes

    def emit(self, block: Block) -> None:
        descriptor = block.buffer(DESCRIPTORS, I8) + block.index * tma.DESCRIPTOR_BYTES
        self.weights.run(
            block, lambda _: self._produce(block, descriptor), partial(self._consume, block), beside=self.planes
        )

    def _walk(self, block: Block, body: Callable[[StreamedTile, Phase, Any], Any]) -> None:
        """Runs `body` on each phase of this block's tiles, with the turns of the two rings as its state."""
        kernel, phases = self.kernel, self.kernel.sweep.phases
        whole, rest, sharers = kernel.waves(kernel.tiles)

        @fold(block.index, whole + rest * sharers, (Turn(), Turn()), kernel.blocks)
        def _(number: Value, turns: Any) -> Any:
            is_whole, (last, turn) = len(phases) == 1 or number < whole, unravel(number - whole, (0, sharers))
            tile = kernel.tile(select(is_whole, number, whole + last))
            for place, phase in enumerate(phases):
                is_own = is_whole is True or is_whole | value_of(turn).eq(place % sharers)
                turns = branch(is_own, partial(body, tile, phase, turns), partial(tuple, turns), turns)
            return turns

    def _produce(self, block: Block, descriptor: Pointer) -> None:
        kernel, sweep, panel = self.kernel, self.kernel.sweep, self.kernel.panel
        leads = block.warp.eq(WARPS * kernel.schedule.consumers)
        box_rows = panel.count if panel.k_major else kernel.depth

        def load_weights(tile: StreamedTile, channel: Value, tap: int, turn: Turn) -> None:
            to, full = self.weights.acquire(block, turn), self.weights.full(block, turn)
            with when(nvvm.elect()):
                nvvm.arrive_expecting(full, panel.bytes)
                for column in range(0, panel.count, box_rows):
                    corner = (channel, tile.column) if panel.k_major else (tile.column + column, channel)
                    tma.load_box(
                        to + panel.unswizzled(column, 0), descriptor, tma.Corner([*corner, tap, tile.group]), full
                    )

        def load_plane(tile: StreamedTile, channel: Value, phase: Phase, starts: Starts, turn: Turn) -> None:
            to = self.planes.acquire(block, turn)
            filling = kernel.plane_filling(block, self.copying_warps, to, tile, channel, phase, starts)
            filling.start()
            if not sweep.source.transform:
                return nvvm.arrive_after_copies(self.planes.full(block, turn))
            nvvm.finish_copies()
            filling.finish()
            nvvm.fence_async_proxy()
            nvvm.arrive(self.planes.full(block, turn))

        def load(tile: StreamedTile, phase: Phase, turns: Any) -> Any:
            @fold(0, sweep.source.width, turns, kernel.depth)
            def after(channel: Value, turns: Any) -> Any:
                plane_turn, weight_turn = turns
                for starts, taps in phase.taps.items():
                    with when(self.copying_warps == WARPS or block.warp > WARPS * kernel.schedule.consumers):
                        load_plane(tile, channel, phase, starts, plane_turn)
                    plane_turn = self.planes.after(plane_turn)
                    for tap in taps:
                        with when(leads):
                            load_weights(tile, channel, tap.number, weight_turn)
                        weight_turn = self.weights.after(weight_turn)
                return plane_turn, weight_turn

            return after

        with when(leads):
            sizes = sweep.conv.sizes("w")
            tensor = tma.TensorMap(
                base=block.scope.pointer(kernel.first_weight),
                sizes=[*map(sizes.__getitem__, reversed(sweep.weight_names)), sweep.conv.taps, sweep.conv.groups],
                strides=kernel.weight_strides,
                box=[kernel.depth, box_rows, 1, 1],
            )
            tma.write_descriptor(tensor, descriptor, block.shared + SCRATCH_OFFSET, block.lane)
            tma.acquire_descriptors(descriptor)
        self._walk(block, load)
        nvvm.finish_copies()

    def _consume(self, block: Block, warpgroup: Value) -> None:
        kernel, sweep = self.kernel, self.kernel.sweep

        def run(tile: StreamedTile, phase: Phase, turns: Any) -> Any:
            @fold(0, sweep.source.width, (kernel.zeros(), *turns), kernel.depth)
            def after(_: Value, state: Any) -> Any:
                sums, plane_turn, weight_turn = state
                for taps in phase.taps.values():
                    plane, previous = kernel.pixels(self.planes.wait(block, plane_turn), warpgroup), weight_turn
                    for tap in taps:
                        pixels = sweep.positions.moved(plane, tap.ahead)
                        sums = kernel.multiply(block, sums, pixels, self.weights.wait(block, weight_turn))
                        if tap is not taps[0]:
                            wgmma.wait(1)
                            self.weights.release(block, previous)
                        previous, weight_turn = weight_turn, self.weights.after(weight_turn)
                    wgmma.wait(0)
                    self.weights.release(block, previous)
                    self.planes.release(block, plane_turn)
                    plane_turn = self.planes.after(plane_turn)
                return sums, plane_turn, weight_turn

            kernel.write(block, after[0], tile, phase, warpgroup, self.planes.memory(block, self.planes.stages))
            return after[1:]

        self._walk(block, run)


@dataclass(frozen=True)
class LockstepFeed:
    """While one tap is multiplied, the next one's weights are on their way, and before a plane's first, that plane.

    Each of two stages has room for a plane and for weights, which take their turns apart.
    """

    kernel: StreamedKernel

    @cached_property
    def streams(self) -> LockstepStreams:
        kernel = self.kernel
        return LockstepStreams(
            strips=kernel.strips,
            stages=2,
            stage_bytes=kernel.plane_bytes + kernel.panel.bytes,
            consumers=kernel.schedule.consumers,
            transform_registers=transform_registers(kernel.sweep.source),
        )

    @property
    def bytes(self) -> int:
        return self.streams.bytes

    def emit(self, block: Block) -> None:
        kernel, streams, warpgroup = self.kernel, self.streams, self.streams.warpgroup(block)
        busy = [phase for phase in kernel.sweep.phases if phase.taps]

        def begin(number: Int, phase: Phase, stages: tuple[Int, Int]) -> None:
            with when(number < kernel.tiles):
                fillings = self._plane_and_weights(block, kernel.tile(number), 0, phase, next(iter(phase.taps)), stages)
                for store in streams.start(fillings):
                    store()

        begin(block.index, busy[0], (0, 0))

        @fold(block.index, kernel.tiles, (0, 0), kernel.blocks)
        def _(number: Value, stages: Any) -> Any:
            tile = kernel.tile(number)
            for phase in kernel.sweep.phases:
                sums = kernel.zeros()
                if phase.taps:
                    sums, stages = self._multiply(block, warpgroup, tile, phase, stages)
                    tiles_on, following = divmod(busy.index(phase) + 1, len(busy))
                    begin(number + tiles_on * kernel.blocks, busy[following], stages)
                kernel.write(block, sums, tile, phase, warpgroup, streams.memory(block, streams.stages))
            return stages

    def _multiply(
        self, block: Block, warpgroup: Value, tile: StreamedTile, phase: Phase, stages: tuple[Int, Int]
    ) -> tuple[list[Sums], tuple[Int, Int]]:
        """Also gives the stages that are then free."""
        kernel, sweep, streams, planes = self.kernel, self.kernel.sweep, self.streams, list(phase.taps)

        def run_plane(channel: Value, starts: Starts, sums: list[Sums], stages: tuple[Int, Int]) -> Any:
            taps, (own, weights) = phase.taps[starts], stages
            pixels = kernel.pixels(streams.memory(block, own), warpgroup)

            def multiply(ahead: Int, sums: list[Sums], stage: Int) -> list[Sums]:
                moved = pixels.moved(ahead * pixels.row_bytes)
                return kernel.multiply(block, sums, moved, self._weights_at(block, stage))

            aheads = [value_of(sweep.positions.actual(tap.ahead)) for tap in taps]
            streams.land(block, [self._plane(block, tile, channel, phase, starts, own)])

            @fold(0, len(taps) - 1, (sums, weights))
            def state(number: Value, state: Any) -> Any:
                (sums, stage), following = state, look_up(number + 1, [tap.number for tap in taps])
                filling = _WeightsFilling(self, block, self._weights_at(block, stage ^ 1), tile, channel, following)
                sums = streams.step([filling], partial(multiply, pick(number, aheads), sums, stage))
                streams.land(block)
                return sums, stage ^ 1

            (sums, weights), (wraps, index) = state, divmod(planes.index(starts) + 1, len(planes))
            channel, stages = channel + wraps * kernel.depth, (own ^ 1, weights ^ 1)
            fillings = self._plane_and_weights(block, tile, channel, phase, planes[index], stages)
            last = partial(multiply, aheads[-1], sums, weights)
            return streams.step(fillings, last, where=not wraps or channel < sweep.source.width), stages

        @fold(0, sweep.source.width, (kernel.zeros(), stages), kernel.depth)
        def after(channel: Value, state: Any) -> Any:
            for starts in planes:
                state = run_plane(channel, starts, *state)
            return state

        return after

    def _plane(
        self, block: Block, tile: StreamedTile, channel: Int, phase: Phase, starts: Starts, stage: Int
    ) -> Filling:
        to = self.streams.memory(block, stage)
        return self.kernel.plane_filling(block, self.streams.copying_warps, to, tile, channel, phase, starts)

    def _plane_and_weights(
        self, block: Block, tile: StreamedTile, channel: Int, phase: Phase, starts: Starts, stages: tuple[Int, Int]
    ) -> list[Filling]:
        to, tap = self._weights_at(block, stages[1]), phase.taps[starts][0].number
        weights = _WeightsFilling(self, block, to, tile, channel, tap)
        return [self._plane(block, tile, channel, phase, starts, stages[0]), weights]

    def _weights_at(self, block: Block, stage: Int) -> Pointer:
        return self.streams.memory(block, stage) + self.kernel.plane_bytes


@dataclass(frozen=True)
class _WeightsFilling:
    """One tap's panel, whose rows are values of k."""

    feed: LockstepFeed
    block: Block
    to: Pointer
    tile: StreamedTile
    channel: Int
    tap: Int

    def start(self) -> Stores:
        kernel, block, tile, stores = self.feed.kernel, self.block, self.tile, Stores()
        conv, panel, (k_stride, tap_stride, group_stride) = kernel.sweep.conv, kernel.panel, kernel.weight_strides
        swizzle, lanes = kernel.strips.swizzle(panel.row_bytes, transposed=not panel.k_major), panel.widest
        per_pass, per_row = (
            kernel.schedule.consumers * kernel.strips.threads * lanes // kernel.depth,
            kernel.depth // lanes,
        )
        rows, slabs = (panel.count, 1) if panel.k_major else (kernel.depth, panel.count // kernel.depth)
        row, vector = unravel(block.thread, (0, per_row))
        k, c = (tile.column, self.channel) if panel.k_major else (self.channel, tile.column)
        k, c = k + row, c + vector * lanes
        terms = zip((k, self.tap, tile.group, c), (k_stride, tap_stride, group_stride, 1))
        source = block.scope.pointer(kernel.first_weight) + sum(value_of(at).resize(I64) * step for at, step in terms)
        inside = swizzle(
            (row if panel.k_major else kernel.strips.row_at(row)) * panel.row_bytes + vector * VECTOR_BYTES
        )
        for slab in range(slabs):
            for first in range(0, rows, per_pass):
                is_due: Bool = first + per_pass <= rows or row < rows - first
                exists = (k < conv.k - first) & (c < conv.c - slab * kernel.depth)
                place = self.to + inside + (slab * panel.slab_bytes + first * panel.row_bytes)
                at = source + value_of(first * k_stride + slab * kernel.depth, I64)
                if block.target.is_cuda:
                    with when(is_due):
                        nvvm.copy_async(place, at, VECTOR_BYTES, valid=exists)
                else:
                    stores.append(partial(swizzle.store, place, at.load_if(is_due & exists, lanes), is_due))
        return stores

    def finish(self) -> None:
        pass


Feed = RingFeed | LockstepFeed


def feed_of(kernel: StreamedKernel) -> Feed:
    return RingFeed(kernel) if kernel.strips.target.has_tma else LockstepFeed(kernel)

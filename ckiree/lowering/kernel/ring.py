"""The pipeline that NVIDIA's schedules share: producers fill stages of shared memory, and consumers use them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from ckiree.dialects import nvvm, wgmma
from ckiree.dialects.control import branch, fold, when
from ckiree.dialects.dtypes import I64
from ckiree.dialects.memory import Pointer
from ckiree.dialects.values import Int, Value, select
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.dispatch import Dispatch
from ckiree.lowering.kernel.panel import ALIGNMENT
from ckiree.lowering.targets import Target

MOST_STAGES = 16
SHARED_BYTES_PER_CLOCK = 128
HEADER_BYTES = ALIGNMENT  # The barriers, and scratch for tensor descriptors.
SCRATCH_OFFSET = 2 * MOST_STAGES * 8
REGISTERS_PER_LANE = 512  # Of all warpgroups together.
_CONSUMER_BARRIER = 1


def room_bytes(target: Target) -> int:
    """The shared memory after the header."""
    return target.shared_bytes - ALIGNMENT - HEADER_BYTES


def _await(block: Block, barrier: Pointer, parity: Int) -> None:
    (nvvm.wait if block.target.has_tma else nvvm.poll)(barrier, parity)


class Turn(NamedTuple):
    """A place in the ring. The phase flips with each lap."""

    stage: Int = 0
    phase: Int = 0


@dataclass(frozen=True, kw_only=True)
class Ring:
    """Consumers and producers are warpgroups, in that order. Every consumer uses every stage; producers take turns."""

    stages: int
    stage_bytes: int
    arrivals: int  # That make a stage full.
    consumers: int
    producers: int = 1
    producer_registers: int = 56  # The consumers get the rest,
    trades_registers: bool = True  # where warpgroups can.
    cluster: int = 1  # Blocks whose producers fill one another's stages.
    first_stage: int = 0  # Among the barriers.
    first_byte: int = HEADER_BYTES

    @property
    def bytes(self) -> int:
        return self.stages * self.stage_bytes

    @property
    def launch_registers(self) -> int:
        """Each thread's share at the start. ptxas also wants every single instruction to fit in that."""
        return min(248, REGISTERS_PER_LANE // (self.consumers + self.producers) // 8 * 8)

    @property
    def consumer_registers(self) -> int:
        spare = (self.launch_registers - self.producer_registers) * self.producers * self.trades_registers
        return min(248, (self.launch_registers + spare // self.consumers) // 8 * 8)

    def dispatch(
        self, name: str, body: Callable[[Block], None], blocks: int, used_bytes: int, cluster: int = 1
    ) -> Dispatch:
        return Dispatch(
            name=name,
            body=body,
            blocks=blocks,
            threads=(self.consumers + self.producers) * wgmma.THREADS,
            shared_bytes=HEADER_BYTES + used_bytes,
            shared_alignment=ALIGNMENT,
            cluster=max(cluster, self.cluster),
            blocks_per_processor=1,
        )

    def followed_by(self, stages: int, stage_bytes: int, arrivals: int) -> "Ring":
        """A second ring for the same warpgroups."""
        first_stage, first_byte = self.first_stage + self.stages, self.first_byte + self.bytes
        return replace(
            self,
            stages=stages,
            stage_bytes=stage_bytes,
            arrivals=arrivals,
            first_stage=first_stage,
            first_byte=first_byte,
        )

    def memory(self, block: Block, stage: Int) -> Pointer:
        """The start of a stage. What the kernel keeps beside the ring starts at number `stages`."""
        return block.shared + (stage * self.stage_bytes + self.first_byte)

    def after(self, turn: Turn, distance: int = 1) -> Turn:
        laps = turn.stage >= self.stages - distance
        return Turn(turn.stage + select(laps, distance - self.stages, distance), turn.phase ^ select(laps, 1, 0))

    def full(self, block: Block, turn: Turn) -> Pointer:
        return block.shared.cast(I64) + self.first_stage + turn.stage

    def _empty(self, block: Block, turn: Turn) -> Pointer:
        return self.full(block, turn) + MOST_STAGES

    def acquire(self, block: Block, turn: Turn) -> Pointer:
        """A producer waits until the stage is free."""
        _await(block, self._empty(block, turn), turn.phase ^ 1)
        return self.memory(block, turn.stage)

    def wait(self, block: Block, turn: Turn) -> Pointer:
        """A consumer waits until the stage is full."""
        _await(block, self.full(block, turn), turn.phase)
        return self.memory(block, turn.stage)

    def release(self, block: Block, turn: Turn, where: Value | bool = True) -> None:
        if where is not False:
            with when((block.lane < self.cluster) & where):
                empty = self._empty(block, turn)
                nvvm.arrive(nvvm.in_block(empty, block.lane) if self.cluster > 1 else empty)

    def drain(self, block: Block, turn: Turn) -> None:
        """A producer keeps its block alive until the cluster's last releases have landed at its barriers."""
        if self.cluster > 1:
            for _ in range(self.stages):
                self.acquire(block, turn)
                turn = self.after(turn)

    def sync_consumers(self) -> None:
        nvvm.sync_threads(_CONSUMER_BARRIER, self.consumers * wgmma.THREADS)

    def meet(self, meeting: Value | None, step: Int) -> None:
        """As in `accumulate`, for a consumer that has started so many steps."""
        if meeting is not None:
            with when(meeting.eq(step)):
                self.sync_consumers()

    def fill(self, block: Block, producer: Int, steps: Int, copy: Callable[[Value, Pointer], object]) -> None:
        """A producer's whole work, if `copy(step, stage)` starts asynchronous copies in all its threads."""

        @fold(producer, steps, Turn(producer), self.producers)
        def _(step: Value, turn: Turn) -> Turn:
            copy(step, self.acquire(block, turn))
            nvvm.arrive_after_copies(self.full(block, turn))
            return self.after(turn, self.producers)

        nvvm.finish_copies()

    def accumulate(
        self,
        block: Block,
        first: Turn,
        steps: Int,
        zeros: list[Value],
        multiply: Callable[[Pointer, list[Value]], list[Value]],
        meeting: Value | None = None,
    ) -> tuple[list[list[Value]], Turn]:
        """A consumer runs `multiply(stage, sums)` on each step, one ahead of the stage that it releases.

        With a `meeting`, it waits for the other consumers once it has started so many steps.
        """

        @fold(0, steps, (zeros, first, first))
        def state(step: Value, state: tuple[list[Value], Turn, Turn]) -> tuple[list[Value], Turn, Turn]:
            sums, turn, previous = state
            holds = step > 0
            if meeting is not None:
                with when(step.eq(meeting)):
                    wgmma.wait(0)
                    self.release(block, previous, holds)
                    self.sync_consumers()
                holds &= step.ne(meeting)
            stage = self.wait(block, turn)
            with wgmma.batch():
                sums = multiply(stage, sums)
            wgmma.wait(1)
            self.release(block, previous, holds)
            return sums, self.after(turn), turn

        sums, turn, previous = state
        self.meet(meeting, steps)
        wgmma.wait(0)
        self.release(block, previous, steps > 0)
        return [wgmma.registers(each) for each in sums], turn

    def run(
        self,
        block: Block,
        produce: Callable[[Int], None],
        consume: Callable[[Value], None],
        *,
        beside: "Ring | None" = None,
    ) -> None:
        """Gives each warpgroup its role, and its number in that role."""
        with when(block.thread.eq(0)):
            for ring in filter(None, (self, beside)):
                for turn in map(Turn, range(ring.stages)):
                    nvvm.init_barrier(ring.full(block, turn), ring.arrivals)
                    nvvm.init_barrier(ring._empty(block, turn), self.cluster * self.consumers * wgmma.THREADS // 32)
            if block.target.has_clusters:
                nvvm.publish_barriers()
        block.sync()
        if self.cluster > 1:
            nvvm.meet_cluster()
        # The shuffle tells ptxas that the whole warp agrees, so operand descriptors stay in uniform registers.
        warpgroup = block.from_lane(block.thread // wgmma.THREADS, 0)
        rebalances = self.consumer_registers > self.launch_registers

        def producer() -> None:
            if rebalances:
                nvvm.set_registers(self.producer_registers, more=False)
            produce(warpgroup - self.consumers if self.producers > 1 else 0)

        def consumer() -> None:
            if rebalances:
                nvvm.set_registers(self.consumer_registers, more=True)
            consume(warpgroup)

        branch(warpgroup < self.consumers, consumer, producer)

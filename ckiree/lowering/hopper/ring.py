"""The pipeline that Hopper's schedules share: one warpgroup fills stages of shared memory, and the others use them."""

from collections.abc import Callable
from dataclasses import dataclass

from ckiree.dialects import nvvm, wgmma
from ckiree.dialects.control import branch, when
from ckiree.dialects.dtypes import I64
from ckiree.dialects.memory import Pointer
from ckiree.dialects.values import Int, Value
from ckiree.lowering.block import Block
from ckiree.lowering.gemm.panel import ALIGNMENT
from ckiree.lowering.plan import Dispatch
from ckiree.lowering.targets import Target

MOST_STAGES = 16
HEADER_BYTES = ALIGNMENT  # The barriers, and scratch for tensor descriptors.
SCRATCH_OFFSET = 2 * MOST_STAGES * 8
_REGISTERS_PER_LANE = 512  # Of all warpgroups together.
_CONSUMER_BARRIER = 1


def room_bytes(target: Target) -> int:
    """The shared memory after the header."""
    return target.shared_bytes - ALIGNMENT - HEADER_BYTES


@dataclass(frozen=True, kw_only=True)
class Ring:
    """Steps are numbered through the whole kernel; each uses the next stage."""

    stages: int
    stage_bytes: int
    consumers: int  # Warpgroups. The producer's comes after them.

    @property
    def threads(self) -> int:
        return (self.consumers + 1) * wgmma.THREADS

    @property
    def bytes(self) -> int:
        return self.stages * self.stage_bytes

    def dispatch(
        self, name: str, body: Callable[[Block], None], blocks: int, used_bytes: int, cluster: int = 1
    ) -> Dispatch:
        return Dispatch(
            name=name,
            body=body,
            blocks=blocks,
            threads=self.threads,
            shared_bytes=HEADER_BYTES + used_bytes,
            shared_alignment=ALIGNMENT,
            cluster=cluster,
            blocks_per_processor=1,
        )

    def stage(self, block: Block, step: Int) -> Pointer:
        return block.shared + (step % self.stages * self.stage_bytes + HEADER_BYTES)

    def after_stages(self, block: Block) -> Pointer:
        return block.shared + (HEADER_BYTES + self.bytes)

    def full(self, block: Block, step: Int) -> Pointer:
        return block.shared.cast(I64) + step % self.stages

    def _empty(self, block: Block, step: Int) -> Pointer:
        return self.full(block, step) + MOST_STAGES

    def acquire(self, block: Block, step: Value) -> Pointer:
        """The producer waits until the stage is free."""
        nvvm.wait(self._empty(block, step), step // self.stages % 2 ^ 1)
        return self.stage(block, step)

    def wait(self, block: Block, step: Value, *, copied_by_threads: bool) -> Pointer:
        """A consumer waits until the stage is full."""
        nvvm.wait(self.full(block, step), step // self.stages % 2)
        if copied_by_threads:
            nvvm.fence_async_proxy()
        return self.stage(block, step)

    def release(self, block: Block, step: Value) -> None:
        with when(block.lane.eq(0)):
            nvvm.arrive(self._empty(block, step))

    def sync_consumers(self) -> None:
        nvvm.sync_threads(_CONSUMER_BARRIER, self.consumers * wgmma.THREADS)

    def run(
        self,
        block: Block,
        produce: Callable[[], None],
        consume: Callable[[Value], None],
        *,
        arrivals: int,
        producer_registers: int = 0,
    ) -> None:
        """Gives each warpgroup its role; `consume` gets its number. A stage is full after so many `arrivals`.

        With `producer_registers`, the producer hands the rest of its share to the consumers.
        """
        with when(block.thread < self.stages):
            nvvm.init_barrier(self.full(block, block.thread), arrivals)
            nvvm.init_barrier(self._empty(block, block.thread), self.consumers * wgmma.THREADS // 32)
            nvvm.publish_barriers()
        block.sync()
        # The shuffle tells ptxas that the whole warp agrees, so operand descriptors stay in uniform registers.
        warpgroup = block.from_lane(block.thread // wgmma.THREADS, 0)
        at_launch = _REGISTERS_PER_LANE // (self.consumers + 1) // 8 * 8 * (self.consumers + 1)

        def producer() -> None:
            if producer_registers:
                nvvm.set_registers(producer_registers, more=False)
            produce()

        def consumer() -> None:
            if producer_registers:
                nvvm.set_registers((at_launch - producer_registers) // self.consumers // 8 * 8, more=True)
            consume(warpgroup)

        branch(warpgroup < self.consumers, consumer, producer)

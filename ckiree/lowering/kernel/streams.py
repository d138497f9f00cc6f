"""A block's steps pass through stages of shared memory: on Hopper's ring, or on any GPU with all threads in step."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from ckiree.dialects import amdgpu, nvvm, wgmma
from ckiree.dialects.control import fold, loop, when
from ckiree.dialects.memory import Pointer
from ckiree.dialects.values import Bool, Int, Value
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.dispatch import Dispatch
from ckiree.lowering.kernel.panel import ALIGNMENT
from ckiree.lowering.kernel.ring import REGISTERS_PER_LANE, Ring, Turn
from ckiree.lowering.kernel.strips import WARPS, Strips, Sums

Stores = list[Callable[[], None]]  # To shared memory, of what a copy has loaded into registers.
Copy = Callable[[Int, Pointer], Stores]  # Starts to fill a stage with a step.
Release = Callable[[Bool], None]  # Says, if its argument holds, that the stage has been read.
_COPYING_REGISTERS = 24
_ADDRESS_REGISTERS = 32  # On AMD, for the swizzled addresses of operands.


class Stream(NamedTuple):
    """A consumer's view of the steps. It calls one of these, once."""

    each: Callable[[Callable[[Value, Pointer, Release], None]], None]
    # From their zeros and `multiply(stage, sums)`, the registers of several sums over all steps.
    accumulate: Callable[[list[Sums], Callable[[Pointer, list[Sums]], list[Sums]]], list[list[Value]]]


@dataclass(frozen=True, kw_only=True)
class RingStreams(Ring):
    """Producers copy, and nothing waits for the whole block."""

    arrivals: int = wgmma.THREADS
    copying_warps = WARPS

    def sync(self, block: Block) -> None:
        self.sync_consumers()

    def stream(
        self, block: Block, steps: Int, copier: Callable[[], Copy], consume: Callable[[Value, Stream], None],
        after_copying: Callable[[], None] = lambda: None,
    ) -> None:  # fmt: skip
        def produce(producer: Int) -> None:
            self.fill(block, producer, steps, copier())
            after_copying()

        def each(body: Callable[[Value, Pointer, Release], None]) -> None:
            @fold(0, steps, Turn())
            def _(step: Value, turn: Turn) -> Turn:
                body(step, self.wait(block, turn), partial(self.release, block, turn))
                return self.after(turn)

        stream = Stream(each, lambda zeros, multiply: self.accumulate(block, Turn(), steps, zeros, multiply)[0])
        self.run(block, produce, lambda warpgroup: consume(warpgroup, stream))


@dataclass(frozen=True, kw_only=True)
class LockstepStreams:
    """Every thread both copies and multiplies, with one barrier a step. AMD's copies wait in registers meanwhile."""

    strips: Strips
    stages: int
    stage_bytes: int
    consumers: int

    @property
    def bytes(self) -> int:
        return self.stages * self.stage_bytes

    @property
    def copying_warps(self) -> int:
        return self.consumers * WARPS

    @property
    def consumer_registers(self) -> int:
        spare = min(248, REGISTERS_PER_LANE // self.consumers // 8 * 8) - _COPYING_REGISTERS
        waiting = self.stage_bytes // (4 * self.consumers * self.strips.threads)
        return spare if self.strips.target.is_cuda else spare - waiting - _ADDRESS_REGISTERS

    launch_registers = consumer_registers

    def dispatch(
        self, name: str, body: Callable[[Block], None], blocks: int, used_bytes: int, cluster: int = 1
    ) -> Dispatch:
        return Dispatch(
            name=name,
            body=body,
            blocks=blocks,
            threads=self.consumers * self.strips.threads,
            shared_bytes=used_bytes,
            shared_alignment=ALIGNMENT,
            cluster=cluster,
            blocks_per_processor=1,
        )

    def memory(self, block: Block, stage: Int) -> Pointer:
        return block.shared + stage * self.stage_bytes

    def sync(self, block: Block) -> None:
        block.sync()

    def stream(
        self, block: Block, steps: Int, copier: Callable[[], Copy], consume: Callable[[Value, Stream], None],
        after_copying: Callable[[], None] = lambda: None,
    ) -> None:  # fmt: skip
        copy, ahead, is_async = copier(), self.stages - 1, block.target.is_cuda

        def start(step: Int) -> Stores:
            stage = self.memory(block, step % self.stages)
            if not is_async:
                return copy(step, stage)  # Past the last step, it reads nothing.
            with when(step < steps):
                copy(step, stage)
            nvvm.commit_copies()
            return []

        def run(initial: Any, body: Callable[[Value, Pointer, Any], Any]) -> Any:
            @fold(0, steps, initial)
            def final(step: Value, state: Any) -> Any:
                if is_async:
                    nvvm.wait_for_copies(ahead - 1)
                block.sync()
                stores = start(step + ahead)
                state = body(step, self.memory(block, step % self.stages), state)
                if not is_async:
                    amdgpu.keep_order()  # Else LLVM waits for the next step's loads before it multiplies.
                for store in stores:
                    store()
                return state

            return final

        def each(body: Callable[[Value, Pointer, Release], None]) -> None:
            def stateless(step: Value, stage: Pointer, _: Any) -> tuple[()]:
                body(step, stage, lambda _: None)  # The next barrier releases the stage.
                return ()

            run((), stateless)

        def accumulate(zeros: list[Sums], multiply: Callable[[Pointer, list[Sums]], list[Sums]]) -> list[list[Value]]:
            return list(map(self.strips.registers, run(zeros, lambda _, stage, sums: multiply(stage, sums))))

        for step in loop(0, ahead):
            for store in start(step):
                store()
        consume(block.from_lane(block.thread // self.strips.threads, 0), Stream(each, accumulate))


Streams = RingStreams | LockstepStreams


def streams_for(strips: Strips, *, stages: int, stage_bytes: int, consumers: int, producers: int) -> Streams:
    if producers:
        return RingStreams(stages=stages, stage_bytes=stage_bytes, consumers=consumers, producers=producers)
    return LockstepStreams(strips=strips, stages=stages, stage_bytes=stage_bytes, consumers=consumers)


def most_stages(strips: Strips) -> int:
    """Only CUDA's copies can run several steps ahead."""
    return 6 if strips.target.is_cuda else 2

"""A block's steps pass through stages of shared memory: on NVIDIA's ring, or on any GPU with all threads in step."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

from ckiree.dialects import amdgpu, nvvm, wgmma
from ckiree.dialects.control import fold, loop, when
from ckiree.dialects.memory import Pointer
from ckiree.dialects.values import Bool, Int, Value, round_up, value_of
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.dispatch import Dispatch
from ckiree.lowering.kernel.ring import REGISTERS_PER_LANE, Ring, Turn
from ckiree.lowering.kernel.strips import WARPS, Strips, Sums

Stores = list[Callable[[], None]]  # To shared memory, of what a copy has loaded into registers.
Release = Callable[[Bool], None]  # Says, if its argument holds, that the stage has been read.
_COPYING_REGISTERS = 24
_PRODUCING_REGISTERS = 40  # Of a producer, beside those of a transform.
_ADDRESS_REGISTERS = 32  # On AMD, for the swizzled addresses of operands.


class Filling(Protocol):
    """A thread's share of one part of a stage."""

    def start(self) -> Stores: ...

    def finish(self) -> None:
        """Follows the landing of CUDA's copies, if the streams transform."""


Copy = Callable[[Int, Pointer], Iterable[Filling]]  # What fills a stage with a step.


def started(fillings: Iterable[Filling]) -> Stores:
    return [store for each in fillings for store in each.start()]


def finish_all(fillings: Iterable[Filling]) -> None:
    for each in fillings:
        each.finish()


class Stream(NamedTuple):
    """A consumer's view of the steps. It calls one of these, once."""

    each: Callable[[Callable[[Value, Pointer, Release], None]], None]
    # From their zeros and `multiply(stage, sums)`, the registers of several sums over all steps.
    accumulate: Callable[[list[Sums], Callable[[Pointer, list[Sums]], list[Sums]]], list[list[Value]]]


@dataclass(frozen=True, kw_only=True)
class RingStreams(Ring):
    """Producers copy, and nothing waits for the whole block."""

    strips: Strips
    arrivals: int = wgmma.THREADS
    transforms: bool = False
    copying_warps = WARPS

    @property
    def lag(self) -> int:
        """A transforming producer's own steps that are on their way. Consumers may hold two stages meanwhile."""
        return max(1, (self.stages - 2) // self.producers)

    def sync(self, block: Block) -> None:
        self.sync_consumers()

    def stream(
        self, block: Block, steps: Int, copier: Callable[[], Copy], consume: Callable[[Value, Stream], None],
        after_copying: Callable[[], None] = lambda: None,
    ) -> None:  # fmt: skip
        def produce(producer: Int) -> None:
            copy = copier()
            if self.transforms:
                self._fill_and_transform(block, producer, steps, copy)
            else:
                self.fill(block, producer, steps, lambda step, stage: started(copy(step, stage)))
            after_copying()

        def each(body: Callable[[Value, Pointer, Release], None]) -> None:
            @fold(0, steps, Turn())
            def _(step: Value, turn: Turn) -> Turn:
                body(step, self.wait(block, turn), partial(self.release, block, turn))
                return self.after(turn)

        def accumulate(zeros: list[Sums], multiply: Callable[[Pointer, list[Sums]], list[Sums]]) -> list[list[Value]]:
            if block.target.has_wgmma:
                return self.accumulate(block, Turn(), steps, zeros, multiply)[0]

            @fold(0, steps, (zeros, Turn()))
            def final(_: Value, state: tuple[list[Sums], Turn]) -> tuple[list[Sums], Turn]:
                sums = multiply(self.wait(block, state[1]), state[0])
                self.release(block, state[1])
                return sums, self.after(state[1])

            return list(map(self.strips.registers, final[0]))

        self.run(block, produce, lambda warpgroup: consume(warpgroup, Stream(each, accumulate)))

    def _fill_and_transform(self, block: Block, producer: Int, steps: Int, copy: Copy) -> None:
        """Each turn first hands an earlier step over, since the stage for the next may be free only after that."""
        behind = self.lag * self.producers

        @fold(producer, steps + behind, Turn(producer), self.producers)
        def _(step: Value, turn: Turn) -> Turn:
            with when(step >= behind):
                landed = Turn((step - behind) % self.stages)
                nvvm.wait_for_copies(self.lag - 1)
                finish_all(copy(step - behind, self.memory(block, landed.stage)))
                self.strips.publish()
                nvvm.arrive(self.full(block, landed))
            with when(step < steps):
                started(copy(step, self.acquire(block, turn)))
            nvvm.commit_copies()
            return self.after(turn, self.producers)


@dataclass(frozen=True, kw_only=True)
class LockstepStreams:
    """Every thread both copies and multiplies, with one barrier a step. AMD's copies wait in registers meanwhile."""

    strips: Strips
    stages: int
    stage_bytes: int
    consumers: int
    transform_registers: int = 0

    @property
    def bytes(self) -> int:
        return self.stages * self.stage_bytes

    @property
    def copying_warps(self) -> int:
        return self.consumers * WARPS

    @property
    def consumer_registers(self) -> int:
        spare = min(248, REGISTERS_PER_LANE // self.consumers // 8 * 8) - _COPYING_REGISTERS - self.transform_registers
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
            shared_alignment=self.strips.alignment,
            cluster=cluster,
            blocks_per_processor=1,
        )

    def memory(self, block: Block, stage: Int) -> Pointer:
        return block.shared + stage * self.stage_bytes

    def sync(self, block: Block) -> None:
        block.sync()

    def warpgroup(self, block: Block) -> Value:
        return value_of(block.from_lane(block.thread // self.strips.threads, 0))

    def start(self, fillings: Iterable[Filling], where: Bool = True) -> Stores:
        """Even unless `where` holds, AMD's loads are made, so those must be masked."""
        if not self.strips.target.is_cuda:
            return started(fillings)
        with when(where):
            started(fillings)
        nvvm.commit_copies()
        return []

    def land(self, block: Block, fillings: Iterable[Filling] = ()) -> None:
        """Waits until the oldest step has been copied, with these parts to transform, and the one before it read."""
        if self.strips.target.is_cuda:
            nvvm.wait_for_copies(self.stages - 2)
            finish_all(fillings if self.transform_registers else ())
        block.sync()

    def step(self, fillings: Iterable[Filling], multiply: Callable[[], Any], where: Bool = True) -> Any:
        """Copies a later step meanwhile, if there is one."""
        stores, result = self.start(fillings, where), multiply()
        if stores:
            amdgpu.keep_order()  # Else LLVM waits for the next step's loads before it multiplies.
            with when(where):
                for store in stores:
                    store()
        return result

    def stream(
        self, block: Block, steps: Int, copier: Callable[[], Copy], consume: Callable[[Value, Stream], None],
        after_copying: Callable[[], None] = lambda: None,
    ) -> None:  # fmt: skip
        copy, ahead = copier(), self.stages - 1

        def fillings(step: Int) -> Iterable[Filling]:
            return copy(step, self.memory(block, step % self.stages))

        def exists(step: Int) -> Bool:
            return not block.target.is_cuda or step < steps  # Past the last step, AMD's loads read nothing.

        def run(initial: Any, body: Callable[[Value, Pointer, Any], Any]) -> Any:
            @fold(0, steps, initial)
            def final(step: Value, state: Any) -> Any:
                self.land(block, fillings(step))
                multiply = partial(body, step, self.memory(block, step % self.stages), state)
                return self.step(fillings(step + ahead), multiply, exists(step + ahead))

            return final

        def each(body: Callable[[Value, Pointer, Release], None]) -> None:
            def stateless(step: Value, stage: Pointer, _: Any) -> tuple[()]:
                body(step, stage, lambda _: None)  # The next barrier releases the stage.
                return ()

            run((), stateless)

        def accumulate(zeros: list[Sums], multiply: Callable[[Pointer, list[Sums]], list[Sums]]) -> list[list[Value]]:
            return list(map(self.strips.registers, run(zeros, lambda _, stage, sums: multiply(stage, sums))))

        for step in loop(0, ahead):
            for store in self.start(fillings(step), exists(step)):
                store()
        consume(self.warpgroup(block), Stream(each, accumulate))


Streams = RingStreams | LockstepStreams


def streams_for(
    strips: Strips, *, stages: int, stage_bytes: int, consumers: int, producers: int, transform_registers: int
) -> Streams:
    shared: dict[str, Any] = {"strips": strips, "stages": stages, "stage_bytes": stage_bytes, "consumers": consumers}
    if not producers:
        return LockstepStreams(**shared, transform_registers=transform_registers)
    registers = producer_registers(transform_registers)
    return RingStreams(
        **shared,
        producers=producers,
        trades_registers=strips.target.has_tma,
        producer_registers=registers,
        transforms=transform_registers > 0,
    )


def producer_registers(transform_registers: int) -> int:
    return max(Ring.producer_registers, round_up(_PRODUCING_REGISTERS + transform_registers, 8))


def has_registers(streams: Ring | LockstepStreams, wanted: int) -> bool:
    """Whether a consumer gets so many, and a producer all that it needs."""
    is_starved = isinstance(streams, Ring) and streams.producer_registers > streams.launch_registers
    return wanted <= streams.consumer_registers and not is_starved


def most_stages(strips: Strips) -> int:
    """Only CUDA's copies can run several steps ahead."""
    return 6 if strips.target.is_cuda else 2

"""Rules for the barriers of blocks and clusters, and for barriers in shared memory."""

from collections.abc import Generator, Iterator
from functools import partial

import numpy as np

from ckiree.tools.emulators.errors import EmulationError
from ckiree.tools.emulators.mlir.lanes import Mask, Value
from ckiree.tools.emulators.mlir.meetings import Barrier, MemoryBarrier, Team
from ckiree.tools.emulators.mlir.memory import poison
from ckiree.tools.emulators.mlir.operation import Op, Rules, acting, ignored
from ckiree.tools.emulators.mlir.threads import Strand, Transfer, Wait

_NUMBERED_BARRIERS = 16
_MEMORY_BARRIER_BYTES = 8
_ZERO, _ONE = np.uint32(0), np.uint32(1)


def _join(strand: Strand, team: Team, number: int, warps: int) -> Barrier:
    barrier = team.barriers.get(number)
    if barrier is None or barrier.is_complete():
        barrier = team.barriers[number] = Barrier(team, number, warps)
    barrier.arrived += len(strand.warps)
    if barrier.arrived > barrier.expected or (warps or team.live_warps) != barrier.expected:
        raise EmulationError(f"the thread counts disagree at {barrier.describe()}")
    return barrier


def _arrive_in_block(strand: Strand, mask: Mask, *operands: Value) -> Barrier:
    number, threads = strand.agreed(mask, *operands)
    if number >= _NUMBERED_BARRIERS or threads % strand.lanes:
        raise EmulationError(f"there is no barrier {number} for {threads} threads")
    return _join(strand, strand.block, number, threads // strand.lanes)


def _sync_block(strand: Strand, mask: Mask, *operands: Value) -> Iterator[Wait]:
    barrier = _arrive_in_block(strand, mask, *operands)
    if not barrier.is_complete():
        yield Wait(barrier.is_complete, barrier.describe)


def _barrier(op: Op) -> str:
    groups = op.segments() if op.arguments else [[], []]
    return op.act(_sync_block, *(group[0] if group else _ZERO for group in groups))


def _arrive_in_cluster(strand: Strand, mask: Mask) -> None:
    strand.agreed(mask)
    strand.cluster_barrier = _join(strand, strand.cluster, 0, 0)


def _wait_for_cluster(strand: Strand, mask: Mask) -> Iterator[Wait]:
    strand.agreed(mask)
    barrier, strand.cluster_barrier = strand.cluster_barrier, None
    if barrier is None:
        raise EmulationError("a wait for the cluster comes without an arrival")
    yield Wait(barrier.is_complete, barrier.describe)


def memory_barrier(strand: Strand, address: int) -> MemoryBarrier:
    region = strand.memory.nearest(address)
    region.check(address - region.base, _MEMORY_BARRIER_BYTES)
    if address not in strand.cluster.memory_barriers:
        raise EmulationError(f"the mbarrier at offset {address - region.base} of {region.name} is not initialised")
    return strand.cluster.memory_barriers[address]


def _initialise(strand: Strand, mask: Mask, *operands: Value) -> None:
    for address, arrivals in strand.tally(mask, *operands):
        if not 0 < arrivals < 1 << 20:
            raise EmulationError(f"an mbarrier cannot count {arrivals} arrivals")
        strand.memory.write(np.array([address]), poison(_MEMORY_BARRIER_BYTES), _MEMORY_BARRIER_BYTES)
        strand.cluster.memory_barriers[address] = MemoryBarrier(address - strand.block.shared.base, arrivals)


def _arrive(strand: Strand, mask: Mask, pointer: Value, counts: Value = _ONE, sizes: Value = _ZERO) -> Value:
    for (address, count, size), threads in strand.tally(mask, pointer, counts, sizes).items():
        memory_barrier(strand, address).arrive(threads * count, size)
    return np.uint64(0)  # The state token, which waits by parity do not need.


def _arrive_expecting(op: Op) -> str:
    op.require(len(op.arguments) == 2, "a predicate")
    return op.act(_arrive, op.arguments[0], _ONE, op.arguments[1])


def _expect(strand: Strand, mask: Mask, *operands: Value) -> None:
    for (address, size), threads in strand.tally(mask, *operands).items():
        memory_barrier(strand, address).expect(threads * size)


def _arrive_after_copies(strand: Strand, mask: Mask, pointer: Value, counts: bool) -> None:
    def land(barrier: MemoryBarrier, threads: int, transfers: list[Transfer]) -> None:
        for transfer in transfers:
            transfer.complete(mask)
        barrier.arrive(threads)

    for (address,), threads in strand.tally(mask, pointer).items():
        barrier = memory_barrier(strand, address)
        barrier.missing += 0 if counts else threads
        barrier.deferred.append(partial(land, barrier, threads, list(strand.copies.unfinished())))


def _wait(strand: Strand, mask: Mask, pointer: Value, parities: Value, _nanoseconds: Value) -> Iterator[Wait]:
    for address, parity in strand.together(mask, pointer, parities):
        barrier = memory_barrier(strand, address)
        if not barrier.has_passed(parity):
            yield Wait(partial(barrier.has_passed, parity), barrier.describe)


def _poll(strand: Strand, mask: Mask, pointer: Value, parities: Value) -> Generator[Wait, None, Value]:
    """A test is only ever repeated until it passes, so it waits for that."""
    yield from _wait(strand, mask, pointer, parities, _ZERO)
    return np.True_


RULES: Rules = {
    **dict.fromkeys(("nvvm.barrier", "gpu.barrier", "amdgpu.lds_barrier"), _barrier),
    "nvvm.barrier.arrive": lambda op: op.act(_arrive_in_block, *[_ZERO, *op.arguments][-2:]),
    **dict.fromkeys(("nvvm.cluster.arrive", "nvvm.cluster.arrive.relaxed"), acting(_arrive_in_cluster)),
    "nvvm.cluster.wait": acting(_wait_for_cluster),
    "nvvm.mbarrier.init": acting(_initialise),
    "nvvm.mbarrier.arrive": acting(_arrive),
    "nvvm.mbarrier.arrive.expect_tx": _arrive_expecting,
    "nvvm.mbarrier.expect_tx": acting(_expect),
    "nvvm.mbarrier.try_wait.parity": acting(_wait),
    "nvvm.mbarrier.test.wait": acting(_poll),
    "nvvm.nanosleep": ignored,
    "nvvm.cp.async.mbarrier.arrive": acting(_arrive_after_copies, "noinc"),
    # Memory is sequentially consistent here, so fences have nothing to do.
    **dict.fromkeys(("nvvm.fence.mbarrier.init", "nvvm.fence.proxy", "nvvm.fence.proxy.acquire"), ignored),
    **dict.fromkeys(("nvvm.fence.proxy.release", "nvvm.memory.barrier", "llvm.fence"), ignored),
    # These complete a descriptor's fence. No kernel has a bulk store for them to wait for.
    **dict.fromkeys(("nvvm.cp.async.bulk.commit.group", "nvvm.cp.async.bulk.wait_group"), ignored),
}

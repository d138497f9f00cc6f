"""The state of a running cluster, of its blocks, and of their strands: the sets of warps that run in lockstep."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ckiree.tools.emulators.errors import EmulationError
from ckiree.tools.emulators.mlir.lanes import Mask, Value, active, narrow, settle, spread
from ckiree.tools.emulators.mlir.meetings import Barrier, MemoryBarrier, Team
from ckiree.tools.emulators.mlir.memory import Memory, Region


class Wait(NamedTuple):
    """What a blocked strand yields."""

    is_over: Callable[[], bool]
    describe: Callable[[], str]


class Diverged(Exception):
    """The warps of a strand cannot stay in lockstep. Those with equal `keys` may."""

    def __init__(self, keys: dict[int, object]) -> None:
        self.keys = keys


@dataclass(eq=False)
class Transfer:
    """Asynchronous work. `finish` does it for some of the threads that still have it `pending`."""

    pending: Mask
    group: Value
    finish: Callable[[Mask], None]

    def complete(self, mask: Mask) -> None:
        due = self.pending if mask is True or self.pending is False else narrow(self.pending, np.asarray(mask))
        if due is not False:
            self.pending = False if due is self.pending else narrow(self.pending, ~due)
            self.finish(due)


class Queue:
    """Each thread's groups of one kind of asynchronous work, which is done as late as the waits allow."""

    def __init__(self) -> None:
        self._transfers: list[Transfer] = []
        self._committed: Value = np.int64(0)

    def start(self, mask: Mask, finish: Callable[[Mask], None]) -> None:
        self._transfers.append(Transfer(mask, self._committed, finish))

    def commit(self, mask: Mask) -> None:
        self._committed = self._committed + mask

    def wait(self, mask: Mask, pending_groups: int) -> None:
        limit = self._committed - pending_groups
        for transfer in self.unfinished():
            transfer.complete(narrow(mask, transfer.group < limit))

    def unfinished(self) -> list[Transfer]:
        self._transfers = [transfer for transfer in self._transfers if transfer.pending is not False]
        return self._transfers


@dataclass(eq=False)
class Cluster(Team):
    memory: Memory
    memory_barriers: dict[int, MemoryBarrier] = field(default_factory=dict)


@dataclass(eq=False)
class Block(Team):
    index: int
    rank: int
    shared: Region


class Strand:
    def __init__(self, cluster: Cluster, block: Block, warps: Sequence[int], lanes: int, present: Mask) -> None:
        self.cluster, self.block, self.memory = cluster, block, cluster.memory
        self.warps, self.lanes, self.threads = warps, lanes, len(warps) * lanes
        self.present = present  # A block's last warp may be short.
        self.copies, self.multiplies = Queue(), Queue()
        self.cluster_barrier: Barrier | None = None

    def __str__(self) -> str:
        return f"block {self.block.index} warp {','.join(map(str, self.warps))}"

    def each(self, mask: Mask, *values: Value) -> Iterator[tuple[int, ...]]:
        """The values in each active thread."""
        return zip(*(active(spread(value, self.threads), mask).tolist() for value in values))

    def tally(self, mask: Mask, *values: Value) -> dict[tuple[int, ...], int]:
        """How many active threads have each combination of values."""
        agreed = [settle(active(value, mask)) for value in values]
        if not any(value.ndim for value in agreed):
            return {tuple(map(int, agreed)): self.threads if mask is True else int(np.count_nonzero(mask))}
        rows = list(self.each(mask, *values))
        return {row: rows.count(row) for row in dict.fromkeys(rows)}

    def require_whole_warps(self, mask: Mask) -> None:
        if mask is not self.present:
            missing = (mask ^ self.present).reshape(-1, self.lanes).any(axis=1)
            if (missing & mask.reshape(-1, self.lanes).any(axis=1)).any():
                raise EmulationError("only some lanes of a warp reach an op that needs them all")

    def together(self, mask: Mask, *values: Value) -> list[tuple[int, ...]]:
        """The combinations of values among the active threads, which all warps must share to stay in lockstep."""
        rows = list(self.tally(mask, *values))
        everyone = mask is True or mask.reshape(-1, self.lanes).any(axis=1).all()
        if len(self.warps) > 1 and not (everyone and len(rows) == 1):
            owner = np.repeat(self.warps, self.lanes)
            masks = {warp: mask & (owner == warp) for warp in self.warps}
            keys = {warp: own.any() and frozenset(self.each(own, *values)) for warp, own in masks.items()}
            if len(set(keys.values())) > 1:
                raise Diverged(dict(keys))
        return rows

    def agreed(self, mask: Mask, *values: Value) -> tuple[int, ...]:
        """The operands of an op that all lanes of a warp must reach with the same values."""
        self.require_whole_warps(mask)
        first, *others = self.together(mask, *values)
        if others:
            raise EmulationError(f"the lanes of a warp must agree on the operands, but have {first} and {others[0]}")
        return first

    def exit(self) -> None:
        for team in (self.block, self.cluster):
            team.live_warps -= len(self.warps)
        if not self.block.live_warps:
            self.block.shared.close()

"""Runs the grid of one kernel, cluster by cluster.

All warps of a block start out as one strand, since NumPy costs the same for 32 threads as for 1024. When they turn
out to wait for different things, the cluster's writes are undone, and it runs again with the strand split.
"""

import traceback
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckiree.tools.emulators.errors import EmulationError
from ckiree.tools.emulators.mlir.lanes import Mask, narrow
from ckiree.tools.emulators.mlir.memory import POISON, Memory, Region, shared_base
from ckiree.tools.emulators.mlir.threads import Block, Cluster, Diverged, Strand, Wait
from ckiree.tools.emulators.mlir.translate import FILENAME, Body, Translation

Warps = tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Executable:
    name: str
    code: Translation
    blocks: int
    threads: int
    lanes: int
    cluster: int
    shared_bytes: int
    writable: tuple[bool, ...]  # For each binding.
    constants: int


class GridRun:
    def __init__(self, kernel: Executable, buffers: Sequence[Region], constants: np.ndarray, *, lockstep: bool) -> None:
        self._kernel, self._buffers, self._constants = kernel, buffers, constants
        self._warps = tuple(range(-(-kernel.threads // kernel.lanes)))
        self._strands: list[Warps] = [self._warps] if lockstep else [(warp,) for warp in self._warps]
        self._bodies: dict[tuple[Warps, int], tuple[Body, Mask]] = {}

    def run(self) -> None:
        kernel = self._kernel
        if kernel.blocks % kernel.cluster:
            raise EmulationError(f"{kernel.name}: {kernel.blocks} blocks do not make clusters of {kernel.cluster}")
        for first in range(0, kernel.blocks, kernel.cluster):
            while not self._try_cluster(first):
                pass

    def _try_cluster(self, first: int) -> bool:
        blocks = [self._new_block(first + rank, rank) for rank in range(self._kernel.cluster)]
        cluster = Cluster(len(self._warps) * len(blocks), Memory([block.shared for block in blocks], self._buffers))
        try:
            self._schedule(dict(self._start(cluster, block, warps) for block in blocks for warps in self._strands))
        except Diverged as diverged:
            cluster.memory.undo()
            parts = defaultdict(list)
            for warp, key in diverged.keys.items():
                parts[key].append(warp)
            self._strands.remove(tuple(diverged.keys))
            self._strands = sorted([*self._strands, *map(tuple, parts.values())])
            return False
        return True

    def _new_block(self, index: int, rank: int) -> Block:
        data = np.full(self._kernel.shared_bytes, POISON, np.uint8)
        return Block(len(self._warps), index, rank, Region(f"block {index}'s shared memory", shared_base(rank), data))

    def _start(self, cluster: Cluster, block: Block, warps: Warps) -> tuple[Strand, Iterator[Wait]]:
        kernel, rank = self._kernel, block.rank
        if (warps, rank) not in self._bodies:
            thread = np.add.outer(np.multiply(warps, kernel.lanes), range(kernel.lanes)).ravel().astype(np.uint64)
            body = kernel.code.instantiate(
                thread=thread, rank=np.uint32(rank), shared=np.int64(block.shared.base), constants=self._constants
            )
            self._bodies[warps, rank] = body, narrow(True, thread < kernel.threads)
        body, present = self._bodies[warps, rank]
        strand = Strand(cluster, block, warps, kernel.lanes, present)
        return strand, body(strand)

    def _schedule(self, running: dict[Strand, Any]) -> None:
        """Runs each strand as far as it can go, which is the order most likely to expose a missing barrier."""
        code = self._kernel.code
        waits: dict[Strand, Wait] = {}
        while running:
            stuck = True
            for strand, steps in list(running.items()):
                try:
                    if strand in waits and not waits[strand].is_over():
                        continue
                    stuck = False
                    if wait := next(steps, None):
                        waits[strand] = wait
                    else:
                        del running[strand]
                        strand.exit()
                except EmulationError as error:
                    frames = traceback.extract_tb(error.__traceback__)
                    ops = [code.origin(each.lineno or 0) for each in frames if each.filename == FILENAME]
                    raise EmulationError(f"{', '.join([self._kernel.name, str(strand), *ops])}: {error}") from None
            if stuck:
                places = {strand: code.origin(steps.gi_frame.f_lineno) for strand, steps in running.items()}
                reports = (f"{strand} waits ({op}) for {waits[strand].describe()}" for strand, op in places.items())
                raise EmulationError(f"{self._kernel.name}: deadlock: {'; '.join(reports)}")

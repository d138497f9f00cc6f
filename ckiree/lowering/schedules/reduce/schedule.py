"""How a GPU's threads share a reduction."""

import math
from dataclasses import dataclass

from ckiree.dialects.values import Int, ceil_div

KEPT, REDUCED = 0, 1
MOST_THREADS, MOST_RESIDENT_THREADS, MOST_RESIDENT_BLOCKS = 1024, 2048, 32
REST_LOADS = 4  # In one step over the elements that vectors cannot reach.

Pair = tuple[int, int]


@dataclass(frozen=True, kw_only=True)
class GpuReduce:
    """Each pair is (kept, reduced). In one step a thread reads `repeats` patches of `thread_tile` adjacent elements.

    `splits` blocks take turns along the reduced axis. They finish `in_cluster`, or else in a second dispatch.
    """

    contiguous: int  # KEPT or REDUCED: the axis that vectors and neighbouring lanes run along.
    vector: int
    thread_tile: Pair
    lanes: Pair
    warps: Pair
    repeats: Pair = (1, 1)
    splits: Int = 1
    in_cluster: bool = False
    peeled: bool = False  # Whether the unaligned ends of rows are read apart from their middles.
    fold: int = 1  # Odd runs that are joined into one of whole vectors, for a second dispatch to combine.
    resident: int = 1  # Blocks on a processor. Without it, the assembler saves registers by delaying loads.

    @property
    def threads(self) -> int:
        return math.prod(self.lanes + self.warps)

    def blocks(self, results: Int) -> Int:
        return ceil_div(results, self.block_tile(KEPT)) * self.splits

    def threads_along(self, axis: int) -> int:
        return self.lanes[axis] * self.warps[axis]

    def width(self, axis: int) -> int:
        """The elements of one load along an axis."""
        return self.vector if axis == self.contiguous else 1

    def span(self, axis: int) -> int:
        """The elements along an axis that one patch of every thread covers."""
        return self.thread_tile[axis] * self.threads_along(axis)

    def block_tile(self, axis: int) -> int:
        return self.span(axis) * self.repeats[axis]

    def offsets(self, axis: int, patches: int, stride: int) -> list[int]:
        """Where a thread's loads start along an axis, from its first."""
        within = range(0, self.thread_tile[axis], self.width(axis))
        return [patch * stride + offset for patch in range(patches) for offset in within]

    @property
    def finishes(self) -> bool:
        """Whether no second dispatch is needed."""
        return self.fold == 1 and (self.splits == 1 or self.in_cluster)

    def per_thread(self, axis: int) -> int:
        return self.thread_tile[axis] * self.repeats[axis]

"""How a GPU's threads share a reduction, and how CK's tile describes that."""

import math
from dataclasses import dataclass, replace
from typing import Any

from ckiree.dialects.tile import ReduceTile
from ckiree.errors import TileError
from ckiree.lowering.targets import Target

KEPT, REDUCED = 0, 1
MOST_THREADS = 1024
_MOST_ELEMENTS, _MOST_RESULTS = 512, 64  # For one thread in one step.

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
    repeats: Pair
    splits: int = 1
    in_cluster: bool = False
    peeled: bool = False  # Whether the unaligned ends of rows are read apart from their middles.
    fold: int = 1  # Odd runs that are joined into one of whole vectors, for a second dispatch to combine.
    resident: int = 1  # Blocks on a processor. Without it, the assembler saves registers by delaying loads.

    @property
    def threads(self) -> int:
        return math.prod(self.lanes + self.warps)

    def width(self, axis: int) -> int:
        """The elements of one load along an axis."""
        return self.vector if axis == self.contiguous else 1

    def span(self, axis: int) -> int:
        """The elements along an axis that one patch of every thread covers."""
        return self.thread_tile[axis] * self.lanes[axis] * self.warps[axis]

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


def with_tile(schedule: GpuReduce, tile: ReduceTile, target: Target) -> GpuReduce:
    """The nearest schedule that has every given field of the tile."""
    outer = tile.warp_tile or tile.block_tile
    warps = tile.block_warps or (1, 1)
    room = outer and _each(lambda size, warps: size if tile.warp_tile else size // warps, outer, warps)
    thread_tile = tile.thread_tile or schedule.thread_tile
    lanes, repeats = schedule.lanes, schedule.repeats
    if room:
        if not tile.thread_tile:
            thread_tile = _each(math.gcd, thread_tile, room)
            while math.prod(room) // math.prod(thread_tile) % target.lanes and max(thread_tile) > 1:
                thread_tile = _each(lambda size: max(1, size // 2), thread_tile)
        patches = _each(lambda size, part: size // part, room, thread_tile)
        lanes = _lanes_for(patches, tile, target)
        repeats = _each(lambda patches, lanes: patches // lanes, patches, lanes)
    if tile.block_tile:
        steps = _each(lambda size, part, lanes: size // part // lanes, tile.block_tile, thread_tile, lanes)
        if not tile.block_warps:
            spare = _each(lambda steps, taken: steps // taken, steps, repeats) if tile.warp_tile else steps
            warps = _each(math.gcd, schedule.warps, spare)
        repeats = _each(lambda steps, warps: steps // warps, steps, warps)
    elif not tile.block_warps:
        warps = schedule.warps
    vector = math.gcd(schedule.vector, thread_tile[schedule.contiguous])
    shapes: dict[str, Any] = {"thread_tile": thread_tile, "lanes": lanes, "warps": warps, "repeats": repeats}
    return _checked(replace(schedule, vector=vector, **shapes), tile, target)


def tile_fields(schedule: GpuReduce, tile: ReduceTile) -> dict[str, Any]:
    """The schedule in CK's terms. As in CK, a warp covers a tile with more patches than lanes by repeating."""
    return {
        "block_warps": schedule.warps,
        "block_tile": (schedule.block_tile(KEPT), schedule.block_tile(REDUCED)),
        "warp_tile": tile.warp_tile,
        "thread_tile": schedule.thread_tile,
        "blocks_per_cu": tile.blocks_per_cu,
    }


def _each(function: Any, *pairs: Any) -> Pair:
    kept, reduced = map(function, *pairs)
    return kept, reduced


def _lanes_for(patches: Pair, tile: ReduceTile, target: Target) -> Pair:
    """CK's rule: the axis with fewer patches gets a lane for each, and the other takes the rest."""
    if math.prod(patches) % target.lanes:
        name = "warp_tile" if tile.warp_tile else "block_tile"
        raise TileError(
            f"tile {name}={getattr(tile, name)} gives a warp {patches[KEPT]}x{patches[REDUCED]} thread tiles; "
            f"that must be a multiple of the {target.lanes} lanes of {target.name}"
        )
    fewer = KEPT if patches[KEPT] <= patches[REDUCED] else REDUCED
    lanes = math.gcd(patches[fewer], target.lanes)
    return (lanes, target.lanes // lanes) if fewer == KEPT else (target.lanes // lanes, lanes)


def _checked(schedule: GpuReduce, tile: ReduceTile, target: Target) -> GpuReduce:
    kept, reduced = schedule.per_thread(KEPT), schedule.per_thread(REDUCED)
    if schedule.threads > MOST_THREADS:
        raise TileError(
            f"tile block_warps={schedule.warps} needs {schedule.threads} threads on {target.name}; "
            f"the most is {MOST_THREADS}"
        )
    if kept > _MOST_RESULTS or kept * reduced > _MOST_ELEMENTS:
        raise TileError(
            f"{tile} gives each thread {kept}x{reduced} elements at a time; "
            f"its registers hold at most {_MOST_ELEMENTS}, for at most {_MOST_RESULTS} results"
        )
    if (tile.blocks_per_cu or 1) * schedule.threads > 2 * MOST_THREADS or (tile.blocks_per_cu or 1) > 32:
        raise TileError(
            f"tile blocks_per_cu={tile.blocks_per_cu} with {schedule.threads} threads in a block does not fit; "
            f"a processor holds at most 32 blocks and {2 * MOST_THREADS} threads"
        )
    return schedule

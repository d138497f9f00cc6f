"""Fits GPU schedules to CK's Reduce2dShape."""

import math
from collections.abc import Callable
from dataclasses import replace
from operator import floordiv, mul
from typing import Any

from ckiree.dialects.tile import ReduceTile
from ckiree.errors import TileError
from ckiree.lowering.schedules.reduce.schedule import (
    KEPT,
    MOST_RESIDENT_BLOCKS,
    MOST_RESIDENT_THREADS,
    MOST_THREADS,
    REDUCED,
    GpuReduce,
    Pair,
)
from ckiree.lowering.targets import Target

_MOST_ELEMENTS, _MOST_RESULTS = 512, 64  # For one thread in one step.


def with_tile(schedule: GpuReduce, tile: ReduceTile, target: Target) -> GpuReduce:
    """The nearest schedule that has every given field of the tile."""
    patch = _each(int, tile.thread_tile or schedule.thread_tile)
    warps = _each(int, tile.block_warps or schedule.warps)
    lanes, repeats = schedule.lanes, schedule.repeats

    # What one warp must cover: its own tile, or else its share of the block's.
    share = tile.warp_tile or tile.block_tile and _each(floordiv, tile.block_tile, tile.block_warps or (1, 1))
    if share:
        patch = patch if tile.thread_tile else _patch_within(share, patch, target)
        patches = _each(floordiv, share, patch)
        lanes = _lanes_for(patches, tile, target)
        repeats = _each(floordiv, patches, lanes)
    if tile.block_tile:
        if not tile.block_warps:
            spare = _each(floordiv, tile.block_tile, tile.warp_tile or _each(mul, patch, lanes))
            warps = _each(math.gcd, warps, spare)
        repeats = _each(floordiv, tile.block_tile, _each(mul, _each(mul, patch, lanes), warps))

    vector = math.gcd(schedule.vector, patch[schedule.contiguous])
    schedule = replace(schedule, vector=vector, thread_tile=patch, lanes=lanes, warps=warps, repeats=repeats)
    return _checked(schedule, tile, target)


def tile_fields(schedule: GpuReduce, tile: ReduceTile) -> dict[str, Any]:
    """The schedule in CK's terms. As in CK, a warp covers a tile with more patches than lanes by repeating."""
    return {
        "block_warps": schedule.warps,
        "block_tile": (schedule.block_tile(KEPT), schedule.block_tile(REDUCED)),
        "warp_tile": tile.warp_tile,
        "thread_tile": schedule.thread_tile,
        "blocks_per_cu": tile.blocks_per_cu,
    }


def _each(function: Callable[..., int], *pairs: tuple[int, ...]) -> Pair:
    kept, reduced = map(function, *pairs)
    return kept, reduced


def _patch_within(share: tuple[int, ...], patch: Pair, target: Target) -> Pair:
    """The largest part of `patch` that leaves the same number of patches for every lane."""
    patch = _each(math.gcd, patch, share)
    while math.prod(share) // math.prod(patch) % target.lanes and max(patch) > 1:
        patch = _each(lambda size: max(1, size // 2), patch)
    return patch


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
    if (tile.blocks_per_cu or 1) * schedule.threads > MOST_RESIDENT_THREADS or (
        tile.blocks_per_cu or 1
    ) > MOST_RESIDENT_BLOCKS:
        raise TileError(
            f"tile blocks_per_cu={tile.blocks_per_cu} with {schedule.threads} threads in a block does not fit; "
            f"a processor holds at most {MOST_RESIDENT_BLOCKS} blocks and {MOST_RESIDENT_THREADS} threads"
        )
    return schedule

"""The time of a reduction kernel on a GPU."""

import math
from dataclasses import dataclass

from ckiree.dialects.values import ceil_div, round_up
from ckiree.lowering.reduce.schedule import KEPT, REDUCED, GpuReduce
from ckiree.lowering.targets import Target


@dataclass(frozen=True, kw_only=True)
class Work:
    """What the time depends on, apart from the schedule."""

    sizes: tuple[int, int]  # Results, and elements behind each.
    rest: int  # Further elements behind each result, which are read one by one.
    contiguous: int
    run: int  # Elements that are adjacent in memory along the contiguous axis.
    vector: int
    element_bytes: int
    partial_bytes: int
    output_bytes: int
    has_positions: bool
    is_cached: bool


def registers(work: Work, schedule: GpuReduce) -> int:
    """For one thread, with all the loads of a step in flight."""
    loads = schedule.per_thread(KEPT) * schedule.per_thread(REDUCED) // schedule.vector
    partials = max(schedule.per_thread(KEPT), schedule.vector // 2) * work.partial_bytes // 4
    loads_of_rest = schedule.per_thread(KEPT) * min(
        4, ceil_div(work.rest, schedule.lanes[REDUCED] * schedule.warps[REDUCED])
    )
    return round_up(
        18 + 2 * loads_of_rest + loads * ceil_div(schedule.vector * work.element_bytes, 4) + 3 * partials // 2, 8
    )


def resident_blocks(work: Work, schedule: GpuReduce, target: Target) -> int:
    blocks = ceil_div(work.sizes[KEPT], schedule.block_tile(KEPT)) * schedule.splits
    room = min(2048, 65536 // registers(work, schedule)) // schedule.threads
    return max(1, min(32, room, ceil_div(blocks, target.processors) + schedule.in_cluster))


def microseconds(work: Work, schedule: GpuReduce, target: Target) -> float:
    results, length = work.sizes
    blocks = ceil_div(results, schedule.block_tile(KEPT)) * schedule.splits
    patches = ceil_div(length, schedule.span(REDUCED) * schedule.splits)
    steps = ceil_div(patches, schedule.repeats[REDUCED])
    elements = schedule.per_thread(KEPT) * schedule.thread_tile[REDUCED] * patches
    per_processor = ceil_div(blocks, target.processors)
    waves = ceil_div(per_processor, schedule.resident)
    spills = max(1, registers(work, schedule) * schedule.threads * schedule.resident / 65536) ** 2

    stretch = min(schedule.span(schedule.contiguous), work.run) * work.element_bytes
    if schedule.span(schedule.contiguous) >= work.run:
        stretch = max(stretch, 256)
    traffic = results * (
        (length + work.rest) * work.element_bytes * (1 + 8 / stretch) * max(1, 32 / stretch)
        + work.output_bytes * schedule.splits
    )
    memory = traffic / (target.memory_gb_per_s * (1.7 if work.is_cached else 1.05) * 1e3)
    busiest = traffic / blocks * per_processor / 55e3
    latency = waves * (steps + 0.5) * (0.3 if work.is_cached else 0.6)
    merge = 8 if work.has_positions else 2
    instructions = 40 + elements * (merge * 0.7 + 1 + 6 / schedule.vector)
    instructions += schedule.per_thread(KEPT) * (math.log2(schedule.lanes[REDUCED]) * (merge + 3) + 6)
    instructions += (
        schedule.per_thread(KEPT)
        * ceil_div(work.rest, schedule.lanes[REDUCED] * schedule.warps[REDUCED] * schedule.splits)
        * 16
    )
    arithmetic = instructions * schedule.threads * per_processor / (100e3 * target.clock_ghz)
    ending = 0.1 * (schedule.warps[REDUCED] > 1) + 0.004 * schedule.warps[REDUCED] + 0.7 * schedule.in_cluster
    return (
        1.4
        + memory * (spills - 1)
        + ending
        + blocks * 2e-4 * (blocks < 2000)
        + (memory**3 + busiest**3 + latency**3 + arithmetic**3) ** (1 / 3)
    )

"""How many registers and how much time a direct schedule takes. The constants were fitted on an H100."""

import math
from dataclasses import dataclass

from ckiree.dialects.dtypes import F32
from ckiree.dialects.values import ceil_div, round_up
from ckiree.lowering.schedules.direct.schedule import Division
from ckiree.lowering.schedules.direct.traffic import SECTOR_BYTES, Storage, warp_sectors
from ckiree.lowering.targets import Target

MOST_REGISTERS = 255
_SCHEDULERS = 4  # In one processor; each issues one instruction in a clock.
_LAUNCH_MICROSECONDS = 2.0
_L2_CLOCKS, _DRAM_CLOCKS = 370, 930  # Latencies under load.
_OTHER_CLOCKS = 1.6  # For an instruction other than a multiply-add, with the register bank conflicts that it brings.
_UNWRITTEN_BYTES = 4 << 20  # Still in L2 when the kernel ends.

Storages = dict[str, Storage]


@dataclass(frozen=True, kw_only=True)
class Step:
    """What one thread does in a step."""

    registers: int
    code: float  # Issue slots of the loop, which has one part of the filter,
    instructions: float  # and those of all parts.
    pixels: dict[str, int]  # Accessed in each image.
    new_bytes: float  # Read from memory, without what other threads also read.


def step_of(work: Division, storage: Storages) -> Step:
    channels, parts, words = work.schedule.channels, work.parts_in_step, work.conv.sum_type.bytes // 4
    across = math.prod(len(each.owned) for each in work.windows if not each.walks)
    sources, held = math.prod(len(each.sources) for each in work.windows), across * len(work.walk.owned)
    pixels, carried = {work.source: sources, work.held: held}, across * len(work.walk.carried) * channels

    early = work.schedule.read_ahead * sum(
        count * ceil_div(work.channels(image) * storage[image].element_bytes, 4)
        for image, count in pixels.items()
        if image in work.conv.inputs
    )
    # Sums of w use up each operand soon after its conversion, while an image's sums last through the step.
    passing = early if early and work.sums_weights else (held * channels + sources * work.source_channels) * words
    addresses = (28 if work.sums_weights or parts > 1 else 16) + 8 * channels * storage[work.held].planar
    fused = min(24, int(max(each.instructions for each in storage.values())) // 2)

    def accesses(image: str) -> float:
        lanes = work.channels(image)
        return pixels[image] * (1.4 * storage[image].requests(lanes) + storage[image].instructions * lanes)

    products = math.prod(len(each.links) for each in work.windows) * work.source_width * channels
    arithmetic = products * (1 if work.conv.sum_type == F32 else 2) + work.thread_weights * (parts > 1)
    each_part = arithmetic + _OTHER_CLOCKS * (accesses(work.source) + early / 2 + 20)
    once = _OTHER_CLOCKS * (accesses(work.held) + carried * work.sums_weights)

    share = math.prod(len(each.share) for each in work.windows) * work.source_width / work.held_width
    new_bytes = share * storage[work.source].element_bytes + work.sums_weights * held * storage[work.held].element_bytes
    return Step(
        registers=round_up((work.thread_weights + carried) * words + passing + early + addresses + fused, 8),
        code=each_part + once,
        instructions=parts * each_part + once,
        pixels=pixels | {work.source: sources * parts},
        new_bytes=new_bytes * channels,
    )


def resident_blocks(work: Division, step: Step, target: Target) -> int:
    """How many blocks a processor can hold at once."""
    registers = 65536 if target.is_cuda else 131072
    warps = _SCHEDULERS * min(8, registers // _SCHEDULERS // target.lanes // step.registers)
    return min(warps * target.lanes // work.schedule.threads, target.shared_bytes // (work.shared_bytes + 1024))


def running_blocks(work: Division, step: Step, target: Target) -> int:
    return min(work.blocks, resident_blocks(work, step, target) * target.processors)


def latency_cover(work: Division, step: Step, target: Target) -> float:
    """What one step of all running threads reads, as a share of what memory delivers within its latency."""
    reads = running_blocks(work, step, target) * work.tiles_per_block * work.lanes * step.new_bytes
    return reads / (target.memory_gb_per_s * _DRAM_CLOCKS / target.clock_ghz)


def least_instructions(work: Division, step: Step, target: Target) -> float:
    """Roughly what the busiest scheduler issues, for a thread's shape in the grid that balances it best."""
    threads = work.tiles * work.columns * work.lanes
    sharing, steps = threads / (target.lanes * _SCHEDULERS * target.processors), len(work.walk.steps) - work.overlap
    return min(
        max(2, math.ceil(sharing * segments)) * ((ceil_div(steps, segments) + work.overlap) * step.instructions + 200)
        for segments in (1, 2, 3, 4, 8, 32)
    )


def microseconds(work: Division, step: Step, storage: Storages, target: Target) -> float:
    resident = resident_blocks(work, step, target)
    full, rest = divmod(ceil_div(work.blocks, target.processors), resident)
    waves = [(count, blocks) for count, blocks in ((full, resident), (1, rest)) if count and blocks]
    clocks = sum(count * _wave_clocks(work, step, storage, blocks, target) for count, blocks in waves)
    nanoseconds = _overlapped(clocks / target.clock_ghz, _memory_nanoseconds(work, step, storage, target), sharpness=6)
    nanoseconds += 0.15 * work.scratch_bytes / target.memory_gb_per_s  # Partial sums go to L2 after all else.
    return _LAUNCH_MICROSECONDS + nanoseconds / 1000


def _wave_clocks(work: Division, step: Step, storage: Storages, blocks: int, target: Target) -> float:
    """The time of `blocks` blocks that share a processor, if all their operands are in L2."""
    schedule, parts = work.schedule, work.parts_in_step
    warps = blocks * schedule.threads // target.lanes
    sharing = ceil_div(warps, _SCHEDULERS)
    filter_clocks = work.thread_weights * math.gcd(work.thread_weights, 32)  # With bank conflicts.
    l1 = sum(count * _l1_clocks(work, image, storage[image], target) for image, count in step.pixels.items())
    l1 += filter_clocks * parts * (parts > 1)

    # With one channel and several rows, ptxas tends to put weights and sums in the same register bank.
    # The warps of a lone block keep in step, so they also stall together.
    issue = step.instructions * (1 + 0.135 * (schedule.channels == 1 < work.walk.periods) + 0.05 * (blocks == 1))
    stall = _L2_CLOCKS * (parts > 1 if schedule.read_ahead else parts)
    each_step = _overlapped(sharing * issue + 0.4 * stall, issue + stall, warps * l1, sharpness=3)
    setup = 100 + work.thread_weights + 2.5 * work.shared_bytes / schedule.threads
    return _steps(work) * each_step + max(sharing * setup, warps * filter_clocks)


def _steps(work: Division) -> float:
    """Of one thread, with the start of each walk or the last rows counted in."""
    if work.sums_weights:
        return (work.segment_steps + 1) * ceil_div(work.tiles, work.schedule.partials * work.tiles_per_block)
    return work.segment_steps + 0.15 * (work.walk.tiles - work.walk.steps.stop)


def _l1_clocks(work: Division, image: str, storage: Storage, target: Target) -> float:
    """For a warp's access of one pixel."""
    inner, channels = work.windows[work.inner_axis], work.channels(image)
    pixels = inner.source_advance if image == work.source else inner.held_advance
    tile_stride = pixels * (work.segment_steps if inner.walks else 1) * storage.pixel_strides[work.inner_axis]
    sharing = work.lanes * channels // (work.schedule.groups * storage.width)
    sectors = warp_sectors(storage, channels, work.lanes, sharing, tile_stride, target.lanes)
    size = channels * storage.element_bytes
    scattered = max(0, sectors - size * target.lanes / SECTOR_BYTES)
    return 2 * storage.requests(channels) + 0.3 * size + scattered * (0.7 if image in work.conv.inputs else 2.3)


def _memory_nanoseconds(work: Division, step: Step, storage: Storages, target: Target) -> float:
    schedule, inner = work.schedule, work.windows[work.inner_axis]
    sizes = {image: work.conv.elements(image) * storage[image].element_bytes for image in storage}
    written, waves = sizes.get(work.conv.direction, 0), work.blocks / running_blocks(work, step, target)
    depth = max(1, schedule.read_ahead + schedule.prefetch)

    def slowdown(image: Storage) -> float:
        """Blocks that split a line ask for its pieces at different times, and planes are read in short runs."""
        return 1 + 0.56 * (1 - image.line_use(schedule.groups)) + image.planar

    moved = sum(size * slowdown(storage[image]) for image, size in sizes.items()) - min(written, _UNWRITTEN_BYTES)
    # Long walks reread an overlap after it has left L2, and scatter their writes over DRAM's pages.
    overlaps = (schedule.segments - 1) * work.overlap / len(work.walk.steps)
    moved += (1.8 * overlaps * sizes[work.source] + 0.3 * max(0, written - sizes[work.source])) / waves
    # Narrow loads, a partial last tile and reading too far ahead each cost a few percent.
    moved *= 0.99 + 0.18 / (work.source_channels * storage[work.source].element_bytes)
    moved *= 1 + 0.05 * (inner.held_size % inner.held_advance > 0 and not inner.walks)
    moved *= 1 + 0.014 * max(0, depth * latency_cover(work, step, target) - 4.7)

    waiting = _steps(work) * waves * _DRAM_CLOCKS / depth / target.clock_ghz
    return _overlapped(moved / target.memory_gb_per_s, waiting, sharpness=3)


def _overlapped(*times: float, sharpness: float) -> float:
    """About the longest of several times, which never overlap perfectly."""
    return sum(time**sharpness for time in times) ** (1 / sharpness)

"""How many registers and how much time a direct schedule takes. The constants were fitted on an H100."""

import math
from dataclasses import dataclass

from ckiree.dialects.dtypes import F32
from ckiree.dialects.values import ceil_div, round_up
from ckiree.lowering.direct.schedule import Division
from ckiree.lowering.direct.traffic import LINE_BYTES, SECTOR_BYTES, Storage, warp_sectors
from ckiree.lowering.targets import Target

MOST_REGISTERS = 255
_SCHEDULERS = 4  # In one processor; each issues one instruction in a clock.
_LAUNCH_MICROSECONDS = 2.0
P = dict(
    near=422,
    far=1.41e03,
    convoy=0.332,
    issue=0.964,
    solo=1.05,
    l2=4.93,
    blend=3.37,
    outer=5.5,
    sharp=8.35,
    dram=1.01,
    stage=11.2,
    window=1.75,
    evict=0.0268,
    ragged=0.624,
    redo=2,
    l1a=2.33,
    tile=0.964,
    setup=1.03,
    tail=0.0238,
    scatter=0.786,
    scatterw=2.21,
    cached=3.62,
    v1=0.11,
    partial=0.238,
    other=2.01,
    planes=1.18,
    lone=0.0283,
)

Storages = dict[str, Storage]


@dataclass(frozen=True, kw_only=True)
class Step:
    """What one thread does in a step."""

    registers: int
    code: float  # Instructions in the loop, which has one part of the filter,
    instructions: float  # and those issued, for all parts.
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

    def accesses(image: str) -> float:
        lanes = work.channels(image)
        return pixels[image] * (1.4 * storage[image].requests(lanes) + storage[image].instructions * lanes)

    products = math.prod(len(each.links) for each in work.windows) * work.source_width * channels
    each_part = products * (1 if work.conv.sum_type == F32 else 2) + work.thread_weights * (parts > 1)
    each_part += P["other"] * (accesses(work.source) + early / 2 + 20)
    once = P["other"] * (accesses(work.held) + carried * work.sums_weights)

    share = math.prod(len(each.share) for each in work.windows) * work.source_width / work.held_width
    new_bytes = share * storage[work.source].element_bytes + work.sums_weights * held * storage[work.held].element_bytes
    return Step(
        registers=round_up((work.thread_weights + carried) * words + passing + early + addresses, 8),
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
    return reads / (target.memory_gb_per_s * P["far"] / target.clock_ghz)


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
    memory = _memory_nanoseconds(work, step, storage, target)
    return _LAUNCH_MICROSECONDS + _overlapped(clocks / target.clock_ghz, memory, sharpness=P["outer"]) / 1000


def _wave_clocks(work: Division, step: Step, storage: Storages, blocks: int, target: Target) -> float:
    """The time of `blocks` blocks that share a processor, if all their operands are in L2."""
    schedule, parts = work.schedule, work.parts_in_step
    warps = blocks * schedule.threads // target.lanes
    sharing = ceil_div(warps, _SCHEDULERS)
    filter_clocks = work.thread_weights * math.gcd(work.thread_weights, 32)  # With bank conflicts.
    l1 = sum(count * _l1_clocks(work, image, storage[image], target) for image, count in step.pixels.items())
    l1 += filter_clocks * parts * (parts > 1)

    # With one channel and several rows, ptxas tends to put weights and sums in the same register bank.
    issue = step.instructions * (
        P["issue"] + P["v1"] * (schedule.channels == 1 < work.walk.periods) + P["lone"] * (blocks == 1)
    )
    stall = P["near"] * (parts > 1 if schedule.read_ahead else parts)
    each_step = _overlapped(
        sharing * issue + P["convoy"] * stall, P["solo"] * issue + stall, warps * l1, sharpness=P["blend"]
    )
    setup = 100 + P["setup"] * work.thread_weights + P["stage"] * work.shared_bytes / 16 / schedule.threads
    return _steps(work) * each_step + max(sharing * setup, warps * filter_clocks)


def _steps(work: Division) -> float:
    """Of one thread, with the start of each walk or the last rows counted in."""
    if work.sums_weights:
        return (work.segment_steps + P["tile"]) * ceil_div(work.tiles, work.schedule.partials * work.tiles_per_block)
    return work.segment_steps + 0.15 * (work.walk.tiles - work.walk.steps.stop)


def _l1_clocks(work: Division, image: str, storage: Storage, target: Target) -> float:
    """For a warp's access of one pixel."""
    inner, channels = work.windows[work.inner_axis], work.channels(image)
    pixels = inner.source_advance if image == work.source else inner.held_advance
    tile_stride = pixels * (work.segment_steps if inner.walks else 1) * storage.pixel_strides[work.inner_axis]
    sharing = work.lanes * channels // (work.schedule.groups * storage.width)
    sectors = warp_sectors(storage, channels, work.lanes, sharing, tile_stride, target.lanes)
    scattered = max(0, sectors - channels * storage.element_bytes * target.lanes / SECTOR_BYTES)
    return (
        P["l1a"] * storage.requests(channels) + scattered * P["scatterw" if image == work.conv.direction else "scatter"]
    )


def _memory_nanoseconds(work: Division, step: Step, storage: Storages, target: Target) -> float:
    schedule, inner = work.schedule, work.windows[work.inner_axis]
    sizes = {image: work.conv.elements(image) * storage[image].element_bytes for image in storage}
    waves = work.blocks / running_blocks(work, step, target)

    def spread(image: str, unit: int) -> float:
        return storage[image].spread(schedule.groups * storage[image].width, unit)

    # The halo along the inner axis comes from L1, and the others from L2.
    halo = math.prod(len(each.sources) / len(each.share) for each in work.windows if each is not inner)
    again = (schedule.segments - 1) * work.overlap / len(work.walk.steps)
    rereads = {work.source: halo * (1 + again) * work.parts, work.held: work.parts // work.parts_in_step}
    through_l2 = sum(size * rereads[image] * spread(image, SECTOR_BYTES) for image, size in sizes.items())

    # Blocks that split a line ask for its pieces at different times, which DRAM serves less well.
    dram = sum(size * (1 + P["ragged"] * (1 - 1 / spread(image, LINE_BYTES))) for image, size in sizes.items())
    dram += P["planes"] * sum(size for image, size in sizes.items() if storage[image].planar)
    dram += P["redo"] * again * sizes[work.source] / waves
    if work.sums_weights:
        dram += P["partial"] * schedule.partials * work.conv.elements("w") * work.conv.sum_type.bytes
    else:
        dram += P["tail"] * sizes[work.held] / waves - min(sizes[work.held], P["cached"] * 2**20)
    depth = max(1, schedule.read_ahead + schedule.prefetch)
    dram *= 1 + P["evict"] * max(0, depth * latency_cover(work, step, target) - P["window"])

    waiting = _steps(work) * waves * P["far"] / depth / target.clock_ghz
    bandwidth = target.memory_gb_per_s
    return _overlapped(dram * P["dram"] / bandwidth, through_l2 / P["l2"] / bandwidth, waiting, sharpness=P["sharp"])


def _overlapped(*times: float, sharpness: float) -> float:
    """About the longest of several times, which never overlap perfectly."""
    return sum(time**sharpness for time in times) ** (1 / sharpness)

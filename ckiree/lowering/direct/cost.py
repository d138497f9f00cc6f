"""How many registers and how much time a direct schedule takes. The constants were fitted on an H100."""

import math
from dataclasses import dataclass

from ckiree.dialects.dtypes import F32
from ckiree.dialects.values import ceil_div, round_up
from ckiree.lowering.direct.images import SECTOR_BYTES
from ckiree.lowering.direct.schedule import Division
from ckiree.lowering.direct.traffic import LINE_BYTES, Storage, l1_clocks
from ckiree.lowering.targets import Target

MOST_REGISTERS = 255
_SCHEDULERS = 4  # In one processor; each issues one instruction in a clock.
_LAUNCH_MICROSECONDS = 2.0
P = dict(
    near=320,
    far=860,
    convoy=0.4,
    start=300,
    issue=1.06,
    solo=1.44,
    l2=3.0,
    blend=4.0,
    dram=1.0,
    stage=9,
    l1=0.7,
    window=3,
    evict=0.03,
    ragged=0.25,
    redo=0.2,
    tile=2.0,
    setup=1.4,
    tail=0.08,
)

Storages = dict[str, Storage]


@dataclass(frozen=True, kw_only=True)
class Step:
    """What one thread does in a step."""

    registers: int
    code: float  # Instructions in the loop, which has one part of the filter,
    instructions: float  # and those issued, for all parts.
    pixels: dict[str, int]  # Accessed in each image.


def step_of(work: Division, storage: Storages) -> Step:
    channels, parts = work.schedule.channels, work.parts_in_step
    across = math.prod(len(each.owned) for each in work.windows if not each.walks)
    sources, held = math.prod(len(each.sources) for each in work.windows), across * len(work.walk.owned)
    pixels, carried = {work.source: sources, work.held: held}, across * len(work.walk.carried) * channels

    def accesses(image: str) -> float:
        lanes = work.channels(image)
        return pixels[image] * (1.4 * storage[image].requests(lanes) + storage[image].instructions * lanes)

    operands = [image for image in pixels if image != work.conv.direction]
    early = work.schedule.read_ahead * sum(
        pixels[image] * ceil_div(work.channels(image) * storage[image].element_bytes, 4) for image in operands
    )
    live = work.thread_weights + carried + held * channels + sources * work.source_channels
    addresses = 16 + 10 * (work.sums_weights or parts > 1)

    products = math.prod(len(each.links) for each in work.windows) * work.source_width * channels
    each_part = products * (1 if work.conv.sum_type == F32 else 2) + accesses(work.source) + early / 2 + 20
    each_part += work.thread_weights * (parts > 1)
    once = accesses(work.held) + carried * work.sums_weights
    return Step(
        registers=round_up(live * work.conv.sum_type.bytes // 4 + early + addresses, 8),
        code=each_part + once,
        instructions=parts * each_part + once,
        pixels=pixels | {work.source: sources * parts},
    )


def resident_blocks(work: Division, step: Step, target: Target) -> int:
    """How many blocks a processor holds at once."""
    registers = 65536 if target.is_cuda else 131072
    warps = _SCHEDULERS * min(8, registers // _SCHEDULERS // target.lanes // step.registers)
    return min(warps * target.lanes // work.schedule.threads, target.shared_bytes // (work.shared_bytes + 1024))


def microseconds(work: Division, step: Step, storage: Storages, target: Target) -> float:
    resident = resident_blocks(work, step, target)
    full, rest = divmod(ceil_div(work.blocks, target.processors), resident)
    waves = [(count, blocks) for count, blocks in ((full, resident), (1, rest)) if count and blocks]
    clocks = sum(count * _wave_clocks(work, step, storage, blocks, target) for count, blocks in waves)
    running = min(work.blocks, resident * target.processors)
    memory = _memory_bytes(work, step, storage, running) / target.memory_gb_per_s
    return _LAUNCH_MICROSECONDS + _overlapped(clocks / target.clock_ghz, memory) / 1000


def _wave_clocks(work: Division, step: Step, storage: Storages, blocks: int, target: Target) -> float:
    """The time of `blocks` blocks that share a processor, if memory has bandwidth to spare."""
    schedule, parts = work.schedule, work.parts_in_step
    warps = blocks * schedule.threads // target.lanes
    sharing = ceil_div(warps, _SCHEDULERS)
    filter_clocks = work.thread_weights * math.gcd(work.thread_weights, 32)  # With bank conflicts.
    l1 = sum(count * _l1_clocks(work, image, storage[image], target) for image, count in step.pixels.items())
    l1 = l1 * P["l1"] + filter_clocks * parts * (parts > 1)

    depth = schedule.read_ahead + schedule.prefetch * target.is_cuda
    stall = 0 if schedule.read_ahead else parts * (P["near"] if depth or parts > 1 else P["far"])
    each_step = _overlapped(
        sharing * step.instructions * P["issue"] + P["convoy"] * stall,
        step.instructions * P["solo"] + stall,
        (parts - 1) * P["near"] + P["far"] / max(1, depth),
        warps * l1,
    )
    if work.sums_weights:
        steps = (work.segment_steps + P["tile"]) * ceil_div(work.tiles, schedule.partials * work.tiles_per_block)
    else:
        steps = work.segment_steps + 0.15 * (work.walk.tiles - work.walk.steps.stop)
    setup = 100 + P["setup"] * work.thread_weights + P["stage"] * work.shared_bytes / 16 / schedule.threads
    return steps * each_step + max(sharing * setup, warps * filter_clocks) + P["start"]


def _memory_bytes(work: Division, step: Step, storage: Storages, running_blocks: int) -> float:
    """The bytes that would take as long at the memory's full bandwidth."""
    schedule, inner = work.schedule, work.windows[work.inner_axis]
    sizes = {image: work.conv.elements(image) * storage[image].element_bytes for image in storage}

    def spread(image: str, unit: int) -> float:
        return storage[image].spread(schedule.groups * storage[image].width, unit)

    # The halo along the inner axis comes from L1, and the others from L2.
    halo = math.prod(max(1, len(each.sources) / len(each.share)) for each in work.windows if each is not inner)
    again = (schedule.segments - 1) * work.overlap / len(work.walk.steps)
    rereads = {work.source: halo * (1 + again) * work.parts, work.held: work.parts // work.parts_in_step}
    through_l2 = sum(size * rereads[image] * spread(image, SECTOR_BYTES) for image, size in sizes.items())

    # Blocks that split a line ask for its pieces at different times, which DRAM serves less well.
    dram = sum(size * (1 + P["ragged"] * (1 - 1 / spread(image, LINE_BYTES))) for image, size in sizes.items())
    dram += P["redo"] * sizes[work.source] * again
    if not work.sums_weights:  # Written lines push out those that were prefetched too early.
        share = math.prod(len(each.share) for each in work.windows) * schedule.groups * work.source_width
        waiting = schedule.prefetch * running_blocks * work.tiles_per_block * share * storage[work.source].element_bytes
        dram *= 1 + P["evict"] * max(0, waiting / 2**20 - P["window"])
        dram *= 1 + P["tail"] * running_blocks / work.blocks * sizes[work.held] / sum(sizes.values())
    return _overlapped(dram * P["dram"], through_l2 / P["l2"])


def _l1_clocks(work: Division, image: str, storage: Storage, target: Target) -> int:
    inner, channels = work.windows[work.inner_axis], work.channels(image)
    pixels = inner.source_advance if image == work.source else inner.held_advance
    tile_stride = pixels * (work.segment_steps if inner.walks else 1) * storage.pixel_strides[work.inner_axis]
    sharing = work.lanes * channels // (work.schedule.groups * storage.width)
    return l1_clocks(storage, channels, work.lanes, sharing, tile_stride, target.lanes)


def _overlapped(*times: float) -> float:
    """About the longest of several times, which never overlap perfectly."""
    return sum(time ** P["blend"] for time in times) ** (1 / P["blend"])

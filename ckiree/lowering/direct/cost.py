"""How many registers and how much time a direct schedule takes. The constants were fitted on an H100."""

import math
from dataclasses import dataclass
from functools import lru_cache

from ckiree.dialects.dtypes import F32
from ckiree.dialects.memory import VECTOR_BYTES
from ckiree.dialects.values import ceil_div, round_up
from ckiree.lowering.direct.images import SECTOR_BYTES, position_names
from ckiree.lowering.direct.schedule import Division
from ckiree.lowering.expressions import Load
from ckiree.lowering.specs import Conv
from ckiree.lowering.targets import Target

MOST_REGISTERS = 255
SCHEDULERS = 4  # In one processor; each issues one instruction in a clock.
_LINE_BYTES = 128
_LAUNCH_MICROSECONDS = 2.0
P = dict(latency=500, start=2500, issue=1.1, l2=2.0, blend=4.0, dram=1.0, step=20, stage=12, l1=1.0)


@dataclass(frozen=True)
class Storage:
    """Where an image's elements are. Strides are in bytes."""

    element_bytes: int
    group_stride: int
    channel_stride: int
    pixel_strides: tuple[int, ...]

    @staticmethod
    def of(conv: Conv, image: str) -> "Storage":
        names = list(conv.sizes(image))
        loads = [conv.output.place] if image == conv.direction else conv.inputs[image].find(Load)
        if not loads:
            return Storage(0, 0, 0, (0,) * len(position_names(conv, image)))
        load = max(loads, key=lambda each: len(each.names))
        *pixels, group, channel = (abs(load.offset.stride(name).static or 0) * load.dtype.bytes for name in names)
        return Storage(load.dtype.bytes, group, channel, tuple(pixels))


@dataclass(frozen=True, kw_only=True)
class Step:
    """What one thread does in a step, with all its parts."""

    registers: int
    products: int  # In the code, which has one part.
    instructions: float
    sources: int  # Pixels read,
    held: int  # and pixels written or read.


def step_of(work: Division, storage: dict[str, Storage]) -> Step:
    schedule, walk, conv = work.schedule, work.walk, work.conv
    across = math.prod(len(each.owned) for each in work.windows if not each.walks)
    weights = math.prod(schedule.taps) * work.source_width * schedule.channels
    products = math.prod(len(each.links) for each in work.windows) * work.source_width * schedule.channels
    sources, held = math.prod(len(each.sources) for each in work.windows), across * len(walk.owned)
    carried = across * len(walk.carried) * schedule.channels

    def access(image: str) -> float:
        size = work.channels(image) * storage[image].element_bytes
        conversions = work.channels(image) * (storage[image].element_bytes < conv.sum_type.bytes)
        return ceil_div(size, VECTOR_BYTES) * 1.4 + conversions * (0.5 if image == conv.direction else 1)

    parts = 1 if work.sums_weights else work.parts
    per_part = products * (1 if conv.sum_type == F32 else 2) + sources * access(work.source) + P["step"]
    per_part += 1.5 * weights * (parts > 1)
    live = weights + carried + held * schedule.channels + sources * work.source_channels
    extra = 0
    if schedule.double:
        extra = sources * ceil_div(work.source_channels * storage[work.source].element_bytes, 4)
        extra += work.sums_weights * held * ceil_div(schedule.channels * storage[work.held].element_bytes, 4)
    return Step(
        registers=live * conv.sum_type.bytes // 4 + 16 + extra + 10 * work.sums_weights + 10 * (parts > 1),
        products=products,
        instructions=parts * per_part + held * access(work.held) + carried * work.sums_weights + extra,
        sources=sources * parts,
        held=held,
    )


def resident_blocks(work: Division, step: Step, target: Target) -> int:
    """How many blocks a processor holds at once."""
    registers = 65536 if target.is_cuda else 131072
    warps = SCHEDULERS * min(8, registers // SCHEDULERS // target.lanes // round_up(step.registers, 8))
    return min(warps * target.lanes // work.schedule.threads, target.shared_bytes // (work.shared_bytes + 1024))


def microseconds(work: Division, step: Step, storage: dict[str, Storage], target: Target) -> float:
    schedule, conv = work.schedule, work.conv
    warps = schedule.threads // target.lanes
    steps = work.segment_steps + (0 if work.sums_weights else 0.15 * (work.walk.tiles - work.walk.steps.stop))
    if work.sums_weights:
        steps = (steps + 1.5) * ceil_div(work.tiles, schedule.partials * work.tiles_per_block)
    (source_lines, source_bytes), (held_lines, held_bytes) = (
        _traffic(work, image, storage[image], target) for image in (work.source, work.held)
    )
    l1_clocks = (step.sources * source_lines + step.held * held_lines) * P["l1"]
    weights = math.prod(schedule.taps) * work.source_width * schedule.channels
    conflicts = math.gcd(weights, 32)
    setup = 100 + 2 * weights + P["stage"] * work.shared_bytes / 16 / schedule.threads
    parts = 1 if work.sums_weights else work.parts

    def wave(blocks: int) -> float:
        sharing = ceil_div(blocks * warps, SCHEDULERS)
        issue = step.instructions * P["issue"]
        l1 = blocks * warps * (l1_clocks + (parts > 1) * parts * weights * conflicts)
        each = _blend(sharing * issue, issue + P["latency"] * parts, l1)
        return (
            steps * each + max(sharing * setup, blocks * warps * weights * conflicts) + P["start"] * blocks / resident
        )

    resident = resident_blocks(work, step, target)
    full, rest = divmod(ceil_div(work.blocks, target.processors), resident)
    clocks = full * wave(resident) + (wave(rest) if rest else 0)

    inner = _inner_axis(work)
    halo = math.prod(
        max(1, len(each.sources) * each.phases / each.source_advance) for each in work.windows if each is not inner
    )
    walked = schedule.segments * work.segment_steps / len(work.walk.steps)
    source, held = (conv.elements(image) * storage[image].element_bytes for image in (work.source, work.held))
    through_l2 = (source * source_bytes * halo * walked + held * held_bytes) * (work.parts if work.sums_weights else 1)
    memory = max((source + held) * P["dram"], through_l2 / P["l2"]) / target.memory_gb_per_s
    return _LAUNCH_MICROSECONDS + _blend(clocks / target.clock_ghz, memory) / 1000


def _blend(*times: float) -> float:
    """The longest of several times that overlap, but never perfectly."""
    return sum(time ** P["blend"] for time in times) ** (1 / P["blend"])


def _inner_axis(work: Division):
    """The window along which a block's tiles are neighbours."""
    return next(
        (each for each, count in zip(work.windows[::-1], work.counts[::-1]) if count * each.phases > 1), work.walk
    )


def _traffic(work: Division, image: str, storage: Storage, target: Target) -> tuple[int, float]:
    inner = _inner_axis(work)
    pixels = inner.source_advance if image == work.source else inner.held_advance
    pixels *= work.segment_steps if inner.walks else 1
    axis = max(number for number, each in enumerate(work.windows) if each is inner)
    width = work.held_width if image == work.held else work.source_width
    lanes_per_channel = work.lanes // (work.schedule.groups * width // work.channels(image))
    return _warp_traffic(
        storage,
        width,
        work.channels(image),
        work.lanes,
        lanes_per_channel,
        pixels * storage.pixel_strides[axis],
        target.lanes,
    )


@lru_cache(maxsize=4096)
def _warp_traffic(
    storage: Storage, width: int, channels: int, lanes: int, sharing: int, tile_stride: int, warp: int
) -> tuple[int, float]:
    """L1's clocks for a warp's access of one pixel, and the bytes from L2 for each byte that is used."""

    def address(channel: int) -> int:
        return channel // width * storage.group_stride + channel % width * storage.channel_stride

    size = channels * storage.element_bytes
    adjacent = address(channels - 1) == size - storage.element_bytes
    requests = ceil_div(size, min(VECTOR_BYTES, size & -size or 1)) if adjacent else channels
    starts = [lane // lanes * tile_stride + address(lane % lanes // sharing * channels) for lane in range(warp)]
    lines = len({start // _LINE_BYTES for start in starts})
    clocks = requests * max(lines, ceil_div(size // max(1, requests) * warp, _LINE_BYTES))
    # A block uses whole sectors only if its run of channels ends where they do.
    run, pixel = lanes // sharing * size, storage.pixel_strides[-1]
    whole = run >= pixel or run % SECTOR_BYTES == pixel % SECTOR_BYTES == 0
    return clocks, 1.0 if whole else (run + SECTOR_BYTES - math.gcd(run, pixel, SECTOR_BYTES)) / run

"""How many registers and how much time a direct schedule takes."""

import math
from dataclasses import dataclass

from ckiree.dialects.dtypes import F32
from ckiree.dialects.values import ceil_div, round_up
from ckiree.lowering.schedules.costs import Costs
from ckiree.lowering.schedules.direct.schedule import Division
from ckiree.lowering.schedules.direct.traffic import SECTOR_BYTES, Storage, warp_sectors
from ckiree.lowering.spec.sizes import divides
from ckiree.lowering.targets import Target

MOST_REGISTERS = 255
_SCHEDULERS = 4  # In one processor; each issues one instruction in a clock.
_OTHER_CLOCKS = 1.6  # For an instruction other than a multiply-add, with the register bank conflicts that it brings.
_REQUEST_INSTRUCTIONS, _LOOP_INSTRUCTIONS, _WALK_INSTRUCTIONS = 1.4, 20, 200  # For a load or store, a step and a walk.
_ADDRESS_REGISTERS, _PARTED_ADDRESS_REGISTERS, _MOST_FUSED_REGISTERS = 16, 28, 24
_ROW_REGISTERS = 3
_UNWRITTEN_BYTES = 4 << 20  # Still in L2 when the kernel ends.

FACTOR = "factor"  # Of the weights' gradient, in a kernel that sums both.

Storages = dict[str, Storage]


@dataclass(frozen=True, kw_only=True)
class DirectCosts:
    """Times are in clocks, unless their names say otherwise. The last six are shares of memory's time."""

    channels_first: float  # How much slower such images are than the rest of the model expects.
    launch_us: float
    l2_latency: float  # This and the next are under load.
    memory_latency: float
    partials_share: float  # Partial sums go to L2 after all else, in this share of memory's time for them.
    bank_conflicts: float  # With one channel and several rows, ptxas puts weights and sums in one register bank.
    lockstep: float  # The warps of a lone block keep in step, so they also stall together.
    exposed_stall: float
    setup: float
    staged_byte: float  # For each byte of the filter that a thread copies.
    last_rows: float  # A row that meets only padding, in steps.
    l1_request: float
    l1_byte: float
    scattered_load: float  # This and the next are for each sector more than the fewest.
    scattered_store: float
    base_share: float  # Of memory's time, before the shares below are added.
    enough_reading: float  # Reads in flight, in memory latencies, above which more are harmful.
    split_lines: float  # Blocks that split a line ask for its pieces at different times.
    reread: float  # Long walks reread an overlap after it has left L2,
    scattered_writes: float  # and scatter their writes over DRAM's pages.
    narrow_loads: float  # For loads of one byte; wider ones lose less in proportion.
    partial_tile: float
    over_reading: float  # For each latency past enough.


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

    factors = math.prod(len(work.factor_offsets(each)) for each in work.windows) if work.conv.recomputed_y else held
    pixels |= {FACTOR: factors} if work.sums_both else {}
    read = {image: storage[image] for image in pixels if image != work.conv.direction}

    early = work.schedule.read_ahead * sum(
        pixels[image] * each.streams * ceil_div(work.channels(image) * each.element_bytes, 4)
        for image, each in read.items()
    )
    # Sums of w use up each operand soon after its conversion, while an image's sums last through the step.
    passing = early if early and work.sums_weights else (held * channels + sources * work.source_channels) * words
    addresses = _PARTED_ADDRESS_REGISTERS if work.sums_weights or parts > 1 else _ADDRESS_REGISTERS
    addresses += 8 * channels * storage[work.held].planar
    fused = min(_MOST_FUSED_REGISTERS, int(max(each.instructions for each in storage.values())) // 2)

    fused += sum(ceil_div(work.channels(image) * each.fixed_bytes, 4) for image, each in read.items())
    fused += work.sums_both * (work.thread_weights + carried + factors * channels) * words
    (for_pixels, for_channels), totals = work.epilogue_loads, work.conv.totals
    kept = sum(each.dtype.bytes for each in [*for_channels, *(total.value for total in totals)])
    fused += ceil_div(channels * kept, 4) + sum(held * ceil_div(channels * each.dtype.bytes, 4) for each in for_pixels)
    finishing = sum(3 if total.has_short_runs else 1 + total.value.dtype.bytes / 2 for total in totals) + len(
        for_pixels
    ) * (1 + 1 / channels)

    def accesses(image: str) -> float:
        lanes, each = work.channels(image), storage[image]
        requests = each.requests(lanes) * each.streams * _in_runs(work, image, each)[1]
        return pixels[image] * (_REQUEST_INSTRUCTIONS * requests + each.instructions * lanes)

    products = math.prod(len(each.links) for each in work.windows) * work.source_width * channels
    arithmetic = products * (1 if work.conv.sum_type == F32 else 2) + work.thread_weights * (parts > 1)
    each_part = arithmetic + _OTHER_CLOCKS * (accesses(work.source) + early / 2 + _LOOP_INSTRUCTIONS)
    once = _OTHER_CLOCKS * (accesses(work.held) + carried * work.sums_weights) + held * channels * finishing
    once += arithmetic + _OTHER_CLOCKS * (accesses(FACTOR) + carried) if work.sums_both else 0
    once += sources * channels * work.conv.taps if work.conv.recomputed_y else 0

    share = math.prod(len(each.share) for each in work.windows) * work.source_width / work.held_width
    new_bytes = sum(
        each.element_bytes * each.streams * (share if name == work.source else held) for name, each in read.items()
    )
    return Step(
        registers=round_up((work.thread_weights + carried) * words + passing + early + addresses + fused, 8),
        code=each_part + once,
        instructions=parts * each_part + once,
        pixels=pixels | {work.source: sources * parts},
        new_bytes=new_bytes * channels,
    )


def _in_runs(work: Division, image: str, storage: Storage) -> tuple[int, float]:
    """The pixels of a row that are one vector, and the accesses for each pixel."""
    row, is_source = work.windows[-1], image == work.source
    if storage.run == 1 or work.channels(image) > 1 or row.phases > 1:
        return 1, 1
    shift = row.part_shift * (is_source and row.parts > 1)
    run = math.gcd(storage.run, row.source_advance if is_source else row.held_advance, shift)
    has_halo = image == FACTOR and work.conv.recomputed_y
    offsets = row.sources if is_source else work.factor_offsets(row) if has_halo else row.owned
    return run, len({offset // run for offset in offsets}) / len(offsets)


def row_registers(work: Division) -> int:
    """With run-time sides, rows are no constant distance apart, so each takes an address and masks of its own."""
    outer = work.windows[:-1]
    return _ROW_REGISTERS * sum(math.prod(len(getattr(each, kind)) for each in outer) for kind in ("sources", "owned"))


def resident_blocks(work: Division, step: Step, target: Target) -> int:
    """How many blocks a processor can hold at once."""
    registers = 65536 if target.is_cuda else 131072
    warps = _SCHEDULERS * min(8, registers // _SCHEDULERS // target.lanes // step.registers)
    return min(warps * target.lanes // work.schedule.threads, target.shared_bytes // (work.shared_bytes + 1024))


def running_blocks(work: Division, step: Step, target: Target) -> int:
    return min(work.blocks, resident_blocks(work, step, target) * target.processors)


def latency_cover(work: Division, step: Step, target: Target, fit: DirectCosts) -> float:
    """What one step of all running threads reads, as a share of what memory delivers within its latency."""
    reads = running_blocks(work, step, target) * work.tiles_per_block * work.lanes * step.new_bytes
    return reads / (target.memory_gb_per_s * fit.memory_latency / target.clock_ghz)


def least_instructions(work: Division, step: Step, target: Target) -> float:
    """Roughly what the busiest scheduler issues, for a thread's shape in the grid that balances it best."""
    threads = work.tiles * work.columns * work.lanes
    sharing, steps = threads / (target.lanes * _SCHEDULERS * target.processors), work.walk.steps.length - work.overlap
    return min(
        max(2, math.ceil(sharing * segments))
        * ((ceil_div(steps, segments) + work.overlap) * step.instructions + _WALK_INSTRUCTIONS)
        for segments in (1, 2, 3, 4, 8, 32)
    )


def microseconds(work: Division, step: Step, storage: Storages, target: Target, costs: Costs) -> float:
    resident, fit = resident_blocks(work, step, target), costs[DirectCosts]
    full, rest = divmod(ceil_div(work.blocks, target.processors), resident)
    waves = [(count, blocks) for count, blocks in ((full, resident), (1, rest)) if count and blocks]
    clocks = sum(count * _wave_clocks(work, step, storage, blocks, target, fit) for count, blocks in waves)
    memory = _memory_nanoseconds(work, step, storage, target, fit)
    nanoseconds = _overlapped(clocks / target.clock_ghz, memory, sharpness=6)
    nanoseconds += fit.partials_share * work.scratch_bytes / target.memory_gb_per_s
    return fit.launch_us + nanoseconds / 1000


def _wave_clocks(work: Division, step: Step, storage: Storages, blocks: int, target: Target, fit: DirectCosts) -> float:
    """The time of `blocks` blocks that share a processor, if all their operands are in L2."""
    schedule, parts = work.schedule, work.parts_in_step
    warps = blocks * schedule.threads // target.lanes
    sharing = ceil_div(warps, _SCHEDULERS)
    filter_clocks = work.thread_weights * math.gcd(work.thread_weights, 32)  # With bank conflicts.
    l1 = sum(count * _l1_clocks(work, image, storage[image], target, fit) for image, count in step.pixels.items())
    l1 += filter_clocks * parts * (parts > 1)

    delays = fit.bank_conflicts * (schedule.channels == 1 < work.walk.periods) + fit.lockstep * (blocks == 1)
    issue = step.instructions * (1 + delays)
    stall = fit.l2_latency * (parts > 1 if schedule.read_ahead else parts)
    each_step = _overlapped(sharing * issue + fit.exposed_stall * stall, issue + stall, warps * l1, sharpness=3)
    setup = fit.setup + work.thread_weights + fit.staged_byte * work.shared_bytes / schedule.threads
    return _steps(work, fit) * each_step + max(sharing * setup, warps * filter_clocks)


def _steps(work: Division, fit: DirectCosts) -> float:
    """Of one thread, with the start of each walk or the last rows counted in."""
    if work.sums_weights:
        return (work.segment_steps + 1) * ceil_div(work.tiles, work.schedule.partials * work.tiles_per_block)
    return work.segment_steps + fit.last_rows * (work.walk.tiles - work.walk.steps.stop)


def _l1_clocks(work: Division, image: str, storage: Storage, target: Target, fit: DirectCosts) -> float:
    """For a warp's access of one pixel."""
    inner, channels = work.windows[work.inner_axis], work.channels(image)
    pixels = inner.source_advance if image == work.source else inner.held_advance
    tile_stride = pixels * (work.segment_steps if inner.walks else 1) * storage.pixel_strides[work.inner_axis]
    sharing = work.lanes * channels // (work.schedule.groups * storage.width)
    sectors = warp_sectors(storage, channels, work.lanes, sharing, tile_stride, target.lanes)
    run, accesses = _in_runs(work, image, storage)
    size = channels * storage.element_bytes * run
    scattered = max(0, sectors - size * target.lanes / SECTOR_BYTES)
    sector = fit.scattered_store if image == work.conv.direction else fit.scattered_load
    return (
        (fit.l1_request * storage.requests(channels) + fit.l1_byte * size + scattered * sector)
        * storage.streams
        * accesses
    )


def _memory_nanoseconds(work: Division, step: Step, storage: Storages, target: Target, fit: DirectCosts) -> float:
    schedule, inner = work.schedule, work.windows[work.inner_axis]
    images = "xy" if work.conv.epilogue.images or not work.sums_both else storage  # The factor is mostly among those.
    sizes = {
        image: work.conv.elements("y" if image == "y" else "x") * storage[image].element_bytes * storage[image].streams
        for image in images
    }
    written, waves = sizes.get(work.conv.direction, 0), work.blocks / running_blocks(work, step, target)
    depth = max(1, schedule.read_ahead + schedule.prefetch)

    def slowdown(image: Storage) -> float:
        has_short_runs = image.planar and (schedule.groups > 1 or inner is not work.windows[-1] or inner.walks)
        return 1 + fit.split_lines * (1 - image.line_use(schedule.groups)) + has_short_runs

    moved = sum(size * slowdown(storage[image]) for image, size in sizes.items()) - min(written, _UNWRITTEN_BYTES)
    moved += sum(work.conv.elements(work.held) * each.dtype.bytes for each in work.conv.epilogue.images) * bool(written)
    overlaps = (schedule.segments - 1) * work.overlap / work.walk.steps.length
    surplus = max(0, written - sizes[work.source])
    moved += (fit.reread * overlaps * sizes[work.source] + fit.scattered_writes * surplus) / waves
    loaded = work.source_channels * _in_runs(work, work.source, storage[work.source])[0]
    moved *= fit.base_share + fit.narrow_loads / (loaded * storage[work.source].element_bytes)
    moved *= 1 + fit.partial_tile * (not divides(inner.held_advance, inner.held_size) and not inner.walks)
    moved *= 1 + fit.over_reading * max(0, depth * latency_cover(work, step, target, fit) - fit.enough_reading)

    waiting = _steps(work, fit) * waves * fit.memory_latency / depth / target.clock_ghz
    return _overlapped(moved / target.memory_gb_per_s, waiting, sharpness=3)


def _overlapped(*times: float, sharpness: float) -> float:
    """About the longest of several times, which never overlap perfectly."""
    return sum(time**sharpness for time in times) ** (1 / sharpness)

"""The time of a reduction kernel on a GPU."""

import math
import re
from dataclasses import dataclass

from ckiree.dialects.memory import VECTOR_BYTES
from ckiree.dialects.values import ceil_div, round_up
from ckiree.lowering.schedules.costs import Costs
from ckiree.lowering.schedules.reduce import forms
from ckiree.lowering.schedules.reduce.forms import Form
from ckiree.lowering.schedules.reduce.rows import reads_twice
from ckiree.lowering.schedules.reduce.schedule import (
    KEPT,
    MOST_RESIDENT_BLOCKS,
    MOST_RESIDENT_THREADS,
    REDUCED,
    REST_LOADS,
    GpuReduce,
)
from ckiree.lowering.spec.expressions import Apply, Digit, Load, flatten
from ckiree.lowering.spec.sizes import typical
from ckiree.lowering.spec.strides import count, distance, innermost_run, vector_width
from ckiree.lowering.targets import Target

_REGISTERS = 65536  # Of one processor.
_SECTOR_BYTES, _LINE_BYTES = 32, 128
_MOST_POSITIONS = 8  # That one thread can track without spilling.
_CACHE_BYTES = 25 << 20


@dataclass(frozen=True, kw_only=True)
class ReduceCosts:
    """Each name ends in its unit, but for ratios."""

    launch_us: float
    block_start_us: float
    full_processor_start_us: float
    memory_latency_us: float
    cache_latency_us: float
    between_waves_us: float
    cluster_exchange_us: float
    memory_speed: float  # This and the next are relative to the target's bandwidth.
    cache_speed: float
    processor_gb_per_s: float
    aligned_ends_bytes: float  # This and the next two are wasted at the ends of a stretch of memory.
    odd_ends_bytes: float
    peeled_ends_bytes: float
    written: float  # The share of writes that leaves the cache in time.
    setup_instructions: float
    load_instructions: float
    position_instructions: float
    rest_instructions: float  # For each element that is read alone.
    issue_clocks: float  # For one thread's instruction in a full processor,
    serial_clocks: float  # and in an empty one.
    line_clocks: float
    norm: float  # The limits combine as a norm of this order,
    exposed_issue: float  # and these two shares of them overlap with nothing.
    exposed_serial: float


@dataclass(frozen=True, kw_only=True)
class Workload:
    """What the time depends on, apart from the schedule."""

    sizes: tuple[int, int]  # Results, and elements behind each.
    rest: int  # Further elements behind each result, which are read one by one.
    contiguous: int
    run: int  # Elements that are adjacent in memory along the contiguous axis.
    pitch: float  # Elements between neighbours along the other axis.
    vector: int
    element_bytes: int
    streams: float  # How many times the main load's bytes are read for each element.
    held_bytes: int  # That are read once for each result.
    partial_bytes: int
    output_bytes: int
    operations: int  # To compute an element.
    divisions: int  # To find its address.
    has_positions: bool
    is_cached: bool

    @staticmethod
    def of(form: Form) -> "Workload":
        spec, load = form.bulk, forms.source(form.bulk)
        contiguous, vector = KEPT if forms.is_kept_innermost(spec) else REDUCED, 1
        names, sizes = (spec.kept, spec.reduced)[contiguous], (typical(count(spec.kept)), typical(count(spec.reduced)))
        element_bytes = load.dtype.bytes if load else 1
        if load is not None:
            most = min(
                VECTOR_BYTES // element_bytes, _MOST_POSITIONS if spec.position and contiguous == KEPT else VECTOR_BYTES
            )
            vector = vector_width(
                load.offset.rewrite(flatten("flat", names, spec.elements)), "flat", count(names), most
            )
        digits = spec.elements.rewrite(flatten("flat", spec.reduced, spec.elements)).find(Digit)
        # Scratch memory, which is any buffer but an argument, has just been written.
        is_scratch = load is not None and not re.fullmatch(r"in\d+", load.buffer)
        loads = spec.elements.find(Load)
        moving = [each for each in loads if not each.names.isdisjoint(spec.reduced)]
        return Workload(
            sizes=sizes,
            rest=typical(count(form.rest.reduced)) if form.rest else 0,
            contiguous=contiguous,
            run=max(1, typical(count(innermost_run(names, load)))),
            pitch=min((distance(load, name) for name in (spec.reduced, spec.kept)[contiguous]), default=0),
            vector=vector,
            element_bytes=element_bytes,
            streams=max(1, sum(each.dtype.bytes for each in moving) / element_bytes),
            held_bytes=sum(each.dtype.bytes for each in loads if each not in moving),
            partial_bytes=sum(dtype.bytes for dtype in form.dtypes),
            output_bytes=spec.epilogue.stored_bytes,
            operations=len(spec.elements.find(Apply)) + len(spec.combiners) - 1 + 4 * bool(load and load.dtype.is_fp8),
            divisions=sum("flat" in digit.names for digit in digits),
            has_positions=spec.position is not None,
            is_cached=is_scratch and math.prod(sizes) * element_bytes < _CACHE_BYTES,
        )


def resident_blocks(work: Workload, schedule: GpuReduce, target: Target) -> int:
    """As many blocks on a processor as there are to run, and as have registers for all the loads of a step."""
    room = min(MOST_RESIDENT_THREADS, _REGISTERS // _registers(work, schedule)) // schedule.threads
    wanted = ceil_div(schedule.blocks(work.sizes[KEPT]), target.processors) + schedule.in_cluster
    return max(1, min(MOST_RESIDENT_BLOCKS, room, wanted))


def _registers(work: Workload, schedule: GpuReduce) -> int:
    results = schedule.per_thread(KEPT)
    loads = results * schedule.per_thread(REDUCED) // schedule.vector
    loaded = math.ceil(loads * work.streams) * ceil_div(schedule.vector * work.element_bytes, 4)
    if work.has_positions:  # Comparisons keep widened elements alive.
        loaded = max(loaded, loads * schedule.width(KEPT) // 2)
    addresses = loads * schedule.vector // (2 if work.rest else 16) if work.divisions else 0
    rest = 2 * results * min(REST_LOADS, ceil_div(work.rest, schedule.threads_along(REDUCED)))
    partials = 2 * results * work.partial_bytes // 4 + work.has_positions * schedule.width(REDUCED)
    return round_up(14 + loaded + results * work.held_bytes // 4 + addresses + rest + partials, 8)


def microseconds(work: Workload, schedule: GpuReduce, target: Target, costs: Costs) -> float:
    """Several limits act at once, and the time is a little above the tightest."""
    blocks, clock, fit = schedule.blocks(work.sizes[KEPT]), 1e-3 / target.clock_ghz, costs[ReduceCosts]
    per_processor = ceil_div(blocks, target.processors)
    waves = ceil_div(per_processor, schedule.resident)
    patches = ceil_div(work.sizes[REDUCED], schedule.span(REDUCED) * schedule.splits)
    loads = schedule.per_thread(KEPT) * schedule.thread_tile[REDUCED] * patches / schedule.vector

    traffic = _traffic_bytes(work, schedule, fit)
    memory = traffic / (target.memory_gb_per_s * 1e3 * (fit.cache_speed if work.is_cached else fit.memory_speed))
    busiest = traffic / blocks * per_processor / (fit.processor_gb_per_s * 1e3)
    lines = (
        _lines_per_load(work, schedule) * loads * math.prod(schedule.warps) * per_processor * fit.line_clocks * clock
    )

    twice = work.has_positions and reads_twice(schedule, work.sizes[REDUCED])
    instructions = _instructions(work, schedule, loads, twice, fit)
    issue = instructions * schedule.threads * per_processor * fit.issue_clocks * clock
    serial = instructions * waves * fit.serial_clocks * clock
    steps = ceil_div(patches, schedule.repeats[REDUCED])
    waiting = waves * (
        steps * (fit.cache_latency_us if work.is_cached else fit.memory_latency_us) + twice * fit.cache_latency_us
    )

    limits = memory, busiest, lines, issue, waiting + serial, blocks * fit.block_start_us
    spilling = max(1, _registers(work, schedule) * schedule.threads * schedule.resident / _REGISTERS) ** 2
    return (
        fit.launch_us
        + fit.full_processor_start_us * schedule.threads * min(per_processor, schedule.resident) / MOST_RESIDENT_THREADS
        + spilling * sum(limit**fit.norm for limit in limits) ** (1 / fit.norm)
        + fit.exposed_issue * issue
        + fit.exposed_serial * serial
        + fit.between_waves_us * (waves - 1) / schedule.resident
        + fit.cluster_exchange_us * schedule.in_cluster
    )


def _traffic_bytes(work: Workload, schedule: GpuReduce, fit: ReduceCosts) -> float:
    along = schedule.contiguous
    stretch = schedule.span(along) if along == REDUCED and schedule.splits > 1 else schedule.block_tile(along)
    waste = 0.0
    if stretch < work.run:
        stretch_bytes = stretch * work.element_bytes
        ends = fit.odd_ends_bytes if work.pitch * work.element_bytes % _SECTOR_BYTES else fit.aligned_ends_bytes
        waste += ends / stretch_bytes * max(1, _SECTOR_BYTES / stretch_bytes)
    if work.rest and work.divisions:  # The ends of many runs are fetched again long after their middles.
        waste += fit.peeled_ends_bytes / (work.run * work.element_bytes)
    written = work.output_bytes if schedule.finishes else work.partial_bytes * schedule.splits
    return work.sizes[KEPT] * (
        (work.sizes[REDUCED] + work.rest) * work.element_bytes * work.streams * (1 + waste) + written * fit.written
    )


def _lines_per_load(work: Workload, schedule: GpuReduce) -> float:
    """The cache lines that one load of a warp touches."""
    along = schedule.contiguous
    covered = schedule.lanes[along] * schedule.thread_tile[along]
    piece = min(covered, work.run) * work.element_bytes
    pitch = min(work.pitch * work.element_bytes, max(piece, _LINE_BYTES))
    return max(1, covered / work.run) * max(1, max(piece, schedule.lanes[1 - along] * pitch) / _LINE_BYTES)


def _instructions(work: Workload, schedule: GpuReduce, loads: float, twice: bool, fit: ReduceCosts) -> float:
    """Of one thread."""
    merge = 1 + fit.position_instructions * work.has_positions
    merges = schedule.vector + merge if twice else schedule.vector * merge
    per_load = fit.load_instructions * work.streams + 4 * work.divisions + schedule.vector * work.operations + merges
    rest = ceil_div(work.rest, schedule.threads_along(REDUCED) * schedule.splits)
    per_result = 6 + 2 * merge * math.log2(schedule.lanes[REDUCED]) + fit.rest_instructions * rest
    across_warps = (schedule.warps[REDUCED] - 1) * (1 + merge) * schedule.block_tile(KEPT) / schedule.threads
    return fit.setup_instructions + (loads + twice) * per_load + schedule.per_thread(KEPT) * per_result + across_warps

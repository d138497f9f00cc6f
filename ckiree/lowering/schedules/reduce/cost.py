"""The time of a reduction kernel on a GPU, with constants fitted to an H100."""

import math
import re
from dataclasses import dataclass

from ckiree.dialects.memory import VECTOR_BYTES
from ckiree.dialects.values import ceil_div, round_up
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
from ckiree.lowering.spec.expressions import Apply, Digit, flatten, vector_width
from ckiree.lowering.spec.strides import count, distance, innermost_run
from ckiree.lowering.targets import Target

_REGISTERS = 65536  # Of one processor.
_SECTOR_BYTES, _LINE_BYTES = 32, 128
_MOST_POSITIONS = 8  # That one thread can track without spilling.
_CACHE_BYTES = 25 << 20

# Microseconds.
_LAUNCH = 1.2
_BLOCK_START = 0.00049
_FULL_PROCESSOR_START = 0.086
_MEMORY_LATENCY = 0.7
_CACHE_LATENCY = 0.2
_BETWEEN_WAVES = 0.19
_CLUSTER_EXCHANGE = 0.68
# Bandwidths, relative to the target's, and that of one processor in GB/s.
_MEMORY_SPEED = 1.03
_CACHE_SPEED = 2.0
_PROCESSOR_SPEED = 82.0
# Bytes that are wasted at the ends of a stretch of memory, and the share of writes that leaves the cache in time.
_ALIGNED_ENDS = 5.5
_ODD_ENDS = 6.7
_PEELED_ENDS = 33.0
_WRITTEN = 0.47
# Instructions.
_SETUP = 24.0
_LOAD = 5.1
_POSITION = 6.3
_ELEMENT_OF_REST = 13.0
# Clocks: for an instruction of a whole processor's threads, for that of one thread alone, and for a cache line.
_ISSUE_CLOCKS = 0.0088
_SERIAL_CLOCKS = 0.68
_LINE_CLOCKS = 1.2
# The limits combine as a norm of this order, and these shares of them overlap with nothing.
_NORM = 4.1
_EXPOSED_ISSUE = 0.029
_EXPOSED_SERIAL = 0.31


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
        names, sizes = (spec.kept, spec.reduced)[contiguous], (count(spec.kept), count(spec.reduced))
        element_bytes = load.dtype.bytes if load else 1
        if load is not None:
            most = min(
                VECTOR_BYTES // element_bytes, _MOST_POSITIONS if spec.position and contiguous == KEPT else VECTOR_BYTES
            )
            vector = vector_width(load.offset.rewrite(flatten("flat", names, spec.element)), "flat", count(names), most)
        digits = spec.element.rewrite(flatten("flat", spec.reduced, spec.element)).find(Digit)
        # Scratch memory, which is any buffer but an argument, has just been written.
        is_scratch = load is not None and not re.fullmatch(r"in\d+", load.buffer)
        return Workload(
            sizes=sizes,
            rest=count(form.rest.reduced) if form.rest else 0,
            contiguous=contiguous,
            run=max(1, count(innermost_run(names, load))),
            pitch=min((distance(load, name) for name in (spec.reduced, spec.kept)[contiguous]), default=0),
            vector=vector,
            element_bytes=element_bytes,
            partial_bytes=sum(dtype.bytes for dtype in form.dtypes),
            output_bytes=sum(output.place.dtype.bytes for output in spec.outputs),
            operations=len(spec.element.find(Apply)) + 4 * bool(load and load.dtype.is_fp8),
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
    loaded = loads * ceil_div(schedule.vector * work.element_bytes, 4)
    if work.has_positions:  # Comparisons keep widened elements alive.
        loaded = max(loaded, loads * schedule.width(KEPT) // 2)
    addresses = loads * schedule.vector // (2 if work.rest else 16) if work.divisions else 0
    rest = 2 * results * min(REST_LOADS, ceil_div(work.rest, schedule.threads_along(REDUCED)))
    partials = 2 * results * work.partial_bytes // 4 + work.has_positions * schedule.width(REDUCED)
    return round_up(14 + loaded + addresses + rest + partials, 8)


def microseconds(work: Workload, schedule: GpuReduce, target: Target) -> float:
    """Several limits act at once, and the time is a little above the tightest."""
    blocks, clock = schedule.blocks(work.sizes[KEPT]), 1e-3 / target.clock_ghz
    per_processor = ceil_div(blocks, target.processors)
    waves = ceil_div(per_processor, schedule.resident)
    patches = ceil_div(work.sizes[REDUCED], schedule.span(REDUCED) * schedule.splits)
    loads = schedule.per_thread(KEPT) * schedule.thread_tile[REDUCED] * patches / schedule.vector

    traffic = _traffic_bytes(work, schedule)
    memory = traffic / (target.memory_gb_per_s * 1e3 * (_CACHE_SPEED if work.is_cached else _MEMORY_SPEED))
    busiest = traffic / blocks * per_processor / (_PROCESSOR_SPEED * 1e3)
    lines = _lines_per_load(work, schedule) * loads * math.prod(schedule.warps) * per_processor * _LINE_CLOCKS * clock

    twice = work.has_positions and reads_twice(schedule, work.sizes[REDUCED])
    instructions = _instructions(work, schedule, loads, twice)
    issue = instructions * schedule.threads * per_processor * _ISSUE_CLOCKS * clock
    serial = instructions * waves * _SERIAL_CLOCKS * clock
    steps = ceil_div(patches, schedule.repeats[REDUCED])
    waiting = waves * (steps * (_CACHE_LATENCY if work.is_cached else _MEMORY_LATENCY) + twice * _CACHE_LATENCY)

    limits = memory, busiest, lines, issue, waiting + serial, blocks * _BLOCK_START
    spilling = max(1, _registers(work, schedule) * schedule.threads * schedule.resident / _REGISTERS) ** 2
    return (
        _LAUNCH
        + _FULL_PROCESSOR_START * schedule.threads * min(per_processor, schedule.resident) / MOST_RESIDENT_THREADS
        + spilling * sum(limit**_NORM for limit in limits) ** (1 / _NORM)
        + _EXPOSED_ISSUE * issue
        + _EXPOSED_SERIAL * serial
        + _BETWEEN_WAVES * (waves - 1) / schedule.resident
        + _CLUSTER_EXCHANGE * schedule.in_cluster
    )


def _traffic_bytes(work: Workload, schedule: GpuReduce) -> float:
    along = schedule.contiguous
    stretch = schedule.span(along) if along == REDUCED and schedule.splits > 1 else schedule.block_tile(along)
    waste = 0.0
    if stretch < work.run:
        stretch_bytes = stretch * work.element_bytes
        ends = _ODD_ENDS if work.pitch * work.element_bytes % _SECTOR_BYTES else _ALIGNED_ENDS
        waste += ends / stretch_bytes * max(1, _SECTOR_BYTES / stretch_bytes)
    if work.rest and work.divisions:  # The ends of many runs are fetched again long after their middles.
        waste += _PEELED_ENDS / (work.run * work.element_bytes)
    written = work.output_bytes if schedule.finishes else work.partial_bytes * schedule.splits
    return work.sizes[KEPT] * (
        (work.sizes[REDUCED] + work.rest) * work.element_bytes * (1 + waste) + written * _WRITTEN
    )


def _lines_per_load(work: Workload, schedule: GpuReduce) -> float:
    """The cache lines that one load of a warp touches."""
    along = schedule.contiguous
    covered = schedule.lanes[along] * schedule.thread_tile[along]
    piece = min(covered, work.run) * work.element_bytes
    pitch = min(work.pitch * work.element_bytes, max(piece, _LINE_BYTES))
    return max(1, covered / work.run) * max(1, max(piece, schedule.lanes[1 - along] * pitch) / _LINE_BYTES)


def _instructions(work: Workload, schedule: GpuReduce, loads: float, twice: bool) -> float:
    """Of one thread."""
    merge = 1 + _POSITION * work.has_positions
    merges = schedule.vector + merge if twice else schedule.vector * merge
    per_load = _LOAD + 4 * work.divisions + schedule.vector * work.operations + merges
    rest = ceil_div(work.rest, schedule.threads_along(REDUCED) * schedule.splits)
    per_result = 6 + 2 * merge * math.log2(schedule.lanes[REDUCED]) + _ELEMENT_OF_REST * rest
    across_warps = (schedule.warps[REDUCED] - 1) * (1 + merge) * schedule.block_tile(KEPT) / schedule.threads
    return _SETUP + (loads + twice) * per_load + schedule.per_thread(KEPT) * per_result + across_warps

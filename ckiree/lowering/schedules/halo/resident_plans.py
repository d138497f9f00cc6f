"""Candidates for forward and backward-data with resident weights, with their costs."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from ckiree.dialects import wgmma
from ckiree.dialects.values import ceil_div, round_up
from ckiree.lowering.kernel.ring import room_bytes
from ckiree.lowering.schedules.halo.layout import VECTOR
from ckiree.lowering.schedules.halo.resident import STEP_CHANNELS, HaloResident, ResidentKernel
from ckiree.lowering.schedules.halo.sweep import Sweep
from ckiree.lowering.schedules.plan import Plan
from ckiree.lowering.spec.specs import Convolution
from ckiree.lowering.targets import Target

_ROLES = ((4, 1), (3, 2), (2, 2))  # Consumers and producers.
_MOST_COLUMNS = 128
_MOST_CHANNELS = 256  # One warp copies a whole position.
_MOST_INSTRUCTIONS = 300  # For 64 positions; more would compile slowly.
_OTHER_REGISTERS = 56  # Of a consumer, beside its sums.
_CANDIDATES = 2


def candidates(conv: Convolution, target: Target) -> Iterator[Plan]:
    ranked = sorted(kernels(conv, target), key=lambda each: microseconds(each, target))
    for kernel in ranked[: target.breadth or _CANDIDATES]:
        yield plan_of(kernel, target)


def plan_of(kernel: ResidentKernel, target: Target) -> Plan:
    dispatch = kernel.ring.dispatch("conv", kernel.emit, kernel.blocks, kernel.ring.bytes + kernel.resident_bytes)
    return Plan(schedules=(kernel.schedule,), dispatches=(dispatch,), microseconds=microseconds(kernel, target))


def kernels(conv: Convolution, target: Target) -> Iterator[ResidentKernel]:
    for sweep in Sweep.choices(conv):
        for shape, (consumers, producers), each in itertools.product(_channel_shapes(sweep), _ROLES, (1, 2)):
            schedule = HaloResident(
                **shape, sliding_axes=sweep.positions.sliding, strips=sweep.positions.strips,
                positions=each * consumers * wgmma.ROWS, stages=2, consumers=consumers, producers=producers,
            )  # fmt: skip
            kernel = ResidentKernel(sweep, schedule, target.processors)
            stages = min(6, (room_bytes(target) - kernel.resident_bytes) // kernel.ring.stage_bytes)
            fits = schedule.sets * schedule.out_width // 2 + _OTHER_REGISTERS <= kernel.ring.consumer_registers
            if stages >= 2 and fits and _instructions(kernel) <= _MOST_INSTRUCTIONS:
                yield replace(kernel, schedule=replace(schedule, stages=stages))


def _channel_shapes(sweep: Sweep) -> Iterator[dict[str, int]]:
    source, outs = sweep.source, sweep.out_channels
    unit = VECTOR if sweep.forward else STEP_CHANNELS  # Transposed weights need rows of 32 bytes.
    for merged in source.merges(outs):
        in_width, whole = round_up(merged * source.width, STEP_CHANNELS), round_up(merged * outs, unit)
        tiles = {round_up(ceil_div(whole, ceil_div(whole, most)), 32) for most in (64, 128) if whole > most}
        for out_width in sorted(tiles | {whole}):
            several = out_width == whole and merged * outs % VECTOR == 0
            for sets in range(1, min(ceil_div(source.groups, merged), 4) + 1 if several else 2):
                if sets * out_width <= _MOST_COLUMNS and sets * in_width <= _MOST_CHANNELS:
                    yield {"in_width": in_width, "out_width": out_width, "merged": merged, "sets": sets}


def _instructions(kernel: ResidentKernel) -> int:
    return kernel.conv.taps * kernel.schedule.sets * kernel.schedule.in_width // STEP_CHANNELS


def microseconds(kernel: ResidentKernel, target: Target) -> float:
    sweep, schedule, strips = kernel.sweep, kernel.schedule, kernel.schedule.positions // wgmma.ROWS
    columns = schedule.sets * kernel.set_columns
    write = sweep.write_clocks(columns, kernel.store_lanes)
    multiply = _instructions(kernel) * wgmma.clocks(schedule.out_width)
    # A consumer's own chain of waits shows unless the others fill the gaps.
    compute = strips * (multiply + 0.1 * write) + strips * (write + 0.4 * multiply) / schedule.consumers
    load = sum(plane.copy_clocks(schedule.producers) for plane in kernel.planes.values())
    overlap = 0.22 if schedule.stages > 2 else 0.3
    waves = ceil_div(kernel.blocks, target.processors)
    steps = waves * ceil_div(kernel.steps, kernel.shares) * (max(compute, load) + overlap * min(compute, load))
    # Rows shorter than a cache line waste some of the memory's time.
    narrowest = min(schedule.sets * min(schedule.in_width, schedule.merged * sweep.source.width), columns)
    scattered = 1 + max(8 / narrowest - 1 / 8, 0) * (math.prod(kernel.item_sizes) > 1)
    # So do stores that share a 32-byte sector with another block's.
    channels = sweep.conv.groups * sweep.out_channels
    scattered += 0.3 * (columns < channels and math.gcd(columns, channels) % 16 != 0)
    memory = sweep.moved_bytes * scattered / target.bytes_per_clock / target.processors
    start = max(load * schedule.producers, kernel.weight_bytes / 16) + 3500
    clocks = max(steps, 0.95 * memory + compute / 2) + 0.12 * min(steps, memory) + waves * start
    return 1.5 + clocks / target.clock_ghz / 1000

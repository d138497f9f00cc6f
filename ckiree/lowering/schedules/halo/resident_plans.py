"""Candidates for forward and backward-data with resident weights, with their costs."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from ckiree.dialects import wgmma
from ckiree.dialects.values import ceil_div, round_up
from ckiree.lowering.kernel.epilogue.regrouped import registers_for
from ckiree.lowering.kernel.ring import room_bytes
from ckiree.lowering.kernel.streams import has_registers, most_stages
from ckiree.lowering.kernel.strips import STEP, Strips
from ckiree.lowering.schedules.costs import FITTED, Costs
from ckiree.lowering.schedules.halo.cost import fill_clocks, overlapped, write_clocks
from ckiree.lowering.schedules.halo.resident import HaloResident, ResidentKernel
from ckiree.lowering.schedules.halo.sweep import Sweep
from ckiree.lowering.schedules.plan import Plan
from ckiree.lowering.schedules.totals import finish_totals
from ckiree.lowering.spec.expressions import Load
from ckiree.lowering.spec.specs import Convolution
from ckiree.lowering.targets import Target

# Consumers and producers.
_ROLES, _WARP_ROLES, _LOCKSTEP_ROLES = ((4, 1), (3, 2), (2, 2)), ((2, 1), (3, 1), (4, 1), (2, 2)), ((4, 0), (2, 0))
_MOST_COLUMNS = 128
_MOST_VECTORS = 32  # One warp copies a whole position.
_MOST_INSTRUCTIONS = 300  # For 64 positions; more would compile slowly.
_OTHER_REGISTERS = 56  # Of a consumer, beside its sums.
_GATHERING = 6  # How much slower weights load one by one.
_CANDIDATES = 2


def candidates(conv: Convolution, target: Target, breadth: int = 0) -> Iterator[Plan]:
    ranked = sorted(kernels(conv, target), key=lambda each: microseconds(each, target, FITTED))
    for kernel in ranked[: breadth or _CANDIDATES]:
        yield plan_of(kernel, target)


def plan_of(kernel: ResidentKernel, target: Target) -> Plan:
    dispatch = kernel.ring.dispatch("conv", kernel.emit, kernel.blocks, kernel.ring.bytes + kernel.resident_bytes)
    plan = Plan(
        schedules=(kernel.schedule,), dispatches=(dispatch,), estimates=(partial(microseconds, kernel, target),)
    )
    return finish_totals(
        plan, kernel.conv, target, regroups=True, row_tiles=kernel.sweep.lines(kernel.steps * kernel.schedule.positions)
    )


def kernels(conv: Convolution, target: Target) -> Iterator[ResidentKernel]:
    for sweep, merging in zip(*(Sweep.choices(conv.for_kernel(adds_zeros=each), target) for each in (False, True))):
        strips, roles = (
            Strips.of(sweep.source.dtype, target),
            _ROLES if target.has_tma else _WARP_ROLES * target.is_cuda + _LOCKSTEP_ROLES,
        )
        shares = (1, 2) if target.has_wgmma else (1, 2, 3, 4)
        for shape, (consumers, producers), each in itertools.product(_channel_shapes(sweep, strips), roles, shares):
            schedule = HaloResident(
                **shape, **sweep.positions.record,
                positions=each * consumers * wgmma.ROWS, stages=2, consumers=consumers, producers=producers,
            )  # fmt: skip
            kernel = ResidentKernel(merging if schedule.merged > 1 else sweep, schedule, strips)
            stages = min(most_stages(strips), (room_bytes(target) - kernel.resident_bytes) // kernel.ring.stage_bytes)
            columns = schedule.sets * schedule.out_width
            registers = max(strips.register_count(columns), registers_for(sweep.epilogue, columns) * target.is_cuda)
            registers += (kernel.height - 1) * strips.register_count(columns)
            fits = has_registers(kernel.ring, registers + _OTHER_REGISTERS)
            if (
                stages >= 2
                and fits
                and _products(kernel) * strips.instructions(schedule.out_width) <= _MOST_INSTRUCTIONS
            ):
                yield replace(kernel, schedule=replace(schedule, stages=stages))


def _channel_shapes(sweep: Sweep, strips: Strips) -> Iterator[dict[str, int]]:
    source, outs = sweep.source, sweep.out_channels
    unit = strips.column_unit if sweep.k_major else STEP  # Transposed weights need rows of 32 bytes.
    for merged in source.merges(outs):
        in_width, whole = round_up(merged * source.width, source.step), round_up(merged * outs, unit)
        tiles = {round_up(ceil_div(whole, ceil_div(whole, most)), 32) for most in (64, 128) if whole > most}
        for out_width in sorted(tiles | {whole}):
            several = out_width == whole and merged * outs % strips.kept_unit == 0
            for sets in range(1, min(ceil_div(source.groups, merged), 4) + 1 if several else 2):
                if sets * out_width <= _MOST_COLUMNS and sets * in_width <= _MOST_VECTORS * source.vector:
                    yield {"in_width": in_width, "out_width": out_width, "merged": merged, "sets": sets}


def _gathers_weights(sweep: Sweep) -> bool:
    loads = sweep.conv.inputs["w"].find(Load)
    return sweep.weight_names[1] == "k" and any(each.offset.stride("k").static != 1 for each in loads)


def _products(kernel: ResidentKernel) -> int:
    return kernel.conv.taps * kernel.schedule.sets * kernel.schedule.in_width // kernel.sweep.source.step


@dataclass(frozen=True, kw_only=True)
class ResidentCosts:
    """Times are in clocks, unless their names say otherwise. An exposed share is not hidden by other work."""

    launch_us: float
    start: float
    weight_bytes_per_clock: float
    exposed_writing: float
    multiply_wait: float  # The share of its multiplying that a consumer waits for.
    exposed_loading: float
    exposed_loading_in_two_stages: float
    short_rows: float  # Rows shorter than a cache line waste memory's time, as if they had so many more channels.
    shared_sectors: float  # So do stores that share a sector with another block's.
    memory_share: float  # Some results stay in L2.
    exposed_memory: float


def microseconds(kernel: ResidentKernel, target: Target, costs: Costs) -> float:
    sweep, schedule, fit = kernel.sweep, kernel.schedule, costs[ResidentCosts]
    columns, strips = schedule.sets * kernel.set_columns, schedule.positions // wgmma.ROWS
    write = write_clocks(sweep, columns, sweep.store_lanes(kernel.group_run), costs)
    multiply = _products(kernel) * kernel.strips.clocks(
        schedule.out_width, transposed=(False, not sweep.k_major), height=kernel.height
    )
    # A consumer's own chain of waits shows unless the others fill the gaps.
    chain = strips * (write + fit.multiply_wait * multiply) / schedule.consumers
    compute = strips * (multiply + fit.exposed_writing * write) + chain
    load, transform = fill_clocks(kernel.planes.values(), kernel.ring, costs)
    step = overlapped(compute, load, fit.exposed_loading if schedule.stages > 2 else fit.exposed_loading_in_two_stages)
    step += transform
    waves = ceil_div(kernel.blocks, target.processors)
    steps = waves * ceil_div(kernel.steps, kernel.shares) * step

    narrowest = min(schedule.sets * min(schedule.in_width, schedule.merged * sweep.source.width), columns)
    channels = sweep.conv.groups * sweep.out_channels
    shortness = max(1 / narrowest - 1 / sweep.source.line, 0) * 2 / sweep.source.dtype.bytes
    waste = fit.short_rows * shortness * (math.prod(kernel.item_sizes) > 1)
    waste += fit.shared_sectors * (columns < channels and math.gcd(columns, channels) % sweep.source.step != 0)
    memory = sweep.moved_bytes * (1 + waste) / target.bytes_per_clock / target.processors

    weights = kernel.weight_bytes * (_GATHERING if _gathers_weights(sweep) else 1) / fit.weight_bytes_per_clock
    start = max(load * (schedule.producers or 1), weights) + fit.start
    clocks = max(steps, fit.memory_share * memory + compute / 2) + fit.exposed_memory * min(steps, memory)
    return fit.launch_us + (clocks + waves * start) / target.clock_ghz / 1000

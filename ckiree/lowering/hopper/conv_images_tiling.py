"""Candidates for forward and backward-data on halo tiles, with their costs."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from ckiree.dialects import wgmma
from ckiree.dialects.values import ceil_div, round_up
from ckiree.lowering.gemm.engines import common_type
from ckiree.lowering.hopper import store
from ckiree.lowering.hopper.conv_images import STEP_CHANNELS, HaloImages, ImagesKernel, Phase
from ckiree.lowering.hopper.halo import VECTOR, Image, Positions, Window, forward_windows
from ckiree.lowering.hopper.ring import room_bytes
from ckiree.lowering.plan import Plan
from ckiree.lowering.specs import Conv
from ckiree.lowering.targets import Target

_ROLES = ((4, 1), (3, 2), (2, 2))  # Consumers and producers.
_MOST_COLUMNS = 128
_MOST_CHANNELS = 256  # One warp copies a whole position.
_MOST_INSTRUCTIONS = 300  # For 64 positions; more would compile slowly.
_MOST_PHASES = 8
_CANDIDATES = 2


def candidates(conv: Conv, target: Target) -> Iterator[Plan]:
    for kernel in sorted(kernels(conv, target), key=lambda each: microseconds(each, target))[:_CANDIDATES]:
        yield plan_of(kernel, target)


def plan_of(kernel: ImagesKernel, target: Target) -> Plan:
    dispatch = kernel.ring.dispatch("conv", kernel.emit, kernel.blocks, kernel.ring.bytes + kernel.resident_bytes)
    return Plan(schedules=(kernel.schedule,), dispatches=(dispatch,), microseconds=microseconds(kernel, target))


def kernels(conv: Conv, target: Target) -> Iterator[ImagesKernel]:
    source = Image.of(conv, "x" if conv.direction == "y" else "y")
    if not source or common_type(source.load.dtype, conv.inputs["w"].dtype, conv.sum_type) != source.load.dtype:
        return
    many_phases = conv.direction == "x" and math.prod(axis.stride for axis in conv.axes) > _MOST_PHASES
    if many_phases or conv.taps > _MOST_INSTRUCTIONS or (conv.options.split_k or 1) > 1 or not conv.batch:
        return
    windows, phases = _forward_taps(conv) if conv.direction == "y" else _backward_taps(conv)
    for positions, shape, (consumers, producers), strips in itertools.product(
        Positions.choices(conv.batch, windows), _channel_shapes(conv, source), _ROLES, (1, 2)
    ):
        schedule = HaloImages(
            **shape, sliding_axes=positions.sliding, strips=positions.strips, positions=strips * consumers * wgmma.ROWS,
            stages=2, consumers=consumers, producers=producers,
        )  # fmt: skip
        kernel = ImagesKernel(conv, schedule, positions, source, phases, target.processors)
        stages = min(6, (room_bytes(target) - kernel.resident_bytes) // kernel.ring.stage_bytes)
        sums = schedule.sets * schedule.out_width // 2
        if stages >= 2 and _instructions(kernel) <= _MOST_INSTRUCTIONS and sums + 56 <= kernel.ring.consumer_registers:
            yield replace(kernel, schedule=replace(schedule, stages=stages))


def _forward_taps(conv: Conv) -> tuple[tuple[Window, ...], list[Phase]]:
    windows = forward_windows(conv)
    taps = list(enumerate(itertools.product(*(window.offsets for window in windows))))
    return windows, [Phase((0,) * len(windows), (1,) * len(windows), taps)]


def _backward_taps(conv: Conv) -> tuple[tuple[Window, ...], list[Phase]]:
    """Tap f joins the input j * stride + p to the output j + q, where q and p divide f * dilation - padding."""
    windows, per_axis, strides = [], [], tuple(axis.stride for axis in conv.axes)
    for axis in conv.axes:
        taps = [divmod(f * axis.dilation - axis.padding, axis.stride) for f in range(axis.filter)]
        windows.append(Window(ceil_div(axis.input, axis.stride), axis.output, 1, tuple(-shift for shift, _ in taps)))
        per_axis.append(taps)
    phases = {start: Phase(start, strides, []) for start in itertools.product(*map(range, strides))}
    for number, tap in enumerate(itertools.product(*per_axis)):
        phases[tuple(phase for _, phase in tap)].taps.append((number, tuple(-shift for shift, _ in tap)))
    return tuple(windows), list(phases.values())


def _channel_shapes(conv: Conv, source: Image) -> Iterator[dict[str, int]]:
    outs = conv.k if conv.direction == "y" else conv.c
    unit = VECTOR if conv.direction == "y" else STEP_CHANNELS  # Transposed weights need rows of 32 bytes.
    for merged in (1, 2, 4, 8, 16, 32):
        if (
            not source.can_merge(merged)
            or merged > 1
            and (merged * max(source.width, outs) > 64 or merged >= 2 * conv.groups + 8)
        ):
            continue
        in_width, whole = round_up(merged * source.width, STEP_CHANNELS), round_up(merged * outs, unit)
        for out_width in {whole} | {
            round_up(ceil_div(whole, ceil_div(whole, most)), 32) for most in (64, 128) if whole > most
        }:
            several = out_width == whole and merged * outs % VECTOR == 0
            for sets in range(1, min(ceil_div(conv.groups, merged), 4) + 1 if several else 2):
                if sets * out_width <= _MOST_COLUMNS and sets * in_width <= _MOST_CHANNELS:
                    yield {"in_width": in_width, "out_width": out_width, "merged": merged, "sets": sets}


def _instructions(kernel: ImagesKernel) -> int:
    return kernel.conv.taps * kernel.schedule.sets * kernel.schedule.in_width // STEP_CHANNELS


def microseconds(kernel: ImagesKernel, target: Target) -> float:
    conv, schedule, strips = kernel.conv, kernel.schedule, kernel.schedule.positions // wgmma.ROWS
    columns, out_bytes = schedule.sets * kernel.set_columns, kernel.output.place.dtype.bytes
    staged = store.is_staged([kernel.output], kernel.store_lanes)
    stores = columns * out_bytes * (1.5 if staged else 4 if kernel.store_lanes > 1 else 12)
    write = len(kernel.phases) * (150 + stores)
    multiply = _instructions(kernel) * wgmma.clocks(schedule.out_width)
    # A consumer's own chain of waits shows unless the others fill the gaps.
    compute = strips * (multiply + 0.1 * write) + strips * (write + 0.25 * multiply) / schedule.consumers
    load = sum(plane.copy_clocks(schedule.producers) for plane in kernel.planes.values())
    overlap = 0.15 if schedule.stages > 2 else 0.3
    waves = ceil_div(kernel.blocks, target.processors)
    steps = waves * ceil_div(kernel.steps, kernel.shares) * (max(compute, load) + overlap * min(compute, load))
    moved_bytes = 2 * conv.elements("x" if kernel.forward else "y") + out_bytes * conv.elements(conv.direction)
    # Rows shorter than a cache line waste some of the memory's time.
    narrowest = min(schedule.sets * min(schedule.in_width, schedule.merged * kernel.source.width), columns)
    scattered = 1 + max(8 / narrowest - 1 / 8, 0) * (math.prod(kernel.item_sizes) > 1)
    memory = moved_bytes * scattered / target.bytes_per_clock / target.processors
    start = max(load * schedule.producers, kernel.weight_bytes / 16) + 3500
    clocks = max(steps, 0.95 * memory + compute / 2) + 0.12 * min(steps, memory) + waves * start
    return 1.5 + clocks / target.clock_ghz / 1000

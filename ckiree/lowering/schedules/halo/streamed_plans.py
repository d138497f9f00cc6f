"""Candidates for forward and backward-data with streamed weights, with their costs."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from ckiree.dialects import tma, wgmma
from ckiree.dialects.values import ceil_div, round_up
from ckiree.lowering.kernel import store
from ckiree.lowering.kernel.ring import room_bytes
from ckiree.lowering.schedules.halo.layout import VECTOR
from ckiree.lowering.schedules.halo.streamed import DEPTH, HaloStreamed, StreamedKernel
from ckiree.lowering.schedules.halo.sweep import Sweep
from ckiree.lowering.schedules.hopper_gemm.kernel import DESCRIPTORS
from ckiree.lowering.schedules.plan import Plan
from ckiree.lowering.spec.expressions import Load, Poly, flatten
from ckiree.lowering.spec.specs import Convolution
from ckiree.lowering.targets import Target

_WIDEST = {2: 256, 3: 192, 4: 128}  # Columns that fit in the registers, by the number of consumers.
_MOST_TAPS = 49
_MOST_WEIGHT_STAGES = 10
_CANDIDATES = 2


def candidates(conv: Convolution, target: Target) -> Iterator[Plan]:
    ranked = sorted(kernels(conv, target), key=lambda each: microseconds(each, target))
    for kernel in ranked[: target.breadth or _CANDIDATES]:
        yield plan_of(kernel, target)


def plan_of(kernel: StreamedKernel, target: Target) -> Plan:
    used_bytes = kernel.weights.bytes + kernel.planes.bytes + kernel.schedule.consumers * store.STAGING_BYTES
    return Plan(
        schedules=(kernel.schedule,),
        dispatches=(kernel.weights.dispatch("conv", kernel.emit, kernel.blocks, used_bytes),),
        microseconds=microseconds(kernel, target),
        scratch={DESCRIPTORS: Poly.of(kernel.blocks * tma.DESCRIPTOR_BYTES)},
    )


def _weight_layout(conv: Convolution) -> tuple[Load, list[int]] | None:
    """The first weight, and the strides along k, the taps and the groups, if TMA can read them."""
    weights = conv.inputs["w"]
    if not isinstance(weights, Load):
        return None
    sizes = {"c": conv.c, "k": conv.k, "tap": conv.taps, "g": conv.groups}
    offset = weights.offset.rewrite(flatten("tap", {f"f{n}": axis.filter for n, axis in enumerate(conv.axes)}, weights))
    offset = offset.rewrite({name: 0 for name, size in sizes.items() if size == 1})
    first, strides = offset.rewrite(dict.fromkeys(sizes, 0)), {name: offset.stride(name).static or 0 for name in sizes}
    if offset != sum((Poly.of(name) * stride for name, stride in strides.items()), first) or strides.pop("c") != 1:
        return None
    steps = [stride if sizes[name] > 1 else VECTOR for name, stride in strides.items()]
    aligned = first.multiple() % VECTOR == 0 and all(step > 0 and step % VECTOR == 0 for step in steps)
    return (replace(weights, offset=first), steps) if aligned else None


def kernels(conv: Convolution, target: Target) -> Iterator[StreamedKernel]:
    if not (layout := _weight_layout(conv)) or not 1 < conv.taps <= _MOST_TAPS:
        return
    for sweep, (consumers, widest) in itertools.product(Sweep.choices(conv), _WIDEST.items()):
        if sweep.source.load.dtype != layout[0].dtype or not sweep.source.can_merge(1):
            return
        fewest = ceil_div(sweep.out_channels, widest)
        for columns in sorted(
            {round_up(ceil_div(sweep.out_channels, tiles), VECTOR) for tiles in range(fewest, 2 * fewest + 1)}
        ):
            # Planes that serve few taps are used up quickly, so more of them must be on their way.
            plane_stages = 2 if conv.taps >= 4 * sum(len(phase.taps) for phase in sweep.phases) else 4
            schedule = HaloStreamed(
                consumers=consumers, columns=columns, sliding_axes=sweep.positions.sliding,
                strips=sweep.positions.strips, plane_stages=plane_stages, weight_stages=1,
            )  # fmt: skip
            kernel = StreamedKernel(sweep, schedule, *layout, target.processors)
            room = room_bytes(target) - kernel.planes.bytes - consumers * store.STAGING_BYTES
            if (stages := min(room // kernel.panel.bytes, _MOST_WEIGHT_STAGES)) >= 4:
                yield replace(kernel, schedule=replace(schedule, weight_stages=stages))


def microseconds(kernel: StreamedKernel, target: Target) -> float:
    sweep, schedule = kernel.sweep, kernel.schedule
    chunk = 0.0
    for taps in (taps for phase in sweep.phases for taps in phase.taps.values()):
        plane = kernel.plane(max(tap.ahead for tap in taps))
        multiply = schedule.consumers * 2 * DEPTH / wgmma.DEPTH_BYTES * schedule.columns / 2
        shared = (
            schedule.consumers * (wgmma.ROWS + schedule.columns) * 2 * DEPTH
            + kernel.panel.bytes
            + plane.bytes / len(taps)
        ) / 128
        # The producer's instructions are slow while the tensor cores have the registers' ports.
        chunk += max(len(taps) * (max(multiply, shared) + 60), 2.1 * plane.copy_clocks(1) + 150 * len(taps))
    tile = ceil_div(sweep.source.width, DEPTH) * chunk + 0.7 * schedule.consumers * sweep.write_clocks(
        schedule.columns, sweep.store_lanes()
    )
    clocks = ceil_div(math.prod(kernel.tile_counts), target.processors) * tile
    memory = sweep.moved_bytes / target.bytes_per_clock / target.processors
    return 3.8 + (max(clocks, memory) + 0.1 * min(clocks, memory)) / target.clock_ghz / 1000

"""Candidates for forward and backward-data with streamed weights, with their costs."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from ckiree.dialects import tma, wgmma
from ckiree.dialects.values import ceil_div, round_up
from ckiree.lowering.kernel.epilogue.registers import STAGING_BYTES
from ckiree.lowering.kernel.epilogue.regrouped import registers_for
from ckiree.lowering.kernel.ring import SHARED_BYTES_PER_CLOCK, room_bytes
from ckiree.lowering.schedules.costs import FITTED, Costs
from ckiree.lowering.schedules.halo.cost import copy_clocks, overlapped, write_clocks
from ckiree.lowering.schedules.halo.layout import VECTOR
from ckiree.lowering.schedules.halo.streamed import DEPTH, HaloStreamed, StreamedKernel
from ckiree.lowering.schedules.halo.sweep import Sweep
from ckiree.lowering.schedules.hopper_gemm.kernel import DESCRIPTORS
from ckiree.lowering.schedules.plan import Plan
from ckiree.lowering.schedules.totals import finish_totals
from ckiree.lowering.spec.expressions import Load, Poly, flatten
from ckiree.lowering.spec.sizes import typical
from ckiree.lowering.spec.specs import Convolution
from ckiree.lowering.spec.strides import static_strides
from ckiree.lowering.targets import Target

_OTHER_REGISTERS = 56  # Of a consumer, beside its sums and what their epilogue loads.
_WIDEST = {2: 256, 3: 192, 4: 128}  # Columns that fit in the registers, by the number of consumers.
_MOST_TAPS = 49
_MOST_WEIGHT_STAGES = 10
_CANDIDATES = 2


def candidates(conv: Convolution, target: Target, breadth: int = 0) -> Iterator[Plan]:
    def rank(kernel: StreamedKernel) -> tuple[float, int]:
        """Of those with as many waves at the typical size, the one with fewest positions has fewer at other sizes."""
        positions = kernel.sweep.positions
        return microseconds(kernel, target, FITTED), positions.varies * typical(positions.count)

    for kernel in sorted(kernels(conv, target), key=rank)[: breadth or _CANDIDATES]:
        yield plan_of(kernel, target)


def plan_of(kernel: StreamedKernel, target: Target) -> Plan:
    used_bytes = kernel.weights.bytes + kernel.planes.bytes + kernel.schedule.consumers * STAGING_BYTES
    plan = Plan(
        schedules=(kernel.schedule,),
        dispatches=(kernel.weights.dispatch("conv", kernel.emit, kernel.blocks, used_bytes),),
        estimates=(partial(microseconds, kernel, target),),
        scratch={DESCRIPTORS: Poly.of(kernel.blocks * tma.DESCRIPTOR_BYTES)},
    )
    return finish_totals(
        plan,
        kernel.sweep.conv,
        target,
        regroups=True,
        row_tiles=kernel.sweep.lines(kernel.tile_counts[1] * kernel.rows),
    )


def _weight_layout(conv: Convolution) -> tuple[Load, list[int]] | None:
    """The first weight, and the strides along k, the taps and the groups, if TMA can read them."""
    weights = conv.inputs["w"]
    if not isinstance(weights, Load):
        return None
    sizes = {"c": conv.c, "k": conv.k, "tap": conv.taps, "g": conv.groups}
    offset = weights.offset.rewrite(flatten("tap", {f"f{n}": axis.filter for n, axis in enumerate(conv.axes)}, weights))
    if not (linear := static_strides(offset, sizes)) or linear[1].get("c") != 1:
        return None
    first, steps = linear[0], [linear[1].get(name, VECTOR) for name in ("k", "tap", "g")]
    aligned = first % VECTOR == 0 and all(step > 0 and step % VECTOR == 0 for step in steps)
    return (replace(weights, offset=Poly.of(first)), steps) if aligned else None


def kernels(conv: Convolution, target: Target) -> Iterator[StreamedKernel]:
    if not (layout := _weight_layout(conv)) or not 1 < conv.taps <= _MOST_TAPS:
        return
    for sweep, (consumers, widest) in itertools.product(Sweep.choices(conv.for_kernel()), _WIDEST.items()):
        if sweep.source.load.dtype != layout[0].dtype or not sweep.source.can_merge(1):
            return
        fewest = ceil_div(sweep.out_channels, widest)
        for columns in sorted(
            {round_up(ceil_div(sweep.out_channels, tiles), VECTOR) for tiles in range(fewest, 2 * fewest + 1)}
        ):
            # Planes that serve few taps are used up quickly, so more of them must be on their way.
            plane_stages = 2 if conv.taps >= 4 * sum(len(phase.taps) for phase in sweep.phases) else 4
            schedule = HaloStreamed(
                consumers=consumers, columns=columns, **sweep.positions.record,
                plane_stages=plane_stages, weight_stages=1,
            )  # fmt: skip
            kernel = StreamedKernel(sweep, schedule, *layout, target.processors)
            fits = registers_for(sweep.epilogue, columns) <= max(
                widest // 2, kernel.planes.consumer_registers - _OTHER_REGISTERS
            )
            room = room_bytes(target) - kernel.planes.bytes - consumers * STAGING_BYTES
            if (stages := min(room // kernel.panel.bytes, _MOST_WEIGHT_STAGES)) >= 4 and fits:
                yield replace(kernel, schedule=replace(schedule, weight_stages=stages))


@dataclass(frozen=True, kw_only=True)
class StreamedCosts:
    """Times are in clocks, unless their names say otherwise. An exposed share is not hidden by other work."""

    launch_us: float
    consumer_tap: float
    producer_tap: float
    crowded_copy: float  # A producer is this much slower while the tensor cores have the registers' ports.
    exposed_writing: float
    exposed_memory: float


def microseconds(kernel: StreamedKernel, target: Target, costs: Costs) -> float:
    sweep, schedule, fit = kernel.sweep, kernel.schedule, costs[StreamedCosts]
    multiply = schedule.consumers * 2 * DEPTH / wgmma.DEPTH_BYTES * schedule.columns / 2
    read_bytes = schedule.consumers * (wgmma.ROWS + schedule.columns) * 2 * DEPTH + kernel.panel.bytes
    chunk = 0.0
    for taps in (taps for phase in sweep.phases for taps in phase.taps.values()):
        plane = kernel.plane(max(tap.ahead for tap in taps))
        shared = (read_bytes + plane.bytes / len(taps)) / SHARED_BYTES_PER_CLOCK
        consume = len(taps) * (max(multiply, shared) + fit.consumer_tap)
        chunk += max(consume, fit.crowded_copy * copy_clocks(plane, 1, costs) + fit.producer_tap * len(taps))

    write = fit.exposed_writing * schedule.consumers * write_clocks(sweep, schedule.columns, sweep.store_lanes(), costs)
    tile = ceil_div(sweep.source.width, DEPTH) * chunk + write
    whole, rest, sharers = kernel.waves(math.prod(kernel.tile_counts))
    loads = [sum(map(len, phase.taps.values())) + 1 for phase in sweep.phases]  # Writing counts as a tap.
    last_wave = max(sum(loads[first::sharers]) for first in range(sharers)) / sum(loads) if rest else 0
    work = (whole // target.processors + last_wave) * tile
    memory = sweep.moved_bytes / target.bytes_per_clock / target.processors
    return fit.launch_us + overlapped(work, memory, fit.exposed_memory) / target.clock_ghz / 1000

"""Candidates for forward and backward-data with streamed weights, with their costs."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from ckiree.dialects import tma, wgmma
from ckiree.dialects.values import ceil_div, round_up
from ckiree.lowering.kernel.epilogue.registers import staging_bytes
from ckiree.lowering.kernel.epilogue.regrouped import registers_for
from ckiree.lowering.kernel.ring import SHARED_BYTES_PER_CLOCK, room_bytes
from ckiree.lowering.kernel.streams import has_registers
from ckiree.lowering.kernel.strips import WARPS, Strips
from ckiree.lowering.schedules.costs import FITTED, Costs
from ckiree.lowering.schedules.halo.cost import (
    HaloCosts,
    copy_clocks,
    fill_clocks,
    overlapped,
    rereading_clocks,
    transform_clocks,
    write_clocks,
)
from ckiree.lowering.schedules.halo.images import ROW_BYTES
from ckiree.lowering.schedules.halo.streamed import HaloStreamed, StreamedKernel
from ckiree.lowering.schedules.halo.streamed_feeds import LockstepFeed, RingFeed, feed_of
from ckiree.lowering.schedules.halo.sweep import Sweep, Tap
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
_WIDEST_IN_LOCKSTEP = {2: 128, 3: 96, 4: 64}
_STEPS = ROW_BYTES // wgmma.DEPTH_BYTES  # Of instructions, in one tap.
_MOST_HEIGHT = 4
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
    feed = feed_of(kernel)
    plan = Plan(
        schedules=(kernel.schedule,),
        dispatches=(feed.streams.dispatch("conv", feed.emit, kernel.blocks, feed.bytes + _staging_bytes(kernel)),),
        estimates=(partial(microseconds, kernel, target),),
        scratch={DESCRIPTORS: Poly.of(kernel.blocks * tma.DESCRIPTOR_BYTES)} if target.has_tma else {},
    )
    return finish_totals(
        plan,
        kernel.sweep.conv,
        target,
        regroups=True,
        row_tiles=kernel.sweep.lines(kernel.tile_counts[1] * kernel.rows),
    )


def _staging_bytes(kernel: StreamedKernel) -> int:
    return kernel.schedule.consumers * staging_bytes(kernel.sweep.epilogue, kernel.strips.target)


def _weight_layout(sweep: Sweep) -> tuple[Load, list[int]] | None:
    """The first weight, and the strides along the rows, the taps and the groups, if they lie in whole vectors."""
    conv, vector, (across, along) = sweep.conv, sweep.source.vector, sweep.weight_names
    if not isinstance(weights := conv.inputs["w"], Load) or weights.dtype != sweep.source.dtype:
        return None
    sizes = {"c": conv.c, "k": conv.k, "tap": conv.taps, "g": conv.groups}
    offset = weights.offset.rewrite(flatten("tap", {f"f{n}": axis.filter for n, axis in enumerate(conv.axes)}, weights))
    if not (linear := static_strides(offset, sizes)) or linear[1].get(along) != 1:
        return None
    first, steps = linear[0], [linear[1].get(name, vector) for name in (across, "tap", "g")]
    aligned = first % vector == 0 and all(step > 0 and step % vector == 0 for step in steps)
    return (replace(weights, offset=Poly.of(first)), steps) if aligned else None


def kernels(conv: Convolution, target: Target) -> Iterator[StreamedKernel]:
    sweeps = list(Sweep.choices(conv.for_kernel(), target)) if 1 < conv.taps <= _MOST_TAPS else []
    # Sweeps differ only in their positions.
    if not sweeps or not (layout := _weight_layout(sweeps[0])) or not sweeps[0].source.can_merge(1):
        return
    widths = _WIDEST if target.has_tma else _WIDEST_IN_LOCKSTEP
    for sweep, (consumers, widest) in itertools.product(sweeps, widths.items()):
        strips, fewest = Strips.of(sweep.source.dtype, target), ceil_div(sweep.out_channels, widest)
        shares = (ceil_div(sweep.out_channels, tiles) for tiles in range(fewest, 2 * fewest + 1))
        for columns in sorted({round_up(share, strips.column_unit) for share in shares}):
            schedule = HaloStreamed(
                consumers=consumers, columns=columns, **sweep.positions.record, plane_stages=2, weight_stages=2
            )
            kernel = StreamedKernel(sweep, schedule, *layout, strips)
            yield from _on_rings(kernel) if target.has_tma else itertools.islice(_in_lockstep(kernel), 1)


def _on_rings(kernel: StreamedKernel) -> Iterator[StreamedKernel]:
    """With the stages that fit."""
    sweep, schedule = kernel.sweep, kernel.schedule
    # Planes that serve few taps are used up quickly, so more of them must be on their way.
    if sweep.conv.taps < 4 * sum(len(phase.taps) for phase in sweep.phases):
        kernel = replace(kernel, schedule=replace(schedule, plane_stages=4))
    planes, registers = RingFeed(kernel).planes, registers_for(sweep.epilogue, schedule.columns)
    is_plain = registers <= _WIDEST[schedule.consumers] // 2 and not sweep.source.transform
    room = room_bytes(kernel.strips.target) - planes.bytes - _staging_bytes(kernel)
    stages = min(room // kernel.panel.bytes, _MOST_WEIGHT_STAGES)
    if stages >= 4 and (is_plain or has_registers(planes, registers + _OTHER_REGISTERS)):
        yield replace(kernel, schedule=replace(kernel.schedule, weight_stages=stages))


def _in_lockstep(kernel: StreamedKernel) -> Iterator[StreamedKernel]:
    """With each height that fits, from the greatest."""
    strips, columns = kernel.strips, kernel.schedule.columns
    first = max(strips.register_count(columns), registers_for(kernel.sweep.epilogue, columns) * strips.target.is_cuda)
    for height in range(_MOST_HEIGHT, 0, -1) if kernel.sweep.conv.c % kernel.panel.widest == 0 else ():
        feed = LockstepFeed(replace(kernel, height=height))
        registers = first + (height - 1) * strips.register_count(columns) + _OTHER_REGISTERS
        if has_registers(feed.streams, registers) and feed.bytes + _staging_bytes(kernel) <= room_bytes(strips.target):
            yield feed.kernel


@dataclass(frozen=True, kw_only=True)
class StreamedCosts:
    """Times are in clocks, unless their names say otherwise. An exposed share is not hidden by other work."""

    launch_us: float
    consumer_tap: float
    producer_tap: float
    crowded_copy: float  # A producer is this much slower while the tensor cores have the registers' ports.
    crowded_rounding: float  # The same for one that rounds to TF32.
    lockstep_tap: float
    lockstep_gaps: float  # The matrix instructions' time, over their least.
    exposed_writing: float
    exposed_memory: float


def microseconds(kernel: StreamedKernel, target: Target, costs: Costs) -> float:
    sweep, schedule, fit = kernel.sweep, kernel.schedule, costs[StreamedCosts]
    plane_clocks = _clocks_on_rings if target.has_tma else _clocks_in_lockstep
    chunk = sum(plane_clocks(kernel, taps, costs) for phase in sweep.phases for taps in phase.taps.values())
    write = kernel.rows // wgmma.ROWS * write_clocks(sweep, schedule.columns, sweep.store_lanes(), costs)
    tile = ceil_div(sweep.source.width, kernel.depth) * chunk + fit.exposed_writing * write
    whole, rest, sharers = kernel.waves(math.prod(kernel.tile_counts))
    loads = [sum(map(len, phase.taps.values())) + 1 for phase in sweep.phases]  # Writing counts as a tap.
    last_wave = max(sum(loads[first::sharers]) for first in range(sharers)) / sum(loads) if rest else 0
    work = (whole // target.processors + last_wave) * tile
    memory = sweep.moved_bytes / target.bytes_per_clock / target.processors
    return fit.launch_us + overlapped(work, memory, fit.exposed_memory) / target.clock_ghz / 1000


def _clocks_on_rings(kernel: StreamedKernel, taps: list[Tap], costs: Costs) -> float:
    """For one plane."""
    schedule, plane, fit = kernel.schedule, kernel.plane(taps), costs[StreamedCosts]
    multiply = schedule.consumers * _STEPS * schedule.columns / 2
    read_bytes = schedule.consumers * (wgmma.ROWS + schedule.columns) * ROW_BYTES + kernel.panel.bytes
    shared = (read_bytes + plane.bytes / len(taps)) / SHARED_BYTES_PER_CLOCK
    copy, consume = copy_clocks(plane, 1, costs), len(taps) * (max(multiply, shared) + fit.consumer_tap)
    if plane.image.transform:
        alone = (copy + transform_clocks(plane, costs)) * WARPS / RingFeed(kernel).copying_warps
        slowness = fit.crowded_rounding if plane.image.dtype.bits > 16 else 1
        return max(consume + rereading_clocks(plane, costs), slowness * (alone + costs[HaloCosts].landing))
    return max(consume, fit.crowded_copy * copy + fit.producer_tap * len(taps))


def _clocks_in_lockstep(kernel: StreamedKernel, taps: list[Tap], costs: Costs) -> float:
    fit, transposed = costs[StreamedCosts], (False, not kernel.sweep.forward)
    strip = kernel.strips.clocks(kernel.schedule.columns, transposed=transposed, height=kernel.height)
    tap = kernel.rows // wgmma.ROWS * _STEPS * strip * fit.lockstep_gaps + fit.lockstep_tap
    return len(taps) * tap + sum(fill_clocks([kernel.plane(taps)], LockstepFeed(kernel).streams, costs))

"""Candidates for backward-weight on halo tiles, with their costs."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from ckiree.dialects import wgmma
from ckiree.dialects.dtypes import F32
from ckiree.dialects.values import ceil_div, round_up
from ckiree.lowering.kernel.ring import room_bytes
from ckiree.lowering.schedules.halo.layout import HaloImage, Positions, forward_windows
from ckiree.lowering.schedules.halo.weights import STEP_POSITIONS, HaloWeights, Patch, WeightsKernel
from ckiree.lowering.schedules.partial_sums import PARTIALS, WORKSPACE_BYTES, sum_partials, summing_microseconds
from ckiree.lowering.schedules.plan import Plan
from ckiree.lowering.spec.expressions import Load, Poly, Sum
from ckiree.lowering.spec.specs import Convolution, Output
from ckiree.lowering.spec.strides import row_major
from ckiree.lowering.targets import Target

_WIDTHS = (16, 32, 64)
_ROLES = ((3, 1), (2, 2), (3, 2), (2, 1), (1, 2))  # Consumers and producers.
_OTHER_REGISTERS = 32  # Of a consumer, beside its sums.
_MOST_INSTRUCTIONS = 96  # In one step; more would compile slowly.
_MOST_TAPS = 256
_CANDIDATES = 2


def candidates(conv: Convolution, target: Target) -> Iterator[Plan]:
    ranked = sorted(kernels(conv, target), key=lambda each: microseconds(each, target))
    for kernel in ranked[: target.breadth or _CANDIDATES]:
        yield plan_of(kernel, target)


def _partial(conv: Convolution) -> Load:
    return Load(PARTIALS, F32, row_major({"split": 0, **conv.sizes("w")}), wide=True)


def plan_of(kernel: WeightsKernel, target: Target) -> Plan:
    conv, schedule, ring = kernel.conv, kernel.schedule, kernel.ring
    dispatch = ring.dispatch(
        "conv", kernel.emit, kernel.blocks, ring.bytes + kernel.beside_ring_bytes, schedule.cluster
    )
    plan = Plan(schedules=(schedule,), dispatches=(dispatch,), microseconds=_kernel_microseconds(kernel, target))
    if kernel.output is conv.output:
        return plan
    plan = replace(plan, scratch={PARTIALS: Poly.of(schedule.splits * conv.elements("w") * F32.bytes)})
    return plan.then(sum_partials(conv.sizes("w"), schedule.splits, _partial(conv), conv.output, target))


def kernels(conv: Convolution, target: Target) -> Iterator[WeightsKernel]:
    dy, x = HaloImage.of(conv, "y"), HaloImage.of(conv, "x")
    if (
        not dy
        or not x
        or dy.load.dtype != x.load.dtype
        or conv.sum_type != F32
        or not conv.batch
        or conv.taps > _MOST_TAPS
    ):
        return
    partial = Output(_partial(conv), Sum(0, F32))
    for positions, (k_width, c_width, merged) in itertools.product(
        Positions.choices(conv.batch, forward_windows(conv)), _channel_shapes(conv, dy, x)
    ):
        starts, patches = _patches(positions, wgmma.ROWS // k_width, 256 // c_width)
        for sets in _set_counts(conv, k_width, c_width, merged):
            schedule = HaloWeights(
                k_width=k_width, c_width=c_width, merged=merged, sets=sets, sliding_axes=positions.sliding,
                strips=positions.strips, positions=STEP_POSITIONS, stages=2, consumers=1, producers=1,
                cluster=1, splits=1,
            )  # fmt: skip
            for kernel in _with_roles(WeightsKernel(conv, schedule, positions, dy, x, starts, patches, conv.output)):
                for cluster, splits in _split_choices(kernel, target):
                    output = partial if splits > 1 else conv.output
                    shared = replace(
                        kernel, schedule=replace(kernel.schedule, cluster=cluster, splits=splits), output=output
                    )
                    yield from _with_stages(shared, target)


def _channel_shapes(conv: Convolution, dy: HaloImage, x: HaloImage) -> Iterator[tuple[int, int, int]]:
    """The widths of k and c in one set, and the groups that fill it."""

    def fitting(channels: int) -> int:
        return next((width for width in _WIDTHS if width >= channels), _WIDTHS[-1])

    for merged in filter(dy.can_merge, x.merges(conv.k)):
        yield fitting(merged * conv.k), fitting(merged * conv.c), merged


def _set_counts(conv: Convolution, k_width: int, c_width: int, merged: int) -> list[int]:
    """Enough sets to read whole cache lines, if the groups have so many."""
    if conv.k > k_width or conv.c > c_width:
        return [1]
    most = min(ceil_div(conv.groups, merged), 128 // max(k_width, c_width))
    return [
        sets for sets in (1, 2, 3, 4, 6, 8) if sets <= most and (sets * max(k_width, c_width) >= 32 or sets == most)
    ]


def _patches(positions: Positions, most_rows: int, most_columns: int) -> tuple[list[tuple[int, ...]], list[Patch]]:
    """The planes of x, and rectangles of evenly spaced taps that cover the sliding axes of the filter."""
    planes: dict[tuple[int, ...], dict[int, list[int]]] = {}
    ahead = []
    windows = positions.windows[positions.outer :]
    for tap, offsets in enumerate(itertools.product(*(window.offsets for window in windows))):
        starts, distance = positions.tap((0,) * positions.outer + offsets)
        planes.setdefault(starts[positions.outer :], {}).setdefault(tap // len(windows[-1].offsets), []).append(tap)
        ahead.append(distance)

    patches = []
    for plane, by_row in enumerate(planes.values()):
        rows = list(by_row.values())
        if len(rows) == 1:  # One long row of taps is folded.
            length = ceil_div(len(rows[0]), most_rows)
            rows = [rows[0][first : first + length] for first in range(0, len(rows[0]), length)]
        height, width = (
            ceil_div(size, ceil_div(size, most))
            for size, most in ((len(rows), most_rows), (len(rows[0]), most_columns))
        )
        for top, left in itertools.product(range(0, len(rows), height), range(0, len(rows[0]), width)):
            if taps := [part for row in rows[top : top + height] if (part := row[left : left + width])]:
                first = ahead[taps[0][0]]
                down = ahead[taps[1][0]] - first if len(taps) > 1 else 1
                patches.append(Patch(plane, taps, first, down, ahead[taps[0][1]] - first if len(taps[0]) > 1 else 1))
    return list(planes), patches


def _with_roles(kernel: WeightsKernel) -> Iterator[WeightsKernel]:
    """The two divisions of the warpgroups that fit and repeat the least work."""
    fitting = []
    for consumers, producers in _ROLES:
        trial = replace(kernel, schedule=replace(kernel.schedule, consumers=consumers, producers=producers))
        registers, ring = [trial.columns(slot) // 2 for slot in trial.slots], trial.ring
        if (
            sum(registers) + _OTHER_REGISTERS <= ring.consumer_registers
            and max(registers) + _OTHER_REGISTERS <= ring.launch_registers
        ):
            fitting.append(trial)
    yield from sorted(
        fitting, key=lambda each: (_step_clocks(each), -each.schedule.consumers - each.schedule.producers)
    )[:2]


def _step_clocks(kernel: WeightsKernel) -> float:
    """Of the matrix instructions for 16 positions."""
    return kernel.schedule.consumers * sum(wgmma.clocks(kernel.columns(slot)) for slot in kernel.slots)


def _split_choices(kernel: WeightsKernel, target: Target) -> Iterator[tuple[int, int]]:
    """Blocks in a cluster, and partial sums."""
    items, conv = math.prod(kernel.item_sizes), kernel.conv
    room = max(1, WORKSPACE_BYTES // (conv.elements("w") * F32.bytes))
    for cluster in (1, 2):
        per_wave = target.processors / (items * cluster)
        waves = [1] if per_wave >= 4 else [1, 2, 3]
        counts = {conv.options.split_k or max(1, min(int(per_wave * each), room)) for each in waves}
        yield from ((cluster, splits) for splits in sorted(counts))


def _with_stages(kernel: WeightsKernel, target: Target) -> Iterator[WeightsKernel]:
    """A few step lengths that fit, each trimmed so that the shares come out even."""
    per_share = ceil_div(kernel.positions.count + kernel.lead, kernel.shares)
    most = _MOST_INSTRUCTIONS // len(kernel.slots) * STEP_POSITIONS
    lengths = {
        round_up(ceil_div(per_share, ceil_div(per_share, size)), STEP_POSITIONS) for size in (64, 128, 192, 256, 384)
    }
    for length in sorted(length for length in lengths if length <= most):
        trial = replace(kernel, schedule=replace(kernel.schedule, positions=length))
        stages = min(6, (room_bytes(target) - trial.beside_ring_bytes) // trial.ring.stage_bytes)
        if stages >= 3:
            yield replace(trial, schedule=replace(trial.schedule, stages=stages))


@functools.lru_cache(maxsize=16)
def _is_contiguous(offset: Poly) -> bool:
    return offset.stride("c").static == 1


def _kernel_microseconds(kernel: WeightsKernel, target: Target) -> float:
    conv, schedule, planes = kernel.conv, kernel.schedule, [kernel.dy_plane, *kernel.x_planes]
    multiply = _step_clocks(kernel) * schedule.positions / STEP_POSITIONS * 1.06 + 30
    load = sum(plane.copy_clocks(schedule.producers) for plane in planes)
    overlap = 0.1 if schedule.stages > 3 else 0.2
    step = max(multiply, load) + overlap * min(multiply, load) + 40
    waves = ceil_div(kernel.blocks, target.processors)
    # Rows shorter than a cache line waste some of the memory's time, the more so the further apart they are.
    row_bytes, pixel_bytes = (
        2 * schedule.sets * min(schedule.c_width, schedule.merged * conv.c),
        2 * conv.groups * conv.c,
    )
    scattered = 1 + max(1 - row_bytes / 128, 0) * min(pixel_bytes // row_bytes - 1, 7) * 0.03
    memory = 2 * (conv.elements("x") + conv.elements("y")) * scattered / target.bytes_per_clock / target.processors
    steps = waves * ceil_div(kernel.steps, kernel.shares) * step
    kept = schedule.sets * schedule.merged * min(conv.k, schedule.k_width) * min(conv.c, schedule.c_width)
    stored = kept * math.prod(kernel.filter[kernel.positions.outer :]) * kernel.output.place.dtype.bytes
    sent = (schedule.cluster - 1) * (1200 + kernel.sum_registers * schedule.consumers * 8)
    write = sent + stored / schedule.cluster / (20 if _is_contiguous(kernel.output.place.offset) else 3)
    clocks = (
        max(steps, memory + multiply)
        + (0.1 if row_bytes >= 128 else 0.15) * min(steps, memory)
        + waves * (load * schedule.producers + write + 2500)
    )
    return 1.5 + clocks / target.clock_ghz / 1000


def microseconds(kernel: WeightsKernel, target: Target) -> float:
    return _kernel_microseconds(kernel, target) + summing_microseconds(
        kernel.schedule.splits, kernel.conv.elements("w")
    )

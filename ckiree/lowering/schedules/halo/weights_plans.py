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
from ckiree.lowering.kernel.streams import has_registers, most_stages
from ckiree.lowering.kernel.strips import STEP, Strips
from ckiree.lowering.schedules.costs import FITTED
from ckiree.lowering.schedules.halo.images import HaloImage
from ckiree.lowering.schedules.halo.layout import Positions, forward_windows
from ckiree.lowering.schedules.halo.weights import HaloWeights, Patch, WeightsKernel
from ckiree.lowering.schedules.halo.weights_cost import microseconds, step_clocks
from ckiree.lowering.schedules.partial_sums import WORKSPACE_BYTES, summing_microseconds
from ckiree.lowering.schedules.plan import Plan
from ckiree.lowering.spec.specs import Convolution
from ckiree.lowering.targets import Target

_WIDTHS = (16, 32, 64)
_ROLES = ((3, 1), (2, 2), (3, 2), (2, 1), (1, 2))  # Consumers and producers.
_WARP_ROLES = ((3, 1), (2, 1), (2, 2), (4, 1))
_LOCKSTEP_ROLES = ((4, 0), (3, 0), (2, 0))
_OTHER_REGISTERS = 32  # Of a consumer, beside its sums and its operands.
_MOST_INSTRUCTIONS = 96  # In one step; more would compile slowly.
_STEP_LENGTHS = (64, 128, 192, 256, 384)
_MOST_TAPS = 256
_CANDIDATES = 2


def candidates(conv: Convolution, target: Target, breadth: int = 0) -> Iterator[Plan]:
    ranked = sorted(kernels(conv, target), key=lambda each: _total_microseconds(each, target))
    for kernel in ranked[: breadth or _CANDIDATES]:
        yield plan_of(kernel, target)


def plan_of(kernel: WeightsKernel, target: Target) -> Plan:
    schedule, ring = kernel.schedule, kernel.ring
    dispatch = ring.dispatch(
        "conv", kernel.emit, kernel.blocks, ring.bytes + kernel.beside_ring_bytes, schedule.cluster
    )
    plan = Plan(
        schedules=(schedule,), dispatches=(dispatch,), estimates=(functools.partial(microseconds, kernel, target),)
    )
    return kernel.partials.added_up(plan, target)


def kernels(conv: Convolution, target: Target) -> Iterator[WeightsKernel]:
    dy, x = HaloImage.of(conv, "y"), HaloImage.of(conv, "x")
    if not dy or not x or dy.dtype != x.dtype or conv.sum_type != F32 or not conv.batch or conv.taps > _MOST_TAPS:
        return
    conv = conv.for_kernel(adds_zeros=conv.taps > 1)  # Positions between the rows have a gradient of zero.
    strips = Strips.of(x.dtype, target)
    for positions, (k_width, c_width, merged) in itertools.product(
        Positions.choices(conv, forward_windows(conv)), _channel_shapes(conv, dy, x)
    ):
        starts, patches = _patches(positions, wgmma.ROWS // k_width, 256 // c_width)
        for sets in _set_counts(conv, k_width, c_width, merged):
            schedule = HaloWeights(
                k_width=k_width, c_width=c_width, merged=merged, sets=sets, **positions.record,
                positions=STEP, stages=2, consumers=1, producers=1,
                cluster=1, splits=1,
            )  # fmt: skip
            for kernel in _with_roles(
                WeightsKernel(conv, schedule, positions, dy, x, starts, patches, strips.in_runs(c_width))
            ):
                for cluster, splits in _split_choices(kernel, target):
                    shared = replace(kernel, schedule=replace(kernel.schedule, cluster=cluster, splits=splits))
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
    """For each way to stream, the two divisions of the warpgroups that fit and repeat the least work."""
    target = kernel.strips.target
    for roles in [_ROLES] if target.has_tma else [_WARP_ROLES * target.is_cuda, _LOCKSTEP_ROLES]:
        trials = (replace(kernel, schedule=replace(kernel.schedule, consumers=c, producers=p)) for c, p in roles)
        yield from sorted(
            filter(_has_registers, trials),
            key=lambda each: (step_clocks(each), -each.schedule.consumers - each.schedule.producers),
        )[:2]


def _has_registers(kernel: WeightsKernel) -> bool:
    registers, ring = [kernel.strips.register_count(kernel.columns(slot)) for slot in kernel.slots], kernel.ring
    return (
        has_registers(ring, sum(registers) + kernel.strips.operand_registers + _OTHER_REGISTERS)
        and max(registers) + _OTHER_REGISTERS <= ring.launch_registers
    )


def _split_choices(kernel: WeightsKernel, target: Target) -> Iterator[tuple[int, int]]:
    """Blocks in a cluster, and partial sums."""
    items, conv = math.prod(kernel.item_sizes), kernel.conv
    room = max(1, WORKSPACE_BYTES // (conv.elements("w") * F32.bytes))
    for cluster in (1, 2) if target.has_tma else (1,):
        per_wave = target.processors / (items * cluster)
        waves = [1] if per_wave >= 4 else [1, 2, 3]
        counts = {conv.options.split_k or max(1, min(int(per_wave * each), room)) for each in waves}
        yield from ((cluster, splits) for splits in sorted(counts))


def _with_stages(kernel: WeightsKernel, target: Target) -> Iterator[WeightsKernel]:
    """A few step lengths that fit, each trimmed so that static shares come out even."""
    instructions = sum(kernel.strips.instructions(kernel.columns(slot)) for slot in kernel.slots)
    most = _MOST_INSTRUCTIONS * (1 if target.has_wgmma else 2) // instructions * STEP
    lengths = set(_STEP_LENGTHS)
    if not kernel.positions.varies:
        per_share = ceil_div(kernel.positions.count + kernel.lead, kernel.shares)
        lengths = {round_up(ceil_div(per_share, ceil_div(per_share, size)), STEP) for size in lengths}
    for length in sorted(length for length in lengths if length <= most):
        trial = replace(kernel, schedule=replace(kernel.schedule, positions=length))
        stages = min(
            most_stages(kernel.strips), (room_bytes(target) - trial.beside_ring_bytes) // trial.ring.stage_bytes
        )
        if stages >= min(3, most_stages(kernel.strips)):
            yield replace(trial, schedule=replace(trial.schedule, stages=stages))


def _total_microseconds(kernel: WeightsKernel, target: Target) -> float:
    summing = summing_microseconds(kernel.schedule.splits, kernel.conv.elements("w"), FITTED)
    return microseconds(kernel, target, FITTED) + summing

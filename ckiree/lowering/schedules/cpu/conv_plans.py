"""Plans a convolution on the CPU: its register tile, and then the blocks that suit the cache and the cores."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from ckiree.dialects.simd import LINE_BYTES
from ckiree.dialects.values import ceil_div, round_up
from ckiree.lowering.rewrites.implicit import implicit_gemm
from ckiree.lowering.schedules.cpu import winograd_plans
from ckiree.lowering.schedules.cpu.conv import CpuConv, CpuConvKernel
from ckiree.lowering.schedules.cpu.conv_cost import Cost
from ckiree.lowering.schedules.cpu.conv_images import ImageKernel
from ckiree.lowering.schedules.cpu.conv_weights import WeightKernel
from ckiree.lowering.schedules.cpu.fetching import list_bytes
from ckiree.lowering.schedules.cpu.gemm_factors import reads_in_place
from ckiree.lowering.schedules.cpu.lanes import is_contiguous
from ckiree.lowering.schedules.cpu.moves import even_block
from ckiree.lowering.schedules.cpu.registers import register_tiles
from ckiree.lowering.schedules.cpu.tasks import dispatch_of
from ckiree.lowering.schedules.cpu.views import View, view_of
from ckiree.lowering.schedules.partial_sums import WORKSPACE_BYTES, Partials
from ckiree.lowering.schedules.plan import Plan
from ckiree.lowering.spec.specs import Convolution
from ckiree.lowering.spec.strides import in_memory_order
from ckiree.lowering.targets import Target

_TASKS_PER_CORE = (1, 2, 4, 8, 16)
_LEAST_PIXELS = 48  # Of a box, beside which finding it takes no time.
_LONGER_ROWS = 16  # Than a class's typical ones.


def candidates(conv: Convolution, target: Target, breadth: int = 0) -> Iterator[Plan]:
    """From the most promising. There are none if no block fits in scratch, or if a GEMM is asked for or better."""
    if conv.transformed and not conv.epilogue.totals:
        yield winograd_plans.plan_of(conv, target)
        return
    if (
        conv.options.tile
        or conv.epilogue.totals
        or not conv.batch
        or conv.direction != "w"
        and (conv.options.split_k or 1) > 1
    ):
        return
    if conv.direction == "x" and any(axis.stride > axis.input for axis in conv.typical.axes):
        return  # The kernel would visit every phase, though most have no pixels.
    conv = conv.for_kernel(adds_zeros=conv.direction == "w" and conv.taps > 1)
    view = view_of(conv, target)
    if _is_plain_gemm(conv, view):
        return
    for cycles, tile in register_tiles(view)[: breadth or 1]:
        if kernel := _best_blocks(view.typical, tile, Cost(view.typical, cycles), _share_limits(conv)):
            yield _plan(conv, replace(kernel, view=view, schedule=_in_memory_order(kernel, view)), target)


def _in_memory_order(kernel: CpuConvKernel, view: View) -> CpuConv:
    """Where nothing is copied, a box only deals out work, so short ones share out any run-time size evenly.

    A tile fetches the pixels that follow it in memory, so a box should end only where a row does.
    """
    schedule, box = kernel.schedule, list(kernel.schedule.box)
    if not view.streams or kernel.keeps_results:
        return schedule
    if len(box) > 2 and kernel.counts[kernel.pixel_names[-1]] == 1 and not isinstance(view.axes[-1].steps, int):
        box[-1] *= _LONGER_ROWS
    for number in range(1 if len(box) > 3 else 2):  # A volume's box keeps a few planes in the cache.
        if not isinstance(view.axes[number].steps, int):
            least = ceil_div(_LEAST_PIXELS, math.prod(schedule.box[number + 1 :]))
            box[number] = min(box[number], round_up(least, schedule.pixels[number]))
    return replace(schedule, box=tuple(box))


def _is_plain_gemm(conv: Convolution, view: View) -> bool:
    """Whether the GEMM would spare a copy of the image, or fill with a whole patch the vectors that channels cannot."""
    samples = conv.direction == "y" and conv.taps == 1 and not any(axis.reads_padding for axis in conv.axes)
    if conv.direction == "w" or not (samples or all(axis.windows_tile for axis in conv.axes)):
        return False
    gemm, multiplier = implicit_gemm(conv), view.multiplier
    if conv.direction == "x" and conv.taps > 1:
        return conv.c < multiplier.lanes <= conv.c * conv.taps
    is_direct = conv.taps == 1 and reads_in_place(gemm, multiplier, multiplier.per_word)
    is_direct = is_direct or view.has_packed_weights and is_contiguous(view.tensors["x"].main_load, "c")
    return is_direct and is_contiguous(gemm.epilogue.place, "n") and view.side_by_side == 1


def _share_limits(conv: Convolution) -> range:
    """Shares of backward-weight are splits of its sum, each with a copy of the result."""
    if conv.direction != "w":
        return range(1, 1 << 20)
    if splits := conv.options.split_k:
        return range(splits, splits + 1)
    return range(1, max(WORKSPACE_BYTES // (conv.elements("w") * conv.sum_type.bytes), 1) + 1)


def _ladders(view: View, tile: CpuConv) -> list[list[int]]:
    """For each of the view's names, the sizes that a block may have, from the least. They hold whole register tiles."""
    lanes, pair = view.multiplier.lanes, view.multiplier.per_word
    pixels, channels = list(tile.pixels), lanes * pair
    if view.result == "w":
        pixels[0], channels = pair, math.lcm(tile.channels, lanes)
    units = (*pixels, 1, tile.vectors * lanes, view.c if view.side_by_side > 1 else min(channels, view.c))
    ladders = []
    for total, unit in zip(view.sizes.values(), units):
        sizes = [round_up(total, unit)]
        while sizes[-1] > unit:
            sizes.append(even_block(total, sizes[-1] * 2 // 3, unit))
        ladders.append(sizes[::-1])
    return ladders


def _best_blocks(view: View, tile: CpuConv, cost: Cost, shares: range) -> CpuConvKernel | None:
    """Climbs from the least blocks. A move resizes one name, or makes one grow as another shrinks."""
    ladders, target = _ladders(view, tile), view.multiplier.target
    # A strided depthwise gradient does little but store, and a few long runs of that beat many that even out the cores.
    per_core = (2,) if view.in_place and any(axis.phases > 1 for axis in view.axes) else _TASKS_PER_CORE

    @functools.cache
    def rated(rungs: tuple[int, ...]) -> tuple[float, CpuConvKernel | None]:
        *box, bundles, columns, depth = (ladder[rung] for ladder, rung in zip(ladders, rungs))
        schedule = replace(tile, box=tuple(box), bundles=bundles, columns=columns, depth=min(depth, view.c))
        kernel = (ImageKernel if view.result == "y" else WeightKernel)(view, schedule)
        if kernel.scratch_bytes + LINE_BYTES > target.cache_bytes:
            return math.inf, None
        wanted = (min(ceil_div(target.cores * tasks, kernel.slabs), kernel.boxes) for tasks in per_core)
        cycles, best = cost.best_of(kernel, sorted({min(max(each, shares[0]), shares[-1]) for each in (1, *wanted)}))
        return cycles, replace(kernel, schedule=replace(schedule, shares=best))

    def moves(rungs: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
        for grown, shrunk in itertools.product(range(len(rungs)), range(-1, len(rungs))):
            for step in (-1, 1, 2) if shrunk < 0 else (1,):
                moved = tuple(rung + step * (n == grown) - (n == shrunk) for n, rung in enumerate(rungs))
                if all(0 <= rung < len(ladder) for rung, ladder in zip(moved, ladders)):
                    yield moved

    def climb(rungs: tuple[int, ...]) -> tuple[float, CpuConvKernel | None]:
        while rated(better := min(moves(rungs), key=lambda each: rated(each)[0], default=rungs))[0] < rated(rungs)[0]:
            rungs = better
        return rated(rungs)

    # With all the channels at once, weights are packed once for many boxes. No small step leads there.
    starts = [(0,) * len(ladders), (*[0] * (len(ladders) - 1), len(ladders[-1]) - 1)]
    if view.streams:  # Nor to whole pixels, which alone are fetched ahead.
        starts.append((*[0] * len(view.axes), *(len(ladder) - 1 for ladder in ladders[-3:])))
    return min(map(climb, starts), key=lambda each: each[0])[1]


def _plan(conv: Convolution, kernel: CpuConvKernel, target: Target) -> Plan:
    """Tasks that share a sum write partial sums, which a second dispatch adds up in a fixed order."""
    splits = kernel.schedule.shares
    if conv.direction != "w" or splits == 1:
        return _dispatch(kernel)
    partials = Partials(in_memory_order(conv.sizes("w"), conv.epilogue.place), splits, conv.sum_type, conv.epilogue)
    partials = replace(partials, sizes=partials.sizes | conv.sizes("w"))  # The names that take one value.
    view = view_of(replace(conv, epilogue=partials.epilogue), target)
    return partials.added_up(_dispatch(replace(kernel, view=view)), target)


def _dispatch(kernel: CpuConvKernel) -> Plan:
    scratch_bytes = kernel.scratch_bytes + list_bytes(kernel.view.multiplier.target)
    dispatch = dispatch_of("conv", kernel.emit, kernel.slabs * kernel.schedule.shares, scratch_bytes)
    return Plan(schedules=(kernel.schedule,), dispatches=(dispatch,))

"""Candidates for the banded kernels, with their costs."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from ckiree.dialects.dtypes import BF16, F16, F32
from ckiree.dialects.values import ceil_div
from ckiree.limits import MOST_RUN_TIME_PIXELS
from ckiree.lowering.kernel.dispatch import Dispatch
from ckiree.lowering.schedules.banded import kernels
from ckiree.lowering.schedules.banded.bands import ROWS, RUN, Banded, Bands
from ckiree.lowering.schedules.costs import FITTED, Costs
from ckiree.lowering.schedules.partial_sums import Partials
from ckiree.lowering.schedules.plan import Plan
from ckiree.lowering.spec.expressions import Load
from ckiree.lowering.spec.sizes import typical
from ckiree.lowering.spec.specs import Convolution
from ckiree.lowering.targets import Target

_FEWEST_TAPS, _MOST_TAPS = 7, 128  # Along a row.
_REGISTER_FILE, _OTHER_REGISTERS = 65536, 48
_MOST_SUM_REGISTERS, _MOST_REGISTERS = 112, 232
_MMA_FLOPS = 2 * ROWS * RUN * 2 * RUN
_CANDIDATES = 1


def candidates(conv: Convolution, target: Target, breadth: int = 0) -> Iterator[Plan]:
    if target.is_cuda and _suits(conv):
        choices = (_best_shares(each, target) for each in _shapes(conv.for_kernel(adds_zeros=True), target))
        ranked = sorted(choices, key=lambda bands: microseconds(bands, target, FITTED))
        yield from (_plan(bands, target) for bands in ranked[: breadth or _CANDIDATES])


def _suits(conv: Convolution) -> bool:
    """Rows run on from one image to the next, so images must keep their height."""
    first, second = conv.inputs.values()
    is_typed = first.dtype == second.dtype in (F16, BF16) and conv.sum_type == F32
    is_plain = isinstance(first, Load) and isinstance(second, Load) and not conv.epilogue.totals
    is_depthwise = conv.c == conv.k == 1 and len(conv.axes) in (1, 2) and conv.options.split_k is None
    if not (is_typed and is_plain and is_depthwise) or any(each.stride * each.dilation > 1 for each in conv.axes):
        return False
    pixels = conv.most_pixels or max(conv.elements("x"), conv.elements("y")) // conv.groups
    keeps_height = all(axis.input == axis.output for axis in conv.axes[:-1])
    is_near = all(0 <= axis.padding < axis.filter for axis in conv.axes)
    is_sized = _FEWEST_TAPS <= conv.axes[-1].filter <= _MOST_TAPS and 0 < pixels <= MOST_RUN_TIME_PIXELS
    return keeps_height and is_near and is_sized and all(conv.elements(each) for each in "xy")


def _shapes(conv: Convolution, target: Target) -> Iterator[Bands]:
    taps = conv.axes[0].filter if len(conv.axes) > 1 else 1
    parts = {ceil_div(taps, count) for count in range(1, 9 if conv.direction == "w" else 2)}
    sides = itertools.product((8, 16), (16, 32, 64, 128), (16, 32, 64), parts, (True, False))
    for channels, rows, columns, filter_rows, ahead in sides:
        schedule = Banded(channels=channels, rows=rows, columns=columns, filter_rows=filter_rows, reads_ahead=ahead)
        bands = Bands(conv, schedule)
        if _sum_registers(bands) <= _MOST_SUM_REGISTERS and _resident_blocks(bands, target):
            yield bands


def _sum_registers(bands: Bands) -> int:
    schedule = bands.schedule
    sums = schedule.filter_rows * bands.band_sums if bands.conv.direction == "w" else schedule.rows * schedule.columns
    return sums // 32


def _resident_blocks(bands: Bands, target: Target) -> int:
    read = [image for image in bands.images if image in bands.conv.inputs and bands.schedule.reads_ahead]
    # Each vector that waits also takes a register for its place.
    waiting = sum(
        ceil_div(bands.vectors(each), bands.threads) * (ceil_div(bands.accesses[each].lanes, 2) + 1) for each in read
    )
    if (registers := _sum_registers(bands) + waiting + _OTHER_REGISTERS) > _MOST_REGISTERS:
        return 0
    registers *= bands.threads
    return min((target.shared_bytes + 1024) // (bands.layout[-1] + 1024), _REGISTER_FILE // registers)


def _best_shares(bands: Bands, target: Target) -> Bands:
    wave, tiles = _resident_blocks(bands, target) * target.processors, math.prod(map(typical, bands.tiles))
    shares = sorted({min(max(waves * wave // bands.blocks, 1), tiles) for waves in (1, 2, 3, 4)})
    choices = (Bands(bands.conv, replace(bands.schedule, shares=each)) for each in shares)
    return min(choices, key=lambda each: microseconds(each, target, FITTED))


def _plan(bands: Bands, target: Target) -> Plan:
    conv, schedule = bands.conv, bands.schedule
    sums_weights = conv.direction == "w"
    partials = Partials.of_weights(conv, schedule.shares if sums_weights else 1)
    dispatch = Dispatch(
        name="banded",
        body=partial(kernels.sum_weights, bands, partials.epilogue)
        if sums_weights
        else partial(kernels.sum_image, bands),
        blocks=bands.blocks,
        threads=bands.threads,
        shared_bytes=bands.layout[-1],
        blocks_per_processor=_resident_blocks(bands, target),
    )
    plan = Plan(schedules=(schedule,), dispatches=(dispatch,), estimates=(partial(microseconds, bands, target),))
    return partials.added_up(plan, target)


@dataclass(frozen=True, kw_only=True)
class BandedCosts:
    """Times are in clocks of a processor, unless their names say otherwise."""

    launch_us: float
    matrix_share: float  # Of the target's peak, that mma.sync reaches.
    vector: float  # For a warp to move vectors between an image and the planes,
    element: float  # each of their elements that moves alone,
    line: float  # and each cache line that they touch.
    tile_latency: float
    unhidden_loads: float  # In such latencies, without reading ahead.
    exposed: float  # The share of moving that a block's neighbours do not hide.
    setup_element: float


def microseconds(bands: Bands, target: Target, costs: Costs) -> float:
    schedule, fit, resident = bands.schedule, costs[BandedCosts], _resident_blocks(bands, target)
    steps = schedule.channels * schedule.filter_rows * schedule.rows // ROWS
    products = len(bands.meetings) * _MMA_FLOPS / (fit.matrix_share * target.matrix_flops_per_clock)
    reads = bands.source_planes.columns / 4 + 2 * len(bands.distances) * ROWS / schedule.rows * (
        bands.conv.direction != "w"
    )

    move = 0.0
    for image in bands.images:
        along, lanes = bands.accesses[image]
        run = schedule.channels if along == "g" else bands.planes(image).columns
        each = fit.vector + fit.element * lanes * (along == "g") + fit.line * target.lanes * lanes / run
        move += bands.vectors(image) / target.lanes * each
    multiply = steps * max(products, reads)

    waves, blocks = divmod(ceil_div(bands.blocks, target.processors), resident)
    tiles = ceil_div(math.prod(map(typical, bands.tiles)), schedule.shares)
    setup = fit.setup_element * schedule.channels * schedule.filter_rows * bands.filter_pitch

    def wave(blocks: int) -> float:
        shared = blocks * (max(multiply, move) + fit.exposed * min(multiply, move))
        waits = fit.tile_latency * (1 if schedule.reads_ahead else 1 + fit.unhidden_loads)
        return tiles * (shared + waits) + setup if blocks else 0

    moved = sum(bands.conv.typical.elements(each) for each in "xy") * bands.dtype.bytes
    clocks = max(waves * wave(resident) + wave(blocks), moved / target.bytes_per_clock / target.processors)
    return fit.launch_us + clocks / target.clock_ghz / 1000

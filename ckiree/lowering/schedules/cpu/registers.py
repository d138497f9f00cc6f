"""Ranks the register tiles of a CPU convolution by the cycles that they would spend on multiplying."""

import functools
import itertools
import math
from collections.abc import Iterator

from ckiree.dialects.values import ceil_div
from ckiree.lowering.schedules.cpu.borrowing import PAGE_BYTES, can_borrow
from ckiree.lowering.schedules.cpu.conv import CpuConv
from ckiree.lowering.schedules.cpu.products import BROADCAST
from ckiree.lowering.schedules.cpu.row_ends import LEAST_HALVED
from ckiree.lowering.schedules.cpu.view_axis import ViewAxis
from ckiree.lowering.schedules.cpu.views import View
from ckiree.lowering.spec.strides import distance

_MOST_VECTORS, _MOST_ROWS = 5, 4
_MOST_PRODUCTS = 200  # In one step. More only costs compile time.
_LONGEST_RUN = 9  # Of the taps of one axis in a step.
_LONGEST_WHOLE = 3  # Of so few taps, what a shorter run leaves over takes as long as the run.
# In place, each pixel of a tile is another stream for the prefetchers to follow. Narrow elements make slower ones.
_MOST_STREAMS = 10, 14
_FEW_TAPS = 4  # With more, a long tile saves more loads than its misses cost.
_ODD_SIDES = 0.5  # The share of sides that are no multiple of the typical one.
_SPARE_REGISTERS = 2
_TILE_CYCLES = 15
_COPYING = 1.05  # The price of a tile that is too long to read the image where it is.
_SHUFFLED_LOAD = 2  # In plain loads.
_POINT = ViewAxis(input=1, output=1, filter=1)


def register_tiles(view: View) -> list[tuple[float, CpuConv]]:
    """The cycles and the tiles, from the best."""
    tiles, cycles = (_image_tiles, _image_cycles) if view.result == "y" else (_weight_tiles, _weight_cycles)
    rated = ((cycles(view.typical, tile) * _overhang(view, tile), tile) for tile in tiles(view.typical))
    return sorted(rated, key=lambda each: each[0])


def _overhang(view: View, tile: CpuConv) -> float:
    """The factor by which tiles that pass the end of a run-time side slow the average call."""
    *outer, length = tile.pixels
    units = (*outer, length / 2 if length >= LEAST_HALVED and not view.in_place else length)
    sides = ((axis.typical.steps, unit) for axis, unit in zip(view.axes, units) if not isinstance(axis.steps, int))
    return math.prod(1 + _ODD_SIDES * (unit - 1) / 2 / steps for steps, unit in sides)


def _image_tiles(view: View) -> Iterator[CpuConv]:
    """A step keeps its weights in registers, beside the sums."""
    (*_, outer, inner), registers = (_POINT, *view.axes), view.multiplier.target.vector_registers - _SPARE_REGISTERS
    windows = [(1, run) for run in _runs(inner)]
    has_window = outer.filter in _runs(outer)[1:] and inner.filter in _runs(inner)
    if has_window and _takes_whole_windows(view, outer):
        windows.append((outer.filter, inner.filter))
    heights = range(1, min(outer.steps, 1 if view.in_place else _MOST_ROWS) + 1)
    for taps, vectors, rows in itertools.product(windows, _vector_counts(view), heights):
        width = view.k if view.as_dots else vectors
        phases = outer.phases_at_once(taps[0]) * inner.phases_at_once(taps[1])
        weights = math.prod(taps) * width
        # LLVM loads ahead in a long step, and would spill.
        sums = registers - weights - (math.prod(taps) > 1) * max(_SPARE_REGISTERS, rows)
        if math.prod(taps) == 1 < vectors:
            sums = view.multiplier.free_registers - weights - (rows > 1)
        if view.in_place:
            sums = min(sums, _most_streams(view, taps[1]) * outer.phases_at_once(taps[0]))
        for length in range(
            1, min(inner.steps, sums // (rows * width * phases), _MOST_PRODUCTS // (rows * weights)) + 1
        ):
            yield CpuConv(pixels=_last(view, rows, length), taps=_last(view, *taps), channels=1, vectors=vectors)


def _takes_whole_windows(view: View, outer: ViewAxis) -> bool:
    """Whether a step of one row of taps would be too short: for few channels, or as a phase has one or two rows."""
    if view.in_place:
        return outer.phases > 1
    shares_sets = view.side_by_side > 1 and can_borrow(view, 1)  # As rows in memory often do.
    return outer.phases == 1 and view.words("c", view.c) < view.multiplier.lanes and not shares_sets


def _most_streams(view: View, taps: int) -> int:
    """The pixels of a row of a tile that is read in place. Many taps hide the misses of more."""
    load, pace = view.tensors["x"].main_load, view.axes[-1].pace
    assert load
    if view.taps <= _FEW_TAPS and distance(load, f"i{len(view.axes) - 1}") * load.dtype.bytes % PAGE_BYTES == 0:
        return taps + 1  # A few such pixels fill a set of the first cache.
    return max(_MOST_STREAMS[load.dtype.bytes < view.multiplier.word.bytes] // pace, 2 * (taps - pace + 1), 1)


def _image_cycles(view: View, tile: CpuConv) -> float:
    axes, width, words = view.axes, view.k if view.as_dots else tile.vectors, view.words("c", view.c)
    at_once = math.prod(axis.phases_at_once(taps) for axis, taps in zip(axes, tile.taps))
    sums, weights = math.prod(tile.pixels) * at_once * width, math.prod(tile.taps) * width
    inputs = math.prod(map(ViewAxis.inputs, axes, tile.pixels, tile.taps))
    lines = inputs * (1 if view.as_dots else view.side_by_side / view.multiplier.lanes) / 2
    step = _step_cycles(view, math.prod(tile.pixels) * weights, sums, inputs, weights, lines)
    step *= words / view.multiplier.lanes if view.as_dots else words
    tiles = math.prod(ceil_div(axis.steps, size) * axis.phases for axis, size in zip(axes, tile.pixels)) / at_once
    steps = math.prod(map(_steps, axes, tile.pixels, tile.taps))
    cycles = steps * (step + view.multiplier.core.loop) + tiles * (_TILE_CYCLES + sums * (1 + 3 * view.as_dots))
    forces_copy = can_borrow(view, 1) and not can_borrow(view, inputs)
    return _strips(view, tile) * cycles * (_COPYING if forces_copy else 1)


def _weight_tiles(view: View) -> Iterator[CpuConv]:
    """A step keeps the gradients under one window in registers, beside the sums."""
    (*_, outer, inner), registers = (_POINT, *view.axes), view.multiplier.target.vector_registers - _SPARE_REGISTERS
    lengths = sorted({ceil_div(inner.output, ceil_div(inner.output, most)) for most in (1, 4, 8, 14)})
    for rows, run, vectors in itertools.product(_runs(outer), _runs(inner), _vector_counts(view)):
        for length in lengths if run > 1 else [1]:
            held = min(length, ceil_div((run - 1) * inner.dilation + 1, inner.stride)) * vectors
            room = min(registers - held, _MOST_PRODUCTS // length) // (rows * run * vectors)
            for channels in range(1, min(view.c, room) + 1):
                yield CpuConv(
                    pixels=_last(view, length), taps=_last(view, rows, run), channels=channels, vectors=vectors
                )


def _weight_cycles(view: View, tile: CpuConv) -> float:
    axes, length, sums = view.axes, tile.pixels[-1], math.prod(tile.taps) * tile.channels * tile.vectors
    pixels = math.prod(map(ViewAxis.inputs, axes, tile.pixels, tile.taps))
    lines = pixels * min(1, view.c * view.side_by_side / view.multiplier.lanes)
    step = _step_cycles(view, sums * length, sums, pixels * tile.channels, length * tile.vectors, lines)
    *outer, inner = (
        _steps(axis, 1, 1) if taps == 1 else axis.output * ceil_div(axis.filter, taps)
        for axis, taps in zip(axes, tile.taps)
    )
    row = inner / length * step + ceil_div(axes[-1].filter, tile.taps[-1]) * view.multiplier.core.loop
    return _strips(view, tile) * ceil_div(view.c, tile.channels) * math.prod(outer) * row / view.multiplier.per_word


def _last(view: View, *sizes: int) -> tuple[int, ...]:
    """The sizes of the last axes, and 1 for the others."""
    return (*[1] * len(view.axes), *sizes)[-len(view.axes) :]


def _vector_counts(view: View) -> range:
    return range(1, min(ceil_div(view.sizes["k"], view.multiplier.lanes), _MOST_VECTORS) + 1)


def _strips(view: View, tile: CpuConv) -> int:
    return view.bundles * ceil_div(view.sizes["k"], tile.vectors * view.multiplier.lanes)


def _runs(axis: ViewAxis) -> list[int]:
    """The numbers of taps that a step may take at once. With phases, or of a few, that is one or all."""
    runs = sorted({ceil_div(axis.filter, ceil_div(axis.filter, most)) for most in range(1, _LONGEST_RUN + 1)})
    is_cut = axis.phases == 1 and axis.filter > _LONGEST_WHOLE
    return [run for run in runs if is_cut or run in (1, axis.filter)]


@functools.lru_cache(maxsize=1024)
def _steps(axis: ViewAxis, pixels: int, taps: int) -> float:
    """The runs of pixels times the runs of taps, less those that are left out as padding."""
    tiles = ceil_div(axis.steps, pixels)
    if not axis.overhangs or axis.phases > 1 or taps > 1 and (tiles > 1 or taps < axis.filter):
        return tiles * axis.filter / taps
    total = 0.0
    for tap in range(axis.filter):
        first = axis.lowest + axis.place(0, tap)
        start, stop = max(0, ceil_div(-first, axis.pace)), min(axis.steps, ceil_div(axis.input - first, axis.pace))
        if start < stop:
            total += (stop - start) / (pixels * taps) if taps > 1 else ceil_div(stop, pixels) - start // pixels
    return total


def _step_cycles(view: View, products: int, sums: int, inputs: int, others: int, lines: float) -> float:
    """`inputs` loads of the image, which bring in so many `lines`, and `others` of the other factor."""
    is_plain = view.as_dots or view.k == view.c == 1
    loads = others + inputs * (1 if is_plain else BROADCAST if view.side_by_side == 1 else _SHUFFLED_LOAD)
    return view.multiplier.step_cycles(products=products, sums=sums, loads=loads, streamed=others + lines)

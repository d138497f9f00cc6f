"""Decides whether Winograd's method pays for a convolution, and with which tiles. Times are in cycles."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ckiree.dialects.dtypes import F32
from ckiree.dialects.values import ceil_div
from ckiree.lowering.schedules.cpu.moves import even_block
from ckiree.lowering.schedules.cpu.products import Multiplier
from ckiree.lowering.schedules.cpu.registers import register_tiles
from ckiree.lowering.schedules.cpu.tasks import dispatch_of
from ckiree.lowering.schedules.cpu.transforms import operations, transform_of
from ckiree.lowering.schedules.cpu.views import View, ViewAxis, view_of
from ckiree.lowering.schedules.cpu.winograd import CpuWinograd, WinogradKernel
from ckiree.lowering.schedules.plan import Plan
from ckiree.lowering.spec.expressions import Poly
from ckiree.lowering.spec.specs import Convolution
from ckiree.lowering.spec.strides import row_major
from ckiree.lowering.targets import Target

_TILES = (2, 3, 4)  # Outputs along an axis.
_MOST_PRODUCTS = 81  # Of a tile. The transforms are unrolled.
_MOST_TILES = 96  # In a box.
_CHANNELS_AT_ONCE = 64  # Copied, or written.
_LEAST_GAIN = 1.15  # Less is not worth larger weights and errors.
_MEMORY_BYTES, _LAST_CACHE_BYTES = 5.0, 14.0  # What one core can fetch in a cycle.
_CACHED_WEIGHTS = 8 << 20  # So many bytes stay in the last cache from one box to the next.
_COPY, _STORE, _WRITE = 2.5, 1.5, 5.0  # For a vector: of the image, of a transform, and of the result.
_LOOP, _BLOCK = 12, 500
_CROWDING, _STRAGGLING = 0.06, 0.25  # The price of a cache's worth of scratch, and the part of a task that cores wait.
_ROOM = 0.85  # Of scratch, the part that panels may take before their rows are padded.
_TASKS_PER_CORE = 8


@dataclass(frozen=True)
class _Shape:
    """All that the choice depends on, at typical sizes."""

    axes: tuple[ViewAxis, ...]
    groups: int
    c: int
    k: int
    multiplier: Multiplier

    @staticmethod
    def of(view: View) -> "_Shape":
        return _Shape(view.typical.axes, view.bundles, view.c, view.k, view.multiplier)


def transformed_weights(
    conv: Convolution, compute: Callable[[], np.ndarray], target: Target
) -> tuple[np.ndarray, Poly] | None:
    """If the method pays: the weights that `compute` gives by g, k, taps and c, transformed, and their offsets."""
    if not (schedule := _worthwhile(conv, target)) or not np.isfinite(values := compute()).all():
        return None
    spectra, strip = np.moveaxis(values.astype(np.float64), 1, -1), schedule.vectors * target.vector_bytes // F32.bytes
    for number, (axis, size) in enumerate(zip(conv.axes, _spatial(conv, schedule.pixels)), 1):
        matrix = transform_of(size, axis.filter, axis.stride).weights
        spectra = np.moveaxis(np.tensordot(matrix, spectra, (1, number)), 0, number)
    spectra = np.pad(
        spectra.astype(np.float32).reshape(conv.groups, -1, conv.k), [(0, 0), (0, 0), (0, -conv.k % strip)]
    )
    spectra = spectra.reshape(conv.groups, -1, conv.c, ceil_div(conv.k, strip), strip).transpose(0, 3, 1, 2, 4)
    offset = row_major(dict(zip(("g", "strip", "product"), spectra.shape))) * (conv.c * strip)
    return spectra, offset


def _spatial(conv: Convolution, pixels: tuple[int, ...]) -> list[int]:
    """A view has a batch too, and may have merged axes that have one tap."""
    tiled = iter(size for size in pixels if size > 1)
    return [next(tiled) if axis.filter > 1 else 1 for axis in conv.axes]


def _worthwhile(conv: Convolution, target: Target) -> CpuWinograd | None:
    is_plain = conv.direction == "y" and not conv.options.tile and conv.epilogue.terms and not conv.epilogue.totals
    if not (target.is_cpu and is_plain and conv.taps > 1 and conv.inputs["w"].dtype == conv.sum_type == F32):
        return None
    view = view_of(conv, target)
    lanes = view.multiplier.lanes
    if min(view.c, view.k) < lanes or any(
        axis.dilation > 1 or axis.windows_tile and axis.filter > 1 for axis in conv.axes
    ):
        return None
    cycles, schedule = _best(_Shape.of(view))
    direct = register_tiles(view.typical)[0][0] / target.cores
    return schedule if cycles * _LEAST_GAIN < direct else None


def plan_of(conv: Convolution, target: Target) -> Plan:
    view = view_of(conv, target)
    _, schedule = _best(_Shape.of(view))
    assert schedule and conv.transformed
    kernel = WinogradKernel.of(view, schedule, conv.transformed)
    dispatch = dispatch_of("conv", kernel.emit, kernel.slabs * schedule.shares, kernel.scratch_bytes)
    return Plan(schedules=(schedule,), dispatches=(dispatch,))


@functools.lru_cache(maxsize=256)
def _best(shape: _Shape) -> tuple[float, CpuWinograd | None]:
    rated = (each for size in _TILES for each in _rated(shape, tuple(size if a.filter > 1 else 1 for a in shape.axes)))
    return min(rated, key=lambda each: each[0], default=(math.inf, None))


def _even_blocks(total: int, most: int) -> list[int]:
    return sorted(
        {even_block(total, size, 1) for size in (1, 2, 3, 4, 6, 8, 12, 16, 24, 48, 96, total) if size <= most}
    )


def _rated(shape: _Shape, pixels: tuple[int, ...]) -> Iterator[tuple[float, CpuWinograd]]:
    """The time of a call, for each box of tiles and each number of columns in a task."""
    multiplier, target, lanes = shape.multiplier, shape.multiplier.target, shape.multiplier.lanes
    transforms = [transform_of(size, axis.filter, axis.stride) for size, axis in zip(pixels, shape.axes)]
    if (products := math.prod(each.products for each in transforms)) > _MOST_PRODUCTS:
        return
    there = operations([each.inputs for each in transforms]) / 2 + products * _STORE
    back = operations([each.results for each in transforms]) / 2 + products / 2 + math.prod(pixels) * _WRITE
    counts = [ceil_div(axis.output, size) for axis, size in zip(shape.axes, pixels)]
    bundles = even_block(shape.groups, _CHANNELS_AT_ONCE // shape.c, 1)
    depth = min(even_block(shape.c, _CHANNELS_AT_ONCE, lanes), shape.c)

    for box in itertools.product(*(_even_blocks(count, _MOST_TILES) for count in counts)):
        if (tiles := math.prod(box)) > _MOST_TILES:
            continue
        boxes, (rows, vectors) = math.prod(map(ceil_div, counts, box)), multiplier.register_tile(tiles, shape.k)
        strip, strips, outputs = (
            vectors * lanes,
            ceil_div(shape.k, vectors * lanes),
            [a * b for a, b in zip(box, pixels)],
        )
        span, written = (
            math.prod(axis.span(size) for axis, size in zip(shape.axes, outputs)),
            max(_CHANNELS_AT_ONCE // strip, 1),
        )
        words = products * max(tiles, rows) * (bundles * shape.c + strip) + bundles * span * depth
        scratch = (words + bundles * math.prod(outputs) * min(written, strips) * strip) * F32.bytes
        if scratch > _ROOM * target.shared_bytes:
            continue
        per_box = ceil_div(shape.c, lanes) * (span * _COPY + tiles * there) + _BLOCK
        step = shape.c * multiplier.tile_cycles(rows, vectors) + rows * vectors + _LOOP
        multiplying, strip_bytes = products * ceil_div(tiles, rows) * step, products * shape.c * strip * F32.bytes
        from_memory = strip_bytes / min(_MEMORY_BYTES, target.memory_gb_per_s / target.clock_ghz / target.cores)
        again = (
            strip_bytes / _LAST_CACHE_BYTES if shape.groups * strips * strip_bytes <= _CACHED_WEIGHTS else from_memory
        )
        per_strip = (_overlapped(multiplying, from_memory) + (boxes - 1) * _overlapped(multiplying, again)) / boxes
        per_strip += tiles * vectors * back
        for columns in _even_blocks(strips, strips):
            slabs = ceil_div(shape.groups, bundles) * ceil_div(strips, columns)
            work = boxes * shape.groups * (ceil_div(strips, columns) * per_box + strips * per_strip)
            blocks = slabs * boxes
            spread = (ceil_div(blocks, target.cores) + _STRAGGLING * (target.cores > 1)) / blocks
            yield (
                work * spread * (1 + _CROWDING * scratch / target.cache_bytes),
                CpuWinograd(
                    pixels=pixels, taps=tuple(axis.filter for axis in shape.axes), channels=1, vectors=vectors,
                    box=tuple(outputs), bundles=bundles, columns=columns * strip, depth=depth, rows=rows,
                    written=min(written, columns) * strip,
                    shares=min(boxes, ceil_div(_TASKS_PER_CORE * target.cores, slabs)),
                ),
            )  # fmt: skip


def _overlapped(multiplying: float, fetching: float) -> float:
    return max(multiplying, fetching) + 0.2 * min(multiplying, fetching)

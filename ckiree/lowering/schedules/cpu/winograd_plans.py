"""Decides whether Winograd's method pays for a convolution, and with which tiles. Times are in cycles."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from ckiree.dialects.dtypes import F32
from ckiree.dialects.values import ceil_div
from ckiree.lowering.schedules.cpu.moves import even_block
from ckiree.lowering.schedules.cpu.products import Multiplier
from ckiree.lowering.schedules.cpu.registers import register_tiles
from ckiree.lowering.schedules.cpu.tasks import dispatch_of
from ckiree.lowering.schedules.cpu.transforms import operations, transform_of, transforms_of
from ckiree.lowering.schedules.cpu.view_axis import ViewAxis
from ckiree.lowering.schedules.cpu.views import View, view_of
from ckiree.lowering.schedules.cpu.winograd import CpuWinograd, WinogradKernel
from ckiree.lowering.schedules.plan import Plan
from ckiree.lowering.spec.expressions import Poly
from ckiree.lowering.spec.specs import Convolution
from ckiree.lowering.spec.strides import row_major
from ckiree.lowering.targets import Target

_TILES = (2, 3, 4)  # Outputs along an axis.
_MOST_PRODUCTS = 81  # Of a tile, whose transforms are unrolled.
_BLOCKS, _MOST_TILES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 48, 96), 96  # Along an axis of a box, and in all of it.
_CHANNELS_AT_ONCE = 64  # Copied, or written.
_TASKS_PER_CORE = 8
_ROOM = 0.85  # The part of scratch that panels may take before their rows are padded.
_LEAST_GAIN = 1.15  # Less is not worth larger weights and errors.

_MEMORY_BYTES, _LAST_CACHE_BYTES = 5.0, 14.0  # What one core can fetch in a cycle.
_CACHED_WEIGHTS = 8 << 20  # So many bytes stay in the last cache from one box to the next.
_COPY, _STORE, _WRITE = 2.5, 1.5, 5.0  # For a vector: of the image, of its transform, and of the result.
_LOOP, _BLOCK = 12, 500
_UNHIDDEN = 0.2  # Of multiplying and fetching, the part of the shorter that adds to the longer.
_CROWDING, _STRAGGLING = 0.06, 0.25  # The price of a cache's worth of scratch, and the part of a task that cores wait.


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
    """If the method pays: the transform of the weights that `compute` gives by g, k, taps and c, and its offsets."""
    if not (schedule := _worthwhile(conv, target)) or not np.isfinite(values := compute()).all():
        return None
    spectra, strip = np.moveaxis(values.astype(np.float64), 1, -1), schedule.vectors * target.vector_bytes // F32.bytes
    for number, axis in enumerate(conv.axes, 1):
        if axis.filter > 1:
            matrix = transform_of(max(schedule.pixels), axis.filter, axis.stride).weights
            spectra = np.moveaxis(np.tensordot(matrix, spectra, (1, number)), 0, number)
    spectra = np.pad(spectra.astype(np.float32).reshape(-1, conv.k), [(0, 0), (0, -conv.k % strip)])
    spectra = spectra.reshape(conv.groups, -1, conv.c, ceil_div(conv.k, strip), strip).transpose(0, 3, 1, 2, 4)
    return spectra, row_major(dict(zip(("g", "strip", "product"), spectra.shape))) * (conv.c * strip)


def plan_of(conv: Convolution, target: Target) -> Plan:
    view = view_of(conv, target)
    _, schedule = _best(_Shape.of(view))
    assert schedule and conv.transformed
    kernel = WinogradKernel.of(view, schedule, conv.transformed)
    dispatch = dispatch_of("conv", kernel.emit, kernel.slabs * schedule.shares, kernel.scratch_bytes)
    return Plan(schedules=(schedule,), dispatches=(dispatch,))


def _worthwhile(conv: Convolution, target: Target) -> CpuWinograd | None:
    is_plain = conv.direction == "y" and not conv.options.tile and conv.epilogue.terms and not conv.epilogue.totals
    if not (target.is_cpu and is_plain and conv.inputs["w"].dtype == conv.sum_type == F32):
        return None
    windows_overlap = any(axis.filter > axis.stride for axis in conv.axes)
    fills_vectors = min(conv.c, conv.k) * F32.bytes >= target.vector_bytes
    if not (windows_overlap and fills_vectors) or any(axis.dilation > 1 for axis in conv.axes):
        return None
    view = view_of(conv, target)
    cycles, schedule = _best(_Shape.of(view))
    return schedule if cycles * _LEAST_GAIN < register_tiles(view.typical)[0][0] / target.cores else None


@functools.lru_cache(maxsize=256)
def _best(shape: _Shape) -> tuple[float, CpuWinograd | None]:
    rated = (each for size in _TILES for schedule in _boxes(shape, size) for each in _rated(shape, schedule))
    return min(rated, key=lambda each: each[0], default=(math.inf, None))


def _even_blocks(total: int) -> list[int]:
    return sorted({even_block(total, most, 1) for most in _BLOCKS})


def _boxes(shape: _Shape, size: int) -> Iterator[CpuWinograd]:
    """A schedule for each box of tiles of this size, in which a task has all the columns."""
    pixels, lanes = tuple(size if axis.filter > 1 else 1 for axis in shape.axes), shape.multiplier.lanes
    if math.prod(each.products for each in transforms_of(pixels, shape.axes)) > _MOST_PRODUCTS:
        return
    for box in itertools.product(*(_even_blocks(ceil_div(a.output, n)) for a, n in zip(shape.axes, pixels))):
        if math.prod(box) <= _MOST_TILES:
            rows, vectors = shape.multiplier.register_tile(math.prod(box), shape.k)
            yield CpuWinograd(
                pixels=pixels,
                taps=tuple(axis.filter for axis in shape.axes),
                channels=1,
                vectors=vectors,
                box=tuple(tiles * each for tiles, each in zip(box, pixels)),
                bundles=even_block(shape.groups, _CHANNELS_AT_ONCE // shape.c, 1),
                depth=min(even_block(shape.c, _CHANNELS_AT_ONCE, lanes), shape.c),
                rows=rows,
                written=even_block(shape.k, _CHANNELS_AT_ONCE, vectors * lanes),
            )


def _rated(shape: _Shape, schedule: CpuWinograd) -> Iterator[tuple[float, CpuWinograd]]:
    """The time of a call, for each number of columns in a task. Tasks of the same box each transform its image."""
    multiplier, target, transforms = (
        shape.multiplier,
        shape.multiplier.target,
        transforms_of(schedule.pixels, shape.axes),
    )
    products, strip = math.prod(each.products for each in transforms), schedule.vectors * multiplier.lanes
    span = math.prod(axis.span(size) for axis, size in zip(shape.axes, schedule.box))
    words = products * max(schedule.tiles, schedule.rows) * (schedule.bundles * shape.c + strip)
    words += schedule.bundles * (span * schedule.depth + math.prod(schedule.box) * schedule.written)
    if words * F32.bytes > _ROOM * target.shared_bytes:
        return
    crowding = 1 + _CROWDING * words * F32.bytes / target.cache_bytes
    boxes = math.prod(ceil_div(axis.output, size) for axis, size in zip(shape.axes, schedule.box))

    there = operations([each.inputs for each in transforms]) / 2 + products * _STORE
    back = (operations([each.results for each in transforms]) + products) / 2 + math.prod(schedule.pixels) * _WRITE
    per_box = ceil_div(shape.c, multiplier.lanes) * (span * _COPY + schedule.tiles * there) + _BLOCK
    per_strip = products * _multiplying(shape, schedule, products, boxes) + schedule.tiles * schedule.vectors * back

    for columns in _even_blocks(strips := ceil_div(shape.k, strip)):
        work = boxes * shape.groups * (ceil_div(strips, columns) * per_box + strips * per_strip)
        slabs = ceil_div(shape.groups, schedule.bundles) * ceil_div(strips, columns)
        spread = (ceil_div(slabs * boxes, target.cores) + _STRAGGLING * (target.cores > 1)) / (slabs * boxes)
        shares = min(boxes, ceil_div(_TASKS_PER_CORE * target.cores, slabs))
        written = min(schedule.written, columns * strip)
        yield work * spread * crowding, replace(schedule, columns=columns * strip, written=written, shares=shares)


def _multiplying(shape: _Shape, schedule: CpuWinograd, products: int, boxes: int) -> float:
    """One product of a box and a strip, in the mean. The first box gets its weights from memory, which cores share."""
    multiplier, target = shape.multiplier, shape.multiplier.target
    turn = shape.c * multiplier.tile_cycles(schedule.rows, schedule.vectors) + schedule.rows * schedule.vectors + _LOOP
    arithmetic, size = ceil_div(schedule.tiles, schedule.rows) * turn, shape.c * schedule.vectors * target.vector_bytes
    first = size / min(_MEMORY_BYTES, target.memory_gb_per_s / target.clock_ghz / target.cores)
    stay = shape.groups * products * shape.c * shape.k * F32.bytes <= _CACHED_WEIGHTS
    cold, warm = (
        max(arithmetic, fetching) + _UNHIDDEN * min(arithmetic, fetching)
        for fetching in (first, size / _LAST_CACHE_BYTES if stay else first)
    )
    return (cold + (boxes - 1) * warm) / boxes

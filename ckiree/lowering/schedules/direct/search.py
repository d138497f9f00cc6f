"""Lists promising direct schedules: first what a thread does, then how threads make up a grid."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter

from ckiree.dialects.dtypes import I32
from ckiree.dialects.memory import VECTOR_BYTES
from ckiree.dialects.values import ceil_div
from ckiree.lowering.schedules.costs import FITTED, Costs
from ckiree.lowering.schedules.direct import cost
from ckiree.lowering.schedules.direct.cost import Step, Storages
from ckiree.lowering.schedules.direct.schedule import Direct, Division, axes_of, group_width, images_of
from ckiree.lowering.schedules.direct.traffic import Storage
from ckiree.lowering.spec.specs import Convolution
from ckiree.lowering.spec.strides import index_type
from ckiree.lowering.targets import Target

_WIDEST_GROUP = 16  # A thread reads all of a group's source channels.
_MOST_CODE = 1500  # Issue slots in a loop, which bounds the time to compile.
_MOST_WEIGHT_REGISTERS = 160
_MOST_RDNA_REGISTERS = 176  # Of 256. LLVM needs more than the model counts, and only CDNA has a second file of them.
_MOST_PIXELS = 64  # Times channels, in a tile.
_ROW_TILES = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16)
_LONE_PIXELS = 2  # In the row of a tile, if each is an access of its own.
_THREADS = (128, 256)
_SHAPES_TRIED, _SHAPES_SEARCHED = 36, 6
_USUAL_LANES = 64  # Of a block, along the groups.
_AMD_DOUBT = 1.25  # The model was not fitted there, so 16-byte accesses win unless they look this much slower.
_TIME = attrgetter("microseconds")

Shape = tuple[Division, Step]  # A thread's work, in a grid that is yet to be chosen.


@dataclass(frozen=True)
class Choice:
    schedule: Direct
    resident_blocks: int
    estimate: Callable[[Costs], float]
    microseconds: float


def covers(conv: Convolution) -> bool:
    narrow = group_width(conv, images_of(conv)[0]) <= _WIDEST_GROUP and index_type(conv.elements("w")) == I32
    honours_options = conv.options.tile is None and (conv.direction == "w" or conv.options.split_k in (None, 1))
    # In backward-data a thread holds at least a stride of pixels along each axis.
    fits = conv.direction != "x" or math.prod(axis.stride for axis in conv.axes) <= cost.MOST_REGISTERS
    if conv.bias_gradient or conv.recomputed_y:
        fits &= conv.c == conv.k == 1 and all(axis.stride == axis.dilation == 1 for axis in conv.axes)
    return narrow and fits and honours_options and all(conv.elements(tensor) for tensor in "xwy")


def choices(conv: Convolution, target: Target, breadth: int = 0) -> list[Choice]:
    """The best grid for each of the most promising shapes, fastest first."""
    varies, conv = conv.typical.axes != conv.axes, conv.typical
    storage = {image: Storage.of(conv, image) for image in "xy"}
    if conv.weights_gradient:
        storage[cost.FACTOR] = Storage.of(conv.weights_gradient, "x")
    schedules, held = list(_thread_schedules(conv, storage)), storage[images_of(conv)[1]]
    if any(each.differs_by_batch for each in storage.values()):
        schedules = [each for each in schedules if each.walk]
    if varies:  # Whole tiles are faster, and what divides a typical side divides most real ones.
        schedules = [each for each in schedules if _has_whole_tiles(conv, each)]
    count = _SHAPES_TRIED if breadth else _SHAPES_SEARCHED
    found = _ranked(conv, schedules, storage, target, varies, count)
    if target.is_cuda or breadth or not found:
        return found
    whole = [each for each in schedules if each.channels * held.element_bytes == VECTOR_BYTES]
    limit = _AMD_DOUBT * found[0].microseconds
    return [
        each for each in _ranked(conv, whole, storage, target, varies, count) if each.microseconds <= limit
    ] or found


def _has_whole_tiles(conv: Convolution, schedule: Direct) -> bool:
    return not any(axis.output % size for axis, size in zip(axes_of(conv), schedule.tile))


def _has_adjacent_threads(work: Division, held: Storage) -> bool:
    """Where channels come first, neighbouring threads must take neighbouring vectors of a row."""
    row = work.windows[-1]
    return not held.planar or not row.walks and row.periods <= max(held.run // row.held_scale, _LONE_PIXELS)


def _ranked(
    conv: Convolution, schedules: list[Direct], storage: Storages, target: Target, varies: bool, count: int
) -> list[Choice]:
    def best(shape: Shape, glances: bool = False) -> Choice | None:
        grids = _grids(*shape, target, glances)
        return min((_choice(grid, shape[1], storage, target) for grid in grids), key=_TIME, default=None)

    works = (Division(conv, schedule) for schedule in schedules)
    works = (work for work in works if _has_adjacent_threads(work, storage[work.held]))
    works = (work for work in works if not conv.bias_gradient or all(each.shares_cover_source for each in work.windows))
    shapes = _promising(((work, cost.step_of(work, storage)) for work in works), target, varies)[:_SHAPES_TRIED]
    if len(shapes) > count:  # One kind of block tells which shapes deserve all of them.
        shapes.sort(key=lambda shape: found.microseconds if (found := best(shape, True)) else math.inf)
    return sorted(filter(None, map(best, shapes[:count])), key=_TIME)


def _choice(work: Division, step: Step, storage: Storages, target: Target) -> Choice:
    # Prefetching further than the latency needs loses lines to eviction before they are read.
    if work.schedule.prefetch and cost.latency_cover(work, step, target, FITTED[cost.DirectCosts]) < 1.1:
        work = Division(work.conv, replace(work.schedule, prefetch=2))
    resident = ceil_div(cost.running_blocks(work, step, target), target.processors)
    estimate = partial(cost.microseconds, work, step, storage, target)
    return Choice(work.schedule, resident, estimate, estimate(FITTED))


def _promising(shapes: Iterable[Shape], target: Target, varies: bool) -> list[Shape]:
    """Shapes by their instructions, taking turns among kinds, since fewer registers or wider loads may matter more."""
    kinds: dict[tuple[int, ...], list[Shape]] = {}
    registers = _MOST_RDNA_REGISTERS if target.matrix_unit == "wmma" else cost.MOST_REGISTERS
    fitting = (
        (work, step)
        for work, step in shapes
        if step.code <= _MOST_CODE and step.registers + varies * cost.row_registers(work) <= registers
    )
    for work, step in sorted(fitting, key=lambda shape: cost.least_instructions(shape[0], shape[1], target)):
        alike = kinds.setdefault((work.schedule.channels, work.schedule.read_ahead, min(5, 512 // step.registers)), [])
        if not alike or alike[-1][1] != step:  # Else it is the same shape with its axes swapped.
            alike.append((work, step))
    return [shape for turn in itertools.zip_longest(*kinds.values()) for shape in turn if shape]


def _thread_schedules(conv: Convolution, storage: Storages) -> Iterator[Direct]:
    source, held = (storage[image] for image in images_of(conv))
    for channels in range(1, min(8, VECTOR_BYTES // held.element_bytes) + 1):
        groups = ceil_div(channels, held.width)
        divides = held.width % channels == 0 or channels % held.width == 0 == conv.groups % groups
        if not divides or channels.bit_count() > 1 and channels != held.width or held.planar and groups > 1:
            continue
        most_taps = _MOST_WEIGHT_REGISTERS * 4 // (channels * source.width * conv.sum_type.bytes)
        taps = next((each for each in _unrollings(conv) if math.prod(each) <= most_taps), None)
        if taps is None or conv.weights_gradient and math.prod(taps) < conv.taps:
            continue
        for (walk, tile), ahead in itertools.product(_tiles(conv, _MOST_PIXELS // channels), (False, True)):
            yield Direct(walk=walk, tile=tile, taps=taps, channels=channels, groups=groups, read_ahead=ahead)


def _tiles(conv: Convolution, most_pixels: int) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Each axis to walk along, with tiles that are long only in the last of the others."""
    axes = axes_of(conv)
    for walk in range(len(axes)):
        across = [axis for axis in reversed(range(1, len(axes))) if axis != walk]
        sizes = dict(zip(across, (_ROW_TILES, (1, 2, 4)))) | {walk: (1, 2, 4, 8, 16) if walk else (1,)}
        # Of the sizes that need the same number of tiles, only the smallest is of use.
        useful = [
            {ceil_div(axis.output, axis.dilation * size): size for size in reversed(sizes.get(number, (1,)))}.values()
            for number, axis in enumerate(axes)
        ]
        yield from ((walk, tile) for tile in itertools.product(*useful) if math.prod(tile) <= most_pixels)


def _unrollings(conv: Convolution) -> Iterator[tuple[int, ...]]:
    """The taps to unroll, from all to the fewest. Backward-data's parts must be whole strides apart."""
    taps = [axis.filter for axis in axes_of(conv)]
    yield tuple(taps)
    for number, axis in enumerate(conv.axes, 1):
        unit = axis.tap_period if conv.direction == "x" else 1
        units = ceil_div(axis.filter, unit)
        counts = [ceil_div(units, ceil_div(units, most)) for most in (32, 16, 8, 4, 2) if number == len(conv.axes)]
        for count in (*counts, 1):
            taps[number] = min(axis.filter, count * unit)
            yield tuple(taps)


def _grids(shape: Division, step: Step, target: Target, glances: bool) -> Iterator[Division]:
    prefetch = int(target.is_cuda and shape.parts_in_step == 1)
    for threads in _THREADS[: 1 if glances else None]:
        usual = min(max(_USUAL_LANES, shape.lanes), threads)
        for groups in _block_groups(shape, usual)[-1:] if glances else _block_groups(shape, threads):
            block = Division(shape.conv, replace(shape.schedule, threads=threads, groups=groups, prefetch=prefetch))
            if resident := cost.resident_blocks(block, step, target):
                yield from _splits(block, resident, target)


def _block_groups(shape: Division, threads: int) -> list[int]:
    """Powers of two, and runs that divide the groups among a few blocks."""
    unit = shape.schedule.groups
    units = shape.conv.groups // unit
    counts = {*(2**power for power in range(9)), *(ceil_div(units, blocks) for blocks in (1, 2, 3))}
    return [count * unit for count in sorted(counts) if count <= units and count * shape.lanes <= threads]


def _splits(block: Division, resident: int, target: Target) -> Iterator[Division]:
    """Walks cut so that their blocks fill the processors a whole number of times."""
    fills = {*range(1, resident + 1), 2 * resident, 4 * resident, 8 * resident}
    wanted = {fill * target.processors // block.columns * block.tiles_per_block // block.tiles for fill in fills}
    for segments in sorted({block.segments_near(max(1, each)) for each in wanted}):
        schedule = replace(block.schedule, segments=segments)
        if block.sums_weights:  # One wave of blocks keeps the partial sums few.
            rows = ceil_div(block.tiles * segments, block.tiles_per_block)
            partials = ceil_div(rows, ceil_div(rows, max(1, resident * target.processors // block.columns)))
            schedule = replace(schedule, partials=block.conv.options.split_k or partials)
        yield Division(block.conv, schedule)

"""Lists promising direct schedules: first what a thread does, then how threads make up a grid."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ckiree.dialects.memory import VECTOR_BYTES
from ckiree.dialects.values import ceil_div
from ckiree.lowering.direct import cost
from ckiree.lowering.direct.cost import Step, Storage
from ckiree.lowering.direct.schedule import Direct, Division, axes_of, group_width, images_of
from ckiree.lowering.specs import Conv
from ckiree.lowering.targets import Target

_WIDEST_GROUP = 16  # A thread reads all of a group's source channels.
_MOST_PRODUCTS = 1200  # In the code of a step, which bounds the time to compile.
_MOST_WEIGHTS = 160  # Registers.
_TILES = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16)
_THREADS = (128, 256)
_SHAPES_KEPT = 12


@dataclass(frozen=True)
class Choice:
    schedule: Direct
    resident_blocks: int
    microseconds: float


def choices(conv: Conv, target: Target, double=False, kept=_SHAPES_KEPT) -> list[Choice]:
    """The best grid for each of the best shapes of a thread."""
    if group_width(conv, images_of(conv)[0]) > _WIDEST_GROUP or conv.elements("w") >= 2**30:
        return []
    if not conv.elements("x") or not conv.elements("y"):
        return []
    storage = {image: Storage.of(conv, image) for image in "xy"}
    shapes = [
        (work, cost.step_of(work, storage))
        for work in (Division(conv, replace(each, double=double)) for each in _shapes(conv, storage))
    ]
    found = []
    for work, step in _promising(shapes)[:kept]:
        found += sorted(_grids(work, step, storage, target), key=lambda each: each.microseconds)[:1]
    return sorted(found, key=lambda each: each.microseconds)


def _promising(shapes: list[tuple[Division, Step]]) -> list[tuple[Division, Step]]:
    """Shapes that issue the fewest instructions among those alike in width and registers, the best of each first."""

    def instructions(shape: tuple[Division, Step]) -> float:
        work, step = shape
        steps = work.tiles * (len(work.walk.steps) + 1) * (work.parts if work.sums_weights else 1)
        return (steps * step.instructions + 200 * work.tiles) / work.schedule.channels

    kinds: dict[tuple[int, int], list[tuple[Division, Step]]] = {}
    for work, step in sorted(shapes, key=instructions):
        if step.registers <= cost.MOST_REGISTERS and step.products <= _MOST_PRODUCTS:
            kinds.setdefault((work.schedule.channels, min(5, 512 // (step.registers + 7 & -8))), []).append(
                (work, step)
            )
    return [shape for rank in itertools.zip_longest(*kinds.values()) for shape in rank if shape]


def _shapes(conv: Conv, storage: dict[str, Storage]) -> Iterator[Direct]:
    axes, (source, held) = axes_of(conv), images_of(conv)
    width = group_width(conv, held)
    for channels in range(1, 9):
        groups = ceil_div(channels, width)
        fits = width % channels == 0 or channels % width == 0 and conv.groups % groups == 0
        if not fits or channels & channels - 1 and channels != width:
            continue
        if channels > 1 and channels * storage[held].element_bytes > VECTOR_BYTES:
            continue
        tap_registers = channels * group_width(conv, source) * conv.sum_type.bytes // 4
        taps = next((each for each in _unrollings(conv) if math.prod(each) * tap_registers <= _MOST_WEIGHTS), None)
        for walk in range(len(axes)) if taps else ():
            across = [axis for axis in range(1, len(axes)) if axis != walk]
            options = [
                (1, 2, 4, 8, 16)
                if axis == walk
                else _TILES
                if axis in across[-1:]
                else (1, 2, 4)
                if axis in across[-2:]
                else (1,)
                for axis in range(len(axes))
            ]
            # Of the tiles that need the same number, only the smallest is of use.
            options = [
                {ceil_div(axis.output, axis.dilation * each): each for each in reversed(sizes)}.values()
                for axis, sizes in zip(axes, options)
            ]
            for tile in itertools.product(*options):
                if math.prod(tile) * channels <= 64 and math.prod(tile + taps) * tap_registers <= 2 * _MOST_PRODUCTS:
                    yield Direct(walk=walk, tile=tile, taps=taps, channels=channels, groups=groups, prefetch=2)


def _unrollings(conv: Conv) -> Iterator[tuple[int, ...]]:
    """The taps to unroll, from all to the fewest. Backward-data's parts must be whole strides apart."""
    taps = [axis.filter for axis in axes_of(conv)]
    yield tuple(taps)
    for number, axis in enumerate(conv.axes, 1):
        unit = axis.stride // math.gcd(axis.stride, axis.dilation) if conv.direction == "x" else 1
        units = ceil_div(axis.filter, unit)
        counts = [ceil_div(units, ceil_div(units, most)) for most in (32, 16, 8, 4, 2) if number == len(conv.axes)]
        for count in (*counts, 1):
            taps[number] = min(axis.filter, count * unit)
            yield tuple(taps)


def _grids(shape: Division, step: Step, storage: dict[str, Storage], target: Target) -> Iterator[Choice]:
    conv = shape.conv
    for threads in _THREADS:
        for groups in _block_groups(shape, threads):
            block = Division(conv, replace(shape.schedule, threads=threads, groups=groups))
            resident = cost.resident_blocks(block, step, target)
            for work in _splits(block, resident, target) if resident else ():
                needed = min(resident, ceil_div(work.blocks, target.processors))
                yield Choice(work.schedule, needed, cost.microseconds(work, step, storage, target))


def _block_groups(shape: Division, threads: int) -> list[int]:
    """Runs of a few lengths that divide the groups, or nearly."""
    unit, lanes, groups = shape.schedule.groups, shape.lanes, shape.conv.groups
    powers = [2**power for power in range(9)]
    counts = {*powers, *(ceil_div(groups // unit, blocks) for blocks in (1, 2, 3, 4))}
    counts = {count for count in counts if count * unit <= groups and count * lanes <= threads}
    return [count * unit for count in sorted(counts)]


def _splits(block: Division, resident: int, target: Target) -> Iterator[Division]:
    """Walks cut so that their blocks fill the processors a whole number of times."""
    conv = block.conv
    columns = block.group_blocks * (block.parts if block.sums_weights else 1)
    fills = {*range(1, resident + 1), 2 * resident, 3 * resident, 4 * resident, 8 * resident}
    wanted = {fill * target.processors // columns * block.tiles_per_block // block.tiles for fill in fills}
    for segments in sorted({1, *(block.segments_near(each) for each in wanted if each)}):
        schedule = replace(block.schedule, segments=segments)
        if block.sums_weights:
            rows = ceil_div(block.tiles * segments, block.tiles_per_block)
            partials = ceil_div(rows, ceil_div(rows, max(1, resident * target.processors // columns)))
            schedule = replace(schedule, partials=conv.options.split_k or partials)
        yield Division(conv, schedule)

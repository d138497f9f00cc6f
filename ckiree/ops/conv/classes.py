"""Sorts a layer's batches and spatial sizes into at most twelve classes, each of which has one kernel."""

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ckiree.limits import LARGEST_SIZE, MOST_INT32_PRODUCTS, MOST_RUN_TIME_ELEMENTS, MOST_RUN_TIME_PIXELS
from ckiree.ops.conv.problem import ARGUMENTS, RESULTS, Conv, size_axes
from ckiree.ops.problem import SizeClass
from ckiree.runtime.calls import Shape

# Rung r is planned for _FEWEST_PIXELS * 4^r outputs, and serves from half of that to twice that.
_FEWEST_PIXELS, _RUNGS = 784, 6
# Each rung's typical side, by the rank. Images grow once the batch is large, and volumes come in small batches.
_SIDES = ((784, 1568, 3136, 6272, 12544, 25088), (28, 28, 28, 28, 56, 112), (8, 8, 16, 32, 32, 64))
_UNALIGNED_RUNGS = (1, 1, 2, 3, 4, 4)
_PADDING_ROOM = 16  # The padded pixels of a rung may be so many times its typical outputs.
_NARROW_ELEMENTS = 2**30 - 1
_TINY_SIDE, _MOST_TINY_BATCH = 16, 1024


class _Class(NamedTuple):
    batch: int  # This and the next are typical.
    outputs: tuple[int, ...] | None  # None if the spatial sizes stay exact.
    multiples: tuple[int, ...]  # Of the outputs. The inputs' are the strides' times these.
    most_pixels: int


def representative(problem: Conv) -> Conv:
    """The one problem that stands for all those with the same kernel."""
    batch, sides = problem.batch, problem.input_size
    if batch is None or None in sides or not (found := (layer := classes_of(problem)).class_of(batch, sides)):
        return problem
    return _problem_of(layer, found, None if found.outputs else sides)


def classes_of(problem: Conv) -> "ConvClasses":
    return _classes_of(problem.resized(None, (None,) * problem.rank))


class ConvClasses:
    """What a convolution's class depends on, but for its sizes."""

    def __init__(self, problem: Conv) -> None:
        self.problem, self.losses, self._strides = problem, problem.losses, problem.stride
        self._reaches = [-(-(taps - 1) * gap // step) for taps, gap, step in self._windows()]
        self._padding = [sum(pair) for pair in problem.padding]
        sizes = problem.sizes()
        channels = sizes["g"] * max(sizes["k"], sizes["c"] * math.prod(problem.stride))
        # Up to the first, offsets have 32 bits, and up to the second, all schedules serve.
        bounds = _NARROW_ELEMENTS // channels, MOST_RUN_TIME_ELEMENTS // channels
        self._bounds = [*(min(each, MOST_RUN_TIME_PIXELS) for each in bounds), LARGEST_SIZE]
        if problem.direction == "bwd_weight" and not (problem.x.element.is_float or problem.dy.element.is_float):
            self._bounds = [min(self._bounds[0], MOST_INT32_PRODUCTS)]  # Longer sums need a static length to be fast.
        self._alignment = self._wanted_multiples()
        self._batch_axis, first = size_axes(layout := str(problem.layout))
        self._spatial, self._channels = slice(first, first + problem.rank), layout.index("C")
        self._groups = layout.index("G" if "G" in layout else "C")
        self._images = problem.shape("x") if problem.direction == "bwd_data" else None

    def fixed(self, shapes: Sequence[Shape], size: Any) -> Hashable:
        """The channels, and the filter."""
        first, second = shapes[:2]
        channels = first[self._groups], first[self._channels]
        if self.problem.direction == "bwd_weight":
            return channels, second[self._channels], repr(size)
        return channels, second

    def of(self, shapes: Sequence[Shape], size: Any) -> tuple[Hashable, Shape | None] | None:
        """As `representative` sorts them. `size` is a data gradient's `input_size`."""
        batch, sides, result = shapes[0][self._batch_axis], shapes[0][self._spatial], None
        if self._images:
            given = (size,) * len(sides) if type(size) is int else size
            if not isinstance(given, list | tuple) or list(map(type, given)) != [int] * len(sides):
                return None
            sides, result = tuple(given), list(self._images)
            result[self._batch_axis], result[self._spatial] = batch, sides
        padded = batch
        for side, loss, step, padding in zip(sides, self.losses, self._strides, self._padding):
            padded *= (side + padding) * (side > 0) * (side >= loss + step)
        if not 0 < padded <= LARGEST_SIZE or not (found := self.class_of(batch, sides)):
            return None
        return found if found.outputs else (found, sides), tuple(result) if result else None

    def _windows(self) -> Any:
        return zip(self.problem.filter_size, self.problem.dilation, self.problem.stride)

    def _wanted_multiples(self) -> tuple[int, ...]:
        """With these, images whose channels come first have whole vectors, and windows that tile leave no rest."""
        problem = self.problem
        arrays = {tensor: getattr(problem, name) for tensor, name in ARGUMENTS[problem.direction].items()}
        arrays[RESULTS[problem.direction]] = problem.outputs()[0]
        if any(problem.axes(tensor)[arrays[tensor].order[-1]][0][0] in "io" for tensor in "xy"):
            return (8,) if problem.rank == 1 else (*[1] * (problem.rank - 2), 4, 4)
        tiles = problem.filter_size == problem.stride and not any(self.losses)
        return (1,) * problem.rank if tiles and max(problem.stride) > 1 else ()

    def class_of(self, batch: int, sides: tuple[int, ...]) -> _Class | None:
        outputs, padded, aligned = 1, 1, self._alignment
        for axis, side in enumerate(sides):
            step = self._strides[axis]
            output = (side - self.losses[axis]) // step
            outputs *= output
            padded *= -(-(side + self._padding[axis]) // step) + self._reaches[axis]
            if aligned and (side % (step * aligned[axis]) or output % aligned[axis]):
                aligned = ()
        if batch * padded > self._bounds[0]:
            most = next((each for each in self._bounds if batch * padded <= each), None)
            return self._on_rung(_RUNGS - 1, (), most) if most else None
        if len(sides) > 1 and min(sides) == max(sides) <= _TINY_SIDE and batch <= _MOST_TINY_BATCH:
            typical = 1 << max(batch - 1, 0).bit_length()
            return _Class(typical, None, (), min(typical * padded, self._bounds[0]))
        wanted, rung = max(batch * outputs // 2, batch * padded // _PADDING_ROOM), 0
        while rung < _RUNGS - 1 and wanted > _FEWEST_PIXELS << 2 * rung:
            rung += 1
        top = _RUNGS - 1
        if self._alignment and not aligned:
            rung, top = _UNALIGNED_RUNGS[rung], _UNALIGNED_RUNGS[-1]
        most = (_FEWEST_PIXELS + 1) * _PADDING_ROOM << 2 * rung if rung < top else LARGEST_SIZE
        return self._on_rung(rung, aligned, min(most, self._bounds[0]))

    def _on_rung(self, rung: int, multiples: tuple[int, ...], most_pixels: int) -> _Class:
        pixels, rank = _FEWEST_PIXELS << 2 * rung, len(self._strides)
        side = _SIDES[rank - 1][rung]
        return _Class(1 << ((pixels - 1) // side**rank).bit_length(), (side,) * rank, multiples, most_pixels)


_classes_of = functools.lru_cache(maxsize=1024)(ConvClasses)


@functools.lru_cache(maxsize=4096)
def _problem_of(layer: ConvClasses, found: _Class, sides: tuple[int, ...] | None) -> Conv:
    problem = layer.problem.resized(None, sides or (None,) * layer.problem.rank)
    sizes, multiples = {"n": found.batch}, dict[str, int]()
    for axis, (output, loss, step) in enumerate(zip(found.outputs or (), layer.losses, problem.stride)):
        sizes |= {f"o{axis}": output, f"i{axis}": max(output - (-loss // step), 1) * step}
        if found.multiples:
            multiples |= {f"o{axis}": found.multiples[axis], f"i{axis}": found.multiples[axis] * step}
    names = [axis[-1] for axis in problem.axes("y" if problem.sized_by == "dy" else "x")]
    typical, units = (tuple(each.get(name, 1) for name in names) for each in (sizes, multiples))
    return replace(problem, size_class=SizeClass(typical, units, found.most_pixels))

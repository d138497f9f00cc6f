"""Gradients that gather from the windows that cover each pixel, where PyTorch would scatter."""

import itertools
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

from ckiree.dialects.values import Value, ceil_div, select, within
from ckiree.lowering.spec.expressions import Poly
from ckiree.torch.backend.arrays import ZERO, Shape, View, own_indices

MOST_WINDOWS = 9


def _read(source: View, shape: Shape, pixel: Sequence[Poly]) -> View:
    at = (*own_indices(shape)[: len(shape) - len(pixel)], *pixel)
    return source.at(tuple(ZERO if size == 1 else index for size, index in zip(source.shape, at)), shape)


def spread(source: View, shape: Shape, strides: Sequence[int]) -> dict[str, Any]:
    """The fields of a map that puts the source's pixels so far apart, with zeros between them."""
    pixel = own_indices(shape)[2:]

    def function(value: Value, *phases: Value) -> Value:
        return select(reduce(operator.or_, phases).eq(0), value, 0)

    reads = (_read(source, shape, [index // stride for index, stride in zip(pixel, strides)]),)
    return {"function": function, "reads": reads, "places": tuple(map(operator.mod, pixel, strides))}


def max_pool_gradient(
    dy: View, taps: View, shape: Shape, window: Sequence[int], strides: Sequence[int], padding: Sequence[int]
) -> dict[str, Any] | None:
    """The fields of its map. `taps` has the row-major place of each maximum in its window."""
    padded = [index + before for index, before in zip(own_indices(shape)[-2:], padding)]
    choices = list(itertools.product(*(range(ceil_div(size, stride)) for size, stride in zip(window, strides))))
    if len(choices) > MOST_WINDOWS:
        return None
    reads = []
    for back in choices:  # A window that does not exist reads another, and is not counted.
        axes = zip(padded, strides, back, dy.shape[-2:])
        pixel = [(index // stride + -earlier % size) % size for index, stride, earlier, size in axes]
        reads += [_read(dy, shape, pixel), _read(taps, shape, pixel)]

    def function(*operands: Value) -> Value:
        *elements, row, column = operands
        terms = []
        for back, gradient, chosen in zip(choices, elements[::2], elements[1::2]):
            exists, tap = True, 0
            for index, stride, earlier, size, extent in zip((row, column), strides, back, dy.shape[-2:], window):
                inside = index % stride + earlier * stride
                exists &= within(index // stride - earlier, size) & within(inside, extent)
                tap = tap * extent + inside
            terms.append(select(chosen.resize(row.dtype).eq(select(exists, tap, -1)), gradient, 0))
        return reduce(operator.add, terms)

    return {"function": function, "reads": tuple(reads), "places": tuple(padded), "gathers": True}

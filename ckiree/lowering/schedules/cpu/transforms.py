"""Winograd's matrices, with which a tile of a convolution's outputs along one axis takes fewer products."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ckiree.dialects.values import Value, constant, fma
from ckiree.lowering.spec.axes import Axis

# Where polynomials are evaluated, besides infinity. These lose the fewest bits, and more points would lose too many.
_POINTS = {3: (0, 1), 4: (0, 1, -1), 5: (0, 1, -1, 0.5), 6: (0, 0.625, -0.625, 1.5, -1.5)}
_LONGEST_RUN = 3  # Of taps.

Grid = Mapping[tuple[int, ...], Value]  # A vector at each place of a box.


@dataclass(frozen=True, eq=False)
class Transform:
    """The outputs are `results @ ((weights @ taps) * (inputs @ pixels))`."""

    inputs: np.ndarray
    weights: np.ndarray
    results: np.ndarray

    @property
    def products(self) -> int:
        return len(self.inputs)


def transforms_of(outputs: Sequence[int], axes: Sequence[Axis]) -> list[Transform]:
    return [transform_of(size, axis.filter, axis.stride) for size, axis in zip(outputs, axes)]


@functools.cache
def transform_of(outputs: int, taps: int, stride: int) -> Transform:
    """Each phase of the stride is a convolution of its own, and so is each run of a long filter's taps."""
    phases = [range(phase, taps, stride) for phase in range(min(stride, taps))]
    runs = [run for each in phases for run in np.array_split(each, math.ceil(len(each) / _LONGEST_RUN))]
    pixels, parts = np.eye((outputs - 1) * stride + taps), [_interpolating(outputs, len(run)) for run in runs]
    return Transform(
        inputs=np.vstack([each.inputs @ pixels[run[0] :: stride][: each.products] for each, run in zip(parts, runs)]),
        weights=np.vstack([each.weights @ np.eye(taps)[run] for each, run in zip(parts, runs)]),
        results=np.hstack([each.results for each in parts]),
    )


def _interpolating(outputs: int, taps: int) -> Transform:
    """By Cook and Toom's method."""
    if outputs == 1 or taps == 1:
        same = np.eye(outputs * taps)
        return Transform(same, np.tile(np.eye(taps), (outputs, 1)), np.repeat(np.eye(outputs), taps, axis=1))
    points = np.array(_POINTS[outputs + taps - 1], float)
    others = [np.delete(points, number) for number in range(len(points))]
    gaps = np.array([np.prod(point - rest) for point, rest in zip(points, others)])

    def powers(count: int, scales: np.ndarray) -> np.ndarray:
        return np.vstack([np.vander(points, count, increasing=True) / scales[:, None], np.eye(count)[-1]])

    inputs = np.vstack([*([*np.poly(rest)[::-1], 0] for rest in others), np.poly(points)[::-1]])
    return Transform(inputs, powers(taps, gaps), powers(outputs, np.ones_like(gaps)).T)


def operations(matrices: Sequence[np.ndarray]) -> int:
    """About those of `transformed`."""
    rows, columns = zip(*(each.shape for each in matrices))
    return sum(
        (int(np.count_nonzero(each)) - len(each)) * math.prod(columns[:axis]) * math.prod(rows[axis + 1 :])
        for axis, each in enumerate(matrices)
    )


def transformed(grid: Grid, matrices: Sequence[np.ndarray]) -> Grid:
    """With a matrix applied along each axis, from the last."""
    for axis, matrix in reversed(list(enumerate(matrices))):
        lines: dict[tuple[int, ...], list[Value]] = {}
        for place in sorted(grid):
            lines.setdefault(place[:axis] + place[axis + 1 :], []).append(grid[place])
        grid = {
            (*others[:axis], number, *others[axis:]): _combined(row, line)
            for others, line in lines.items()
            for number, row in enumerate(matrix.tolist())
        }
    return grid


def _combined(factors: Sequence[float], values: Sequence[Value]) -> Value:
    (first, total), *terms = sorted((each for each in zip(factors, values) if each[0]), key=lambda each: each[0] != 1)
    total = total if first == 1 else total * first
    for factor, value in terms:
        total = fma(constant(factor, value.dtype), value, total)
    return total

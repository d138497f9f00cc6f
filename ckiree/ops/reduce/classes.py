"""Sorts a reduction's shapes into classes, each of which has one kernel."""

import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from ckiree.limits import LARGEST_SIZE
from ckiree.ops.problem import ArrayType, SizeClass
from ckiree.ops.reduce.problem import EXTREMES, Reduce
from ckiree.runtime.calls import Shape

_TINY_SIDE, _FEW_CHANNELS = 16, 4
_SATURATING_BITS = 26  # With 2^this elements, more change no choice.
_LARGEST_STATIC = 2**30 - 1
# As powers of two, the typical results and lengths where a layer may vary both: without and with a class for alignment.
_COARSE = {False: ((10, 15, 20), (7, 11, 15, 19)), True: ((10, 17), (8, 13, 18))}


def representative(problem: Reduce) -> Reduce:
    """The one problem that stands for all those with the same kernel."""
    x = problem.x
    if None in x.shape or not (found := _class_of(problem, x.shape)):
        return problem
    return _problem_of(problem.with_checked(x=ArrayType(found[0], x.dtype, x.order)), *found[1:])


class ReduceClasses:
    """Sorts the shapes of a problem's later calls as `representative` does."""

    def __init__(self, problem: Reduce) -> None:
        self._problem = problem

    def fixed(self, shapes: Sequence[Shape], axis: Any) -> Hashable:
        return repr(axis)

    def of(self, shapes: Sequence[Shape], axis: Any) -> tuple[Hashable, None] | None:
        problem = self._problem
        if problem.op == "prod" and problem.x.dtype == "int8":  # Its result's type depends on its length.
            return None
        return (found, None) if (found := _class_of(problem, shapes[0])) else None


def _class_of(problem: Reduce, shape: Shape) -> tuple[Any, ...] | None:
    """The shape with None for its run-time sizes, and the other arguments of `_problem_of`."""
    if not shape:
        return None
    runs = _runs(problem.x.order, problem.axis)
    exact = _exact_axes(shape, runs, problem.axis)
    sides = [axis for axis in range(len(shape)) if axis not in problem.axis], problem.axis
    counts = [math.prod([shape[axis] for axis in side]) for side in sides]
    varies = [not exact.issuperset(side) for side in sides]
    if any(count > (LARGEST_SIZE if moves else _LARGEST_STATIC) for count, moves in zip(counts, varies)):
        return None

    # Rows of whole vectors are a class of their own.
    inner = [axis for axis in runs[-1][-2:] if axis not in exact and runs[-1][-1] not in exact]
    unit = 16 // problem.x.element.bytes if len(inner) < 2 else 4
    aligned = tuple(inner) if not any(shape[axis] % unit for axis in inner) else ()
    bits = [math.log2(count or 1) for count in counts]
    if all(varies) and len(shape) > 2:
        typical = [min(ladder, key=lambda rung: abs(rung - own)) for ladder, own in zip(_COARSE[bool(inner)], bits)]
    else:
        step = 2 if aligned or not inner else 4
        typical = [round(own / step) * step if moves else round(own) for own, moves in zip(bits, varies)]
        larger = varies[1] and (not varies[0] or typical[1] > typical[0])
        typical[larger] = min(typical[larger], max(_SATURATING_BITS - typical[not larger], 8))
    pattern = tuple(size if axis in exact else None for axis, size in enumerate(shape))
    return pattern, tuple(typical), aligned, unit, _longest(problem, counts[1])


@functools.lru_cache(maxsize=1024)
def _runs(order: tuple[int, ...], reduced: tuple[int, ...]) -> list[list[int]]:
    """Neighbours in memory that are all kept, or all reduced."""
    return [list(run) for _, run in itertools.groupby(order, reduced.__contains__)]


def _exact_axes(shape: Sequence[int], runs: list[list[int]], reduced: Sequence[int]) -> set[int]:
    """Channels, and what is tiny. The outermost axis is taken for a batch."""
    outermost, innermost = runs[0][0], runs[-1][-1]
    exact = {axis for axis, size in enumerate(shape) if size <= (_FEW_CHANNELS if axis == innermost else 1)}
    for run in runs:
        sides = {shape[axis] for axis in run if axis != outermost}
        is_between = outermost in reduced or run[0] == innermost and len(shape) > 3
        if len(sides) == 1 and max(sides) <= _TINY_SIDE or len(run) == 1 and run[0] not in reduced and is_between:
            exact.update(run)
    return exact - {outermost}


def _longest(problem: Reduce, length: int) -> int:
    """Integers that can be summed in 32 bits are a class of their own."""
    if problem.x.element.is_float or problem.op in (*EXTREMES, "prod", "norm2"):
        return LARGEST_SIZE
    most = (2**31 - 1) // max(map(abs, problem.x.element.limits)) ** (2 if problem.op == "sum_squares" else 1)
    return min(most, LARGEST_SIZE) if 0 < most >= length else LARGEST_SIZE


@functools.lru_cache(maxsize=4096)
def _problem_of(problem: Reduce, bits: tuple[int, ...], aligned: tuple[int, ...], unit: int, most: int) -> Reduce:
    """The typical results and length are shared evenly among their run-time axes."""
    x: ArrayType = problem.x
    multiples = tuple(unit if axis in aligned else 1 for axis in range(len(x.shape)))
    typical = [size or 1 for size in x.shape]
    for is_reduced, total in enumerate(bits):
        side = [axis for axis in x.order if (axis in problem.axis) == is_reduced]
        free = [axis for axis in side if x.shape[axis] is None]
        left = total - round(math.log2(math.prod(typical[axis] for axis in side)))
        for number, axis in enumerate(free):
            share = max(left // (len(free) - number), 1)
            typical[axis], left = max(1 << share, multiples[axis]), left - share
    return replace(problem, size_class=SizeClass(tuple(typical), multiples, most))

"""CK's init methods."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ckiree.ops.problem import ArrayType, Problem
from ckiree.runtime.spaces import HOST

Values = Callable[[np.random.Generator, tuple[int, ...]], Any]  # Gives what broadcasts to the shape.
Fill = Callable[[Problem], list[Any]]
_SEED = 11939


def constant(value: int) -> Values:
    return lambda random, shape: value


def uniform(low: float, high: float) -> Values:
    return lambda random, shape: random.random(shape, dtype=np.float32) * (high - low) + low


def integers(random: np.random.Generator, shape: tuple[int, ...]) -> Any:
    return random.integers(-5, 5, shape, dtype=np.int8)


def index_along(axis: int) -> Values:
    return lambda random, shape: np.indices(shape, sparse=True)[axis]


def fill(*operands: Values) -> Fill:
    """Makes a problem's inputs, each operand from its own values."""

    def inputs(problem: Problem) -> list[Any]:
        random = np.random.default_rng(_SEED)

        def made(kind: ArrayType, values: Values) -> np.ndarray:
            array = HOST.allocator(kind.shape, kind.dtype, kind.order)()
            with np.errstate(over="ignore"):  # An index may exceed f16, as it does in CK.
                array[...] = values(random, kind.shape)
            return array

        return [
            [made(each, values) for each in given] if isinstance(given, tuple) else made(given, values)
            for given, values in zip(problem.inputs().values(), operands, strict=True)
        ]

    return inputs


_REALS = uniform(0, 1), uniform(-0.5, 0.5)


def pair_fill(init: int, reals: tuple[Values, Values] = _REALS) -> Fill:
    """For two operands. Where CK leaves memory as it finds it, this gives zeros."""
    return fill(*{0: (constant(0),) * 2, 1: (integers,) * 2}.get(init, reals))


def reduce_fill(init: int) -> Fill:
    return fill({0: constant(0), 1: constant(1), 2: integers}.get(init, uniform(-5, 5)))

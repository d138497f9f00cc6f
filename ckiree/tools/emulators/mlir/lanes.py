"""Values and masks across the threads that run in lockstep.

A scalar is an array [threads], or a NumPy scalar if all threads agree. A vector is an array [length, threads] or
[length, 1], or a scalar that stands for all its elements. A struct is a sequence. None is ever changed in place.
A mask is True for all threads, False for none, or else an array [threads].
"""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from ckiree.tools.emulators.errors import EmulationError

Value: TypeAlias = Any
Mask: TypeAlias = Any


def settle(value: Value) -> Value:
    """A scalar in its cheap form, if all threads agree."""
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.tobytes() == value[:1].tobytes() * len(value):
        return value[0]
    return value


def spread(value: Value, threads: int) -> np.ndarray:
    return value if value.ndim else value.repeat(threads)


def active(value: Value, mask: Mask) -> Value:
    """A scalar in the active threads alone."""
    return value[mask] if value.ndim and mask is not True else value


def by_thread(value: Value, length: int, threads: int = 0) -> np.ndarray:
    """A scalar or vector as a contiguous array [threads, length]. Without `threads`, one row may stand for all."""
    rows = value.T if value.ndim == 2 else value.reshape(-1, 1)
    shape = threads or len(rows), length or 1
    if rows.shape == shape:
        return np.ascontiguousarray(rows)
    full = np.empty(shape, rows.dtype)
    full[:] = rows
    return full


def elements(vector: Value, length: int) -> Sequence[Value]:
    if vector.ndim < 2:
        return (vector,) * length
    return vector[:, 0] if vector.shape[1] == 1 else vector


def pack(scalars: Sequence[Value]) -> np.ndarray:
    vector = np.empty((len(scalars), max([scalar.size for scalar in scalars])), scalars[0].dtype)
    for index, scalar in enumerate(scalars):
        vector[index] = scalar
    return vector


def select(condition: Value, chosen: Value, otherwise: Value) -> Value:
    if chosen is otherwise:
        return chosen
    if not condition.ndim:
        return chosen if condition else otherwise
    if isinstance(chosen, np.ndarray | np.generic):
        return np.where(condition, chosen, otherwise)
    return tuple(select(condition, *pair) for pair in zip(chosen, otherwise))


def narrow(mask: Mask, condition: Value) -> Mask:
    """The threads of `mask` where `condition` holds: `mask` itself if that is all of them."""
    if not condition.ndim:
        return mask if condition else False
    both = condition if mask is True else mask & condition
    count = np.count_nonzero(both)
    if count == (len(both) if mask is True else np.count_nonzero(mask)):
        return mask
    return both if count else False


def trips(mask: Mask, signed: Any, *bounds: Value) -> Iterator[tuple[Value, Mask]]:
    """The index and the active threads of each trip of a loop."""
    start, stop, step = (
        agreed if not (agreed := settle(active(bound, mask))).ndim else bound for bound in map(signed, bounds)
    )
    if not (start.ndim or stop.ndim or step.ndim) and step > 0:
        for index in np.arange(int(start), int(stop), int(step)).astype(bounds[0].dtype):
            yield index, mask
        return
    while (mask := narrow(mask, start < stop)) is not False:
        if narrow(mask, step <= 0) is not False:
            raise EmulationError("a loop's step is not positive")
        yield start.astype(bounds[0].dtype), mask
        start = start + step

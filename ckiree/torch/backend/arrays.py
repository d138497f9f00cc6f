"""A graph's tensors, as far as we could compute them: maps, sums and convolutions of each other's elements."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ckiree.dialects.dtypes import F32, DType
from ckiree.lowering.spec.expressions import Poly
from ckiree.ops.conv.problem import Conv

Shape = tuple[int, ...]
Indices = tuple[Poly, ...]  # In terms of a reader's axes d0, d1... An axis of size 1 always has the index 0.

ZERO = Poly()
SMALL = 1 << 19  # Elements. Work on so few takes about as long as its launch, however they are read.


@functools.cache
def axis(number: int) -> Poly:
    return Poly.of(f"d{number}")


def own_indices(shape: Shape) -> Indices:
    return tuple(ZERO if size == 1 else axis(number) for number, size in enumerate(shape))


@functools.lru_cache(maxsize=4096)
def composed(indices: Indices, at: Indices) -> Indices:
    """With `at` in place of the axes."""
    places = {f"d{number}": index for number, index in enumerate(at)}
    return tuple(index.rewrite(places) for index in indices)


def working_type(dtype: DType) -> DType:
    """As in Inductor, 16-bit values are computed in 32 bits, and rounded only when they are stored."""
    return F32 if dtype.is_float and dtype.bits < 32 else dtype


class View(NamedTuple):
    """An array's elements, arranged as a tensor of this `shape`."""

    array: Array
    indices: Indices
    shape: Shape

    def at(self, indices: Indices, shape: Shape) -> View:
        return View(self.array, composed(self.indices, indices), shape)

    def broadcast(self, shape: Shape) -> View:
        last = own_indices(shape)[len(shape) - len(self.shape) :]
        return self.at(tuple(ZERO if size == 1 else index for size, index in zip(self.shape, last)), shape)

    @property
    def is_plain(self) -> bool:
        """Whether each index is one axis, which is as long as the array's."""
        pairs = zip(self.indices, self.array.shape)
        return all(size == 1 or index.name and self.shape[int(index.name[1:])] == size for index, size in pairs)

    @property
    def is_whole(self) -> bool:
        """Whether it shows each element once, with at most the axes in another order."""
        return self.is_plain and math.prod(self.shape) == self.array.volume

    @property
    def is_image(self) -> bool:
        """Whether each of its axes moves along one of the array's, as with a whole view, a slice or a window."""
        names = [index.names for index in self.indices if index.names]
        return all(len(each) == 1 for each in names) and len({*names}) == len(names) == len(self.moving_axes)

    @property
    def moving_axes(self) -> list[int]:
        return [number for number, size in enumerate(self.shape) if size > 1]

    def axes(self, order: Sequence[int]) -> list[int]:
        """An image's axes that move along these of the array's."""
        return [int(name[1:]) for each in order for name in self.indices[each].names]


@dataclass(eq=False, kw_only=True)
class Array:
    """One that is only an `Array` comes from outside: it is the graph's input, or Inductor computes it."""

    shape: Shape
    dtype: DType
    position: int  # In the graph, of the node that it was made for.
    node: Any = None  # If it is all that a node stands for.
    reads: tuple[View, ...] = ()
    order: tuple[int, ...] = ()  # Its axes in memory, from the outermost, without those of size 1.
    readers: list[Array] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.volume = math.prod(self.shape)
        for operand in self.operands:
            operand.readers.append(self)

    @property
    def operands(self) -> list[Array]:
        return list(dict.fromkeys(read.array for read in self.reads))

    @property
    def bytes(self) -> int:
        return self.volume * self.dtype.bytes

    @property
    def view(self) -> View:
        return View(self, own_indices(self.shape), self.shape)

    @property
    def is_input(self) -> bool:
        return self.node is not None and self.node.op == "placeholder"

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.node or ''} {self.dtype}{list(self.shape)}>"


@dataclass(eq=False, kw_only=True, repr=False)
class Map(Array):
    """`function` takes an element of each read in its working type. Without one, this is a conversion."""

    function: Callable[..., Any] | None = None
    places: Indices = ()  # Integers that it takes after those.
    is_costly: bool = False
    gathers: bool = False  # Whether it reads each element of its operands several times.


@dataclass(eq=False, kw_only=True, repr=False)
class Sum(Array):
    """Of its one read, whose axes index the result as `kept` says."""

    kept: Indices
    has_short_runs: bool = False  # Whether float32 is exact enough for a few elements at a time.


@dataclass(eq=False, kw_only=True, repr=False)
class Convolved(Array):
    """Its reads are the problem's two operands, each whole."""

    problem: Conv
    weights_gradient: Array | None = None  # Of a data gradient's layer, if one kernel might find both.


def is_outside(array: Array) -> bool:
    return type(array) is Array


def is_widening(array: Array) -> bool:
    return isinstance(array, Map) and not array.function and array.dtype.bits > array.operands[0].dtype.bits

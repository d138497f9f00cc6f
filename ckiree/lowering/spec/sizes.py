"""Run-time sizes: the values to plan for, and what holds for all their values."""

import functools
import math

from ckiree.lowering.spec.expressions import Derived, Extent, Node, Poly, node
from ckiree.runtime.formulas import FUNCTIONS

UNKNOWN_SIZE = 1024


@node
class Limit(Node):
    """What a kernel relies on, and each call is checked for: `size` is from `least` to `most`."""

    what: str
    size: Poly
    least: Extent
    most: Extent


def extent(size: Extent) -> Extent:
    """A number, if it is static."""
    return size.static if isinstance(size, Poly) and size.static is not None else size


def typical(size: Extent) -> int:
    """The value to plan for."""
    return size if isinstance(size, int) else _typical(size)


@functools.lru_cache(maxsize=4096)
def _typical(size: Node) -> int:
    match size:
        case Poly():
            return sum(scale * math.prod(map(_typical, factors)) for factors, scale in size.terms)
        case Derived(function="planned"):
            return _typical(size.arguments[1])
        case Derived():
            return FUNCTIONS[size.function](*map(_typical, size.arguments))
    return UNKNOWN_SIZE


@functools.lru_cache(maxsize=1024)
def unplanned(size: Poly) -> Poly:
    """Without its typical values."""
    return size.rewrite({each: each.arguments[0] for each in size.find(Derived) if each.function == "planned"})


def divides(unit: int, size: Extent) -> bool:
    """Whether it is sure to."""
    return (size if isinstance(size, int) else size.multiple()) % unit == 0


def is_below(size: Extent, other: Extent) -> bool:
    """Whether it is sure to be. A quotient that is multiplied again is known to within its remainder."""
    if isinstance(size, int) and isinstance(other, int):
        return size < other
    most = Poly.of(size - other)
    for factors, scale in most.terms:
        match factors:
            case (Derived(function="quotient", arguments=(dividend, divisor)) as quotient,):
                if (unit := divisor.static) and scale % unit == 0:
                    bound = (dividend - (unit - 1) * (scale < 0)) * (scale // unit)
                    return is_below(most - Poly.of(quotient) * scale + bound, 0)
    return most.static is not None and most.static < 0


def is_one(size: Extent) -> bool:
    """Whether it is sure to take no more than one value."""
    return isinstance(size, int) and size <= 1

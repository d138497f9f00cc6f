"""How a walk over named indices moves through memory."""

import math
from collections.abc import Mapping
from typing import Any

from ckiree.dialects.dtypes import I32, I64, DType
from ckiree.lowering.spec.expressions import Digit, Extent, Load, Multiple, Name, Node, Poly
from ckiree.lowering.spec.sizes import extent, is_one, typical

_LARGEST_NARROW = 2**30  # Leaves room for a walk to overshoot in 32 bits.


def count(sizes: Mapping[str, Extent]) -> Any:
    return extent(math.prod(sizes.values()))


def index_type(size: Extent) -> DType:
    """A run-time count is an argument of 32 bits."""
    return I32 if isinstance(size, Poly) or size < _LARGEST_NARROW else I64


def is_wide(elements: Extent) -> bool:
    """Whether an array may need 64-bit offsets."""
    return isinstance(elements, Poly) or index_type(elements) == I64


def row_major(sizes: Mapping[str, int | Poly]) -> Poly:
    offset = Poly()
    for name, size in sizes.items():
        offset = offset * size + Poly.of(name)
    return offset


def step(item: Node, name: str, lanes: int) -> int | None:
    """How an index changes across `lanes` steps of `name` that start at a multiple of `lanes`, if it does so evenly."""
    if name not in item.names:
        return 0
    if isinstance(item, Name):
        return 1
    if (
        isinstance(item, Digit)
        and step(item.index, name, lanes) == 1
        and item.index.multiple({name: lanes}) % lanes == 0
    ):
        if item.unit.multiple() % lanes == 0:
            return 0
        return 1 if item.unit.static == 1 and item.size.multiple() % lanes == 0 else None
    if isinstance(item, Poly):
        total = 0
        for factors, scale in item.terms:
            steps = [step(factor, name, lanes) for factor in factors]
            if None in steps or any(steps) and len(factors) > 1:
                return None
            total += scale * sum(each or 0 for each in steps)
        return total
    return 0 if all(step(child, name, lanes) == 0 for child in item.children) else None


def vector_width(offset: Poly, name: str, extent: int | Poly, most: int) -> int:
    """The most elements, a power of two, that are adjacent and aligned in memory along `name`."""
    lanes = most
    while lanes > 1:
        aligned = offset.multiple({name: lanes}) % lanes == 0 and Poly.of(extent).multiple() % lanes == 0
        if aligned and step(offset, name, lanes) == 1:
            break
        lanes //= 2
    return lanes


def strides_of(offset: Poly, sizes: Mapping[str, Extent]) -> tuple[Any, dict[str, Any]] | None:
    """The first offset, and the stride of each name that takes several values, if all these are sizes."""
    fixed = {name: 0 for name, size in sizes.items() if is_one(size)}
    if not (linear := offset.rewrite(fixed).linear_in([name for name in sizes if name not in fixed])):
        return None
    first, strides = linear
    if not all(each.is_size for each in (first, *strides.values())):
        return None
    return extent(first), {name: extent(stride) for name, stride in strides.items()}


def static_strides(offset: Poly, sizes: Mapping[str, Extent]) -> tuple[int, dict[str, int]] | None:
    linear = strides_of(offset, sizes)
    return linear if linear and all(isinstance(each, int) for each in (linear[0], *linear[1].values())) else None


def sharers(load: Load) -> int:
    """How many neighbours read the same element, as those of a block read its scale."""
    digits = [each for each in load.offset.children if isinstance(each, Digit)]
    wrapped = {each.index for each in digits if each.unit.static == 1}
    return math.prod(each.unit.static or 1 for each in digits if each.index not in wrapped and each.size.static == 0)


def main_load(value: Node, sizes: Mapping[str, Extent]) -> Load | None:
    """The load that reads the most bytes, and so sets the order of a walk."""

    def size_bytes(load: Load) -> float:
        return load.dtype.bytes * math.prod(typical(sizes.get(name, 1)) for name in load.names) / sharers(load)

    indices = {load for poly in value.find(Poly) for load in poly.find(Load)}
    return max((load for load in value.find(Load) if load not in indices), key=size_bytes, default=None)


def distance(load: Load | None, name: str) -> float:
    """The elements between the first two steps of `name`; infinite if it does not move the load."""
    if load is None:
        return math.inf
    return abs(_value_at(load.offset, name) - _value_at(load.offset, "")) or math.inf


def in_memory_order(sizes: Mapping[str, Extent], load: Load | None) -> dict[str, Extent]:
    """The names that take several values, outermost first."""
    moving = [name for name, size in sizes.items() if size != 1]
    return {name: sizes[name] for name in sorted(moving, key=lambda name: -distance(load, name))}


def innermost_run(sizes: Mapping[str, Extent], load: Load | None) -> dict[str, Extent]:
    """The last names of `sizes` that step evenly through memory, as one axis would."""
    run: dict[str, Extent] = {}
    for name in reversed(list(sizes)):
        if run and distance(load, name) != distance(load, next(reversed(run))) * typical(count(run)):
            break
        run = {name: sizes[name], **run}
    return run


def _value_at(item: Node, name: str) -> int:
    """An index when `name` is 1, run-time sizes are typical, and all else that varies is 0."""
    match item:
        case Name() if item.is_size:
            return typical(Poly.of(item))
        case Name():
            return int(item.text == name)
        case Poly():
            return sum(scale * math.prod(_value_at(each, name) for each in factors) for factors, scale in item.terms)
        case Digit():
            unit, size = (typical(each) if each.is_size else 0 for each in (item.unit, item.size))
            quotient = _value_at(item.index, name) // (unit or 1)
            return quotient % size if size else quotient
        case Multiple():
            return _value_at(item.index, name)
    return 0


def smallest_stride(offset: Poly, name: str) -> float:
    """How far apart in memory neighbours along `name` usually are.

    `distance` measures the first step alone, which misleads where backward-data's taps vary with the group.
    """

    def counts_ones(factor: Node) -> bool:
        if isinstance(factor, Digit):
            return factor.unit.static == 1 and factor.index.name == name
        return factor == Name(name)

    strides = (abs(scale) for factors, scale in offset.terms if len(factors) == 1 and counts_ones(factors[0]))
    return min(strides, default=math.inf)


def contiguous_axis(offset: Poly, extents: dict[str, Poly], most: int) -> tuple[str, int]:
    """The name along which `offset` is best accessed, and the widest vector there. The first name wins a tie."""
    widths = {name: vector_width(offset, name, extent, most) for name, extent in extents.items()}
    along = max(extents, key=lambda name: (widths[name], -smallest_stride(offset, name)))
    return along, widths[along]

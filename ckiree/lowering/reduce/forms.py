"""Equivalent forms of a reduction: in memory order, and as two stages with partial results between them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from ckiree.dialects.dtypes import I64, DType
from ckiree.lowering.expressions import Load, Node, Poly, Sum, converted, flatten
from ckiree.lowering.specs import Output, Reduction
from ckiree.lowering.strides import count, distance, in_memory_order, index_type, main_load, row_major

AnyNode = TypeVar("AnyNode", bound=Node)

SPLIT = "reduce_split"  # Names the part of the reduced axes that a block works on.


def source(spec: Reduction) -> Load | None:
    return main_load(spec.element, spec.kept | spec.reduced)


def arranged(spec: Reduction) -> Reduction:
    """The same reduction, with its kept and its reduced names each in the order of memory."""
    load = source(spec)
    units = {name: 0 for name, size in (spec.kept | spec.reduced).items() if size == 1}
    return replace(
        rewritten(spec, units), kept=in_memory_order(spec.kept, load), reduced=in_memory_order(spec.reduced, load)
    )


def rewritten(spec: Reduction, changes: Mapping[str, int | Poly]) -> Reduction:
    return replace(
        spec,
        element=spec.element.rewrite(changes),
        position=spec.position and spec.position.rewrite(changes),
        outputs=tuple(output.rewrite(changes) for output in spec.outputs),
    )


def flattened(spec: Reduction, **axes: Mapping[str, int]) -> Reduction:
    """The reduction over the new names `axes`, each of which counts through some of the old ones."""

    def flat(tree: AnyNode) -> AnyNode:
        return tree.rewrite({old: new for name in axes for old, new in flatten(name, axes[name], tree).items()})

    return replace(
        spec,
        kept={name: count(sizes) for name, sizes in axes.items() if name.startswith("m")},
        reduced={name: count(sizes) for name, sizes in axes.items() if name.startswith("r")},
        element=flat(spec.element),
        position=spec.position and flat(spec.position),
        outputs=tuple(map(flat, spec.outputs)),
    )


def is_kept_innermost(spec: Reduction) -> bool:
    """Whether neighbours in memory belong to different results."""
    kept, reduced = (
        min((distance(source(spec), name) for name in names), default=math.inf) for names in (spec.kept, spec.reduced)
    )
    return bool(spec.kept) and kept <= reduced


def position_type(spec: Reduction) -> DType | None:
    if spec.position is None:
        return None
    if isinstance(spec.position.factor, Load):
        return spec.position.factor.dtype
    last = spec.position.rewrite({name: size - 1 for name, size in (spec.kept | spec.reduced).items()}).static
    return I64 if last is None else index_type(last)


@dataclass(frozen=True)
class Stages:
    """`first` leaves a partial result in scratch memory for each value of SPLIT, and `second` combines them."""

    first: Reduction
    second: Reduction
    scratch: dict[str, Poly]


def in_stages(spec: Reduction, splits: int) -> Stages:
    sizes = {SPLIT: splits, **spec.kept}
    dtypes = {"reduce_values": spec.element.dtype, "reduce_positions": position_type(spec)}
    wide = index_type(count(sizes)) == I64
    places = [Load(name, dtype, row_major(sizes), wide) for name, dtype in dtypes.items() if dtype]
    sums = Sum(0, spec.element.dtype), Sum(1, I64)
    outputs = tuple(Output(place, converted(total, place.dtype)) for place, total in zip(places, sums))
    position = spec.position and Poly.of(places[1])
    return Stages(
        replace(spec, outputs=outputs),
        arranged(replace(spec, reduced={SPLIT: splits}, element=places[0], position=position, tile=None)),
        {place.buffer: Poly.of(count(sizes) * place.dtype.bytes) for place in places},
    )

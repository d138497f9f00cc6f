"""Equivalent forms of a reduction, which suit vector loads or share out its work."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from ckiree.dialects.dtypes import I64, DType
from ckiree.dialects.values import maximum
from ckiree.lowering.spec.epilogues import Epilogue, Store
from ckiree.lowering.spec.expressions import Extent, Load, Multiple, Node, Poly, Sum, converted, flatten
from ckiree.lowering.spec.sizes import divides, extent, typical
from ckiree.lowering.spec.specs import Elements, Reduction
from ckiree.lowering.spec.strides import (
    count,
    distance,
    in_memory_order,
    index_type,
    innermost_run,
    is_wide,
    main_load,
    row_major,
)

AnyNode = TypeVar("AnyNode", bound=Node)

SPLIT = "reduce_split"  # Names the part of the reduced axes that a block works on.
_FOLD, _RUN = "reduce_fold", "reduce_run"


@dataclass(frozen=True)
class Form:
    """Each result combines the elements of `bulk`, and the few of `rest`, which has the same kept names."""

    bulk: Reduction
    position_type: DType | None
    rest: Reduction | None = None

    @staticmethod
    def of(spec: Reduction) -> "Form":
        if spec.position is None:
            return Form(arranged(spec), None)
        last = spec.position.rewrite({name: size - 1 for name, size in spec.reduced.items()})
        return Form(arranged(spec), index_type(extent(last)) if last.is_size else I64)

    @property
    def dtypes(self) -> tuple[DType, ...]:
        """Of a partial result's parts."""
        values = tuple(each.dtype for each in self.bulk.elements.values)
        return (*values, self.position_type) if self.position_type else values


@dataclass(frozen=True)
class Stages:
    """`first` leaves partial results in scratch memory for each value of SPLIT, and `second` combines them."""

    first: Form
    second: Form
    scratch: dict[str, Poly]


def source(spec: Reduction) -> Load | None:
    return main_load(spec.elements, spec.kept | spec.reduced)


def is_kept_innermost(spec: Reduction) -> bool:
    """Whether neighbours in memory belong to different results."""
    load = source(spec)
    nearest = min((distance(load, name) for name in spec.reduced), default=math.inf)
    return any(distance(load, name) <= nearest for name in spec.kept)


def arranged(spec: Reduction) -> Reduction:
    """The same reduction, with its kept and its reduced names each in the order of memory."""
    load = source(spec)
    spec = rewritten(spec, {name: 0 for name, size in (spec.kept | spec.reduced).items() if size == 1})
    return replace(spec, kept=in_memory_order(spec.kept, load), reduced=in_memory_order(spec.reduced, load))


def flattened(spec: Reduction, **axes: Mapping[str, Extent]) -> Reduction:
    """The reduction over new names, kept if they start with "m", each of which counts through some old ones."""

    def flat(tree: AnyNode) -> AnyNode:
        return tree.rewrite({old: new for name in axes for old, new in flatten(name, axes[name], tree).items()})

    return replace(
        spec,
        kept={name: count(sizes) for name, sizes in axes.items() if name.startswith("m")},
        reduced={name: count(sizes) for name, sizes in axes.items() if not name.startswith("m")},
        elements=flat(spec.elements),
        position=spec.position and flat(spec.position),
        epilogue=spec.epilogue.mapped(flat),
    )


def merged(spec: Reduction, run: Mapping[str, Extent]) -> Reduction:
    """With one name in place of the last reduced ones."""
    outer = {name: size for name, size in spec.reduced.items() if name not in run}
    spec = rewritten(spec, flatten(_RUN, run, spec.elements, spec.position or Poly()))
    return replace(spec, reduced=outer | {_RUN: count(run)})


def joined(form: Form) -> Form:
    """Run-time sizes hide that the outer names of one run step by whole vectors, so one name takes their place."""
    spec = form.bulk
    run = innermost_run(spec.reduced, source(spec))
    if len(run) < 2 or isinstance(count(run), int) or spec.position or form.rest:
        return form
    return replace(form, bulk=merged(spec, run))


def peeled(form: Form, vector: int) -> Form | None:
    """For rows that start or end between vectors: their aligned middles, and the rest at both ends."""
    spec, load = form.bulk, source(form.bulk)
    run = innermost_run(spec.reduced, load)
    if load is None or not run or form.rest:
        return None
    spec = merged(spec, run)
    outer = {name: size for name, size in spec.reduced.items() if name != _RUN}
    load = source(spec) or load
    index = Poly.of(_RUN)
    start = load.offset - index
    longest_head = vector - math.gcd(start.multiple(), vector)
    middle = maximum(count(run) - longest_head, 0) // vector * vector
    if _RUN in start.names or not typical(middle) or not longest_head and divides(vector, count(run)):
        return None

    head = start * -1 % vector if longest_head else Poly()
    aligned = replace(load, offset=Poly.of(Multiple(start + head, vector)) + index) if longest_head else load
    bulk = rewritten(spec, {load: aligned, _RUN: index + head})
    rest = rewritten(spec, {_RUN: (index + head + middle) % count(run) if longest_head else index + middle})
    return Form(
        replace(bulk, reduced=outer | {_RUN: middle}),
        form.position_type,
        replace(rest, reduced=outer | {_RUN: count(run) - middle}),
    )


def folded(form: Form, fold: int) -> Form:
    """Keeps `fold` adjacent steps of the innermost reduced name apart, so that odd runs join into whole vectors.

    A second stage must combine them, and take in the steps that are left over.
    """
    if fold == 1:
        return form
    spec = form.bulk
    name, size = next(reversed(spec.reduced.items()))
    bulk = rewritten(spec, {name: Poly.of(name) * fold + Poly.of(_FOLD)})
    bulk = replace(bulk, kept=spec.kept | {_FOLD: fold}, reduced=spec.reduced | {name: size // fold})
    return replace(form, bulk=arranged(bulk))


def in_stages(form: Form, splits: Extent, fold: int = 1) -> Stages:
    spec, first = form.bulk, folded(form, fold)
    sizes = {SPLIT: splits, **first.bulk.kept}
    wide = is_wide(count(sizes))
    places = [Load(f"reduce_part{n}", dtype, row_major(sizes), wide) for n, dtype in enumerate(form.dtypes)]
    values, positions = places[: len(spec.combiners)], places[len(spec.combiners) :]
    stores = Epilogue.storing(*values).stores + tuple(
        Store(each, converted(Sum(1, I64), each.dtype)) for each in positions
    )
    position = spec.position and Poly.of(places[1])
    second = replace(
        spec, reduced={SPLIT: splits, _FOLD: fold}, elements=Elements(tuple(values)), position=position, tile=None
    )
    return Stages(
        replace(first, bulk=replace(first.bulk, epilogue=Epilogue(stores))),
        Form(arranged(second), form.position_type, _left_over(spec, fold)),
        {place.buffer: Poly.of(count(sizes) * place.dtype.bytes) for place in places},
    )


def _left_over(spec: Reduction, fold: int) -> Reduction | None:
    name, size = next(reversed(spec.reduced.items()), ("", 0))
    if divides(fold, size):
        return None
    rest = rewritten(spec, {name: Poly.of(name) + (size - size % fold)})
    return replace(rest, reduced=spec.reduced | {name: size % fold})


def rewritten(spec: Reduction, changes: Mapping[Any, Any]) -> Reduction:
    return replace(
        spec,
        elements=spec.elements.rewrite(changes),
        position=spec.position and spec.position.rewrite(changes),
        epilogue=spec.epilogue.rewrite(changes),
    )

"""Moves a reduction of a contraction's result into its epilogue, so that the result is not read again."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from ckiree.dialects.dtypes import F32, F64
from ckiree.lowering.spec.epilogues import LINE, Epilogue, Store, Total
from ckiree.lowering.spec.expressions import Apply, Expr, Load, Poly, Sum, adder, converted
from ckiree.lowering.spec.specs import Convolution, Elements, Gemm, Reduction, Spec, sizes_of
from ckiree.lowering.spec.strides import count, row_major, static_strides

Contraction = TypeVar("Contraction", Gemm, Convolution)
Runs = dict[tuple[int, int], dict[str, int]]  # Names that step through memory as one axis, by its stride and length.

_MOST_TOTALS = 4


def with_totals(spec: Spec, reduction: Reduction) -> Gemm | Convolution | None:
    """None unless the reduction runs over all the rows of one stored result, or over all its columns."""
    if not isinstance(spec, Gemm | Convolution) or (spec.options.split_k or 1) > 1:
        return None
    if sizes_of(spec) or sizes_of(reduction):
        return None
    if reduction.position or reduction.tile or len(spec.epilogue.totals) + len(reduction.combiners) > _MOST_TOTALS:
        return None
    stores = {each.place.buffer: each for each in spec.epilogue.stores}
    loads = [load for load in reduction.elements.find(Load) if load.buffer in stores]
    if len(loads) != 1:
        return None
    for over_rows, kept, folded in _cuts(spec):
        if elements := _in_place_of(loads[0], reduction, stores[loads[0].buffer], kept, folded):
            return _joined(spec, reduction, over_rows, *elements)
    return None


def with_bias_gradient(both: Convolution, reduction: Reduction) -> Convolution | None:
    """For a layer's two gradients. None unless the reduction is the plain sum of their y over its pixels."""
    if not isinstance(y := both.inputs["y"], Load) or both.bias_gradient:
        return None
    storing_y = replace(Epilogue.storing(y), totals=both.epilogue.totals)
    if not (joined := with_totals(replace(both, direction="y", epilogue=storing_y), reduction)):
        return None
    total, *others = joined.epilogue.totals[len(storing_y.totals) :]
    if others or (total.value, total.combiner) != (converted(Sum(0, y.dtype), both.sum_type), adder(both.sum_type)):
        return None
    return replace(both, bias_gradient=total, finishes=joined.finishes)


def _cuts(spec: Gemm | Convolution) -> list[tuple[bool, dict[str, int], dict[str, int]]]:
    """Whether the rows are combined, the result's names that stay, and those that go."""
    if isinstance(spec, Convolution):
        *pixels, group, channel = spec.sizes(spec.direction).items()
        return [(True, dict([group, channel]), dict(pixels))] if spec.direction != "w" else []
    groups, m, n = (size.static or 0 for size in (spec.groups, spec.m, spec.n))
    if spec.parts > 1 or spec.ragged:
        return []
    return [(True, {"g": groups, "n": n}, {"m": m}), (False, {"g": groups, "m": m}, {"n": n})]


def _runs(load: Load, *groups: Mapping[str, Any]) -> list[Runs] | None:
    """For each group of names, from the outermost in memory."""
    sizes = {name: size for group in groups for name, size in group.items()}
    if not count(sizes) or not (linear := static_strides(load.offset, sizes)) or linear[0]:
        return None
    found = []
    for group in groups:
        runs: Runs = {}
        for name in sorted((name for name in group if group[name] > 1), key=linear[1].__getitem__):
            stride, inner = linear[1][name], {}
            if runs and (last := next(reversed(runs)))[0] * last[1] == stride:
                stride, inner = last[0], runs.pop(last)
            runs[stride, count(inner) * group[name]] = {name: group[name], **inner}
        found.append(dict(reversed(runs.items())))
    return found


def _in_place_of(
    load: Load, reduction: Reduction, store: Store, kept: dict[str, int], folded: dict[str, int]
) -> tuple[Elements, Poly, Poly] | None:
    """The elements in the contraction's names, and a result's number in those names and in the reduction's."""
    theirs, ours = _runs(load, reduction.kept, reduction.reduced), _runs(store.place, kept, folded)
    if not theirs or not ours or list(map(list, theirs)) != list(map(list, ours)):
        return None
    ones = {name: 0 for name, size in (reduction.kept | reduction.reduced).items() if size == 1}
    stand_in = replace(load, offset=Poly())
    elements, places = reduction.elements.rewrite({load: stand_in, **ones}), {}
    for key, names in (theirs[0] | theirs[1]).items():
        elements = elements.flattened(f"run{key}", names)
        places[f"run{key}"] = row_major((ours[0] | ours[1])[key])
    number, their_number = (
        row_major({n: size for run in each[0].values() for n, size in run.items()}) for each in (ours, theirs)
    )
    return elements.rewrite({stand_in: store.value, **places}), number, their_number


def _joined(
    spec: Gemm | Convolution,
    reduction: Reduction,
    over_rows: bool,
    elements: Elements,
    number: Poly,
    their_number: Poly,
) -> Gemm | Convolution:
    line, totals, parts = Poly.of(LINE) * count(reduction.kept), list(spec.epilogue.totals), []
    for value, combiner in zip(elements.values, reduction.combiners):
        place = Load(f"total{len(totals)}", value.dtype, line + number, wide=True)
        total = Total(place, value, combiner, over_rows, reduction.has_short_runs)
        same = next((each for each in totals[len(spec.epilogue.totals) :] if replace(each, place=place) == total), None)
        totals += [] if same else [total]
        parts.append(replace((same or total).place, offset=line + their_number))
    finish = replace(reduction, reduced={LINE: 0}, elements=Elements(tuple(parts)))
    return replace(spec, epilogue=replace(spec.epilogue, totals=tuple(totals)), finishes=(*spec.finishes, finish))


def in_short_runs(spec: Contraction) -> Contraction:
    """For schedules that total a tile at a time: in f32, where that is allowed. Tiles are still added up in f64."""
    narrowed = {each.place.buffer for each in spec.epilogue.totals if each.has_short_runs and each.value.dtype == F64}
    if not narrowed:
        return spec
    totals = tuple(
        replace(each, place=replace(each.place, dtype=F32), value=_in_f32(each.value))
        if each.place.buffer in narrowed
        else each
        for each in spec.epilogue.totals
    )
    loads = [load for each in spec.finishes for load in each.elements.find(Load) if load.buffer in narrowed]
    widened = {load: converted(replace(load, dtype=F32), F64) for load in loads}
    finishes = tuple(replace(each, elements=each.elements.rewrite(widened)) for each in spec.finishes)
    return replace(spec, epilogue=replace(spec.epilogue, totals=totals), finishes=finishes)


def _in_f32(value: Expr) -> Expr:
    match value:
        case Apply(op="convert", arguments=(source,)) if value.dtype == F64:
            return _in_f32(source)
        case Apply(op="arith.mulf") if value.dtype == F64:
            return Apply(value.op, F32, tuple(map(_in_f32, value.arguments)))
    return converted(value, F32)

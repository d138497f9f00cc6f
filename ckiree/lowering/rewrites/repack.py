"""The same convolution on copies of its operands that suit the fast schedules: channels last, in whole vectors."""

import math
from collections.abc import Iterator
from dataclasses import replace

from ckiree.dialects.dtypes import I64, DType, common_type
from ckiree.dialects.memory import VECTOR_BYTES
from ckiree.dialects.values import ceil_div, maximum, round_up
from ckiree.lowering.rewrites.detour import Detour, copy_of, dense
from ckiree.lowering.spec.axes import Axis
from ckiree.lowering.spec.epilogues import Epilogue, Store
from ckiree.lowering.spec.expressions import (
    Apply,
    Const,
    Expr,
    Extent,
    Load,
    Operand,
    Poly,
    Sum,
    added,
    all_of,
    both,
    digits,
    in_range,
)
from ckiree.lowering.spec.sizes import is_one, typical
from ckiree.lowering.spec.specs import Convolution, Elementwise
from ckiree.lowering.spec.terms import with_terms

_SMALL_WEIGHTS = 1 << 15  # Elements. Gathering so few inside a kernel is faster than another launch.
_MOST_FOLDED_CHANNELS = 64


Repacked = Detour[Convolution]


def repackings(conv: Convolution) -> Iterator[Repacked]:
    """Each differs from `conv` in its layout, its types, its padded channels or its folded strides."""
    first, second = (value.dtype for value in conv.inputs.values())
    dtype = common_type(first, second, conv.sum_type)
    vector = VECTOR_BYTES // dtype.bytes
    padded = {name: round_up(getattr(conv, name), vector) for name in {"y": "c", "x": "k", "w": "kc"}[conv.direction]}
    shapes = (
        [conv]
        if all(getattr(conv, name) == size for name, size in padded.items())
        else [conv, replace(conv, k=padded.get("k", conv.k), c=padded.get("c", conv.c))]
    )
    found = [_with_channels(conv, shape, dtype) for shape in shapes]
    if found[0].after:  # A GEMM can also write its results where they belong.
        found.append(_with_own_results(conv, found[0]))
    if folded := _folded_channels(conv, vector):
        found.insert(0, _with_folded_strides(conv, replace(shapes[-1], c=folded), dtype))
    yield from (each for each in found if (each.before or each.after) and not (each.after and conv.epilogue.totals))


def _with_own_results(conv: Convolution, detour: Repacked) -> Repacked:
    scratch = {name: size for name, size in detour.scratch.items() if name != detour.main.epilogue.place.buffer}
    return replace(detour, main=replace(detour.main, epilogue=conv.epilogue), after=(), scratch=scratch)


def is_channels_last(value: Expr, sizes: dict[str, Extent]) -> bool:
    innermost = next((name for name in reversed(sizes) if not is_one(sizes[name])), None)
    return isinstance(value, Load) and (innermost is None or value.offset.stride(innermost).static == 1)


def has_channels_last(conv: Convolution) -> bool:
    """Whether every load of the operands that are images runs along their channels."""
    images = {name: value for name, value in conv.inputs.items() if name != "w"}
    return all(
        is_channels_last(load, conv.sizes(name)) for name, value in images.items() for load in value.find(Load)[-1:]
    )


def _within(old: dict[str, Extent], new: dict[str, Extent]) -> Expr | None:
    return all_of([in_range(Poly.of(name), old[name]) for name in old if old[name] != new[name]])


def _masked(operand: Operand) -> Expr:
    """The operand as one expression, which reads the start of each buffer where the guard fails."""
    if not (guard := operand.guard):
        return operand.value
    safe = {
        load: replace(load, offset=Poly.of(Apply("arith.select", I64, (guard, load.offset, Poly()))))
        for load in operand.value.find(Load)
    }
    return Apply(
        "arith.select", operand.value.dtype, (guard, operand.value.rewrite(safe), Const(0, operand.value.dtype))
    )


def _with_channels(conv: Convolution, shape: Convolution, dtype: DType) -> Repacked:
    if terms := conv.epilogue.terms:
        terms = terms.given(_within(conv.sizes(conv.direction), shape.sizes(conv.direction)))
        conv = replace(conv, epilogue=replace(conv.epilogue, terms=terms))
    sources = {
        name: Operand(value, _within(conv.sizes(name), shape.sizes(name))) for name, value in conv.inputs.items()
    }
    return _assemble(conv, shape, {name: (each, shape.sizes(name)) for name, each in sources.items()}, {}, dtype)


def _folded_channels(conv: Convolution, vector: int) -> int | None:
    """The channels of a stem, padded, if its strides can become channels too."""
    phases = math.prod(axis.stride for axis in conv.axes)
    channels = round_up(conv.c, vector // math.gcd(vector, phases))
    plain = conv.groups == 1 and all(axis.dilation == 1 for axis in conv.axes)
    # The gradient's extra copy repays only filters that span several strides. Nor may a zero weight reach a place
    # where no gradient arrives, which must be an exact zero.
    spans = [axis.filter / axis.stride for axis in conv.axes]
    plain &= conv.direction != "x" or min(spans) >= 1 and math.prod(spans) > 4
    return channels if plain and conv.c < vector and 1 < phases <= _MOST_FOLDED_CHANNELS // channels else None


def _with_folded_strides(conv: Convolution, padded: Convolution, dtype: DType) -> Repacked:
    """Space to depth: each block of stride x stride pixels becomes one pixel, and the stride becomes 1."""
    lanes = {f"p{n}": axis.stride for n, axis in enumerate(conv.axes)} | {"c": padded.c}
    taps = [ceil_div(axis.filter, axis.stride) for axis in conv.axes]
    # The data gradient also needs a place for the inputs that no window reaches.
    inputs = [axis.output + f - 1 for axis, f in zip(conv.axes, taps)]
    if conv.direction == "x":
        inputs = [
            maximum(size, ceil_div(each.input + each.padding, each.stride)) for each, size in zip(conv.axes, inputs)
        ]
    axes = tuple(Axis(input=size, output=axis.output, filter=f) for axis, f, size in zip(conv.axes, taps, inputs))
    shape = replace(padded, axes=axes, c=math.prod(lanes.values()))

    def unfolded(tensor: str) -> tuple[dict[str, Poly], Expr | None]:
        """The old places of "x" or "w" in terms of the new ones and the lanes, and whether they exist."""
        old, letter = conv.sizes(tensor), "i" if tensor == "x" else "f"
        places = {
            f"{letter}{n}": Poly.of(f"{letter}{n}") * axis.stride + Poly.of(f"p{n}") - axis.padding * (tensor == "x")
            for n, axis in enumerate(conv.axes)
        }
        exists = all_of([in_range(Poly.of("c"), conv.c), *(in_range(at, old[name]) for name, at in places.items())])
        return places, both(exists, _within({"k": conv.k}, {"k": shape.k}) if tensor == "w" else None)

    sources = {}
    if "x" in conv.inputs:
        places, exists = unfolded("x")
        sizes = {name: size for name, size in shape.sizes("x").items() if name != "c"} | lanes
        sources["x"] = Operand(conv.inputs["x"].rewrite(places), exists), sizes
    if "w" in conv.inputs:
        places, exists = unfolded("w")
        sources["w"] = Operand(conv.inputs["w"].rewrite(places), exists).rewrite(digits("c", lanes)), shape.sizes("w")
    if terms := conv.epilogue.terms:
        if conv.direction != "y":
            places, exists = unfolded(conv.direction)
            terms = replace(
                terms.rewrite(places).given(exists).rewrite(digits("c", lanes)), group=Poly.of("c") // padded.c
            )
        conv = replace(conv, epilogue=replace(conv.epilogue, terms=replace(terms, has_gaps=True)))
    if "y" in conv.inputs:
        sources["y"] = Operand(conv.inputs["y"], _within(conv.sizes("y"), shape.sizes("y"))), shape.sizes("y")
    folded, lane = {}, Poly()
    for n, axis in enumerate(conv.axes):
        name, shift = (f"i{n}", axis.padding) if conv.direction == "x" else (f"f{n}", 0)
        place = digits(Poly.of(name) + shift, {"block": 2, "phase": axis.stride})  # The outer digit does not wrap.
        folded[name], lane = place["block"], lane * axis.stride + place["phase"]
    return _assemble(conv, shape, sources, folded | {"c": lane * padded.c + Poly.of("c")}, dtype)


def _assemble(
    conv: Convolution,
    shape: Convolution,
    sources: dict[str, tuple[Operand, dict[str, Extent]]],
    result_at: dict,
    dtype: DType,
) -> Repacked:
    """`result_at` gives the new result's indices in terms of the old one's, where they differ."""
    before, inputs = [], {}
    for name, (source, sizes) in sources.items():
        in_place = not source.guard and source.value.dtype == dtype and is_channels_last(source.value, sizes)
        if in_place or name == "w" and math.prod(sizes.values()) <= _SMALL_WEIGHTS:
            inputs[name] = _masked(source)
        else:
            most = shape.most_elements(name)
            inputs[name] = dense(f"repacked_{name}", dtype, shape.sizes(name), most)
            before.append(copy_of(source, sizes, dense(f"repacked_{name}", dtype, sizes, most), most))
    scratch = {each.store.place.buffer: each.elements * dtype.bytes for each in before}
    epilogue, after = _copied_results(conv, shape, result_at)
    if after:
        scratch[epilogue.place.buffer] = Poly.of(shape.elements(conv.direction) * epilogue.stored_bytes)
    return Detour(
        before=tuple(before), main=replace(shape, inputs=inputs, epilogue=epilogue), after=after, scratch=scratch
    )


def _copied_results(conv: Convolution, shape: Convolution, result_at: dict) -> tuple[Epilogue, tuple[Elementwise, ...]]:
    """The new convolution's epilogue, and the copies that take its results to their places, if they need any."""
    (first, *others), sizes, total = conv.epilogue.stores, conv.sizes(conv.direction), Sum(0, conv.sum_type)
    has_surplus, is_large = shape.sizes(conv.direction) != sizes, conv.elements("w") > _SMALL_WEIGHTS
    if not has_surplus and (is_channels_last(first.place, sizes) or conv.direction == "w" and not is_large):
        return conv.epilogue, ()
    # The stores' indices are those of the copy, which drops the surplus.
    finishes_later = others or has_surplus and first.value.names
    dtype, most = total.dtype if finishes_later else first.place.dtype, shape.most_elements(conv.direction)
    results = dense("repacked_result", dtype, shape.sizes(conv.direction), most)
    stored, copies = results.rewrite(result_at), []
    for each in [*others, first]:  # The first may overwrite what the others read.
        in_memory = dict(sorted(sizes.items(), key=lambda axis: -typical(each.place.offset.stride(axis[0]))))
        value = each.value.rewrite({total: stored}) if finishes_later else stored
        copies.append(copy_of(Operand(value), in_memory, each.place, most))
    return replace(conv.epilogue, stores=(Store(results, total if finishes_later else first.value),)), tuple(copies)


def halves(conv: Convolution) -> tuple[Convolution, Convolution, dict[str, Poly]]:
    """The two halves of the batch, to run one after the other in the same scratch, and what more scratch that needs."""
    count = conv.batch // 2
    shift = {"n": Poly.of("n") + count}
    first = replace(conv, batch=count)
    inputs = {name: value.rewrite(shift) for name, value in conv.inputs.items()}
    second = replace(conv, batch=conv.batch - count, inputs=inputs, epilogue=conv.epilogue.rewrite(shift))
    if conv.direction != "w":
        return first, second, {}
    total, carried = Sum(0, conv.sum_type), dense(f"carried_{typical(conv.batch)}", conv.sum_type, conv.sizes("w"))
    return (
        with_terms(replace(first, epilogue=Epilogue.storing(carried))),
        with_terms(replace(second, epilogue=conv.epilogue.rewrite({total: added(total, carried)}))),
        {carried.buffer: Poly.of(conv.elements("w") * conv.sum_type.bytes)},
    )

"""The same convolution on copies of its operands that suit the fast schedules: channels last, in whole vectors."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ckiree.dialects.dtypes import I64, DType
from ckiree.dialects.memory import VECTOR_BYTES
from ckiree.dialects.values import ceil_div, round_up
from ckiree.lowering.kernel.engines import common_type
from ckiree.lowering.schedules.copy import plan_copy
from ckiree.lowering.schedules.plan import NOTHING, Plan
from ckiree.lowering.spec.expressions import (
    Apply,
    Const,
    Expr,
    Load,
    Poly,
    Sum,
    all_of,
    both,
    converted,
    digits,
    in_range,
)
from ckiree.lowering.spec.specs import Axis, Convolution, Operand, Output
from ckiree.lowering.spec.strides import row_major
from ckiree.lowering.targets import Target

_SMALL_WEIGHTS = 1 << 15  # Elements. Gathering so few inside a kernel is faster than another launch.
_MOST_FOLDED_CHANNELS = 64


@dataclass(frozen=True)
class Repacked:
    before: Plan
    conv: Convolution
    after: Plan

    def least_microseconds(self, target: Target) -> float:
        """No schedule can run `conv` in less, even with some of its images in L2."""
        pixels = sum(self.conv.elements(name) * value.dtype.bytes for name, value in self.conv.inputs.items())
        return 2 + 0.8 * pixels / (target.memory_gb_per_s * 1e3)


def repackings(conv: Convolution, target: Target) -> Iterator[Repacked]:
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
    found = [_with_channels(conv, shape, dtype, target) for shape in shapes]
    if folded := _folded_channels(conv, vector):
        found.insert(0, _with_folded_strides(conv, replace(shapes[-1], c=folded), dtype, target))
    yield from (each for each in found if each.before.dispatches or each.after.dispatches)


def _dense(name: str, dtype: DType, sizes: dict[str, int]) -> Load:
    return Load(name, dtype, row_major(sizes), wide=math.prod(sizes.values()) >= 2**30)


def _scratch(buffer: Load, elements: int) -> Plan:
    return replace(NOTHING, scratch={buffer.buffer: Poly.of(elements * buffer.dtype.bytes)})


def _is_channels_last(value: Expr, sizes: dict[str, int]) -> bool:
    innermost = next((name for name in reversed(sizes) if sizes[name] > 1), None)
    return isinstance(value, Load) and (innermost is None or value.offset.stride(innermost).static == 1)


def has_channels_last(conv: Convolution) -> bool:
    """Whether every load of the operands that are images runs along their channels."""
    images = {name: value for name, value in conv.inputs.items() if name != "w"}
    return all(
        _is_channels_last(load, conv.sizes(name)) for name, value in images.items() for load in value.find(Load)[-1:]
    )


def _within(old: dict[str, int], new: dict[str, int]) -> Expr | None:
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


def _with_channels(conv: Convolution, shape: Convolution, dtype: DType, target: Target) -> Repacked:
    sources = {
        name: Operand(value, _within(conv.sizes(name), shape.sizes(name))) for name, value in conv.inputs.items()
    }
    return _assemble(
        conv, shape, {name: (each, shape.sizes(name)) for name, each in sources.items()}, {}, dtype, target
    )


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


def _with_folded_strides(conv: Convolution, padded: Convolution, dtype: DType, target: Target) -> Repacked:
    """Space to depth: each block of stride x stride pixels becomes one pixel, and the stride becomes 1."""
    lanes = {f"p{n}": axis.stride for n, axis in enumerate(conv.axes)} | {"c": padded.c}
    taps = [ceil_div(axis.filter, axis.stride) for axis in conv.axes]
    # The data gradient also needs a place for the inputs that no window reaches.
    whole = [ceil_div(axis.input + axis.padding, axis.stride) * (conv.direction == "x") for axis in conv.axes]
    axes = tuple(
        Axis(input=max(axis.output + f - 1, size), output=axis.output, filter=f)
        for axis, f, size in zip(conv.axes, taps, whole)
    )
    shape = replace(padded, axes=axes, c=math.prod(lanes.values()))

    def unfolded(tensor: str, letter: str) -> tuple[Operand, dict[str, int]]:
        old = conv.sizes(tensor)
        places = {
            f"{letter}{n}": Poly.of(f"{letter}{n}") * axis.stride + Poly.of(f"p{n}") - axis.padding * (tensor == "x")
            for n, axis in enumerate(conv.axes)
        }
        guard = all_of(
            [in_range(Poly.of("c"), conv.c), *(in_range(place, old[name]) for name, place in places.items())]
        )
        sizes = {name: size for name, size in shape.sizes(tensor).items() if name != "c"} | lanes
        return Operand(conv.inputs[tensor].rewrite(places), guard), sizes

    sources = {"x": unfolded("x", "i")} if "x" in conv.inputs else {}
    if "w" in conv.inputs:
        weights, sizes = unfolded("w", "f")
        guard = both(weights.guard, _within({"k": conv.k}, {"k": shape.k}))
        sources["w"] = Operand(weights.value, guard).rewrite(digits("c", lanes)), shape.sizes("w")
    if "y" in conv.inputs:
        sources["y"] = Operand(conv.inputs["y"], _within(conv.sizes("y"), shape.sizes("y"))), shape.sizes("y")
    folded, lane = {}, Poly()
    for n, axis in enumerate(conv.axes):
        name, shift = (f"i{n}", axis.padding) if conv.direction == "x" else (f"f{n}", 0)
        place = digits(Poly.of(name) + shift, {"block": 2, "phase": axis.stride})  # The outer digit does not wrap.
        folded[name], lane = place["block"], lane * axis.stride + place["phase"]
    return _assemble(conv, shape, sources, folded | {"c": lane * padded.c + Poly.of("c")}, dtype, target)


def _assemble(
    conv: Convolution,
    shape: Convolution,
    sources: dict[str, tuple[Operand, dict[str, int]]],
    result_at: dict,
    dtype: DType,
    target: Target,
) -> Repacked:
    """`result_at` gives the new result's indices in terms of the old one's, where they differ."""
    before, inputs = NOTHING, {}
    for name, (source, sizes) in sources.items():
        in_place = not source.guard and source.value.dtype == dtype and _is_channels_last(source.value, sizes)
        if in_place or name == "w" and math.prod(sizes.values()) <= _SMALL_WEIGHTS:
            inputs[name] = _masked(source)
            continue
        inputs[name] = _dense(f"repacked_{name}", dtype, shape.sizes(name))
        place = _dense(f"repacked_{name}", dtype, sizes)
        copy = plan_copy("repack", sizes, replace(source, value=converted(source.value, dtype)), place, target)
        before = before.then(_scratch(place, shape.elements(name))).then(copy)

    output, after, sizes = conv.output, NOTHING, conv.sizes(conv.direction)
    in_memory = dict(sorted(sizes.items(), key=lambda axis: -(output.place.offset.stride(axis[0]).static or 0)))
    has_surplus, is_large = shape.sizes(conv.direction) != sizes, conv.elements("w") > _SMALL_WEIGHTS
    if has_surplus and output.value.names:  # The epilogue's indices are those of the copy, which drops the surplus.
        results = _dense("repacked_result", conv.sum_type, shape.sizes(conv.direction))
        finished = output.value.rewrite({Sum(0, conv.sum_type): results.rewrite(result_at)})
        output = Output(results, Sum(0, conv.sum_type))
    elif has_surplus or not _is_channels_last(output.place, sizes) and (conv.direction != "w" or is_large):
        results = _dense("repacked_result", output.place.dtype, shape.sizes(conv.direction))
        finished, output = results.rewrite(result_at), Output(results, output.value)
    if output is not conv.output:
        copy = plan_copy("repack", in_memory, Operand(finished), conv.output.place, target)
        after = _scratch(results, shape.elements(conv.direction)).then(copy)
    return Repacked(before, replace(shape, inputs=inputs, output=output), after)


def halves(conv: Convolution) -> tuple[Convolution, Convolution, Plan]:
    """The two halves of the batch, to run one after the other in the same scratch, and what more scratch that needs."""
    count = conv.batch // 2
    shift = {"n": Poly.of("n") + count}
    first = replace(conv, batch=count)
    inputs = {name: value.rewrite(shift) for name, value in conv.inputs.items()}
    second = replace(conv, batch=conv.batch - count, inputs=inputs, output=conv.output.rewrite(shift))
    if conv.direction != "w":
        return first, second, NOTHING
    total = Sum(0, conv.sum_type)
    carried = _dense(f"carried_{conv.batch}", conv.sum_type, conv.sizes("w"))
    added = Apply("arith.addf" if total.dtype.is_float else "arith.addi", total.dtype, (total, carried))
    return (
        replace(first, output=Output(carried, total)),
        replace(second, output=conv.output.rewrite({total: added})),
        _scratch(carried, conv.elements("w")),
    )

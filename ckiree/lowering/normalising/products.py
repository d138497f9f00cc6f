"""Rewrites sums of products as contractions of two operands, without products of zeros."""

import functools
from collections.abc import Sequence
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg, tensor

from ckiree.dialects import tensors
from ckiree.dialects.dtypes import I32, I64
from ckiree.dialects.tensors import DYNAMIC, Tensor, index
from ckiree.lowering.normalising.building import (
    Indexed,
    body_of,
    cone,
    generic,
    loops_read,
    made_by,
    replace_op,
    replayed,
    sizes_of,
    yields_of,
)
from ckiree.lowering.normalising.reductions import operands_of
from ckiree.lowering.reading.conv import read_conv
from ckiree.lowering.reading.operations import (
    Unsupported,
    dtype_of,
    is_structured,
    is_zero,
    only_moves,
    producer,
    reassociation,
    reduces,
    users_of,
)
from ckiree.lowering.reading.product import Product
from ckiree.lowering.reading.tracer import Buffers, Tracer
from ckiree.lowering.spec.expressions import Poly

_MULTIPLIERS = {"arith.addf": "arith.mulf", "arith.addi": "arith.muli"}


def separate_factors(op: Any) -> bool:
    """Zero points and scales are applied to the two largest operands, by elementwise ops that then fuse."""
    if len(op.results) != 1 or len(op.operands) < 4 or not reduces(op):
        return False
    (inputs, outputs), (*elements, so_far) = operands_of(op), body_of(op).arguments
    total = made_by(yields_of(op)[0], *_MULTIPLIERS)
    if not total or so_far not in total.operands:
        return False
    multiplier = _MULTIPLIERS[total.name]
    anchors = sorted(sorted(range(len(inputs)), key=lambda number: -len(inputs[number][1]))[:2])
    sides: list[list[ir.Value]] = [[], []]
    for factor in _factors(total.operands[total.operands[0] == so_far], multiplier):
        ops, values = cone(body_of(op), [factor])
        used = [number for number, element in enumerate(elements) if element in values]
        indices = {each for number in used for each in inputs[number][1]}
        fitting = [side for side, anchor in enumerate(anchors) if indices <= {*inputs[anchor][1]}]
        if so_far in values or loops_read(ops) or not fitting:
            return False
        sides[next((side for side in fitting if anchors[side] in used), fitting[0])].append(factor)
    if not all(sides):
        return False

    def operand(anchor: int, factors: list[ir.Value]) -> Indexed:
        (value, indices), values = inputs[anchor], cone(body_of(op), factors)[1]
        axes = {each: Poly.of(f"d{axis}") for axis, each in enumerate(indices)}
        used = [number for number, element in enumerate(elements) if element in values]

        def body(new: list[ir.Value], loop: Any) -> list[ir.Value]:
            copies = replayed(op, factors, {elements[number]: each for number, each in zip(used, new)}, loop)
            return [functools.reduce(functools.partial(_applied, multiplier), copies)]

        output = tensor.empty(sizes_of(value), so_far.type), list(axes.values())
        return generic([(inputs[n][0], [axes[each] for each in inputs[n][1]]) for n in used], [output], body)[
            0
        ], indices

    if any(len({*inputs[anchor][1]}) < len(inputs[anchor][1]) or not inputs[anchor][1] for anchor in anchors):
        return False
    adder = total.name
    operands = list(map(operand, anchors, sides))
    replace_op(op, generic(operands, outputs, lambda x, _: [_applied(adder, x[2], _applied(multiplier, *x[:2]))], op))
    return True


def follow_corrections(op: Any) -> bool:
    """The sums that correct a product for its zero points come after it. Before it, they can join its epilogue."""
    users = users_of(op.result, op.block) if op.name in ("linalg.matmul", "linalg.batch_matmul") else []
    if len(users) == 1:
        op.move_before(users[0])
    return False


def narrow_sums(op: Any) -> bool:
    """A 64-bit sum of 32-bit products, of which only the low half is kept, is taken in 32 bits."""
    types = [str(getattr(each.type, "element_type", "")) for each in op.operands]
    if op.name not in ("linalg.matmul", "linalg.batch_matmul") or types != ["i32", "i32", "i64"]:
        return False
    users = [use.owner.operation for use in op.result.uses if use.owner.name != "tensor.dim"]
    if not is_zero(op.operands[2]) or not all(
        is_structured(user) and only_moves(user, ["arith.trunci"]) and dtype_of(user.result).bits <= 32
        for user in users
    ):
        return False
    inputs, ((initial, at),) = operands_of(op)
    zeros = tensors.filled(_numbered(sizes_of(initial)), I32, 0)
    (sums,) = generic(inputs, [(zeros.ir, at)], lambda x, _: [arith.addi(x[2], arith.muli(x[0], x[1]))], op)
    widened = tensors.elementwise(zeros.axes, I64, [Tensor(sums, zeros.axes)], lambda x: tensors.cast(x, I64))
    replace_op(op, [widened.ir])
    return True


def _factors(value: ir.Value, multiplier: str) -> list[ir.Value]:
    op = made_by(value, multiplier)
    return [factor for operand in op.operands for factor in _factors(operand, multiplier)] if op else [value]


def _applied(name: str, *operands: ir.Value) -> ir.Value:
    return ir.Operation.create(name, [operands[0].type], list(operands)).result


def gather_spread_images(op: Any) -> bool:
    """A convolution of an image that was spread out among zeros is backward-data, with the filter flipped."""
    if len(op.operands) != 3 or len(op.results) != 1 or not reduces(op):
        return False
    ((image, at), (weights, taps_at)), ((initial, result_at),) = operands_of(op)
    axes = [axis for axis, each in enumerate(at) if not each.name]
    if not axes or not (spread := _spread(image, axes)):
        return False
    source, places = spread
    source_at, window_at, crops, full, flipped = list(at), list(result_at), {}, sizes_of(initial), []
    for axis, (offset, stride) in zip(axes, places):
        outputs, taps = ([each for each in side if each.name in at[axis].names] for side in (result_at, taps_at))
        dilation = len(taps) == 1 and at[axis].stride(taps[0].name).static
        if len(outputs) != 1 or not dilation or at[axis] != outputs[0] + taps[0] * dilation:
            return False
        position = result_at.index(outputs[0])
        flipped.append(taps_at.index(taps[0]))
        if (reach := (max(weights.type.shape[flipped[-1]], 0) - 1) * dilation) < offset or 0 in source.type.shape:
            return False
        source_at[axis], window_at[position] = outputs[0], outputs[0] * stride + taps[0] * dilation
        crops[str(position)] = (reach - offset, full[position])
        ends = _scaled(sizes_of(source)[axis], stride, reach + 1 - stride), _scaled(full[position], 1, reach - offset)
        is_static = all(isinstance(each, int) for each in ends)
        full[position] = max(ends) if is_static else arith.maxsi(*map(index, ends))

    old, zeros = list(body_of(op).arguments), tensors.filled(_numbered(full), dtype_of(initial), 0)
    (sums,) = generic(
        [(source, source_at), (_flipped(weights, flipped), taps_at)],
        [(zeros.ir, window_at)],
        lambda new, loop: replayed(op, yields_of(op), dict(zip(old, new)), loop),
        op,
    )
    try:  # IREE could not compile this form.
        read_conv(Product.read(Tracer(Buffers(_function_of(op))), producer(sums)))
    except Unsupported:
        producer(sums).erase()
        return False
    result = tensors.part(Tensor(sums, zeros.axes), **crops)
    if not is_zero(initial):
        add = arith.addf if result.dtype.is_float else arith.addi
        result = tensors.elementwise(result.axes, result.dtype, [result, Tensor(initial, result.axes)], add)
    replace_op(op, [result.ir])
    return True


def _scaled(size: Any, factor: int, shift: int) -> Any:
    return size * factor + shift if isinstance(size, int) else arith.addi(arith.muli(size, index(factor)), index(shift))


def _spread(image: ir.Value, axes: list[int]) -> tuple[ir.Value, list[tuple[int, int]]] | None:
    """If the image is another, spread out along these axes: that one, and its offset and stride on each."""
    op = made_by(image, "tensor.insert_slice", "tensor.extract_slice", "tensor.expand_shape")
    if op is None:
        return None
    if op.name == "tensor.expand_shape":
        groups = reassociation(op)
        found = all([axis] in groups for axis in axes) and _spread(op.operands[0], [groups.index([n]) for n in axes])
        if not found:
            return None
        sizes = sizes_of(image)
        for axis in axes:
            sizes[axis] = sizes_of(found[0])[groups.index([axis])]
        return tensors.expand(found[0], [list(map(str, each)) for each in groups], _numbered(sizes)).ir, found[1]
    offsets, strides = (list(op.attributes[f"static_{name}"]) for name in ("offsets", "strides"))
    inner, others = op.operands[0], [axis for axis in range(image.type.rank) if axis not in axes]
    if DYNAMIC in offsets + strides or inner.type.rank != image.type.rank:
        return None
    tracer = Tracer(Buffers(_function_of(op)))
    if any(tracer.shape(inner)[axis] != tracer.shape(image)[axis] for axis in others):
        return None
    if op.name == "tensor.insert_slice":
        is_spread = is_zero(op.operands[1]) and max(strides) > 1
        return (inner, [(offsets[axis], strides[axis]) for axis in axes]) if is_spread else None
    found = max(strides) == 1 and _spread(inner, axes)
    return (found[0], [(at - offsets[axis], step) for axis, (at, step) in zip(axes, found[1])]) if found else None


def _flipped(weights: ir.Value, axes: Sequence[int]) -> ir.Value:
    def element() -> ir.Value:
        at = [linalg.IndexOp(axis).result for axis in range(weights.type.rank)]
        for axis in axes:
            at[axis] = arith.subi(index(weights.type.shape[axis] - 1), at[axis])
        return tensor.extract(weights, at)

    return tensors.elementwise(_numbered(sizes_of(weights)), dtype_of(weights), [], element).ir


def _numbered(sizes: Sequence[Any]) -> dict[str, Any]:
    return {str(axis): size for axis, size in enumerate(sizes)}


def _function_of(op: Any) -> Any:
    return op if op.name == "func.func" else _function_of(op.parent.operation)

"""Tensors with named axes, and the linalg and tensor ops on them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg, tensor

from ckiree.dialects.attributes import to_attribute
from ckiree.dialects.dtypes import BY_MLIR, F32, DType

Size = Any  # An integer, or a value of type index.
DYNAMIC = -(2**63)


@dataclass(frozen=True)
class Tensor:
    ir: ir.Value
    axes: Mapping[str, Size]

    @property
    def dtype(self) -> DType:
        return BY_MLIR[str(self.ir.type.element_type)]


def tensor_type(sizes: Sequence[Size], dtype: DType) -> ir.Type:
    return ir.RankedTensorType.get(_split(sizes)[1], ir.Type.parse(dtype.mlir))


def _split(sizes: Sequence[Size]) -> tuple[list[ir.Value], list[int]]:
    """The run-time values among `sizes`, and the static list with a marker in their places."""
    return [s for s in sizes if isinstance(s, ir.Value)], [s if isinstance(s, int) else DYNAMIC for s in sizes]


def index(number: Size) -> ir.Value:
    return arith.constant(ir.IndexType.get(), number) if isinstance(number, int) else number


def added(size: Size, number: int) -> Size:
    return size + number if isinstance(size, int) else arith.addi(size, index(number)) if number else size


def divided(size: Size, divisor: int) -> Size:
    return size // divisor if isinstance(size, int) else arith.floordivsi(size, index(divisor)) if divisor > 1 else size


def as_index(integer: ir.Value) -> ir.Value:
    return arith.index_cast(ir.IndexType.get(), integer)


def scalar(number: float, dtype: DType) -> ir.Value:
    return arith.constant(ir.Type.parse(dtype.mlir), float(number) if dtype.is_float else int(number))


def named(value: ir.Value, names: Sequence[str]) -> Tensor:
    sizes = [tensor.dim(value, index(axis)) if size == DYNAMIC else size for axis, size in enumerate(value.type.shape)]
    return Tensor(value, dict(zip(names, sizes, strict=True)))


def empty(axes: Mapping[str, Size], dtype: DType) -> Tensor:
    return Tensor(tensor.EmptyOp(list(axes.values()), ir.Type.parse(dtype.mlir)).result, axes)


def filled(axes: Mapping[str, Size], dtype: DType, number: float) -> Tensor:
    return Tensor(linalg.fill(scalar(number, dtype), outs=[empty(axes, dtype).ir]), axes)


def cast(value: ir.Value, dtype: DType) -> ir.Value:
    """A scalar as `dtype`, by one arith op where there is one."""
    source, type_ = BY_MLIR[str(value.type)], ir.Type.parse(dtype.mlir)
    if source.mlir == dtype.mlir:
        return value
    if source.is_float != dtype.is_float:
        return (arith.fptosi if source.is_float else arith.sitofp)(type_, value)
    if source.bits == dtype.bits:
        return cast(cast(value, F32), dtype)
    widen, narrow = (arith.extf, arith.truncf) if dtype.is_float else (arith.extsi, arith.trunci)
    return (widen if dtype.bits > source.bits else narrow)(type_, value)


def generic(
    loops: Sequence[str],
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    body: Callable[..., Sequence[ir.Value]],
    *,
    windows: Mapping[str, Mapping[str, int]] | None = None,
    attributes: Mapping[str, Any] | None = None,
) -> list[Tensor]:
    """Each axis is indexed by the loop of its name, or by the weighted sum of loops that `windows` gives it."""

    def subscript(axis: str) -> ir.AffineExpr:
        terms = [
            ir.AffineDimExpr.get(loops.index(loop)) * n for loop, n in (windows or {}).get(axis, {axis: 1}).items()
        ]
        return sum(terms[1:], terms[0])

    operands = [*inputs, *outputs]
    maps = [ir.AffineMapAttr.get(ir.AffineMap.get(len(loops), 0, list(map(subscript, each.axes)))) for each in operands]
    kinds = [f"#linalg.iterator_type<{'parallel' if loop in outputs[0].axes else 'reduction'}>" for loop in loops]
    op = linalg.GenericOp(
        [each.ir.type for each in outputs],
        [each.ir for each in inputs],
        [each.ir for each in outputs],
        ir.ArrayAttr.get(maps),
        ir.ArrayAttr.get([ir.Attribute.parse(kind) for kind in kinds]),
    )
    block = op.regions[0].blocks.append(*(each.ir.type.element_type for each in operands))
    with ir.InsertionPoint(block):
        linalg.YieldOp(list(body(*block.arguments)))
    for name, data in (attributes or {}).items():
        if data is not None:
            op.attributes[name] = to_attribute(data)
    return [replace(output, ir=result) for output, result in zip(outputs, op.results)]


def elementwise(
    axes: Mapping[str, Size], dtype: DType, inputs: Sequence[Tensor], body: Callable[..., ir.Value]
) -> Tensor:
    """Inputs are matched by the names of their axes, and broadcast along the others."""
    return generic(list(axes), inputs, [empty(axes, dtype)], lambda *elements: [body(*elements[:-1])])[0]


def converted(source: Tensor, dtype: DType) -> Tensor:
    return (
        source if source.dtype == dtype else elementwise(source.axes, dtype, [source], lambda each: cast(each, dtype))
    )


def renamed(source: Tensor, **names: str) -> Tensor:
    return replace(source, axes={names.get(name, name): size for name, size in source.axes.items()})


def element(source: Tensor, **indices: ir.Value) -> ir.Value:
    return tensor.extract(source.ir, [indices[name] for name in source.axes])


def concatenated(parts: Sequence[Tensor], along: str, axes: Mapping[str, Size]) -> Tensor:
    type_ = tensor_type(list(axes.values()), parts[0].dtype)
    return Tensor(tensor.concat(type_, list(axes).index(along), [each.ir for each in parts]), axes)


def unpacked(data: Tensor, dtype: DType) -> Tensor:
    """Bytes as twice as many numbers of 4 bits, along a last axis of static size."""
    last, length = list(data.axes.items())[-1]
    axes, run_time = {**data.axes, last: 2 * length}, _split(list(data.axes.values()))[0]
    segments = {"operandSegmentSizes": ir.DenseI32ArrayAttr.get([1, len(run_time), len(run_time)])}
    type_ = tensor_type(list(axes.values()), dtype)
    return Tensor(ir.Operation.create("flow.tensor.bitcast", [type_], [data.ir, *run_time * 2], segments).result, axes)


def _window(whole: Tensor, ranges: Mapping[str, Any]) -> tuple[list[Any], dict[str, Size]]:
    """A slice op's offsets, sizes and strides, and the slice's axes."""
    given = {name: ranges.get(name, (0, size)) for name, size in whole.axes.items()}
    offsets, sizes, strides = zip(
        *((*each, 1)[:3] if isinstance(each, tuple) else (each, 1, 1) for each in given.values())
    )
    # MLIR refuses any static offset on an empty axis.
    starts = [index(offset) if size == 0 else offset for offset, size in zip(offsets, whole.axes.values())]
    (dynamic_offsets, static_offsets), (dynamic_sizes, static_sizes) = _split(starts), _split(sizes)
    axes = {name: each[1] for name, each in given.items() if isinstance(each, tuple)}
    return [dynamic_offsets, dynamic_sizes, [], static_offsets, static_sizes, list(strides)], axes


def part(whole: Tensor, **ranges: Any) -> Tensor:
    """A slice. Each range is (offset, size), with a stride if any, or an index that drops its axis.

    A tensor ignores axes that it lacks.
    """
    if not ranges.keys() & whole.axes.keys():
        return whole
    window, axes = _window(whole, ranges)
    return Tensor(tensor.extract_slice(tensor_type(list(axes.values()), whole.dtype), whole.ir, *window), axes)


def with_part(whole: Tensor, new: Tensor, **ranges: Any) -> Tensor:
    return replace(whole, ir=tensor.insert_slice(new.ir, whole.ir, *_window(whole, ranges)[0]))


def _reassociation(groups: Sequence[Sequence[str]]) -> list[list[int]]:
    positions = iter(range(sum(map(len, groups))))
    return [[next(positions) for _ in group] for group in groups]


def expand(value: ir.Value, groups: Sequence[Sequence[str]], sizes: Mapping[str, Size]) -> Tensor:
    """Splits each axis of `value` into a group of named axes. This also states a tensor's run-time sizes."""
    axes = {name: sizes[name] for group in groups for name in group}
    if len(axes) > len(groups) or not value.type.has_static_shape:
        type_ = tensor_type(list(axes.values()), Tensor(value, {}).dtype)
        value = tensor.expand_shape(type_, value, _reassociation(groups), *_split(list(axes.values())))
    return Tensor(value, axes)


def collapse(source: Tensor, groups: Sequence[Sequence[str]], type_: ir.Type) -> ir.Value:
    if len(source.axes) == len(groups):
        return source.ir
    return tensor.collapse_shape(type_, source.ir, _reassociation(groups))


def _around(axes: Mapping[str, Size], kept: Mapping[str, Size]) -> list[list[str]]:
    """A group of the `axes` for each that is kept, with those that follow it."""
    starts = [0, *[number for number, name in enumerate(axes) if name in kept][1:], len(axes)]
    return [list(axes)[start:end] for start, end in pairwise(starts)]


def with_ones(source: Tensor, axes: Mapping[str, Size]) -> ir.Value:
    """The same elements with more axes, of size 1."""
    if source.ir.type.has_static_shape or len(axes) == len(source.axes):
        return reshape(source.ir, tensor_type(list(axes.values()), source.dtype))
    return expand(source.ir, _around(axes, source.axes), axes).ir


def without_ones(source: Tensor, axes: Mapping[str, Size]) -> Tensor:
    type_ = tensor_type(list(axes.values()), source.dtype)
    if source.ir.type.has_static_shape:
        return Tensor(reshape(source.ir, type_), axes)
    return Tensor(collapse(source, _around(source.axes, axes), type_), axes)


def reshape(value: ir.Value, type_: ir.Type) -> ir.Value:
    """The same elements under another static shape."""
    if value.type == type_:
        return value
    return ir.Operation.create(
        "flow.tensor.reshape", [type_], [value], {"operandSegmentSizes": ir.DenseI32ArrayAttr.get([1, 0, 0])}
    ).result


def pad(source: Tensor, padding: Mapping[str, tuple[int, int]]) -> Tensor:
    """Zeros before and after some axes."""
    before, after = zip(*(padding.get(name, (0, 0)) for name in source.axes))
    if not any(before + after):
        return source
    axes = {name: added(size, low + high) for (name, size), low, high in zip(source.axes.items(), before, after)}
    op = tensor.PadOp(tensor_type(list(axes.values()), source.dtype), source.ir, [], [], before, after)
    with ir.InsertionPoint(op.regions[0].blocks.append(*[ir.IndexType.get()] * len(axes))):
        tensor.YieldOp(scalar(0, source.dtype))
    return Tensor(op.result, axes)

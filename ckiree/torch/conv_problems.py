"""The problems behind a convolution in PyTorch's terms, and behind its gradients."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ckiree.dialects.dtypes import BY_NAME
from ckiree.errors import ArgumentError
from ckiree.inference import channels_last_order, conv_of
from ckiree.ops.conv.problem import ARGUMENTS, Conv
from ckiree.ops.problem import ArrayType, dtype_name
from ckiree.ops.reduce.problem import Reduce
from ckiree.runtime.spaces import HOST, Layout, Space, dense_strides, gpu
from ckiree.torch.precision import FEW_FLOPS, conv_compute_dtype, conv_setting

OUTPUT, *GRADIENTS = RESULTS = ("output", "input gradient", "weight gradient", "bias gradient")
_LAYOUTS = {3: "NCW", 4: "NCHW", 5: "NCDHW"}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_TF32_FLOPS_PER_US, _BYTES_PER_US, _CALL_US = 150e6, 2.5e6, 25


class Window(NamedTuple):
    """The last arguments of our convolution operators."""

    stride: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    channels_last: bool


@dataclass(frozen=True)
class Layer:
    """One call's shapes and options. Only a transposed convolution has an `output_size`."""

    x: tuple[int, ...]
    w: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    has_bias: bool
    window: Window
    output_size: tuple[int, ...] | None = None

    @staticmethod
    def of_aten(
        x: Sequence[int], w: Sequence[int], dtype: torch.dtype, device: torch.device, has_bias: bool,
        channels_last: bool, stride: Any, padding: Any, dilation: Any, transposed: bool, extra: Any, groups: int,
    ) -> "Layer":  # fmt: skip
        """`stride` and what follows it are the last arguments of `aten::convolution`."""
        rank = len(w) - 2
        stride, padding = per_axis(stride, "stride", rank), per_axis(padding, "padding", rank)
        dilation, extra = per_axis(dilation, "dilation", rank), per_axis(extra, "output_padding", rank)
        size, after = None, padding
        if transposed:
            size, after = transposed_geometry(x[2:], w[2:], stride, padding, extra, dilation)
        window = Window(stride, padding, after, dilation, groups, channels_last)
        return Layer(tuple(x), tuple(w), dtype, device, has_bias, window, size)

    @property
    def space(self) -> Space:
        return gpu(self.device.index) if self.device.type == "cuda" else HOST

    @cached_property
    def y(self) -> tuple[int, ...]:
        if self.output_size is None:
            return self.x[0], self.w[0], *output_size(self.x, self.w, self.window)
        return self.x[0], self.w[1] * self.window.groups, *self.output_size

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.x if self.output_size else self.y) * math.prod(self.w[1:])

    @property
    def is_brief(self) -> bool:
        """Whether, in TF32 on Hopper, the host takes longer over a call than the GPU, whoever's kernel it is."""
        moved = sum(map(math.prod, (self.x, self.w, self.y))) * self.dtype.itemsize
        return self.flops / _TF32_FLOPS_PER_US + moved / _BYTES_PER_US <= _CALL_US

    @property
    def kind(self) -> tuple[Any, ...]:
        """All that routes and problems take from a call, but for its class of sizes."""
        x, y, window = self.x, self.y, self.window
        added = self.output_size and tuple([out - side * step for out, side, step in zip(y[2:], x[2:], window.stride)])
        amount = self.flops <= FEW_FLOPS, self.is_brief
        extents = [min(size, 2) for size in x + y]
        setting = conv_setting(self.device.type == "cuda")
        return x[1], self.w, self.dtype, self.device, self.has_bias, window, added, amount, setting, *extents

    def problem(self, result: str) -> Conv | Reduce:
        """That of one of the `RESULTS`. Transposing swaps the roles of the input and the output."""
        x, w, y = (ArrayType(shape, dtype_name(self.dtype, "input")) for shape in (self.x, self.w, self.y))
        if result == "bias gradient":
            order = memory_order(len(self.x), self.window.channels_last)
            return Reduce(x=replace(y, order=order), axis=(0, *range(2, len(self.x))), dtype=y.dtype)
        images, outputs = (x, y) if self.output_size is None else (y, x)
        if result == "weight gradient":
            return conv_problem("bwd_weight", [images, outputs], self.w[2:], self.window, self.space)
        bias = [ArrayType(y.shape[1:2], y.dtype)] * (self.has_bias and result == OUTPUT)
        if (result == OUTPUT) == (self.output_size is None):
            return conv_problem("fwd", [images, w, *bias], None, self.window, self.space)
        return conv_problem("bwd_data", [outputs, w, *bias], images.shape[2:], self.window, self.space)


def wanted_results(x: Tensor, w: Tensor, bias: Tensor | None) -> list[str]:
    """The output, and the gradients that will follow it."""
    needs = [torch.is_grad_enabled() and each is not None and each.requires_grad for each in (x, w, bias)]
    return [OUTPUT, *(name for name, is_needed in zip(GRADIENTS, needs) if is_needed)]


def conv_problem(direction: str, operands: Sequence[ArrayType], size: Any, window: Any, space: Space) -> Conv:
    """All three tensors have one format, so that a gradient with stray strides does not compile another kernel."""
    stride, before, after, dilation, groups, channels_last = window
    rank, names = len(operands[0].shape), [*ARGUMENTS[direction].values(), "bias"]
    problem = conv_of(
        {name: _stored(each, channels_last and name != "bias") for name, each in zip(names, operands)},
        direction=direction, dtype=operands[0].dtype, layout=_LAYOUTS.get(rank), stride=stride,
        padding=tuple(zip(before, after)), dilation=dilation, groups=groups,
        **{"filter_size" if direction == "bwd_weight" else "input_size": size},
    )  # fmt: skip
    order = memory_order(rank, channels_last)
    return replace(problem, out_order=order, compute_dtype=conv_compute_dtype(problem, space))


def _stored(array: ArrayType, channels_last: bool) -> Layout:
    dtype, order = dtype_name(array.dtype, "an operand"), memory_order(len(array.shape), channels_last)
    return Layout(HOST, dtype, BY_NAME[dtype].bytes, array.shape, dense_strides(array.shape, order))


def memory_order(rank: int, channels_last: bool) -> tuple[int, ...]:
    """The axes of a tensor, from the outermost."""
    return channels_last_order(rank) if channels_last else tuple(range(rank))


def in_format(tensor: Tensor, channels_last: bool) -> Tensor:
    if not channels_last:
        return tensor.contiguous()
    if tensor.dim() == 3:  # PyTorch has no name for this format.
        return tensor.mT.contiguous().mT
    return tensor.contiguous(memory_format=_CHANNELS_LAST[tensor.dim()])


def per_axis(value: Any, name: str, rank: int) -> tuple[int, ...]:
    if not isinstance(value, (tuple, list)):
        return (value,) * rank
    if len(value) == rank:
        return tuple(value)
    if len(value) != 1:
        raise ArgumentError(f"{name}={value!r} must be a number, or have an entry for each of {rank} spatial axes")
    return tuple(value) * rank


def output_size(x: Sequence[int], w: Sequence[int], window: Sequence[Any]) -> list[int]:
    sizes = []
    for axis, (stride, before, after, dilation) in enumerate(zip(*window[:4]), 2):
        room = x[axis] + before + after - (w[axis] - 1) * dilation - 1
        if room < 0 or stride < 1:
            raise ArgumentError(
                f"weights {tuple(w)} with dilation {dilation} and stride {stride} do not fit in an input of "
                f"{tuple(x)} with padding {(before, after)} on axis {axis}"
            )
        sizes.append(room // stride + 1)
    return sizes


def transposed_geometry(*axes: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The output's size, and the padding after it with which a convolution gives the input's size back.

    It takes the input's size, the filter's, and the stride, padding, output padding and dilation.
    """
    sizes, after = [], []
    for size, taps, stride, padding, extra, dilation in zip(*axes):
        sizes.append((size - 1) * stride - 2 * padding + (taps - 1) * dilation + extra + 1)
        after.append(padding if extra < stride else max(padding - extra, 0))
    return tuple(sizes), tuple(after)

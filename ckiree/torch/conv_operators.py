"""The convolution's three directions as operators. Each one's gradients are the other two.

Shapes are PyTorch's: images [N, C, *size] and weights [K, C / groups, *filter]. `channels_last` is an argument, so that
a result's strides do not depend on those that a compiler picks for the operands.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ckiree.errors import ArgumentError
from ckiree.runtime.caller import Caller
from ckiree.torch.conv_kernels import kernel_for, memory_order
from ckiree.torch.operators import Gradients, check_floats, define
from ckiree.torch.reduction import reduce

_WINDOW = "int[] stride, int[] pad_before, int[] pad_after, int[] dilation, int groups, bool channels_last"
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def _empty(shape: Sequence[int], first: Tensor, second: Tensor, channels_last: bool) -> Tensor:
    check_floats("the first operand", first.dtype, second.dtype)
    return torch.empty_permuted(shape, memory_order(len(shape), channels_last), dtype=first.dtype, device=first.device)


def _in_format(tensor: Tensor, channels_last: bool) -> Tensor:
    if channels_last and tensor.dim() == 3:  # PyTorch has no name for this format.
        return tensor.mT.contiguous().mT
    return tensor.contiguous(memory_format=_CHANNELS_LAST[tensor.dim()] if channels_last else torch.contiguous_format)


def _flops(outputs: Sequence[int], weights: Sequence[int]) -> int:
    return 2 * math.prod(outputs) * math.prod(weights[1:])


def _empty_output(x: Tensor, w: Tensor, bias: Tensor | None, *window: Any) -> Tensor:
    images, weights = x.shape, w.shape
    shape = [images[0], weights[0]]
    for axis, (stride, before, after, dilation) in enumerate(zip(*window[:4]), 2):
        room = images[axis] + before + after - (weights[axis] - 1) * dilation - 1
        if room < 0 or stride < 1:
            raise ArgumentError(
                f"weights {tuple(weights)} with dilation {dilation} and stride {stride} do not fit in an input of "
                f"{tuple(images)} with padding {(before, after)} on axis {axis}"
            )
        shape.append(room // stride + 1)
    return _empty(shape, x, w, window[-1])


def _empty_images(dy: Tensor, w: Tensor, input_size: Sequence[int], *window: Any) -> Tensor:
    groups, channels_last = window[-2:]
    return _empty((dy.shape[0], w.shape[1] * groups, *input_size), dy, w, channels_last)


def _empty_weights(x: Tensor, dy: Tensor, filter_size: Sequence[int], *window: Any) -> Tensor:
    groups, channels_last = window[-2:]
    return _empty((dy.shape[1], x.shape[1] // groups, *filter_size), x, dy, channels_last)


_fwd = Caller(functools.partial(kernel_for, "fwd"), ("x", "w"), ["bias"])
_bwd_data = Caller(functools.partial(kernel_for, "bwd_data"), ("dy", "w"))
_bwd_weight = Caller(functools.partial(kernel_for, "bwd_weight"), ("x", "dy"))


def _run_fwd(x: Tensor, w: Tensor, bias: Tensor | None, *window: Any) -> Tensor:
    return _fwd.run((x, w, bias, None), (None, *window))


def _run_bwd_data(dy: Tensor, w: Tensor, *options: Any) -> Tensor:
    return _bwd_data.run((dy, w, None), options)


def _run_bwd_weight(x: Tensor, dy: Tensor, *options: Any) -> Tensor:
    return _bwd_weight.run((x, dy, None), options)


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0], inputs[1])
    ctx.window = inputs[3:]


def _fwd_gradients(ctx: Any, dy: Tensor) -> Gradients:
    (x, w), needs = ctx.saved_tensors, ctx.needs_input_grad
    dy = _in_format(dy, ctx.window[-1])  # Once, for both directions.
    return (
        conv_bwd_data(dy, w, tuple(x.shape)[2:], *ctx.window) if needs[0] else None,
        conv_bwd_weight(x, dy, tuple(w.shape)[2:], *ctx.window) if needs[1] else None,
        reduce(dy, (0, *range(2, dy.dim()))) if needs[2] else None,
    )


def _bwd_data_gradients(ctx: Any, x: Tensor) -> Gradients:
    (dy, w), needs = ctx.saved_tensors, ctx.needs_input_grad
    return (
        conv_fwd(x, w, None, *ctx.window) if needs[0] else None,
        conv_bwd_weight(x, dy, tuple(w.shape)[2:], *ctx.window) if needs[1] else None,
    )


def _bwd_weight_gradients(ctx: Any, w: Tensor) -> Gradients:
    (x, dy), needs = ctx.saved_tensors, ctx.needs_input_grad
    return (
        conv_bwd_data(dy, w, tuple(x.shape)[2:], *ctx.window) if needs[0] else None,
        conv_fwd(x, w, None, *ctx.window) if needs[1] else None,
    )


conv_fwd = define(
    f"conv_fwd(Tensor x, Tensor w, Tensor? bias, {_WINDOW}) -> Tensor",
    run=_run_fwd, empty=_empty_output, save=_save, backward=_fwd_gradients, autocast=True,
    flops=lambda y, x, w, *_: _flops(y, w),
)  # fmt: skip
conv_bwd_data = define(
    f"conv_bwd_data(Tensor dy, Tensor w, SymInt[] input_size, {_WINDOW}) -> Tensor",
    run=_run_bwd_data, empty=_empty_images, save=_save, backward=_bwd_data_gradients, autocast=True,
    flops=lambda dx, dy, w, *_: _flops(dy, w),
)  # fmt: skip
conv_bwd_weight = define(
    f"conv_bwd_weight(Tensor x, Tensor dy, SymInt[] filter_size, {_WINDOW}) -> Tensor",
    run=_run_bwd_weight, empty=_empty_weights, save=_save, backward=_bwd_weight_gradients, autocast=True,
    flops=lambda dw, x, dy, *_: _flops(dy, dw),
)  # fmt: skip

"""The convolution's three directions as operators, always on our kernels. Each one's gradients are the other two.

Shapes are PyTorch's: images [N, C, *size] and weights [K, C / groups, *filter]. `channels_last` is an argument, so that
a result's strides do not depend on those that a compiler picks for the operands.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ckiree.background import queue
from ckiree.ops.problem import ArrayType
from ckiree.runtime.arguments import Arguments
from ckiree.runtime.caller import Callee, Caller
from ckiree.runtime.spaces import Layout
from ckiree.torch.conv_problems import Window, conv_problem, in_format, memory_order, output_size
from ckiree.torch.lookahead import note_own_call, start_own_calls
from ckiree.torch.operators import Gradients, check_floats, define
from ckiree.torch.precision import conv_setting
from ckiree.torch.reduction import reduce

_WINDOW = "int[] stride, int[] pad_before, int[] pad_after, int[] dilation, int groups, bool channels_last"


def _empty(shape: Sequence[int], first: Tensor, second: Tensor, channels_last: bool) -> Tensor:
    check_floats("the first operand", first.dtype, second.dtype)
    return torch.empty_permuted(shape, memory_order(len(shape), channels_last), dtype=first.dtype, device=first.device)


def _flops(outputs: Sequence[int], weights: Sequence[int]) -> int:
    return 2 * math.prod(outputs) * math.prod(weights[1:])


def _empty_output(x: Tensor, w: Tensor, bias: Tensor | None, *window: Any) -> Tensor:
    return _empty((x.shape[0], w.shape[0], *output_size(x.shape, w.shape, window)), x, w, window[-1])


def _empty_images(dy: Tensor, w: Tensor, input_size: Sequence[int], *window: Any) -> Tensor:
    groups, channels_last = window[-2:]
    return _empty((dy.shape[0], w.shape[1] * groups, *input_size), dy, w, channels_last)


def _empty_weights(x: Tensor, dy: Tensor, filter_size: Sequence[int], *window: Any) -> Tensor:
    groups, channels_last = window[-2:]
    return _empty((dy.shape[1], x.shape[1] // groups, *filter_size), x, dy, channels_last)


def _kernel_for(direction: str, arguments: Arguments, size: Any, setting: Any, *window: Any) -> Callee:
    """`setting` only tells calls apart."""
    operands = [ArrayType(layout.shape, layout.dtype) for layout in map(Layout.of, arguments.inputs.values())]
    check_floats("the first operand", *(getattr(torch, each.dtype) for each in operands[:2]))
    problem = conv_problem(direction, operands, size, window, arguments.space())
    start_own_calls()
    return queue.kernel(problem, arguments.space())


_fwd = Caller(functools.partial(_kernel_for, "fwd"), ("x", "w"), ["bias"])
_bwd_data = Caller(functools.partial(_kernel_for, "bwd_data"), ("dy", "w"), ["bias"])
_bwd_weight = Caller(functools.partial(_kernel_for, "bwd_weight"), ("x", "dy"))


def _run_fwd(x: Tensor, w: Tensor, bias: Tensor | None, *window: Any) -> Tensor:
    return _fwd.run((x, w, bias, None), (None, conv_setting(x.is_cuda), *window))


def _run_transpose(x: Tensor, w: Tensor, bias: Tensor | None, size: Any, *window: Any) -> Tensor:
    return _bwd_data.run((x, w, bias, None), (size, conv_setting(x.is_cuda), *window))


def _run_bwd_data(dy: Tensor, w: Tensor, size: Any, *window: Any) -> Tensor:
    return _bwd_data.run((dy, w, None, None), (size, conv_setting(dy.is_cuda), *window))


def _run_bwd_weight(x: Tensor, dy: Tensor, size: Any, *window: Any) -> Tensor:
    return _bwd_weight.run((x, dy, None), (size, conv_setting(x.is_cuda), *window))


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0], inputs[1])
    ctx.window = inputs[-len(Window._fields) :]


def _fwd_gradients(ctx: Any, dy: Tensor) -> Gradients:
    (x, w), needs = ctx.saved_tensors, ctx.needs_input_grad
    dy = in_format(dy, ctx.window[-1])  # Once, for both directions.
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


def _transpose_gradients(ctx: Any, dy: Tensor) -> Gradients:
    dy = in_format(dy, ctx.window[-1])
    return *_bwd_data_gradients(ctx, dy), reduce(dy, (0, *range(2, dy.dim()))) if ctx.needs_input_grad[2] else None


def _bwd_weight_gradients(ctx: Any, w: Tensor) -> Gradients:
    (x, dy), needs = ctx.saved_tensors, ctx.needs_input_grad
    return (
        conv_bwd_data(dy, w, tuple(x.shape)[2:], *ctx.window) if needs[0] else None,
        conv_fwd(x, w, None, *ctx.window) if needs[1] else None,
    )


conv_fwd = define(
    f"conv_fwd(Tensor x, Tensor w, Tensor? bias, {_WINDOW}) -> Tensor",
    run=_run_fwd, empty=_empty_output, save=_save, backward=_fwd_gradients, autocast=True,
    flops=lambda y, x, w, *_: _flops(y, w), foresee=lambda x, w, bias, *rest: note_own_call(x, w, bias, None, *rest),
)  # fmt: skip
conv_transpose = define(
    f"conv_transpose(Tensor x, Tensor w, Tensor? bias, SymInt[] output_size, {_WINDOW}) -> Tensor",
    run=_run_transpose, empty=lambda x, w, bias, *rest: _empty_images(x, w, *rest), save=_save,
    backward=_transpose_gradients, autocast=True, flops=lambda y, x, w, *_: _flops(x, w), foresee=note_own_call,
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

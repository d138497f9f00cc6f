"""silu(first half) * second half, on a matrix's rows. Each pass is one kernel, where PyTorch takes two and four."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ckiree.torch import row_kernels
from ckiree.torch.operators import Gradients, define


def _empty(x: Tensor) -> Tensor:
    return x.new_empty((x.shape[0], x.shape[1] // 2))


def _run(x: Tensor) -> Tensor:
    return row_kernels.swiglu.run((x, None)) if x.numel() else _empty(x)


def _empty_gradient(x: Tensor, dy: Tensor) -> Tensor:
    return x.new_empty((dy.shape[0], 2, dy.shape[1]))


def _run_gradient(x: Tensor, dy: Tensor) -> Tensor:
    return row_kernels.swiglu_gradient.run((x, dy, None)) if x.numel() else _empty_gradient(x, dy)


def _save(ctx: Any, inputs: Sequence[Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _gradients(ctx: Any, dy: Tensor) -> Gradients:
    return (_swiglu_gradient(*ctx.saved_tensors, dy).flatten(1),)


def _second_gradients(ctx: Any, gradient: Tensor) -> Gradients:
    (x, dy), (of_gate, of_up) = ctx.saved_tensors, gradient.unbind(1)
    gate, up = x.unflatten(1, (2, dy.shape[1])).unbind(1)
    logistic = gate.sigmoid()
    slope = logistic * (1 + gate * (1 - logistic))
    curvature = logistic * (1 - logistic) * (2 + gate * (1 - 2 * logistic))
    dx = torch.cat([dy * (of_gate * up * curvature + of_up * slope), dy * of_gate * slope], 1)
    return dx, of_gate * up * slope + of_up * gate * logistic


swiglu = define("swiglu(Tensor x) -> Tensor", run=_run, empty=_empty, save=_save, backward=_gradients)
_swiglu_gradient = define(
    "swiglu_gradient(Tensor x, Tensor dy) -> Tensor",
    run=_run_gradient, empty=_empty_gradient, save=_save, backward=_second_gradients,
)  # fmt: skip

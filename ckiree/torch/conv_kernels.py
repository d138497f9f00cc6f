"""The problems behind the convolution operators, and compiling them before they are needed."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ckiree.background import queue
from ckiree.dialects.dtypes import BY_NAME
from ckiree.errors import CkireeError
from ckiree.inference import channels_last_order, conv_of
from ckiree.ops.conv.problem import ARGUMENTS, Conv
from ckiree.ops.problem import ArrayType, dtype_name
from ckiree.ops.reduce.problem import Reduce
from ckiree.runtime.arguments import Arguments
from ckiree.runtime.kernel import Kernel
from ckiree.runtime.spaces import HOST, Layout, dense_strides, gpu
from ckiree.torch.operators import check_floats, computed_type

_LAYOUTS = {3: "NCW", 4: "NCHW", 5: "NCDHW"}


def memory_order(rank: int, channels_last: bool) -> tuple[int, ...]:
    """The axes of a tensor, from the outermost."""
    return channels_last_order(rank) if channels_last else tuple(range(rank))


def _problem(direction: str, operands: Sequence[ArrayType], size: Any, window: Sequence[Any]) -> Conv:
    """All three tensors have one format, so that a gradient with stray strides does not compile another kernel."""
    stride, before, after, dilation, groups, channels_last = window
    rank, names = len(operands[0].shape), [*ARGUMENTS[direction].values(), "bias"]
    problem = conv_of(
        {name: _stored(each, channels_last and name != "bias") for name, each in zip(names, operands)},
        direction=direction, dtype=operands[0].dtype, layout=_LAYOUTS.get(rank), stride=stride,
        padding=tuple(zip(before, after)), dilation=dilation, groups=groups,
        **{"filter_size" if direction == "bwd_weight" else "input_size": size},
    )  # fmt: skip
    return replace(problem, out_order=memory_order(rank, channels_last))


def _stored(array: ArrayType, channels_last: bool) -> Layout:
    dtype, strides = (
        dtype_name(array.dtype, "an operand"),
        dense_strides(array.shape, memory_order(len(array.shape), channels_last)),
    )
    return Layout(HOST, dtype, BY_NAME[dtype].bytes, array.shape, strides)


def kernel_for(direction: str, arguments: Arguments, size: Any, *window: Any) -> Kernel:
    operands = [ArrayType(layout.shape, layout.dtype) for layout in map(Layout.of, arguments.inputs.values())]
    check_floats("the first operand", *(getattr(torch, each.dtype) for each in operands[:2]))
    return queue.kernel(_problem(direction, operands, size, window), arguments.space())


def compile_ahead(x: Tensor, w: Tensor, bias: Tensor | None, *window: Any) -> None:
    """Starts on the kernels of `conv_fwd` with these arguments, and of the gradients that will follow."""
    needs = (x.requires_grad, w.requires_grad, bias is not None and bias.requires_grad)
    types = computed_type(w), None if bias is None else computed_type(bias)
    _start(x.shape, w.shape, types, window, x.device, torch.is_grad_enabled() and needs)


@functools.lru_cache(maxsize=1024)
def _start(x: torch.Size, w: torch.Size, types: tuple[Any, Any], window: Any, device: Any, needs: Any) -> None:
    images, weights = (ArrayType(tuple(shape), types[0]) for shape in (x, w))
    try:
        forward = _problem("fwd", [images, weights, *[ArrayType((w[0],), types[1])] * bool(types[1])], None, window)
    except CkireeError:
        return  # The call itself will say what is wrong.
    (dy,) = forward.outputs()
    stored = _stored(dy, window[-1])
    gradients = [
        _problem("bwd_data", [dy, weights], x[2:], window),
        _problem("bwd_weight", [images, dy], w[2:], window),
        Reduce(x=replace(dy, order=stored.order()), axis=(0, *range(2, len(x))), dtype=dy.dtype),
    ]
    for problem in [forward, *(each for each, is_needed in zip(gradients, needs or ()) if is_needed)]:
        queue.start(problem, gpu(device.index) if device.type == "cuda" else HOST)

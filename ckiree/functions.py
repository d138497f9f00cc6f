"""The operations as functions of arrays. docs/api.md explains their shared keywords."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ckiree import inference
from ckiree.compilation import compile
from ckiree.dialects.tile import ReduceTile, Tile
from ckiree.ops.problem import Problem
from ckiree.runtime.arguments import Arguments
from ckiree.runtime.calls import CallCache
from ckiree.runtime.devices import GPU_KINDS
from ckiree.runtime.spaces import ALIGNMENT

_calls = CallCache()


def grouped_gemm(
    a: Any,
    b: Any,
    *,
    offsets: Any = None,
    gather: Any = None,
    bias: Any = None,
    scale_a: Any = None,
    scale_b: Any = None,
    activation: str | None = None,
    out: Any = None,
    out_dtype: Any = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    compute_dtype: Any = None,
    split_k: int | None = None,
    tile: Tile | None = None,
    target: str | None = None,
) -> Any:
    """activation(alpha * scale_a * scale_b * (a @ b) + bias) + beta * out, for every group in one launch.

    - Lists of [M, K] and [K, N] matrices give a list of [M, N] matrices.
    - `a` [M, K], `b` [G, K, N] and `offsets` [G], the end of each group's rows, give [M, N].
    - `a` [M, K], `b` [K, N] and `offsets` [G], the end of each group's part of K, give [G, M, N].
    """
    inputs = {"a": a, "b": b}
    extras = {"offsets": offsets, "gather": gather, "bias": bias, "scale_a": scale_a, "scale_b": scale_b}
    for name, value in extras.items():
        if value is not None:
            inputs[name] = value
    arguments = Arguments(inputs, out, listed=offsets is None)
    return _run(
        inference.gemm_problem, arguments, tile, target, misaligned=arguments.listed and _is_misaligned(arguments),
        activation=activation, out_dtype=out_dtype, alpha=alpha, beta=beta, compute_dtype=compute_dtype,
        split_k=split_k,
    )  # fmt: skip


def conv_fwd(x: Any, w: Any, **options: Any) -> Any:
    """The convolution of images `x` with weights `w`. It takes `conv_bwd_weight`'s keywords, but for `filter_size`."""
    return _conv("fwd", {"x": x, "w": w}, None, **options)


def conv_bwd_data(dy: Any, w: Any, input_size: Any, **options: Any) -> Any:
    """The gradient of images whose spatial axes have `input_size`. It takes `conv_bwd_weight`'s other keywords."""
    return _conv("bwd_data", {"dy": dy, "w": w}, input_size, **options)


def conv_bwd_weight(x: Any, dy: Any, filter_size: Any, **options: Any) -> Any:
    """The gradient of weights whose spatial axes have `filter_size`, from images `x` and the output's gradient `dy`.

    The keywords are `stride=1`, `padding=0`, `dilation=1`, `groups`, `layout` (channels last by default), `bias`,
    `activation`, `out`, `out_dtype`, `alpha=1`, `beta=0`, `compute_dtype`, `split_k`, `tile` and `target`.
    """
    return _conv("bwd_weight", {"x": x, "dy": dy}, filter_size, **options)


def _conv(
    direction: str,
    inputs: dict[str, Any],
    size: Any,
    /,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int | None = None,
    layout: str | None = None,
    bias: Any = None,
    activation: str | None = None,
    out: Any = None,
    out_dtype: Any = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    compute_dtype: Any = None,
    split_k: int | None = None,
    tile: Tile | None = None,
    target: str | None = None,
) -> Any:
    if bias is not None:
        inputs["bias"] = bias
    filter_size, input_size = (size, None) if direction == "bwd_weight" else (None, size)
    return _run(
        inference.conv_problem, Arguments(inputs, out), tile, target, direction=direction, filter_size=filter_size,
        input_size=input_size, stride=stride, padding=padding, dilation=dilation, groups=groups, layout=layout,
        activation=activation, out_dtype=out_dtype, alpha=alpha, beta=beta, compute_dtype=compute_dtype,
        split_k=split_k,
    )  # fmt: skip


def reduce(
    x: Any,
    axis: Any = None,
    op: str = "sum",
    *,
    keepdims: bool = False,
    return_indices: bool = False,
    nan: str = "propagate",
    out: Any = None,
    out_dtype: Any = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    tile: ReduceTile | None = None,
    target: str | None = None,
) -> Any:
    """alpha * op(x over `axis`) + beta * out; with `return_indices`, that and where each extreme was found."""
    return _run(
        inference.reduce_problem, Arguments({"x": x}, out), tile, target, axis=axis, op=op, keepdims=keepdims,
        return_indices=return_indices, nan=nan, out_dtype=out_dtype, alpha=alpha, beta=beta,
    )  # fmt: skip


def _is_misaligned(arguments: Arguments) -> bool:
    """Host arrays are packed into aligned buffers, so only addresses on a GPU matter."""
    combined = 0
    for matrix in arguments.inputs["a"] + arguments.inputs["b"] + arguments.outs:
        if type(matrix) is not np.ndarray:
            combined |= matrix.data_ptr()
    return combined % ALIGNMENT != 0


def _run(infer: Callable[..., Problem], arguments: Arguments, tile: Any, target: str | None, **options: Any) -> Any:
    key: Any = (infer, arguments.key, tile, target, *options.values())
    try:
        call = _calls.get(key)
    except TypeError:  # An option holds a list.
        key = (infer, arguments.key, repr(key[2:]))
        call = _calls.get(key)
    if call is None:
        space = arguments.space()
        if target is None or target == GPU_KINDS.get(space.driver):
            target = space.target()
        kernel = compile(infer(arguments, **options), tile, target)
        call = _calls.remember(key, kernel.prepare(arguments))
    return arguments.deliver(call(arguments))

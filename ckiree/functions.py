"""The operations as functions of arrays. docs/api.md explains their shared keywords."""

import functools
from collections.abc import Callable
from typing import Any

from ckiree import inference, tuning
from ckiree.compilation import compile
from ckiree.dialects.tile import ReduceTile, Tile
from ckiree.errors import DTypeError
from ckiree.ops.experts.problem import KEPT, OPTIONAL, REQUIRED
from ckiree.ops.problem import Problem
from ckiree.runtime.arguments import Arguments
from ckiree.runtime.caller import Callee, Caller
from ckiree.runtime.devices import GPU_KINDS

_CONV_KEYWORDS = (
    "stride", "padding", "dilation", "groups", "layout", "activation", "out_dtype", "alpha", "beta", "compute_dtype",
    "split_k", "tile", "target",
)  # fmt: skip


def grouped_gemm(
    a: Any,
    b: Any,
    *,
    offsets: Any = None,
    gather: Any = None,
    bias: Any = None,
    scale_a: Any = None,
    scale_b: Any = None,
    zero_b: Any = None,
    packing: str | None = None,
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

    In the second form, scales [M, K / block] and [G, K / block, N / block] are those of blocks. With a `packing` of
    "mxfp4", "int4" or "uint4", `b` is uint8 [G, K / 2, N]. The last may have a `zero_b` for each scale.
    """
    return (_gemm_list if offsets is None else _gemm_ragged).run(
        (a, b, offsets, gather, bias, scale_a, scale_b, zero_b, out),
        (packing, activation, out_dtype, alpha, beta, compute_dtype, split_k, tile, target),
    )


def experts(
    x: Any,
    up: Any,
    down: Any,
    index: Any,
    weights: Any,
    *,
    activation: str = "swiglu",
    up_bias: Any = None,
    down_bias: Any = None,
    up_scale: Any = None,
    down_scale: Any = None,
    up_zero: Any = None,
    down_zero: Any = None,
    packing: str | None = None,
    limit: float = 7.0,
    slope: float = 1.702,
    out: Any = None,
    out_dtype: Any = None,
    compute_dtype: str | None = None,
    target: str | None = None,
) -> Any:
    """A mixture of experts: the sum, over the experts that each token chooses, of their weighted results.

    `x` is [T, H], `up` [E, H, 2 I] or without a gate [E, H, I], `down` [E, I, H], and `index` and `weights` [T, top].
    A choice whose index is out of range is dropped. docs/experts.md explains the keywords.
    """
    return run_experts(
        (
            x,
            up,
            down,
            index,
            weights,
            up_bias,
            down_bias,
            up_scale,
            down_scale,
            up_zero,
            down_zero,
            None,
            None,
            None,
            out,
        ),
        (activation, packing, limit, slope, out_dtype, compute_dtype, target, False, ()),
    )


def conv_fwd(x: Any, w: Any, *, bias: Any = None, out: Any = None, **options: Any) -> Any:
    """The convolution of images `x` with weights `w`. It takes `conv_bwd_weight`'s keywords, but for `filter_size`."""
    return _conv_fwd.run((x, w, bias, out), (None, *options.items()))


def conv_bwd_data(dy: Any, w: Any, input_size: Any, *, bias: Any = None, out: Any = None, **options: Any) -> Any:
    """The gradient of images whose spatial axes have `input_size`. It takes `conv_bwd_weight`'s other keywords."""
    return _conv_bwd_data.run((dy, w, bias, out), (input_size, *options.items()))


def conv_bwd_weight(x: Any, dy: Any, filter_size: Any, *, bias: Any = None, out: Any = None, **options: Any) -> Any:
    """The gradient of weights whose spatial axes have `filter_size`, from images `x` and the output's gradient `dy`.

    The other keywords are `stride=1`, `padding=0`, `dilation=1`, `groups`, `layout` (channels last by default),
    `activation`, `out_dtype`, `alpha=1`, `beta=0`, `compute_dtype`, `split_k`, `tile` and `target`.
    """
    return _conv_bwd_weight.run((x, dy, bias, out), (filter_size, *options.items()))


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
    """alpha * op(x over `axis`) + beta * out; with `return_indices`, that and where each extreme was found.

    "var_mean" gives the variance in that way, and the mean.
    """
    return _reduce.run((x, out), (axis, op, keepdims, return_indices, nan, out_dtype, alpha, beta, tile, target))


def _kernel(
    infer: Callable[..., Problem], arguments: Arguments, tile: Any = None, target: str | None = None, **options: Any
) -> Callee:
    space = arguments.space()
    if target is None or target == GPU_KINDS.get(space.driver):
        target = space.target()
    problem = infer(arguments, **options)
    return tuning.bound(compile(tuning.representative(problem), tile, target), problem)


def _gemm_kernel(arguments: Arguments, *options: Any) -> Callee:
    names = ("packing", "activation", "out_dtype", "alpha", "beta", "compute_dtype", "split_k", "tile", "target")
    return _kernel(inference.gemm_problem, arguments, **dict(zip(names, options)))


def _experts_kernel(arguments: Arguments, *options: Any) -> Callee:
    names = ("activation", "packing", "limit", "slope", "out_dtype", "compute_dtype", "target", "keeps", "gradients")
    return _kernel(inference.experts_problem, arguments, **dict(zip(names, options)))


def _conv_kernel(direction: str, arguments: Arguments, size: Any, *options: tuple[str, Any]) -> Callee:
    for name, _ in options:
        if name not in _CONV_KEYWORDS:
            raise DTypeError(f"conv_{direction} has no keyword {name!r}; it has bias, out, {', '.join(_CONV_KEYWORDS)}")
    sizes = {"filter_size" if direction == "bwd_weight" else "input_size": size}
    return _kernel(inference.conv_problem, arguments, direction=direction, **sizes, **dict(options))


def _reduce_kernel(arguments: Arguments, *options: Any) -> Callee:
    names = ("axis", "op", "keepdims", "return_indices", "nan", "out_dtype", "alpha", "beta", "tile", "target")
    return _kernel(inference.reduce_problem, arguments, **dict(zip(names, options)))


_GEMM_EXTRAS = ("offsets", "gather", "bias", "scale_a", "scale_b", "zero_b")
_gemm_list = Caller(_gemm_kernel, ("a", "b"), _GEMM_EXTRAS, listed=True)
_gemm_ragged = Caller(_gemm_kernel, ("a", "b"), _GEMM_EXTRAS)
_experts = Caller(_experts_kernel, REQUIRED, (*OPTIONAL, "dy", *KEPT))
run_experts = _experts.run  # With all the inputs and options of an `Experts`, for `ckiree.torch`.
_conv_fwd = Caller(functools.partial(_conv_kernel, "fwd"), ("x", "w"), ["bias"])
_conv_bwd_data = Caller(functools.partial(_conv_kernel, "bwd_data"), ("dy", "w"), ["bias"])
_conv_bwd_weight = Caller(functools.partial(_conv_kernel, "bwd_weight"), ("x", "dy"), ["bias"])
_reduce = Caller(_reduce_kernel, ["x"])

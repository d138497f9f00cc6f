"""Reductions with gradients."""

import functools
import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from ckiree import functions
from ckiree.errors import ArgumentError
from ckiree.ops.reduce.problem import EXTREMES, MOMENTS
from ckiree.torch.operators import check_floats, define


def reduce(
    x: Tensor,
    axis: int | Sequence[int] | None = None,
    op: str = "sum",
    *,
    keepdims: bool = False,
    return_indices: bool = False,
    nan: str = "propagate",
    out_dtype: torch.dtype | None = None,
) -> Any:
    """`ckiree.reduce`, with a gradient. That of an extreme goes to the element that its index names."""
    rank = x.dim()
    given = range(rank) if axis is None else axis if isinstance(axis, (tuple, list)) else (axis,)
    counted = [int(each) % rank for each in given if isinstance(each, Integral) and -rank <= each < rank]
    if len(counted) < len(given):
        raise ArgumentError(f"axis={axis!r} must name axes of x, which has {rank}")
    axes = tuple(sorted(counted))
    operator = _reduce_with_indices if return_indices else _var_mean if op == "var_mean" else _reduce
    return operator(x, axes, op, nan, out_dtype, bool(keepdims))


def _empty(x: Tensor, axes: Sequence[int], op: str, nan: str, out_dtype: Any, keepdims: bool = True) -> Tensor:
    check_floats("x", x.dtype)
    sizes = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdims or axis not in axes]
    return x.new_empty(sizes, dtype=out_dtype)


def _empty_with_indices(x: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    values = _empty(x, *options)
    return values, x.new_empty(values.shape, dtype=torch.int64)


def _empty_pair(x: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    return _empty(x, *options), _empty(x, *options)


def _run(
    x: Tensor, axes: Sequence[int], op: str, nan: str, out_dtype: Any, keepdims: bool = True, *, indices: bool = False
) -> Any:
    check_floats("x", x.dtype)
    return functions.reduce(x, axes, op, keepdims=keepdims, return_indices=indices, nan=nan, out_dtype=out_dtype)


def _save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    x, axes, ctx.op, ctx.nan, *_ = inputs
    ctx.axes, ctx.shape = tuple(axes), x.shape
    # Keeping only what the gradient reads frees memory, and leaves the caller free to change the rest in place.
    indices = output[1] if ctx.op in EXTREMES and not isinstance(output, Tensor) else None
    ctx.save_for_backward(None if ctx.op in ("sum", "mean") else x, output if ctx.op == "norm2" else None, indices)


def _gradients(ctx: Any, gradient: Tensor, *second: Tensor) -> tuple[Tensor]:
    (x, *results), op = ctx.saved_tensors, ctx.op
    kept = [1 if axis in ctx.axes else size for axis, size in enumerate(ctx.shape)]
    gradient = gradient.reshape(kept)
    norm, indices = (each if each is None else each.reshape(kept) for each in results)
    reduced = [size if axis in ctx.axes else 1 for axis, size in enumerate(ctx.shape)]
    length = math.prod(reduced)
    if op in ("sum", "mean"):
        return ((gradient if op == "sum" else gradient / length).expand(ctx.shape),)
    if op in EXTREMES:
        if indices is None:
            indices = _reduce_with_indices(x.detach(), ctx.axes, op, ctx.nan, None, True)[1]
        is_extreme = torch.arange(length, device=x.device).view(reduced) == indices
        return (torch.where(is_extreme, gradient * x.sign() if op == "absmax" else gradient, 0),)
    x = x.to(torch.promote_types(x.dtype, torch.float32))  # A slope may be beyond a 16-bit type's range.
    if op in MOMENTS:
        through_mean = second[0].reshape(kept) if second else 0
        return ((2 * gradient * (x - x.mean(ctx.axes, keepdim=True) if ctx.axes else 0 * x) + through_mean) / length,)
    if op == "prod":
        slope = _product_of_others(x, ctx.axes)
    elif op == "norm2":
        slope = x / torch.where(norm == 0, math.inf, norm)
    else:
        slope = x.sign() if op == "norm1" else 2 * x
    return (gradient * slope,)


def _product_of_others(x: Tensor, axes: Sequence[int]) -> Tensor:
    """For each element, the product of those reduced with it. Dividing the whole product would fail at zeros."""
    kept = x.dim() - len(axes)
    last = tuple(range(kept, x.dim()))
    moved = x.movedim(axes, last)
    rows = moved.reshape(*moved.shape[:kept], math.prod(moved.shape[kept:]))
    ones = rows.new_ones((*moved.shape[:kept], 1))
    before, after = (torch.cat([ones, each], -1)[..., :-1].cumprod(-1) for each in (rows, rows.flip(-1)))
    return (before * after.flip(-1)).reshape(moved.shape).movedim(last, axes)


_ARGUMENTS = "Tensor x, int[] axes, str op, str nan, ScalarType? out_dtype, bool keepdims=True"
_reduce = define(f"reduce({_ARGUMENTS}) -> Tensor", run=_run, empty=_empty, save=_save, backward=_gradients)
_reduce_with_indices = define(
    f"reduce_with_indices({_ARGUMENTS}) -> (Tensor, Tensor)",
    run=functools.partial(_run, indices=True), empty=_empty_with_indices, save=_save, backward=_gradients,
)  # fmt: skip
_var_mean = define(
    f"var_mean({_ARGUMENTS}) -> (Tensor, Tensor)", run=_run, empty=_empty_pair, save=_save, backward=_gradients
)

"""PyTorch's core decompositions, and ours for the operators that IREE lacks or would compute in 16 bits."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ckiree.runtime.torch_internals import get_decompositions

aten = torch.ops.aten


def decompositions() -> dict[Any, Callable[..., Any]]:
    """For `run_decompositions`, AOT autograd or `make_fx`."""
    ours: dict[str, Callable[..., Any]] = {
        "_native_batch_norm_legit_no_training.default": _batch_norm,
        "_native_batch_norm_legit_functional.default": _training_batch_norm,
        "_native_batch_norm_legit.no_stats": _batch_norm_without_statistics,
        "native_layer_norm.default": _layer_norm,
        "native_group_norm.default": _group_norm,
        "mean.dim": _mean,
        "var.correction": lambda *arguments, **named: _variance_and_mean(*arguments, **named)[0],
        "var_mean.correction": _variance_and_mean,
        "as_strided.default": _as_strided,
        "index_put.default": _put_where,
        "squeeze.dims": _squeeze,
        "constant_pad_nd.default": _cut_and_pad,
        "fmod.Scalar": lambda x, divisor: x - torch.div(x, divisor, rounding_mode="trunc") * divisor,
        "pow.Tensor_Scalar": _integer_power,
        "_cdist_forward.default": lambda x, y, p, _: torch.linalg.vector_norm(x.unsqueeze(-2) - y.unsqueeze(-3), p, -1),
    }
    overloads = (name.split(".") for name in ours)
    table = dict(torch.export.default_decompositions().materialize())
    table |= get_decompositions([aten.grid_sampler_2d, aten.upsample_bilinear2d])
    return table | {getattr(getattr(aten, name), form): rule for (name, form), rule in zip(overloads, ours.values())}


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _average(x: Tensor, axes: Sequence[int], keepdim: bool = True, correction: float = 0) -> Tensor:
    count = math.prod(x.shape[axis] for axis in axes) if x.dim() else 1
    return x.sum(list(axes), keepdim) / (torch.sym_max(count - correction, 0) if correction else count)


def _mean(x: Tensor, dim: Sequence[int] | None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    return _average(_wide(x.to(dtype or x.dtype)), dim or range(x.dim()), keepdim).to(dtype or x.dtype)


def _variance_and_mean(
    x: Tensor, dim: Sequence[int] | None = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    axes = dim or range(x.dim())
    mean = _average(_wide(x), axes)
    centred = x - mean
    variance = _average(centred * centred, axes, keepdim, 1 if correction is None else correction)
    return variance.to(x.dtype), mean.reshape(variance.shape).to(x.dtype)


def _standardised(x: Tensor, axes: Sequence[int], eps: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Also gives the mean, the variance and the reciprocal of the deviation, all in at least 32 bits."""
    variance, mean = _variance_and_mean(_wide(x), axes, correction=0, keepdim=True)
    reciprocal = torch.rsqrt(variance + eps)
    return (_wide(x) - mean) * reciprocal, mean, variance, reciprocal


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sequence[int]) -> Tensor:
    x = x if weight is None else x * weight.reshape(shape)
    return x if bias is None else x + bias.reshape(shape)


def _per_channel(x: Tensor) -> list[int]:
    return [x.shape[1]] + [1] * (x.dim() - 2)


def _batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, momentum: float, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    shape, reciprocal = _per_channel(x), torch.rsqrt(_wide(variance) + eps)
    y = _affine((_wide(x) - mean.reshape(shape)) * reciprocal.reshape(shape), weight, bias, shape).to(x.dtype)
    return (y, x.new_zeros(0), x.new_zeros(0)) if x.device.type == "cpu" else (y, _wide(mean).clone(), reciprocal)


def _batch_statistics(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> tuple[Tensor, ...]:
    y, *statistics = _standardised(x, [0, *range(2, x.dim())], eps)
    return _affine(y, weight, bias, _per_channel(x)).to(x.dtype), *(each.flatten() for each in statistics)


def _saved(statistic: Tensor, x: Tensor) -> Tensor:
    """In the type that PyTorch's own kernel gives it."""
    return statistic.to(x.dtype) if x.device.type == "cpu" else statistic


def _batch_norm_without_statistics(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, training: bool, momentum: float, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    y, mean, _, reciprocal = _batch_statistics(x, weight, bias, eps)
    return y, _saved(mean, x), _saved(reciprocal, x)


def _training_batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    old_mean: Tensor,
    old_variance: Tensor,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    if not training:
        results = _batch_norm(x, weight, bias, old_mean, old_variance, momentum, eps)
        return *results, old_mean.clone(), old_variance.clone()
    y, mean, variance, reciprocal = _batch_statistics(x, weight, bias, eps)
    count = x.numel() // x.shape[1]
    updates = ((old_mean, mean), (old_variance, variance * count / (count - 1)))
    running = ((_wide(old) * (1 - momentum) + new * momentum).to(old.dtype) for old, new in updates)
    return y, _saved(mean, x), _saved(reciprocal, x), *running


def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    y, mean, _, reciprocal = _standardised(x, range(x.dim() - len(shape), x.dim()), eps)
    return _affine(y, weight, bias, shape).to(x.dtype), _saved(mean, x), _saved(reciprocal, x)


def _group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, batch: int, channels: int, _: int, groups: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    grouped = x.unflatten(1, (groups, channels // groups))
    y, mean, _, reciprocal = _standardised(grouped, range(2, grouped.dim()), eps)
    y = _affine(y.flatten(1, 2), weight, bias, _per_channel(x)).to(x.dtype)
    return y, mean.reshape(batch, groups).to(x.dtype), reciprocal.reshape(batch, groups).to(x.dtype)


def _squeeze(x: Tensor, axes: Sequence[int]) -> Tensor:
    dropped = {axis % max(x.dim(), 1) for axis in axes}
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in dropped or size != 1])


def _cut_and_pad(x: Tensor, sides: Sequence[int], value: float = 0) -> Tensor:
    if not any(isinstance(each, int) and each < 0 for each in sides):
        return NotImplemented
    for axis, (low, high) in enumerate(zip(sides[::2], sides[1::2]), 1):
        x = aten.slice(x, -axis, max(-low, 0), high if high < 0 else None)
    return aten.constant_pad_nd(x, [max(each, 0) for each in sides], value)


def _integer_power(x: Tensor, exponent: float) -> Tensor:
    if x.is_floating_point() or x.is_complex():
        return NotImplemented
    if isinstance(exponent, float):
        return x.to(torch.get_default_dtype()) ** exponent
    return math.prod([x] * exponent, start=torch.ones_like(x)) if exponent in range(64) else NotImplemented


def _as_strided(x: Tensor, sizes: Sequence[int], strides: Sequence[int], offset: int | None = None) -> Tensor:
    """IREE takes every tensor to be contiguous, and to start its memory."""
    old, new = ([each for each in zip(*pair) if each[0] != 1] for pair in ((x.shape, x.stride()), (sizes, strides)))
    if old == new and offset in (None, x.storage_offset()):
        return x.reshape(sizes).clone()
    if x.is_contiguous() and not x.storage_offset():
        return NotImplemented
    raise ValueError("aten.as_strided needs a contiguous tensor that is no slice of another")


def _put_where(x: Tensor, indices: Sequence[Tensor | None], value: Tensor, accumulate: bool = False) -> Tensor:
    """One value under a mask needs no list of the places."""
    mask = indices[0] if len(indices) == 1 else None
    if mask is None or mask.dtype != torch.bool or value.dim() or accumulate:
        return NotImplemented
    return torch.where(mask.reshape(*mask.shape, *[1] * (x.dim() - mask.dim())), value.to(x.device, x.dtype), x)

"""Where a model is better traced otherwise than Inductor does."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ckiree.runtime.torch_internals import BATCH_NORMS

aten = torch.ops.aten
Rule = Callable[..., Any]


def decompositions(inductors: dict[Any, Rule]) -> dict[Any, Rule]:
    """Max pooling's gradient stays whole, where it would become a scatter. Group norm keeps its image's axes.

    Batch norm and its gradient become multiply-adds, whose few factors a convolution can keep in registers.
    """
    table = {op: rule for op, rule in inductors.items() if op is not aten.max_pool2d_with_indices_backward.default}
    table |= {aten.native_group_norm.default: _group_norm, aten.native_group_norm_backward.default: _group_gradients}
    wrapped = dict.fromkeys(BATCH_NORMS, _batch_norm) | {aten.native_batch_norm_backward.default: _batch_gradients}
    return table | {op: functools.partial(rule, table[op]) for op, rule in wrapped.items() if op in table}


def _along_channels(values: Tensor, x: Tensor) -> Tensor:
    return values.view(-1, *[1] * (x.dim() - 2))


def _scale(reciprocal: Tensor, weight: Tensor | None) -> Tensor:
    return reciprocal if weight is None else reciprocal * weight


def _batch_norm(usual: Rule, x: Tensor, weight: Tensor | None, bias: Tensor | None, *others: Any) -> Any:
    is_training = others[-3]
    if not is_training or x.dim() < 3:
        return usual(x, weight, bias, *others)
    _, mean, reciprocal, *running = usual(wide := _wide(x), None, None, *others)
    scale = _scale(reciprocal, weight)
    shift = -(mean * scale) if bias is None else bias - mean * scale
    return (wide * _along_channels(scale, x) + _along_channels(shift, x)).to(x.dtype), mean, reciprocal, *running


def _batch_gradients(usual: Rule, dy: Tensor, x: Tensor, weight: Tensor | None, *others: Any) -> Any:
    _, _, mean, reciprocal, is_training, _, needs = others
    if not is_training or x.dim() < 3:
        return usual(dy, x, weight, *others)
    # If dy were widened too, Inductor would drop its rounding, and we would store it at twice the size.
    wide, axes = _wide(x), [0, *range(2, x.dim())]
    sums, products = dy.sum(axes, dtype=wide.dtype), (dy * (wide - _along_channels(mean, x))).sum(axes)
    scale, share, to_weight = _scale(reciprocal, weight), -x.shape[1] / x.numel(), products * reciprocal
    slope = to_weight * share * reciprocal * scale
    shift = sums * share * scale - slope * mean
    dx = dy * _along_channels(scale, x) + (wide * _along_channels(slope, x) + _along_channels(shift, x))
    dtype = (x if weight is None else weight).dtype
    return dx.to(x.dtype), *(each.to(dtype) if wanted else None for each, wanted in zip((to_weight, sums), needs[1:]))


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _in_groups(each_channel: Tensor, groups: int) -> Tensor:
    """From [N, C, 1...] to [N, groups, C / groups]."""
    return each_channel.reshape(each_channel.shape[0], groups, each_channel.shape[1] // groups)


def _for_channels(each_group: Tensor, x: Tensor) -> Tensor:
    """From [N, groups] to [N, C, 1...]."""
    batch, groups = each_group.shape
    repeated = _wide(each_group).unsqueeze(2).expand(batch, groups, x.shape[1] // groups)
    return repeated.reshape(*x.shape[:2], *[1] * (x.dim() - 2))


def _scaled(values: Tensor, weight: Tensor | None) -> Tensor:
    return values if weight is None else values * weight.reshape(values.shape[1:])


def _pixel_sums(x: Tensor) -> Tensor:
    dtype = torch.promote_types(x.dtype, torch.float32)
    return x.sum(list(range(2, x.dim())), keepdim=True, dtype=dtype) if x.dim() > 2 else x.to(dtype)


def _group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, batch: int, channels: int, _: int, groups: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """A group's variance is the mean of its channels' variances, and the variance of their means."""
    wide = _wide(x)
    spatial = (wide, list(range(2, x.dim()))) if x.dim() > 2 else (wide.unsqueeze(2), [2])
    variances, means = (_in_groups(each, groups) for each in torch.var_mean(*spatial, correction=0, keepdim=True))
    between, mean = torch.var_mean(means, 2, correction=0)
    reciprocal = torch.rsqrt(variances.mean(2) + between + eps)
    y = (wide - _for_channels(mean, x)) * _scaled(_for_channels(reciprocal, x), weight)
    y = y if bias is None else y + bias.reshape(channels, *[1] * (x.dim() - 2))
    return y.to(x.dtype), mean.to(x.dtype), reciprocal.to(x.dtype)


def _group_gradients(
    dy: Tensor, x: Tensor, mean: Tensor, reciprocal: Tensor, weight: Tensor | None,
    batch: int, channels: int, pixels: int, groups: int, needs: Sequence[bool],
) -> tuple[Tensor | None, ...]:  # fmt: skip
    centred, each_channel = _wide(x) - _for_channels(mean, x), _for_channels(reciprocal, x)
    sums, products = _pixel_sums(dy), _pixel_sums(dy * centred)
    share = _wide(reciprocal) / (channels // groups * pixels)
    shift, slope = (_in_groups(_scaled(each, weight), groups).sum(2) * share for each in (sums, products))
    slope = slope * _wide(reciprocal) * _wide(reciprocal)
    dx = dy * _scaled(each_channel, weight) - centred * _for_channels(slope, x) - _for_channels(shift, x)
    found = dx, (products * each_channel).sum(0).reshape(channels), sums.sum(0).reshape(channels)
    return tuple(each.to(x.dtype) if is_needed else None for each, is_needed in zip(found, needs))

"""Where a model is better traced otherwise than Inductor does, before its two passes are parted."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

aten = torch.ops.aten
_CONVERT = torch.ops.prims.convert_element_type.default


def decompositions(inductors: dict[Any, Callable[..., Any]]) -> dict[Any, Callable[..., Any]]:
    """Group norm keeps its image's axes, and max pooling's gradient stays whole, where it would become a scatter."""
    table = {op: rule for op, rule in inductors.items() if op is not aten.max_pool2d_with_indices_backward.default}
    return table | {aten.native_group_norm.default: _group_norm, aten.native_group_norm_backward.default: _gradients}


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
    return x.sum(list(range(2, x.dim())), keepdim=True) if x.dim() > 2 else x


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


def _gradients(
    dy: Tensor, x: Tensor, mean: Tensor, reciprocal: Tensor, weight: Tensor | None,
    batch: int, channels: int, pixels: int, groups: int, needs: Sequence[bool],
) -> tuple[Tensor | None, ...]:  # fmt: skip
    """Of group norm."""
    dy, centred, each_channel = _wide(dy), _wide(x) - _for_channels(mean, x), _for_channels(reciprocal, x)
    sums, products = _pixel_sums(dy), _pixel_sums(dy * centred)
    share = _wide(reciprocal) / (channels // groups * pixels)
    shift, slope = (_in_groups(_scaled(each, weight), groups).sum(2) * share for each in (sums, products))
    slope = slope * _wide(reciprocal) * _wide(reciprocal)
    dx = dy * _scaled(each_channel, weight) - centred * _for_channels(slope, x) - _for_channels(shift, x)
    found = dx, (products * each_channel).sum(0).reshape(channels), sums.sum(0).reshape(channels)
    return tuple(each.to(x.dtype) if is_needed else None for each, is_needed in zip(found, needs))


def recompute_masks(graph: Graph) -> None:
    """A ReLU's gradient tests its output. After a normalisation, whose input is read there anyway, it tests that."""
    for test in graph.find_nodes(op="call_function", target=aten.le.Scalar):
        output = test.args[0]
        while output.target in (aten.alias.default, aten.detach.default):
            output = output.args[0]
        if output.target is aten.relu.default and test.args[1] == 0:
            source, *others = _sources(output.args[0], set())
            if not others and _is_normalised(source):
                test.update_arg(0, output.args[0])


def _sources(node: Node, seen: set[Node]) -> list[Node]:
    """The tensors of its own size that sums, products and conversions make it of."""
    if node in seen:
        return []
    seen.add(node)
    if node.target not in (_CONVERT, aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor):
        return [node]
    operands = [each for each in node.all_input_nodes if _sizes(each) == _sizes(node)]
    return [source for each in operands for source in _sources(each, seen)] if operands else [node]


def _sizes(node: Node) -> str:
    """Comparing symbols themselves would add guards."""
    return str(getattr(node.meta.get("val"), "shape", None))


def _is_normalised(node: Node) -> bool:
    return any(
        user.target is aten.var_mean.correction or user.target is _CONVERT and _is_normalised(user)
        for user in node.users
    )

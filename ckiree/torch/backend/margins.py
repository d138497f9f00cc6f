"""Makes zeros that are added before a convolution, and results that are cut off after it, part of its own padding.

That is how PyTorch's models get causal and "same" layers, since its operator pads both ends alike.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from ckiree.torch.backend.convolutions import BACKWARD, FORWARD, UNEVEN, routed
from ckiree.torch.backend.inductor import has_static_inputs, is_zero
from ckiree.torch.conv_problems import Layer, output_size

aten = torch.ops.aten
_SPARE = (aten.constant_pad_nd.default, aten.slice_scatter.default)
Margins = list[list[int]]  # Before and after each spatial axis.


def absorb_margins(graph: Graph) -> None:
    for node in [each for each in graph.nodes if each.target in (FORWARD, BACKWARD)]:
        found = has_static_inputs(node) and routed(node)
        if found and found.is_all_ours and not found.layer.output_size:
            (_absorb_forward if node.target is FORWARD else _absorb_backward)(node, found.layer)
    graph.eliminate_dead_code(lambda node: node.target not in _SPARE or node.is_impure())


def _absorb_forward(node: Node, layer: Layer) -> None:
    x, margins = _unpadded(node.args[0], layer)
    cut, *others = node.users or [node]
    if _is_plain(cut, aten.slice.Tensor) and not others and (less := _cropped(layer, margins, *cut.args[1:])):
        margins, node.meta["val"] = less, cut.meta["val"]
        _replace(cut, node)
    _set_margins(node, layer, margins, {0: x})


def _absorb_backward(node: Node, layer: Layer) -> None:
    (dy, padded), (x, margins) = node.args[:2], _unpadded(node.args[1], layer)
    to_x = next((each for each in node.users if each.target is operator.getitem and each.args[1] == 0), None)
    if x is not padded and to_x:
        inverse = (to_x, [-each for each in padded.args[1]])
        if all(each.target is padded.target and each.args[:2] == inverse for each in to_x.users):
            for cut in list(to_x.users):
                to_x.meta["val"] = cut.meta["val"]
                _replace(cut, to_x)
            node.meta["val"] = (to_x.meta["val"], *node.meta["val"][1:])
        else:
            x, margins = padded, _own_margins(layer)
    is_spread = _is_plain(dy, aten.slice_scatter.default) and is_zero(dy.args[0])
    if is_spread and (less := _cropped(layer, margins, *dy.args[2:])):
        _sum_without_zeros(dy)
        dy, margins = dy.args[1], less
    _set_margins(node, layer, margins, {0: dy, 1: x})


def _sum_without_zeros(spread: Node) -> None:
    """On a GPU, Inductor has already made the bias's gradient a sum of its own."""
    values, axis = spread.args[1], spread.args[2] if len(spread.args) > 2 else 0
    for user in list(spread.users):
        if _is_plain(user, aten.sum.dim_IntList) and axis in (user.args[1] or ()):
            user.update_arg(0, values)


def _own_margins(layer: Layer) -> Margins:
    return [list(pair) for pair in zip(layer.window.before, layer.window.after)]


def _is_plain(node: Node, target: Any) -> bool:
    """Whether it calls the target on tensors of static sizes, and on numbers."""
    return node.target is target and not node.kwargs and has_static_inputs(node)


def _is_overwritten(node: Any) -> bool:
    """Whether it shows an input that the graph writes to, so that the backward pass could not read it again."""
    if getattr(node.target, "is_view", False) or node.target is operator.getitem:
        return _is_overwritten(node.args[0])
    return any(each.target is aten.copy_.default and each.args[0] is node for each in node.users)


def _unpadded(x: Any, layer: Layer) -> tuple[Node, Margins]:
    """What the input is a padded copy of, and the margins that it then needs."""
    margins = _own_margins(layer)
    if not _is_plain(x, aten.constant_pad_nd.default) or any(x.args[2:]) or _is_overwritten(x.args[0]):
        return x, margins
    sides = x.args[1]  # From the last axis.
    if min(sides, default=0) < 0 or any(sides[2 * len(margins) :]) or not x.args[0].meta["val"].numel():
        return x, margins
    for margin, before, after in zip(reversed(margins), sides[::2], sides[1::2]):
        margin[:] = margin[0] + before, margin[1] + after
    return x.args[0], margins


def _cropped(
    layer: Layer, margins: Margins, axis: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Margins | None:
    """The margins that give only these results along an axis, if some do."""
    axis, window = axis % len(layer.y), layer.window
    if axis < 2 or step != 1 or not (kept := range(layer.y[axis])[start:end]):
        return None
    stride, (before, after) = window.stride[axis - 2], margins[axis - 2]
    less = [before - kept.start * stride, max(after - (layer.y[axis] - kept.stop) * stride, 0)]
    # The layer's input may hold some of the margins.
    lost = before + after - sum(less)
    smaller = [size - lost * (number == axis) for number, size in enumerate(layer.x)]
    if less[0] < 0 or output_size(smaller, layer.w, window)[axis - 2] != len(kept):
        return None
    return [less if number == axis else each for number, each in enumerate(margins, 2)]


def _replace(node: Node, by: Node) -> None:
    node.replace_all_uses_with(by)
    node.graph.erase_node(node)


def _set_margins(node: Node, layer: Layer, margins: Margins, operands: dict[int, Any]) -> None:
    if margins == _own_margins(layer) and all(node.args[place] is each for place, each in operands.items()):
        return
    padding = [side for ends in zip(*margins) for side in ends]
    changes = operands | {4 if node.target is FORWARD else 5: padding}
    node.target, node.args = UNEVEN[node.target], tuple(changes.get(*each) for each in enumerate(node.args))

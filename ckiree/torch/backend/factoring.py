"""Takes out of a sum the factors that only an earlier sum gives, so that one pass over the images serves both.

Behind squeeze-and-excitation, batch norm sums (a + p * b) over all pixels, where p follows from each image's own sum.
That is the sum over the batch of (sum of a) + p * (sum of b), and those two need not wait for p.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from ckiree.torch.backend.arrays import SMALL
from ckiree.torch.backend.inductor import call, is_static, is_zero

aten = torch.ops.aten
_SUM, _CONVERT = aten.sum.dim_IntList, torch.ops.prims.convert_element_type.default
_LINEAR = (_CONVERT, aten.expand.default, aten.where.self, aten.add.Tensor, aten.mul.Tensor, aten.div.Scalar)
_MOST_TERMS, _MOST_DEPTH = 2, 8


class _Term(NamedTuple):
    """The product of the two. None stands for 1."""

    factor: Node | None  # The same for all pixels.
    image: Node | None


class _NotLinear(Exception):
    pass


def factor_sums(graph: Graph) -> None:
    late: dict[Node, Any] = {}  # Small results of sums over each image's pixels, with the shape of those images.
    for node in list(graph.nodes):
        axes, shape = _summed(node)
        if axes == set(range(2, len(shape))) and axes:
            late[node] = shape
        elif axes == {0, *range(2, len(shape))} and shape in late.values():
            _factor(node, {each for each, source in late.items() if source == shape})
        elif not _is_image(node) and (found := next((late[e] for e in node.all_input_nodes if e in late), None)):
            late[node] = found


def _summed(node: Node) -> tuple[set[int], tuple[int, ...]]:
    if node.target is not _SUM or not _is_image(node.args[0]) or node.meta["val"].dtype == torch.float64:
        return set(), ()
    shape = tuple(node.args[0].meta["val"].shape)
    return {each % len(shape) for each in node.args[1] or ()}, shape


def _is_image(node: Any) -> bool:
    value: Any = getattr(node, "meta", {}).get("val")
    return is_static(value) and value.is_floating_point() and value.numel() > SMALL and math.prod(value.shape[2:]) > 1


def _factor(total: Node, late: set[Node]) -> None:
    graph, image, result = total.graph, total.args[0], total.meta["val"]
    before, shape = total.prev, list(image.meta["val"].shape)
    with graph.inserting_before(total):
        try:
            terms = _Splitter(graph, late, shape).terms(image, _MOST_DEPTH)
        except _NotLinear:
            terms = []
        if terms:
            each_image = functools.reduce(_binary(graph, aten.add), (_pixel_sum(graph, each, shape) for each in terms))
            summed = call(graph, _SUM, each_image, *total.args[1:])
            total.replace_all_uses_with(_as(graph, summed, result.dtype))
    node = total if terms else total.prev
    while node is not before:  # What is unused must not count as a reader.
        node, last = node.prev, node
        if not last.users:
            graph.erase_node(last)


def _as(graph: Graph, node: Node, dtype: torch.dtype) -> Node:
    return node if node.meta["val"].dtype == dtype else call(graph, _CONVERT, node, dtype)


def _binary(graph: Graph, packet: Any) -> Any:
    return lambda left, right: right if left is None else call(graph, packet.Tensor, left, right)


def _pixel_sum(graph: Graph, term: _Term, shape: list[int]) -> Node:
    if term.image is None:
        return call(graph, aten.mul.Tensor, term.factor, math.prod(shape[2:]))
    whole = call(graph, aten.expand.default, _as(graph, term.image, torch.float32), shape)
    return _binary(graph, aten.mul)(term.factor, call(graph, _SUM, whole, list(range(2, len(shape))), True))


class _Splitter:
    def __init__(self, graph: Graph, late: set[Node], shape: list[int]) -> None:
        self._graph, self._late, self._small = graph, late, (*shape[:2], *[1] * (len(shape) - 2))

    def terms(self, node: Any, depth: int) -> list[_Term]:
        """There are none if it has no late factor."""
        if isinstance(node, Node) and node in self._late and node.meta["val"].shape == self._small:
            return [_Term(_as(self._graph, node, torch.float32), None)]
        if not depth or not _is_image(node) or node.target not in _LINEAR or node.kwargs:
            return []
        parts = [self.terms(each, depth - 1) for each in node.args]
        found = self._combined(node, parts) if any(parts) else []
        if len(found) > _MOST_TERMS:
            raise _NotLinear
        return found

    def _combined(self, node: Node, parts: list[list[_Term]]) -> list[_Term]:
        graph, times = self._graph, _binary(self._graph, aten.mul)
        match node.target.overloadpacket.__name__, parts, node.args:
            case "convert_element_type" | "expand", [terms, _], _:
                return terms
            case "add", _, [Node(), Node()]:
                return [term for terms, each in zip(parts, node.args) for term in terms or [_Term(None, each)]]
            case "div", [[_Term(Node() as factor, image)], []], [_, int() | float() as number]:
                return [_Term(call(graph, aten.div.Tensor, factor, number), image)]
            case ("mul", [terms, []], [_, Node() as other]) | ("mul", [[], terms], [Node() as other, _]):
                return [_Term(factor, times(image, other)) for factor, image in terms]
            case "where", [[], [], terms], [mask, zero, _] if is_zero(zero):
                one = call(graph, aten.add.Tensor, zero, 1)
                return [_Term(factor, call(graph, node.target, mask, zero, image or one)) for factor, image in terms]
        raise _NotLinear

"""IREE computes on many an operator's unsigned bytes as on signed ones, so it gets them as 32-bit integers."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

aten = torch.ops.aten

_MOVERS = {
    "_to_copy", "alias", "as_strided", "cat", "clone", "copy", "diagonal", "embedding", "expand", "flip", "gather",
    "index", "index_select", "permute", "repeat", "select", "slice", "split_with_sizes", "squeeze", "sym_size",
    "unsqueeze", "view",
}  # fmt: skip


def widen_bytes(graph: Graph) -> None:
    """Results that were bytes become bytes again, and so wrap as they did."""
    for node in list(graph.nodes):
        narrow = [each for each in node.all_input_nodes if _is_bytes(each.meta.get("val"))]
        library, _, name = str(node.target).partition(".")
        if not narrow or node.op != "call_function" or library != "aten" or name.partition(".")[0] in _MOVERS:
            continue
        with graph.inserting_before(node):
            for each in narrow:
                node.replace_input_with(each, _converted(each, each.meta["val"].to(torch.int32)))
        if node.kwargs.get("dtype") == torch.uint8:
            node.update_kwarg("dtype", torch.int32)
        for result in (node, *(user for user in node.users if user.target is operator.getitem)):
            old = result.meta["val"]
            result.meta["val"] = torch.fx.node.map_aggregate(old, lambda x: x.to(torch.int32) if _is_bytes(x) else x)
            if _is_bytes(old):
                with graph.inserting_after(result):
                    again = _converted(result, old)
                result.replace_all_uses_with(again, lambda user: user is not again)


def _is_bytes(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype == torch.uint8


def _converted(node: Node, like: torch.Tensor) -> Node:
    new = node.graph.call_function(aten._to_copy.default, (node,), {"dtype": like.dtype})
    new.meta["val"] = like
    return new

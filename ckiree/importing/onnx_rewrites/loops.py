"""Ops that repeat a body."""

from typing import Any

import numpy as np
from onnx.numpy_helper import to_array

from ckiree.importing.onnx_graphs import END, Graph, Rewrite, attribute, refuse


def _loop(graph: Graph, node: Any) -> list[str]:
    """IREE takes only a loop that runs to its count."""
    (count, condition, *carried), body = node.input, attribute(node, "body")
    is_endless = (not condition or graph.value(condition)) and _goes_on(graph, body, body.output[0].name)
    refuse(node, ["a condition that can end a loop"] * (not count or not is_endless))
    refuse(node, ["results that are stacked"] * (len(node.output) > len(carried)))
    return graph.like(node, count, graph.constant(True, bool), *carried)


def _goes_on(graph: Graph, body: Any, condition: str) -> bool:
    """Whether it is true, or the condition that the body was given."""
    for node in (each for each in body.node if condition in each.output):
        if node.op_type in ("Identity", "Cast"):
            return _goes_on(graph, body, node.input[0])
        return node.op_type == "Constant" and bool(to_array(attribute(node, "value")))
    constants = (to_array(each) for each in body.initializer if each.name == condition)
    return condition == body.input[1].name or bool(next(constants, graph.value(condition)))


def _scan(graph: Graph, node: Any) -> list[str]:
    """IREE always scans forward along the first axis."""
    states = len(node.input) - attribute(node, "num_scan_inputs")
    options = [f"scan_{side}_{what}" for side in ("input", "output") for what in ("axes", "directions")]
    given = [attribute(node, each, [0] * (len(node.input) + len(node.output))) for each in options]

    def moved(name: str, old: int, new: int) -> str:
        order = list(range(len(graph.sizes(name))))
        order.insert(new % len(order), order.pop(old))
        return graph.op("Transpose", name, perm=order) if old != new else name

    def flipped(name: str, is_backward: int) -> str:
        return graph.op("Slice", name, [-1], [-END], [0], [-1]) if is_backward else name

    scanned = (flipped(moved(name, axis, 0), back) for name, axis, back in zip(node.input[states:], *given[:2]))
    results = graph.like(node, *node.input[:states], *scanned, without=options)
    stacked = (moved(flipped(name, back), 0, axis) for name, axis, back in zip(results[states:], *given[2:]))
    return [*results[:states], *stacked]


def _recurrent(graph: Graph, node: Any) -> None:
    """IREE would ignore these."""
    lengths, peepholes = (node.input[number] if number < len(node.input) else "" for number in (4, 7))
    steps = graph.sizes(node.input[0])[attribute(node, "layout", 0)]
    given = {"sequence_lens": lengths and not np.all(graph.value(lengths) == steps), "peepholes": peepholes}
    given |= {name: attribute(node, name) for name in ("clip", "input_forget", "activation_alpha", "activation_beta")}
    refuse(node, [name for name, value in given.items() if value])


REWRITES: dict[str, Rewrite] = {"Loop": _loop, "Scan": _scan, **dict.fromkeys(("GRU", "LSTM", "RNN"), _recurrent)}

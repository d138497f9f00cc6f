"""The ONNX ops that IREE refuses or computes wrongly in some of their forms, in terms of others."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ckiree.importing.onnx_graphs import Graph
from ckiree.importing.onnx_rewrites import loops, moves, numbers, quantised, windows

_REWRITES = loops.REWRITES | moves.REWRITES | numbers.REWRITES | quantised.REWRITES | windows.REWRITES
# IREE would take these ops' unsigned bytes for signed ones. Each has the type that it gets instead.
_WIDENED = {"MaxPool": np.float32, **dict.fromkeys(("Abs", "Clip", "Div", "Mod", "Sign", "TopK"), np.int32)}


def rewrite(graph: Graph, node: Any) -> str | Sequence[str] | None:
    if node.op_type in _WIDENED and graph.dtype(node.input[0]) == np.uint8:
        wide = _WIDENED[node.op_type]
        inputs = (graph.cast(each, wide) if each and graph.dtype(each) == np.uint8 else each for each in node.input)
        first, *others = graph.like(node, *inputs, rewritten=True)
        return [graph.cast(first, np.uint8), *others]
    return _REWRITES[node.op_type](graph, node) if node.op_type in _REWRITES else None

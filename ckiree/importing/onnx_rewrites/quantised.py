"""Ops on quantised numbers."""

from typing import Any

import ml_dtypes
import numpy as np

from ckiree.importing.onnx_graphs import Graph, Rewrite, attribute, attributes, refuse


def _quantised_product(graph: Graph, node: Any) -> str:
    """IREE drops the zero points of a batch of matrices."""
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = node.input
    sums = graph.cast(graph.op("MatMulInteger", a, b, a_zero, b_zero), np.float32)
    a_scale, b_scale, scale = (graph.cast(each, np.float32) for each in (a_scale, b_scale, scale))
    a_scale = graph.op("Reshape", a_scale, [-1, 1]) if len(graph.sizes(a_scale)) == 1 else a_scale  # By rows.
    real = graph.op("Mul", sums, graph.op("Mul", a_scale, b_scale))
    return graph.op("QuantizeLinear", real, graph.op("Squeeze", scale), graph.op("Squeeze", zero))


def _quantised_convolution(graph: Graph, node: Any) -> str:
    """IREE mistakes the bias, and scales for each channel."""
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = filter(None, node.input)
    x_scale, x_zero, scale, zero = (graph.op("Squeeze", each) for each in (x_scale, x_zero, scale, zero))
    by_channel = [-1] + [1] * (len(graph.sizes(w)) - 1)
    w, w_zero, *bias = (graph.cast(each, np.float32) for each in (w, w_zero, *bias))
    w = graph.op("Sub", w, graph.op("Reshape", w_zero, by_channel))
    x = graph.op("Sub", graph.cast(x, np.float32), graph.cast(x_zero, np.float32))
    unit = graph.op("Mul", x_scale, graph.op("Reshape", w_scale, by_channel[:-1]))
    return graph.op(
        "QuantizeLinear", graph.op("Mul", graph.op("Conv", x, w, *bias, **attributes(node)), unit), scale, zero
    )


def _dynamic_quantisation(graph: Graph, node: Any) -> list[str]:
    """A tensor of zeros has the scale 1."""
    (x,) = node.input
    low, high = (graph.op(each, graph.op(f"Reduce{each}", x, keepdims=0), 0) for each in ("Min", "Max"))
    scale = graph.op("Div", graph.op("Sub", high, low), 255)
    scale = graph.op("Where", graph.op("Equal", high, low), graph.constant(1, np.float32), scale)
    zero = graph.cast(graph.op("Round", graph.op("Min", graph.op("Div", graph.op("Neg", low), scale), 255)), np.uint8)
    return [graph.op("QuantizeLinear", x, scale, zero), scale, zero]


def _saturating(graph: Graph, node: Any) -> list[str] | None:
    """What is too large for fp8 becomes its largest number."""
    (x, *others), dtype = node.input, graph.dtype(node.output[0])
    if not dtype.name.startswith("float8_e") or not attribute(node, "saturate", 1):
        return None
    scale = others[0] if node.op_type == "QuantizeLinear" else graph.constant(1, np.float32)
    refuse(node, ["several scales for fp8"] * any(size != 1 for size in graph.sizes(scale)))
    wide = np.promote_types(graph.dtype(x), np.float32)
    largest = graph.op("Mul", graph.op("Squeeze", graph.cast(scale, wide)), float(ml_dtypes.finfo(dtype).max))
    inside = graph.op("Clip", graph.cast(x, wide), graph.op("Neg", largest), largest)
    return graph.like(node, graph.cast(inside, graph.dtype(x)) if node.op_type == "QuantizeLinear" else inside, *others)


REWRITES: dict[str, Rewrite] = {
    "DynamicQuantizeLinear": _dynamic_quantisation,
    "QLinearConv": _quantised_convolution,
    "QLinearMatMul": _quantised_product,
    **dict.fromkeys(("Cast", "CastLike", "QuantizeLinear"), _saturating),
}

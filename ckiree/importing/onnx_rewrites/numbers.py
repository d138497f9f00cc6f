"""Norms and other arithmetic."""

from typing import Any

import numpy as np

from ckiree.importing.onnx_graphs import Graph, Rewrite, attribute, refuse

_EXPONENT_BITS = 6  # A larger power of any integer but 0, 1 and -1 overflows.


def _rms_norm(graph: Graph, node: Any) -> str:
    (x, scale), rank = node.input, len(graph.sizes(node.input[0]))
    wide = graph.cast(x, np.promote_types(graph.dtype(x), np.float32))
    mean = graph.op("ReduceMean", graph.op("Mul", wide, wide), range(attribute(node, "axis", -1) % rank, rank))
    normal = graph.op("Div", wide, graph.op("Sqrt", graph.op("Add", mean, attribute(node, "epsilon", 1e-5))))
    return graph.op("Mul", graph.cast(normal, graph.dtype(scale)), scale)


def _lp_norm(graph: Graph, node: Any) -> str:
    """A row of zeros stays as it is."""
    (x,), (normal,) = node.input, graph.like(node, *node.input)
    return graph.op("Where", graph.op("Greater", graph.op("Abs", x), 0), normal, x)


def _local_response_norm(graph: Graph, node: Any) -> str | None:
    """In 16 bits, the squares would overflow."""
    (x,), dtype = node.input, graph.dtype(node.input[0])
    if dtype.itemsize > 2:
        return None
    return graph.cast(graph.like(node, graph.cast(x, np.float32))[0], dtype)


def _integer_power(graph: Graph, node: Any) -> str | None:
    """By squaring. IREE would cut off a float that may be a little too small."""
    (x, exponent), dtype = node.input, graph.dtype(node.input[0])
    if dtype.kind != "i":
        return None
    is_whole = (
        graph.dtype(exponent).kind == "i" or (known := graph.value(exponent)) is not None and not (known % 1).any()
    )
    refuse(node, ["fractional powers of integers"] * (not is_whole))
    exponent, one = graph.cast(exponent, dtype), graph.constant(1, dtype)
    vanishes = graph.op("And", graph.op("Less", exponent, 0), graph.op("Greater", graph.op("Abs", x), 1))
    rest, power = graph.op("Abs", exponent), one
    for bit in range(_EXPONENT_BITS + 1):
        is_set = graph.op("Mod", rest, 2) if bit < _EXPONENT_BITS else rest
        power = graph.op("Mul", power, graph.op("Where", graph.op("Greater", is_set, 0), x, one))
        x, rest = graph.op("Mul", x, x), graph.op("Div", rest, 2)
    return graph.op("Where", vanishes, graph.constant(0, dtype), power)


def _determinant(graph: Graph, node: Any) -> None:
    refuse(node, ["pivoting"])


def _suppression(graph: Graph, node: Any) -> None:
    refuse(node, ["a score threshold"] * any(node.input[4:]))


def _shift(graph: Graph, node: Any) -> None:
    refuse(node, ["signed types"] * (graph.dtype(node.input[0]).kind == "i"))


REWRITES: dict[str, Rewrite] = {
    "BitShift": _shift,
    "Det": _determinant,
    "LpNormalization": _lp_norm,
    "LRN": _local_response_norm,
    "NonMaxSuppression": _suppression,
    "Pow": _integer_power,
    "RMSNormalization": _rms_norm,
}

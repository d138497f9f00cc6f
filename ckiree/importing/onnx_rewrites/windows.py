"""Pools, transposed convolutions and sampling."""

import itertools
from typing import Any

import numpy as np
from onnx import helper

from ckiree.importing.onnx_graphs import END, Graph, Rewrite, attribute, attributes, refuse


def _average_pool(graph: Graph, node: Any) -> str | None:
    """IREE miscounts a last window that reaches beyond the padding. The same pool of ones counts it."""
    if not attribute(node, "ceil_mode") or attribute(node, "auto_pad", "NOTSET").startswith("SAME"):
        return None
    (x,), rank = node.input, len(attribute(node, "kernel_shape"))
    low, high = np.reshape(attribute(node, "pads", [0] * 2 * rank), (2, rank))
    strides = np.array(attribute(node, "strides", [1] * rank))

    def padded(image: str, before: Any, after: Any, value: int = 0) -> str:
        return graph.op("Pad", image, [0, 0, *before, 0, 0, *after], value)

    sides = [graph.size(x, axis) for axis in range(2, 2 + rank)]
    one = helper.make_tensor("one", helper.np_dtype_to_tensor_dtype(graph.dtype(x)), [1], [1])
    ones = graph.op("ConstantOfShape", graph.op("Concat", [1, 1], *sides, axis=0), value=one)
    counted = padded(padded(ones, low, high, attribute(node, "count_include_pad", 0)), 0 * low, strides - 1)
    plain = attributes(node, ceil_mode=None, pads=None, auto_pad=None, count_include_pad=1)
    y = graph.op(
        "Div", *(graph.op(node.op_type, each, **plain) for each in (padded(x, low, high + strides - 1), counted))
    )
    starts_inside = graph.op("Div", graph.op("Add", graph.op("Concat", *sides, axis=0), low + strides - 1), strides)
    return graph.op("Slice", y, [0] * rank, starts_inside, range(2, 2 + rank))


def _max_pool(graph: Graph, node: Any) -> list[str] | None:
    """IREE's indices start again in each channel, where ONNX's count through the whole tensor."""
    if not any(node.output[1:]):
        return None
    (x,), (low, high) = node.input, np.reshape(attribute(node, "pads", []), (2, -1)).tolist()
    is_uneven = low != high or attribute(node, "auto_pad", "NOTSET").startswith("SAME")
    refuse(node, ["indices with uneven padding"] * is_uneven)
    (y, places), shape, rank = graph.like(node, x), graph.op("Shape", x), len(graph.sizes(x))
    images = graph.op("Slice", shape, [0], [2])
    count, pixels = (
        graph.op("ReduceProd", each, keepdims=0) for each in (images, graph.op("Slice", shape, [2], [rank]))
    )
    firsts = graph.op("Mul", graph.op("Range", graph.constant(0), count, 1), pixels)
    return [
        y,
        graph.op("Add", places, graph.op("Reshape", firsts, graph.op("Concat", images, [1] * (rank - 2), axis=0))),
    ]


def _transposed_convolution(graph: Graph, node: Any) -> str | None:
    """IREE fails on groups of one channel, so each gets a second."""
    x, weights, *bias = filter(None, node.input)
    if attribute(node, "group", 1) == 1 or graph.sizes(weights)[1] != 1:
        return None
    twice = graph.op("ConvTranspose", x, graph.op("Concat", weights, weights, axis=1), **attributes(node))
    y = graph.op("Slice", twice, [0], [END], [1], [2])
    return graph.op("Add", y, graph.op("Reshape", *bias, [-1] + [1] * (len(graph.sizes(x)) - 2))) if bias else y


def _grid_sample(graph: Graph, node: Any) -> str | None:
    """The weighted sum of the nearest pixel, or of all its neighbours."""
    x, grid = node.input
    mode, padding = attribute(node, "mode", "linear"), attribute(node, "padding_mode", "zeros")
    if "cubic" in mode or padding == "reflection":
        return None
    rank, real = len(graph.sizes(x)) - 2, np.promote_types(graph.dtype(grid), np.float32)
    points = graph.op("Reshape", graph.cast(grid, real), [0, 1, -1, rank])
    axes = []
    for axis in range(rank):
        size = graph.cast(graph.size(x, 2 + axis), real)
        last, along = graph.op("Sub", size, 1), graph.op("Gather", points, graph.constant(rank - 1 - axis), axis=3)
        reach = last if attribute(node, "align_corners") else size
        place = graph.op("Mul", graph.op("Add", graph.op("Mul", along, reach), last), 0.5)
        axes.append(_neighbours(graph, place, last, is_nearest=mode == "nearest", has_zeros=padding == "zeros"))

    pixels, channels = graph.op("Reshape", x, [0, 0, -1]), graph.op("Concat", [1], graph.size(x, 1), [1], axis=0)
    terms = []
    for (place, weight), *others in itertools.product(*axes):
        for axis, (inner, factor) in enumerate(others, 3):
            place = graph.op("Add", graph.op("Mul", place, graph.size(x, axis)), inner)
            weight = graph.op("Mul", weight, factor)
        taken = graph.op("GatherElements", pixels, graph.op("Expand", place, channels), axis=2)
        terms.append(graph.op("Mul", graph.cast(taken, real), weight))
    sizes = [graph.size(x, 0), graph.size(x, 1), *(graph.size(grid, 1 + axis) for axis in range(rank))]
    total = graph.cast(graph.op("Sum", *terms), graph.dtype(x))
    return graph.op("Reshape", total, graph.op("Concat", *sizes, axis=0))


def _neighbours(graph: Graph, place: str, last: str, *, is_nearest: bool, has_zeros: bool) -> list[tuple[str, str]]:
    """The index and the weight of each, along one axis."""
    below = graph.op("Round" if is_nearest else "Floor", place)
    share = graph.op("Mul", below, 0) if is_nearest else graph.op("Sub", place, below)
    weighted = [(below, graph.op("Add", graph.op("Neg", share), 1)), (graph.op("Add", below, 1), share)]
    found = []
    for index, weight in weighted[: 1 if is_nearest else 2]:
        inside = graph.op("Min", graph.op("Max", index, 0), last)
        counts = graph.cast(graph.op("Equal", inside, index), graph.dtype(weight))
        found.append((graph.cast(inside, np.int64), graph.op("Mul", weight, counts) if has_zeros else weight))
    return found


REWRITES: dict[str, Rewrite] = {
    "AveragePool": _average_pool,
    "ConvTranspose": _transposed_convolution,
    "GridSample": _grid_sample,
    "MaxPool": _max_pool,
}

"""The ONNX ops that IREE refuses or computes wrongly in some of their forms, in terms of others."""

import itertools
from typing import Any

import numpy as np
from onnx import helper

from ckiree.importing.onnx_graphs import Graph, Rewrite, attribute, is_symbol, refuse

_END = np.iinfo(np.int64).max


def _shape(graph: Graph, name: str) -> list[int]:
    return graph.shape(name) or []


def _attributes(node: Any, **changes: Any) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute} | changes


def _size(graph: Graph, name: str, axis: int) -> str:
    """As a tensor of one element."""
    return graph.op("Gather", graph.op("Shape", name), [axis])


def _cast(graph: Graph, name: str, dtype: Any) -> str:
    is_same = graph.dtype(name) == dtype
    return name if is_same else graph.op("Cast", name, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def _depth_to_space(graph: Graph, node: Any) -> str:
    x, block = node.input[0], attribute(node, "blocksize")
    batch, channels, height, width = (_size(graph, x, axis) for axis in range(4))
    channels, blocks = graph.op("Div", channels, block * block), [[block], [block]]
    is_depth_first = attribute(node, "mode", "DCR") == "DCR"
    split = [*blocks, channels] if is_depth_first else [channels, *blocks]
    x = graph.op("Reshape", x, graph.op("Concat", batch, *split, height, width, axis=0))
    x = graph.op("Transpose", x, perm=[0, 3, 4, 1, 5, 2] if is_depth_first else [0, 1, 4, 2, 5, 3])
    grown = (graph.op("Mul", size, block) for size in (height, width))
    return graph.op("Reshape", x, graph.op("Concat", batch, channels, *grown, axis=0))


def _expand(graph: Graph, node: Any) -> str | None:
    """A run-time size may be 1, unless it is seen to be the one that is asked for."""
    (x, target), old = node.input, _shape(graph, node.input[0])
    (rank,), wanted = _shape(graph, target), graph.value(target)
    for axis in range(-min(len(old), rank), 0) if not is_symbol(rank) else ():
        if is_symbol(old[axis]) and (wanted is None or wanted[axis] not in (1, old[axis])):
            size = graph.op("Squeeze", _size(graph, x, len(old) + axis))
            count = graph.op("Max", size, graph.op("Squeeze", graph.op("Gather", target, [rank + axis])))
            places = graph.op("Range", graph.constant(0), count, 1)
            x = graph.op("Gather", x, graph.op("Min", places, graph.op("Sub", size, 1)), axis=len(old) + axis)
    return graph.op("Expand", x, target) if x != node.input[0] else None


def _average_pool(graph: Graph, node: Any) -> str | None:
    """A last window that reaches beyond the padding counts the padding, and not what lies beyond."""
    if not attribute(node, "ceil_mode") or not attribute(node, "count_include_pad"):
        return None
    x, pads = node.input[0], attribute(node, "pads", [])
    if any(pads):  # The larger image could take one more window, which would start in the padding.
        x = graph.op("Pad", x, [0, 0, *pads[: len(pads) // 2], 0, 0, *pads[len(pads) // 2 :]])
    y = graph.op("AveragePool", x, **_attributes(node, count_include_pad=0, pads=[0] * len(pads) or None))
    sizes = zip(pads[: len(pads) // 2], attribute(node, "strides", [1] * len(pads)))
    for axis, (low, stride) in enumerate(sizes if any(pads) else (), 2):
        most = graph.op("Div", graph.op("Add", _size(graph, node.input[0], axis), low + stride - 1), stride)
        y = graph.op("Slice", y, [0], most, [axis])
    return y


def _pad(graph: Graph, node: Any) -> str | None:
    """Negative padding cuts, and padding with the tensor's own elements gathers them."""
    x, pads, filling, axes = [*node.input, "", "", ""][:4]
    sides, mode, rank = graph.value(pads), attribute(node, "mode", "constant"), len(_shape(graph, x))
    along = graph.value(axes) if axes else np.arange(rank)
    if sides is None or along is None or is_symbol(sides).any() or mode == "constant" and sides.min(initial=0) >= 0:
        return None
    low, high = sides.reshape(2, -1)
    if sides.min(initial=0) < 0:
        x = graph.op("Slice", x, np.maximum(-low, 0), np.where(high < 0, high, _END), along)
    low, high = np.maximum(low, 0), np.maximum(high, 0)
    if mode == "constant":
        return graph.op("Pad", x, [*low, *high], filling, *filter(None, [axes]))
    for axis, before, after in ((n % rank, a, b) for n, a, b in zip(along.tolist(), low, high) if a or b):
        size = graph.op("Squeeze", _size(graph, x, axis))
        places, last = (
            graph.op("Range", graph.constant(-before), graph.op("Add", size, after), 1),
            graph.op("Sub", size, 1),
        )
        if mode == "reflect":
            places = graph.op("Mod", places, graph.op("Max", graph.op("Mul", last, 2), 1))
            places = graph.op("Sub", last, graph.op("Abs", graph.op("Sub", places, last)))
        places = graph.op("Mod", places, size) if mode == "wrap" else graph.op("Min", graph.op("Max", places, 0), last)
        x = graph.op("Gather", x, places, axis=axis)
    return x


def _quantised_product(graph: Graph, node: Any) -> str:
    """IREE drops the zero points of a batch of matrices."""
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = node.input
    sums = _cast(graph, graph.op("MatMulInteger", a, b, a_zero, b_zero), np.float32)
    a_scale, b_scale, scale = (_cast(graph, each, np.float32) for each in (a_scale, b_scale, scale))
    a_scale = graph.op("Reshape", a_scale, [-1, 1]) if len(_shape(graph, a_scale)) == 1 else a_scale  # By rows.
    real = graph.op("Mul", sums, graph.op("Mul", a_scale, b_scale))
    return graph.op("QuantizeLinear", real, graph.op("Squeeze", scale), graph.op("Squeeze", zero))


def _quantised_convolution(graph: Graph, node: Any) -> str:
    """IREE mistakes the bias, and scales for each channel."""
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = filter(None, node.input)
    x_scale, x_zero, scale, zero = (graph.op("Squeeze", each) for each in (x_scale, x_zero, scale, zero))
    by_channel = [-1] + [1] * (len(_shape(graph, w)) - 1)
    w, w_zero, *bias = (_cast(graph, each, np.float32) for each in (w, w_zero, *bias))
    w = graph.op("Sub", w, graph.op("Reshape", w_zero, by_channel))
    x = graph.op("Sub", _cast(graph, x, np.float32), _cast(graph, x_zero, np.float32))
    unit = graph.op("Mul", x_scale, graph.op("Reshape", w_scale, by_channel[:-1]))
    return graph.op(
        "QuantizeLinear", graph.op("Mul", graph.op("Conv", x, w, *bias, **_attributes(node)), unit), scale, zero
    )


def _slice(graph: Graph, node: Any) -> str | None:
    """Steps backward are gathered, unless they just reverse an axis."""
    x, *bounds = node.input
    values = [graph.value(name) if name else np.arange(len(_shape(graph, x))) for name in bounds]
    known = [each.tolist() for each in values if each is not None and not is_symbol(each.astype(np.int64)).any()]
    if len(known) < 4 or all(
        step > 0 or (start, step) == (-1, -1) and end < -(2**30) for start, end, _, step in zip(*known)
    ):
        return None
    for start, end, axis, step in zip(*known):
        if step > 0:
            x = graph.op("Slice", x, [start], [end], [axis], [step])
            continue
        size = graph.op("Squeeze", _size(graph, x, axis % len(_shape(graph, x))))
        first, stop = (
            graph.op(
                "Min", graph.op("Sub", size, 1), graph.op("Max", graph.op("Add", size, at), least) if at < 0 else at
            )
            for at, least in ((start, 0), (end, -1))
        )
        x = graph.op("Gather", x, graph.op("Range", first, stop, step), axis=axis)
    return x


def _transposed_convolution(graph: Graph, node: Any) -> str | None:
    """IREE fails on groups of one channel, so each gets a second."""
    x, weights, *bias = filter(None, node.input)
    if attribute(node, "group", 1) == 1 or _shape(graph, weights)[1] != 1:
        return None
    twice = graph.op("ConvTranspose", x, graph.op("Concat", weights, weights, axis=1), **_attributes(node))
    y = graph.op("Slice", twice, [0], [_END], [1], [2])
    return graph.op("Add", y, graph.op("Reshape", *bias, [-1] + [1] * (len(_shape(graph, x)) - 2))) if bias else y


def _rms_norm(graph: Graph, node: Any) -> str:
    (x, scale), rank = node.input, len(_shape(graph, node.input[0]))
    wide = _cast(graph, x, np.promote_types(graph.dtype(x), np.float32))
    mean = graph.op("ReduceMean", graph.op("Mul", wide, wide), range(attribute(node, "axis", -1) % rank, rank))
    normal = graph.op("Div", wide, graph.op("Sqrt", graph.op("Add", mean, attribute(node, "epsilon", 1e-5))))
    return graph.op("Mul", _cast(graph, normal, graph.dtype(scale)), scale)


def _lp_norm(graph: Graph, node: Any) -> str:
    """A row of zeros stays as it is."""
    (x,), normal = node.input, graph.op(node.op_type, *node.input, **_attributes(node))
    return graph.op("Where", graph.op("Greater", graph.op("Abs", x), 0), normal, x)


def _local_response_norm(graph: Graph, node: Any) -> str | None:
    """In 16 bits, the squares would overflow."""
    (x,), dtype = node.input, graph.dtype(node.input[0])
    if dtype.itemsize > 2:
        return None
    return _cast(graph, graph.op(node.op_type, _cast(graph, x, np.float32), **_attributes(node)), dtype)


def _grid_sample(graph: Graph, node: Any) -> str | None:
    """The weighted sum of the nearest pixel, or of all its neighbours."""
    x, grid = node.input
    mode, padding = attribute(node, "mode", "linear"), attribute(node, "padding_mode", "zeros")
    if "cubic" in mode or padding == "reflection":
        return None
    rank, real = len(_shape(graph, x)) - 2, np.promote_types(graph.dtype(grid), np.float32)
    points = graph.op("Reshape", _cast(graph, grid, real), [0, 1, -1, rank])
    axes = []
    for axis in range(rank):
        size = _cast(graph, _size(graph, x, 2 + axis), real)
        last, along = graph.op("Sub", size, 1), graph.op("Gather", points, graph.constant(rank - 1 - axis), axis=3)
        reach = last if attribute(node, "align_corners") else size
        place = graph.op("Mul", graph.op("Add", graph.op("Mul", along, reach), last), 0.5)
        axes.append(_neighbours(graph, place, last, is_nearest=mode == "nearest", has_zeros=padding == "zeros"))

    pixels, channels = graph.op("Reshape", x, [0, 0, -1]), graph.op("Concat", [1], _size(graph, x, 1), [1], axis=0)
    terms = []
    for (place, weight), *others in itertools.product(*axes):
        for axis, (inner, factor) in enumerate(others, 3):
            place = graph.op("Add", graph.op("Mul", place, _size(graph, x, axis)), inner)
            weight = graph.op("Mul", weight, factor)
        taken = graph.op("GatherElements", pixels, graph.op("Expand", place, channels), axis=2)
        terms.append(graph.op("Mul", _cast(graph, taken, real), weight))
    sizes = [_size(graph, x, 0), _size(graph, x, 1), *(_size(graph, grid, 1 + axis) for axis in range(rank))]
    total = _cast(graph, graph.op("Sum", *terms), graph.dtype(x))
    return graph.op("Reshape", total, graph.op("Concat", *sizes, axis=0))


def _neighbours(graph: Graph, place: str, last: str, *, is_nearest: bool, has_zeros: bool) -> list[tuple[str, str]]:
    """The index and the weight of each, along one axis."""
    below = graph.op("Round" if is_nearest else "Floor", place)
    share = graph.op("Mul", below, 0) if is_nearest else graph.op("Sub", place, below)
    weighted = [(below, graph.op("Add", graph.op("Neg", share), 1)), (graph.op("Add", below, 1), share)]
    found = []
    for index, weight in weighted[: 1 if is_nearest else 2]:
        inside = graph.op("Min", graph.op("Max", index, 0), last)
        counts = _cast(graph, graph.op("Equal", inside, index), graph.dtype(weight))
        found.append((_cast(graph, inside, np.int64), graph.op("Mul", weight, counts) if has_zeros else weight))
    return found


def _recurrent(graph: Graph, node: Any) -> None:
    """IREE would ignore these."""
    lengths, peepholes = (node.input[number] if number < len(node.input) else "" for number in (4, 7))
    steps = _shape(graph, node.input[0])[attribute(node, "layout", 0)]
    given = {"sequence_lens": lengths and not np.all(graph.value(lengths) == steps), "peepholes": peepholes}
    given |= {name: attribute(node, name) for name in ("clip", "input_forget", "activation_alpha", "activation_beta")}
    refuse(node, [name for name, value in given.items() if value])


def _scatter(graph: Graph, node: Any) -> None:
    refuse(node, ["the mean"] * (attribute(node, "reduction") == "mean"))


def _shift(graph: Graph, node: Any) -> None:
    refuse(node, ["signed types"] * (graph.dtype(node.input[0]).kind == "i"))


REWRITES: dict[str, Rewrite] = {
    "AveragePool": _average_pool,
    "BitShift": _shift,
    "ConvTranspose": _transposed_convolution,
    "DepthToSpace": _depth_to_space,
    "Expand": _expand,
    "GridSample": _grid_sample,
    "LpNormalization": _lp_norm,
    "LRN": _local_response_norm,
    "Pad": _pad,
    "QLinearConv": _quantised_convolution,
    "QLinearMatMul": _quantised_product,
    "RMSNormalization": _rms_norm,
    "ScatterElements": _scatter,
    "Slice": _slice,
    **dict.fromkeys(("GRU", "LSTM", "RNN"), _recurrent),
}

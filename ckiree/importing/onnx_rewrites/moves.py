"""Ops that move elements, or count them."""

from typing import Any

import numpy as np

from ckiree.importing.onnx_graphs import END, Graph, Rewrite, attribute, is_symbol, refuse


def _depth_to_space(graph: Graph, node: Any) -> str:
    x, block = node.input[0], attribute(node, "blocksize")
    batch, channels, height, width = (graph.size(x, axis) for axis in range(4))
    channels, blocks = graph.op("Div", channels, block * block), [[block], [block]]
    is_depth_first = attribute(node, "mode", "DCR") == "DCR"
    split = [*blocks, channels] if is_depth_first else [channels, *blocks]
    x = graph.op("Reshape", x, graph.op("Concat", batch, *split, height, width, axis=0))
    x = graph.op("Transpose", x, perm=[0, 3, 4, 1, 5, 2] if is_depth_first else [0, 1, 4, 2, 5, 3])
    grown = (graph.op("Mul", size, block) for size in (height, width))
    return graph.op("Reshape", x, graph.op("Concat", batch, channels, *grown, axis=0))


def _expand(graph: Graph, node: Any) -> str | None:
    """A run-time size may be 1, unless it is seen to be the one that is asked for."""
    (x, target), old = node.input, graph.sizes(node.input[0])
    (rank,), wanted = graph.sizes(target), graph.value(target)
    for axis in range(-min(len(old), rank), 0) if not is_symbol(rank) else ():
        if is_symbol(old[axis]) and (wanted is None or wanted[axis] not in (1, old[axis])):
            size = graph.op("Squeeze", graph.size(x, len(old) + axis))
            count = graph.op("Max", size, graph.op("Squeeze", graph.op("Gather", target, [rank + axis])))
            places = graph.op("Range", graph.constant(0), count, 1)
            x = graph.op("Gather", x, graph.op("Min", places, graph.op("Sub", size, 1)), axis=len(old) + axis)
    return graph.op("Expand", x, target) if x != node.input[0] else None


def _pad(graph: Graph, node: Any) -> str | None:
    """Negative padding cuts, and padding with the tensor's own elements gathers them."""
    x, pads, filling, axes = [*node.input, "", "", ""][:4]
    sides, mode, rank = graph.value(pads), attribute(node, "mode", "constant"), len(graph.sizes(x))
    along = graph.value(axes) if axes else np.arange(rank)
    if sides is None or along is None or is_symbol(sides).any() or mode == "constant" and sides.min(initial=0) >= 0:
        return None
    low, high = sides.reshape(2, -1)
    if sides.min(initial=0) < 0:
        x = graph.op("Slice", x, np.maximum(-low, 0), np.where(high < 0, high, END), along)
    low, high = np.maximum(low, 0), np.maximum(high, 0)
    if mode == "constant":
        return graph.op("Pad", x, [*low, *high], filling, *filter(None, [axes]))
    for axis, before, after in ((n % rank, a, b) for n, a, b in zip(along.tolist(), low, high) if a or b):
        size = graph.op("Squeeze", graph.size(x, axis))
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


def _slice(graph: Graph, node: Any) -> str | None:
    """Steps backward are gathered, unless they just reverse an axis."""
    x, *bounds = node.input
    values = [graph.value(name) if name else np.arange(len(graph.sizes(x))) for name in bounds]
    known = [each.tolist() for each in values if each is not None and not is_symbol(each.astype(np.int64)).any()]
    if len(known) < 4 or all(
        step > 0 or (start, step) == (-1, -1) and end < -(2**30) for start, end, _, step in zip(*known)
    ):
        return None
    for start, end, axis, step in zip(*known):
        if step > 0:
            x = graph.op("Slice", x, [start], [end], [axis], [step])
            continue
        size = graph.op("Squeeze", graph.size(x, axis % len(graph.sizes(x))))
        first, stop = (
            graph.op(
                "Min", graph.op("Sub", size, 1), graph.op("Max", graph.op("Add", size, at), least) if at < 0 else at
            )
            for at, least in ((start, 0), (end, -1))
        )
        x = graph.op("Gather", x, graph.op("Range", first, stop, step), axis=axis)
    return x


def _range(graph: Graph, node: Any) -> str | None:
    """A limit on the wrong side of the start gives no elements. IREE would take a negative number of them."""
    known = [each for each in map(graph.value, node.input) if each is not None]
    if len(known) == 3 and not is_symbol(known[0]) and known[1] >= known[0] and known[2] > 0:
        return None
    start, limit, step = node.input
    rising, falling = (graph.op(extreme, limit, start) for extreme in ("Max", "Min"))
    return graph.op("Range", start, graph.op("Where", graph.op("Greater", step, 0), rising, falling), step)


def _scatter(graph: Graph, node: Any) -> None:
    refuse(node, ["the mean"] * (attribute(node, "reduction") == "mean"))


REWRITES: dict[str, Rewrite] = {
    "DepthToSpace": _depth_to_space,
    "Expand": _expand,
    "Pad": _pad,
    "Range": _range,
    "ScatterElements": _scatter,
    "Slice": _slice,
}

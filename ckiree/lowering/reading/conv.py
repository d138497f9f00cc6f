"""Reads a sum of products with sliding windows as a convolution."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ckiree.dialects import attributes
from ckiree.dialects.dtypes import I32
from ckiree.dialects.values import ceil_div, maximum
from ckiree.errors import ArgumentError
from ckiree.limits import LARGEST_SIZE, MOST_RUN_TIME_ELEMENTS, MOST_RUN_TIME_PIXELS
from ckiree.lowering.reading.fusion import Match, Pieces, fusions
from ckiree.lowering.reading.operations import Unsupported
from ckiree.lowering.reading.product import Product
from ckiree.lowering.reading.run_time import planned, without_pads
from ckiree.lowering.reading.tracer import Tracer
from ckiree.lowering.spec.axes import Axis
from ckiree.lowering.spec.epilogues import Epilogue
from ckiree.lowering.spec.expressions import Extent, Load, Poly, Sum
from ckiree.lowering.spec.sizes import Limit, extent, typical
from ckiree.lowering.spec.specs import Convolution, trees_of, with_trees
from ckiree.lowering.spec.strides import index_type
from ckiree.lowering.spec.terms import with_terms

_TYPICAL_BATCH, _TYPICAL_SIDES = 32, (4096, 56, 24)  # Unless the module says otherwise. A side is by the rank.


def _roles(product: Product, image: int) -> dict[str, int]:
    """Which operand is x, y and w. Any choice computes the same; the batch is the outermost axis of x that can be."""
    first, second = (number for number in range(3) if number != image)
    outermost = next((index.name for index in product.maps[image] if index.name not in product.loops(0, 1, 2)), "")
    if not any(outermost in product.loops(other, image) for other in (first, second)):
        volumes = [
            math.prod(typical(size) for size in product.tracer.shape(product.op.operands[n])) for n in (first, second)
        ]
        first_is_y = volumes[0] >= volumes[1]
    else:
        first_is_y = outermost in product.loops(first, image)
    return {"x": image, "y": first if first_is_y else second, "w": second if first_is_y else first}


def read_conv(product: Product) -> Match:
    tracer, maps = product.tracer, product.maps
    images = [number for number, indices in enumerate(maps) if not all(index.name for index in indices)]
    sizes = {name: _extent(tracer, size) for name, size in product.sizes.items()}
    if len(images) != 1:
        raise Unsupported("a contraction that is no convolution")
    roles = _roles(product, images[0])
    x, y, w = roles.values()

    renaming: dict[str, Poly] = {}
    counts: dict[str, Any] = {}
    for name, operands in {"g": (0, 1, 2), "n": (y, x), "k": (w, y), "c": (w, x)}.items():
        loops = [loop for loop in product.loops(*operands) if Poly.of(loop) in maps[operands[0]]]
        if len(loops) > 1:
            raise Unsupported("a convolution with several batch or channel axes")
        renaming |= {loop: Poly.of(name) for loop in loops}
        counts[name] = sizes[loops[0]] if loops else 1

    windows: list[dict[str, Any]] = []
    indices = {number: list(each) for number, each in enumerate(maps)}
    for position, window in enumerate(maps[x]):
        if window.name:
            continue
        outputs, taps = ([index.name for index in maps[each] if index.name in window.names] for each in (y, w))
        steps = [window.stride(name).static or 0 for name in outputs + taps]
        if len(outputs) != 1 or len(taps) != 1 or len(window.terms) != 2 or min(steps) < 1:
            raise Unsupported("a window that is no output times a stride plus a tap times a dilation")
        renaming |= {outputs[0]: Poly.of(f"o{len(windows)}"), taps[0]: Poly.of(f"f{len(windows)}")}
        indices[x][position] = Poly.of(f"i{len(windows)}")
        padded = _extent(tracer, tracer.shape(product.op.operands[x])[position])
        windows.append(
            dict(input=padded, output=sizes[outputs[0]], filter=sizes[taps[0]], stride=steps[0], dilation=steps[1])
        )
    if len(renaming) != len(sizes) or len(windows) > 3:
        raise Unsupported("a convolution with further loops")
    if any(isinstance(each, Poly) for each in (*map(counts.get, "gkc"), *(window["filter"] for window in windows))):
        raise Unsupported("a convolution whose channels or filter are of run-time size")
    if (Poly.of(counts["n"] * math.prod(window["input"] for window in windows)).static or 0) > LARGEST_SIZE:
        raise Unsupported("a batch of 2^31 pixels")
    indices = {number: [index.rewrite(renaming) for index in each] for number, each in indices.items()}

    bounds: dict[Poly, Poly] = {}
    inputs = {name: product.factor(n, indices[n], bounds if n == x else None) for name, n in roles.items() if n != 2}
    # A run-time batch that is not padded looks as if it were.
    bounds = {index: size for index, size in bounds.items() if (index.name, size) != ("n", counts["n"])}
    if not all(_padded_axis(index, len(windows), -1) for index in bounds):
        bounds, inputs["x"] = {}, product.factor(x, indices[x])  # IREE makes the padded copy.
    for index, size in bounds.items():
        _unpad(windows, index, _extent(tracer, size), -1)
    if "x" in inputs:
        unpadded = {f"i{axis}": Poly.of(f"i{axis}") + window.get("padding", 0) for axis, window in enumerate(windows)}
        inputs["x"] = inputs["x"].rewrite(unpadded)

    extents = {index.name: size for index, size in zip(indices[2], tracer.shape(product.op.result))}

    def match(needed: Pieces) -> Match:
        epilogue, cropped = _epilogue(tracer, needed, extents, windows)
        conv = Convolution(
            direction=next(name for name, number in roles.items() if number == 2),
            groups=counts["g"],
            batch=counts["n"],
            k=counts["k"],
            c=counts["c"],
            axes=tuple(Axis(**window) for window in cropped),
            inputs=inputs,
            sum_type=product.sum_type,
            epilogue=epilogue,
            options=product.options(),
        )
        return Match.of(tracer, product.op, with_terms(_bounded(product, conv)), needed)

    result = product.result(indices[2], extents)
    for needed in fusions(tracer, product.op, result):
        with suppress(Unsupported):
            return match(needed)
    return match({tensor: [term] for tensor, term in result.items()})


def _extent(tracer: Tracer, size: Poly) -> Extent:
    if not size.is_size:
        raise Unsupported("a convolution whose sizes are read from memory")
    return extent(without_pads(tracer, size))


def _bounded(product: Product, conv: Convolution) -> Convolution:
    """With run-time sizes: their typical values, their limits, and offsets of 32 bits where those allow them."""
    sides = (maximum(axis.output, ceil_div(axis.input + axis.padding, axis.stride)) for axis in conv.axes)
    reaches = (ceil_div((axis.filter - 1) * axis.dilation, axis.stride) for axis in conv.axes)
    pixels = conv.batch * math.prod(side + reach for side, reach in zip(sides, reaches))
    if isinstance(pixels, int):
        return conv
    channels = conv.groups * max(conv.k, conv.c * math.prod(axis.stride for axis in conv.axes))
    most = min(MOST_RUN_TIME_PIXELS, MOST_RUN_TIME_ELEMENTS // max(channels, 1))
    most = attributes.read(product.op.attributes, "ck.most_pixels", most)
    if type(most) is not int or not 0 <= most <= LARGEST_SIZE:
        raise ArgumentError(f"ck.most_pixels is {most!r}; it must be an integer from 0 to {LARGEST_SIZE}")
    limits = [
        Limit(f"the {side}'s size on spatial axis {number}", size, 0, LARGEST_SIZE)
        for number, axis in enumerate(conv.axes)
        for side, size in (("input", axis.input), ("output", axis.output))
        if isinstance(size, Poly) and not size.name
    ]
    limits.append(Limit("the number of the batch's padded pixels", pixels, 0, most))
    guesses = dict.fromkeys(Poly.of(conv.batch).names, _TYPICAL_BATCH)
    conv, multiples = planned(product.tracer, conv, guesses, _TYPICAL_SIDES[len(conv.axes) - 1])
    conv = replace(conv, most_pixels=most)
    if index_type(most * channels) == I32:
        loads = [
            load for tree in trees_of(conv) for load in tree.find(Load) if any(conv.fills(name, load) for name in "xy")
        ]
        conv = with_trees(conv, lambda tree: tree.rewrite({load: replace(load, wide=False) for load in loads}))
    return replace(conv, limits=(*multiples, *limits))


def _epilogue(
    tracer: Tracer, needed: Pieces, extents: dict[str, Poly], windows: list[dict[str, Any]]
) -> tuple[Epilogue, list[dict[str, Any]]]:
    """The stores, and the windows after any cropping of the result, which is backward-data's padding."""
    terms = [(tensor, term) for tensor, pieces in needed.items() for term in pieces]
    epilogue, kept = Epilogue(tuple(term.store(tracer, tensor) for tensor, term in terms)), terms[0][1].extents
    sums, windows = epilogue.find(Sum), [dict(each) for each in windows]
    if len(sums) != 1 or any(term.extents != kept for _, term in terms):
        raise Unsupported("results of different shapes")
    for name, at in zip(extents, sums[0].at):
        if kept[name] != extents[name]:
            _unpad(windows, at, _extent(tracer, kept[name]), 1)
    return epilogue.rewrite({sums[0]: Sum(0, sums[0].dtype)}), windows


def _padded_axis(index: Poly, rank: int, sign: int) -> tuple[int, int] | None:
    """The axis and its padding, if `index` is some i plus `sign` times that."""
    paddings = enumerate(((index - Poly.of(f"i{axis}")) * sign).static for axis in range(rank))
    return next(((axis, padding) for axis, padding in paddings if padding is not None and padding >= 0), None)


def _unpad(windows: list[dict[str, Any]], index: Poly, size: Extent, sign: int) -> None:
    """Records that the padded `index` runs over `size`."""
    found = _padded_axis(index, len(windows), sign)
    if not found:
        raise Unsupported("padding that is not on a spatial axis")
    windows[found[0]].update(input=size, padding=found[1])

"""A convolution as the CPU's kernels see it: one form for all directions, with narrow groups side by side."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ckiree.dialects.values import Int, ceil_div
from ckiree.lowering.schedules.cpu.lanes import is_contiguous
from ckiree.lowering.schedules.cpu.moves import source_of
from ckiree.lowering.schedules.cpu.products import Multiplier
from ckiree.lowering.schedules.cpu.strips import in_strips
from ckiree.lowering.schedules.cpu.view_axis import ViewAxis
from ckiree.lowering.spec.epilogues import Epilogue
from ckiree.lowering.spec.expressions import Digit, Expr, Extent, Load, Node, Poly, digits, flatten, in_range, node
from ckiree.lowering.spec.sizes import divides, is_below, typical
from ckiree.lowering.spec.specs import Convolution
from ckiree.lowering.targets import Target

_TAPS_WORTH_COPYING = 27  # With no more, nothing repays a copy of a depthwise image.
_FIRST_CACHE_BYTES = 32 << 10
_PRODUCTS_WORTH_HALVING = 256  # For each gradient. With fewer, the slower copy of half images would show.
_WASTEFUL_BATCH = 8  # Below this, pairing an odd number of images wastes too much.

Shifts = tuple[tuple[str, int], ...]  # Steps of some names.
Ranges = Mapping[str, tuple[int, Int]]  # The least and the most that some names can be.


@node
class ViewTensor(Node):
    """A factor or the result. Unless the conditions hold, an element does not exist."""

    content: Any  # An `Expr`, or an `Epilogue`.
    conditions: tuple[Expr, ...] = ()

    @cached_property
    def main_load(self) -> Load | None:
        return (
            self.content.place if isinstance(self.content, Epilogue) else source_of(self.content, self.content.indices)
        )

    def flattened(self, name: str, sizes: Mapping[str, int | Poly]) -> "ViewTensor":
        conditions = tuple(each.flattened(name, sizes) for each in self.conditions)
        return ViewTensor(self.content.flattened(name, sizes), conditions)

    def shifted(self, shifts: Iterable[tuple[str, int]]) -> "ViewTensor":
        """As part of the expressions, static steps of names become immediates."""
        return self.rewrite({name: Poly.of(name) + shift for name, shift in shifts})

    def given(self, index: Poly, size: Extent) -> "ViewTensor":
        return replace(self, conditions=(*self.conditions, in_range(index, size)))


@dataclass(frozen=True, kw_only=True)
class View:
    """The contraction of x(i0..., g, c), w(g, k, f, c) and y(o0..., g, k). Axis 0 is the batch, and f counts all taps.

    In backward-data, x and y have changed places, and so have c and k. Each g is a bundle of `side_by_side` groups,
    whose channels x's c, and every k, run through.
    """

    result: str  # "y" or "w".
    axes: tuple[ViewAxis, ...]
    bundles: int
    side_by_side: int
    k: int  # Of one group.
    c: int
    tensors: Mapping[str, ViewTensor]
    multiplier: Multiplier
    in_place: bool = False  # Whether the images are read where they are, not from a copy in scratch.
    uneven: tuple[int, Int] | None = None  # An axis, and its outputs in the second image of each pair, if fewer.

    @cached_property
    def typical(self) -> "View":
        """For planning."""
        return replace(self, axes=tuple(axis.typical for axis in self.axes))

    @property
    def streams(self) -> bool:
        """Whether both images pass through the registers once, in the order of memory."""
        return self.in_place and self.result == "y"

    @cached_property
    def as_dots(self) -> bool:
        """Whether vectors run along c, since too few columns would fill them."""
        lanes = self.multiplier.lanes
        is_whole = self.c % (lanes * self.multiplier.per_word) == 0
        return self.result == "y" and self.side_by_side == 1 and self.k <= lanes // 4 and is_whole

    @cached_property
    def has_packed_weights(self) -> bool:
        weights, is_plain = self.tensors["w"], self.result == "y" and self.side_by_side == 1 and not self.as_dots
        inner = {"f": self.c, "c": 1}
        moves = all(name in weights.names for name, size in (("f", self.taps), ("c", self.c)) if size > 1)
        return is_plain and moves and not weights.conditions and in_strips(weights.content, self.multiplier, "k", inner)

    @cached_property
    def taps(self) -> int:
        return math.prod(axis.filter for axis in self.axes)

    @cached_property
    def sizes(self) -> dict[str, Int]:
        """What tasks divide among them."""
        steps = {f"o{number}": axis.steps for number, axis in enumerate(self.axes)}
        return {**steps, "g": self.bundles, "k": self.side_by_side * self.k, "c": self.c}

    def touched(self, tensor: str, block: Mapping[str, Any]) -> dict[str, Any]:
        """The extents of the part of a tensor that a block of typical sizes takes."""
        if tensor == "w":
            return {"f": self.taps} | {name: block[name] for name in "gkc"}
        if tensor == "y":
            pixels = {f"o{n}": block[f"o{n}"] * axis.phases for n, axis in enumerate(self.axes)}
            return pixels | {name: block[name] for name in "gk"}
        pixels = {f"i{n}": min(axis.span(block[f"o{n}"]), axis.input) for n, axis in enumerate(self.axes)}
        return pixels | {"g": block["g"], "c": block["c"] * self.side_by_side}

    def large_load(self, tensor: str) -> Load | None:
        """The main load of a tensor that, at typical sizes, cannot be in the second cache."""
        load, elements = self.tensors[tensor].main_load, math.prod(self.touched(tensor, self.sizes).values())
        return load if load and elements * load.dtype.bytes > self.multiplier.target.cache_bytes else None

    def unsure(self, shifts: Shifts, ranges: Ranges) -> dict[str, Int]:
        """The sizes of those axes of x on which a pixel, so far from a corner in these ranges, may be padding."""
        inputs, found = {f"i{number}": axis.input for number, axis in enumerate(self.axes)}, {}
        for name, shift in shifts:
            if name in ranges:
                least, most = (each + shift for each in ranges[name])
                if least < 0 or is_below(most, least) or not is_below(most, inputs[name]):
                    found[name] = inputs[name]
        return found

    def words(self, name: str, count: Int) -> Int:
        """The words that hold so many steps of a name."""
        return self.multiplier.words(count) if name in self.summed else count

    @property
    def summed(self) -> tuple[str, str]:
        """The name along which words may be pairs: in x, and in the other factor."""
        return ("c", "c") if self.result == "y" else ("i0", "o0")


def view_of(conv: Convolution, target: Target) -> View:
    view = _merged(_subsampled(_renamed(conv, target)))
    unpaired = _bundled(replace(view, multiplier=replace(view.multiplier, paired=False)))
    paired = _paired(view) if view.multiplier.paired else None
    # A copy does not overlap with the arithmetic, and a depthwise convolution has little of that.
    if _is_depthwise_in_memory(unpaired) and not _repays_copy(view, is_paired=bool(paired)):
        return replace(unpaired, in_place=True)
    return _bundled(paired) if paired else unpaired


def _repays_copy(view: View, *, is_paired: bool) -> bool:
    """A copy halves the multiply-adds if it pairs, and lets what many taps read again stay in the first cache."""
    pixels = math.prod(axis.span(axis.steps) for axis in view.typical.axes[1:])
    is_small = pixels * view.multiplier.target.vector_bytes <= _FIRST_CACHE_BYTES
    return view.taps > _TAPS_WORTH_COPYING and (is_paired or is_small or view.result == "w")


def _is_depthwise_in_memory(view: View) -> bool:
    """Whether each group has one input channel, and the images that are read run along the groups."""
    images = (("x", "c"), ("y", "k"))[: 1 + (view.result == "w")]
    loads = [(view.tensors[tensor].main_load, channel) for tensor, channel in images]
    return view.c == 1 < view.side_by_side and all(is_contiguous(load, channel) for load, channel in loads)


def _renamed(conv: Convolution, target: Target) -> View:
    tensors = {name: ViewTensor(each) for name, each in {**conv.inputs, conv.direction: conv.epilogue}.items()}
    axes = [ViewAxis(input=conv.batch, output=conv.batch, filter=1), *(ViewAxis(**vars(axis)) for axis in conv.axes)]
    letters, k, c = {"x": "i", "y": "o"}, conv.k, conv.c
    if conv.direction == "x":
        swap = {"k": Poly.of("c"), "c": Poly.of("k")}
        tensors = {new: tensors[old].rewrite(swap) for old, new in zip("xwy", "ywx")}
        axes = [replace(axis, input=axis.output, output=axis.input, transposed=True) for axis in axes]
        k, c = c, k
    for name, letter in letters.items():
        moved = {f"{old}{number}": Poly.of(f"{letter}{number + 1}") for old in "io" for number in range(len(conv.axes))}
        tensors[name] = tensors[name].rewrite(moved | {"n": Poly.of(f"{letter}0")})
    taps = {f"f{number}": axis.filter for number, axis in enumerate(conv.axes)}
    tensors["w"] = tensors["w"].flattened("f", taps)
    return View(
        result="w" if conv.direction == "w" else "y",
        axes=tuple(axes),
        bundles=conv.groups,
        side_by_side=1,
        k=k,
        c=c,
        tensors=tensors,
        multiplier=Multiplier.of(conv.inputs.values(), conv.sum_type, target),
    )


def _with_axis(view: View, number: int, axis: ViewAxis, **tensors: ViewTensor) -> View:
    return replace(
        view, axes=(*view.axes[:number], axis, *view.axes[number + 1 :]), tensors={**view.tensors, **tensors}
    )


def _subsampled(view: View) -> View:
    """The inputs that a filter of 1 strides over are not copied, unless they share vectors with the others."""
    for number, axis in enumerate(view.axes):
        image, name = view.tensors["x"], f"i{number}"
        if axis.filter == 1 < axis.pace and not any(is_contiguous(load, name) for load in image.find(Load)):
            position = Poly.of(name) * axis.stride - axis.padding
            image = image.rewrite({name: position})
            image = image.given(position, axis.input) if axis.overhangs else image
            view = _with_axis(view, number, ViewAxis(input=axis.output, output=axis.output, filter=1), x=image)
    return view


def _merged(view: View) -> View:
    """Pointwise axes that follow one another in memory become one."""
    for inner in reversed(range(1, len(view.axes))):
        outer, axes, tensors = inner - 1, list(view.axes), dict(view.tensors)
        if not (axes[outer].is_pointwise and axes[inner].is_pointwise):
            continue
        for name, letter in (("x", "i"), ("y", "o")):
            joined = flatten(
                f"{letter}{outer}", {f"{letter}{n}": axes[n].output for n in (outer, inner)}, tensors[name]
            )
            later = {f"{letter}{n}": Poly.of(f"{letter}{n - 1}") for n in range(inner + 1, len(axes))}
            tensors[name] = tensors[name].rewrite(joined | later)
            if any(index.find(Digit) for index in joined.values()):
                break
        else:
            size = axes[outer].output * axes.pop(inner).output
            axes[outer] = ViewAxis(input=size, output=size, filter=1)
            view = replace(view, axes=tuple(axes), tensors=tensors)
    return view


def _paired(view: View) -> View | None:
    """Words pair channels, or in backward-weight images, for which the two halves of one image can stand."""
    batch = view.axes[0].output
    if view.result == "y":
        return None if view.c == 1 or view.c % 2 and _side_by_side(view, ceil_div(view.c, 2)) > 1 else view
    if not isinstance(batch, int):  # It may be 1, unless the images are tiny and the class is of larger batches.
        may_be_one = len(view.axes) > 1 and (not isinstance(view.axes[1].output, int) or typical(batch) == 1)
        is_worth_it = may_be_one and view.axes[1].output != 1 and view.c * view.taps >= _PRODUCTS_WORTH_HALVING
        return _halved(view, 1) if is_worth_it else view
    if batch % 2 == 0 or batch > _WASTEFUL_BATCH:
        return view
    sides = enumerate(axis.output for axis in view.axes)
    lengths = {number: side for number, side in sides if number and isinstance(side, int) and side > 1}
    if even := [number for number, length in lengths.items() if length % 2 == 0]:
        return _halved(view, even[0])
    if batch > 1:
        return view
    return _halved(view, max(lengths, key=lengths.__getitem__)) if lengths else None


def _halved(view: View, number: int) -> View:
    """Twice the batch, of images that are half as long on one axis."""
    axis, batch = view.axes[number], view.axes[0].output
    half, is_odd = ceil_div(axis.output, 2), not divides(2, axis.output)
    inputs, outputs = (digits(f"{letter}0", {"image": batch, "half": 2}) for letter in "io")
    read = Poly.of(f"i{number}") + inputs["half"] * (half * axis.stride) - axis.padding
    written = Poly.of(f"o{number}") + outputs["half"] * half
    x = view.tensors["x"].rewrite({"i0": inputs["image"], f"i{number}": read})
    y = view.tensors["y"].rewrite({"o0": outputs["image"], f"o{number}": written})
    view = _with_axis(
        replace(view, uneven=(number, axis.output - half) if is_odd else None),
        number,
        replace(axis, input=axis.span(half), output=half, padding=0),
        x=x.given(read, axis.input) if is_odd or axis.overhangs else x,
        y=y.given(written, axis.output) if is_odd else y,
    )
    return _with_axis(view, 0, ViewAxis(input=2 * batch, output=2 * batch, filter=1))


def _side_by_side(view: View, words: int) -> int:
    """The groups whose results fit in one vector, and whose inputs in two."""
    lanes = view.multiplier.lanes
    return max(1, min(view.bundles, lanes // view.k, 2 * lanes // words))


def _bundled(view: View) -> View:
    count, tensors = _side_by_side(view, view.words("c", view.c)), {}
    if count == 1 or view.as_dots:
        return view
    for name, tensor in view.tensors.items():
        channel, size = ("c", view.c) if name == "x" else ("k", view.k)
        tensor = tensor.rewrite({"g": Poly.of("g") * count + Poly.of("member")})
        tensors[name] = tensor.flattened(channel, {"member": count, channel: size})
        if view.bundles % count:
            tensors[name] = tensors[name].given(Poly.of("g") * (count * size) + Poly.of(channel), view.bundles * size)
    return replace(view, bundles=ceil_div(view.bundles, count), side_by_side=count, tensors=tensors)

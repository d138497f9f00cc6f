"""The shapes, types and options of a grouped convolution."""

import functools
import math
from dataclasses import dataclass
from typing import Any, ClassVar

from ckiree.errors import ArgumentError
from ckiree.limits import LARGEST_SIZE
from ckiree.ops.problem import (
    ACTIVATIONS,
    FLOATS,
    WIDE_FLOATS,
    ArrayType,
    Contraction,
    SizeClass,
    choice,
    integer,
    product,
)

# In each direction, the argument that holds each of the image x, the weights w and the output y.
ARGUMENTS = {"fwd": {"x": "x", "w": "w"}, "bwd_data": {"y": "dy", "w": "w"}, "bwd_weight": {"x": "x", "y": "dy"}}
RESULTS = {"fwd": "y", "bwd_data": "x", "bwd_weight": "w"}
# The axes of x and of w, with * for the spatial ones. Where G is missing, it is the outer part of C, or of w's K.
_PATTERNS = {"N*C": "K*C", "NC*": "KC*", "GN*C": "GK*C", "N*GC": "GK*C", "NGC*": "GK*C"}
LAYOUTS = {pattern.replace("*", space): pattern for pattern in _PATTERNS for space in ("W", "HW", "DHW")}
_OPERAND_TYPES = (*FLOATS, "int8")


@functools.cache
def spatial_rank(layout: str) -> int:
    return sum(letter in "DHW" for letter in layout)


@functools.cache
def size_axes(layout: str) -> tuple[int, int]:
    """An image's batch axis, and the first of its spatial ones."""
    return layout.index("N"), layout.index("W") + 1 - spatial_rank(layout)


@functools.cache
def _axes(tensor: str, layout: str, rank: int) -> tuple[tuple[str, ...], ...]:
    pattern = LAYOUTS[layout]
    letters = {"x": pattern, "w": _PATTERNS[pattern], "y": pattern.replace("C", "K")}[tensor].lower()
    grouped = "" if "g" in letters else "c" if tensor == "x" else "k"
    spatial: list[tuple[str, ...]] = [(f"{dict(x='i', w='f', y='o')[tensor]}{axis}",) for axis in range(rank)]
    before, after = ([("g", each) if each == grouped else (each,) for each in part] for part in letters.split("*"))
    return (*before, *spatial, *after)


@dataclass(frozen=True, kw_only=True)
class Conv(Contraction):
    """A direction and its two operands:

    - "fwd": `x` and `w`.
    - "bwd_data": `dy` and `w`, with the `input_size`.
    - "bwd_weight": `x` and `dy`, with the `filter_size`.

    `out_order` is the result's order in memory, as in `ArrayType`. The batch and the spatial sizes of the images may be
    None, for any size. Under a stride, "bwd_data" then takes the input's size from `out`, unless `output_padding` says
    how much longer than the least it is.
    """

    kind: ClassVar[str] = "conv"

    direction: str = "bwd_weight"
    x: Any = None
    w: Any = None
    dy: Any = None
    filter_size: Any = None
    input_size: Any = None
    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: int | None = None
    layout: str | None = None
    out_order: Any = None
    output_padding: Any = None
    size_class: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        choice(self.direction, "direction", list(ARGUMENTS))
        choice(self.activation, "activation", (None, *ACTIVATIONS))
        for name in ("x", "w", "dy"):
            if (getattr(self, name) is None) == (name in ARGUMENTS[self.direction].values()):
                raise ArgumentError(
                    f"direction={self.direction!r} takes {' and '.join(ARGUMENTS[self.direction].values())}"
                )
        operands = {
            name: ArrayType.of(getattr(self, name), name, self.dtype, _OPERAND_TYPES, varies=name != "w")
            for name in ARGUMENTS[self.direction].values()
        }
        self._set(**operands)
        self._check_layout()
        self._check_window()
        self._check_sizes()
        if self.size_class is not None:
            self._set(size_class=SizeClass.of(self.size_class, len(self.axes("x"))))
        self._check_arithmetic(operands)
        result = ArrayType(self.shape(RESULTS[self.direction]), order=self.out_order)
        self._set(out_order=ArrayType.of(result, "the result", self.out_dtype, [self.out_dtype], varies=True).order)
        if self.bias is not None:
            self._check_bias()
        self._set(dtype=next(iter(operands.values())).dtype)

    def _check_layout(self) -> None:
        if self.layout is None:
            self._set(layout={3: "NWC", 5: "NDHWC"}.get(len((self.x or self.dy).shape), "NHWC"))
        choice(self.layout, "layout", list(LAYOUTS))
        for tensor, name in ARGUMENTS[self.direction].items():
            if len(getattr(self, name).shape) != len(self.axes(tensor)):
                raise ArgumentError(
                    f"{name} has shape {getattr(self, name).shape}; "
                    f"layout {self.layout} needs {len(self.axes(tensor))} axes"
                )
        for tensor, name in ARGUMENTS[self.direction].items():
            shape = getattr(self, name).shape
            if any(size is None and axis[-1] in "gkc" for size, axis in zip(shape, self.axes(tensor))):
                raise ArgumentError(f"{name} has shape {shape}; only its batch and its spatial sizes may be None")
        if self.groups is None:
            layout = str(self.layout)
            self._set(groups=(self.x or self.dy).shape[layout.index("G")] if "G" in layout else 1)
        self._set(groups=integer(self.groups, "groups"))

    def _per_axis(self, name: str) -> list[Any]:
        given = getattr(self, name)
        if given is None:
            raise ArgumentError(f"direction={self.direction!r} needs {name}")
        values = list(given) if isinstance(given, list | tuple) else [given] * self.rank
        if len(values) != self.rank:
            raise ArgumentError(
                f"{name}={given!r} must be a number, or have an entry for each of {self.rank} spatial axes"
            )
        return values

    def _check_window(self) -> None:
        for name, tensor, letter in (("filter_size", "w", "f"), ("input_size", "x", "i")):
            if (array := getattr(self, tensor)) and getattr(self, name) is None:
                self._set(
                    **{name: [size for size, axis in zip(array.shape, self.axes(tensor)) if axis[0][0] == letter]}
                )
        if self.input_size is None and set(self._spatial(self.dy.shape)) == {None}:
            self._set(input_size=self._spatial(self.dy.shape))
        for name in ("filter_size", "stride", "dilation"):
            self._set(**{name: tuple(integer(value, name) for value in self._per_axis(name))})
        sizes = self._per_axis("input_size")
        self._set(input_size=tuple(size if size is None else integer(size, "input_size") for size in sizes))
        if self.output_padding is not None:
            if self.direction != "bwd_data" or None not in self.input_size:
                raise ArgumentError("output_padding is for direction='bwd_data' with an input_size of None")
            extras = zip(self._per_axis("output_padding"), self.stride)
            self._set(output_padding=tuple(integer(extra, "output_padding", 0, step - 1) for extra, step in extras))
        pairs = [pair if isinstance(pair, list | tuple) else (pair, pair) for pair in self._per_axis("padding")]
        if any(len(pair) != 2 for pair in pairs):
            raise ArgumentError(f"padding={self.padding!r} must give each axis a number or a (before, after) pair")
        self._set(padding=tuple(tuple(integer(side, "padding", 0) for side in pair) for pair in pairs))
        if any(size is not None and size < 1 for size in self.output_size):
            raise ArgumentError(
                f"a {self.filter_size} filter with dilation {self.dilation} does not fit in an input of "
                f"{self.input_size} with padding {self.padding}"
            )

    def _spatial(self, shape: tuple[Any, ...]) -> list[Any]:
        return [size for size, axis in zip(shape, self.axes("y")) if axis[0][0] == "o"]

    def _check_sizes(self) -> None:
        sizes = self.sizes()
        self._check_shapes()
        if not sizes["c"] or not sizes["k"]:
            raise ArgumentError(
                f"each of the {self.groups} groups needs channels, but has C={sizes['c']} and K={sizes['k']}"
            )
        padded = self.padded_pixels
        if max(padded, math.prod(self.filter_size) * max(sizes["c"], sizes["k"])) > LARGEST_SIZE:
            raise ArgumentError(
                f"a batch's padded pixels ({padded}), and a filter's taps x channels, must be at most {LARGEST_SIZE}"
            )

    def _check_shapes(self) -> None:
        wrong = []
        for tensor, name in ARGUMENTS[self.direction].items():
            shape = getattr(self, name).shape
            for size, indices in zip(shape, self.axes(tensor)):
                if len(indices) > 1 and size % (self.groups or 1):
                    raise ArgumentError(
                        f"{name} has shape {shape}, which with layout={self.layout} is {size} channels; "
                        f"groups={self.groups} must divide that"
                    )
            if shape != self.shape(tensor):
                wrong.append(f"{name} has shape {shape} and must be {self.shape(tensor)}")
        if wrong:
            raise ArgumentError(
                f"with layout={self.layout}, groups={self.groups}, stride={self.stride}, padding={self.padding} "
                f"and a {self.filter_size} filter, {'; '.join(wrong)}"
            )

    def _check_bias(self) -> None:
        default = self.dtype if self.dtype in WIDE_FLOATS else "float32"
        self._set(bias=ArrayType.of(self.bias, "bias", default, (*WIDE_FLOATS, "int32")))
        groups, channels = (self.sizes()[name] for name in self.bias_axes)
        if self.bias.shape not in [(groups * channels,), (groups, channels)]:
            raise ArgumentError(
                f"bias has shape {self.bias.shape}; it must be {(groups * channels,)}, one for each channel"
            )

    @property
    def rank(self) -> int:
        return spatial_rank(str(self.layout))

    @property
    def batch(self) -> Any:
        return (self.x or self.dy).shape[str(self.layout).index("N")]

    @property
    def padded_pixels(self) -> int:
        sides = [(size or 0) + before + after for size, (before, after) in zip(self.input_size, self.padding)]
        return (self.batch or 0) * math.prod(sides)

    def resized(self, batch: Any, input_size: tuple[Any, ...]) -> "Conv":
        """The same layer at other sizes, which are not checked."""
        problem, (n, first) = self.with_checked(input_size=input_size), size_axes(str(self.layout))
        for name, array in (("x", self.x), ("dy", self.dy)):
            if array:
                shape = list(array.shape)
                shape[n], shape[first : first + len(input_size)] = (
                    batch,
                    input_size if name == "x" else problem.output_size,
                )
                vars(problem)[name] = ArrayType(tuple(shape), array.dtype, array.order)
        return problem

    @property
    def bias_axes(self) -> tuple[str, str]:
        return "g", "c" if self.direction == "bwd_data" else "k"

    @property
    def output_size(self) -> tuple[Any, ...]:
        axes = zip(self.input_size, self.losses, self.stride)
        return tuple([None if size is None else (size - loss) // stride for size, loss, stride in axes])

    @property
    def sized_by(self) -> str:
        """The argument that settles the run-time sizes. Under a stride, several inputs have the same `dy`."""
        if self.direction != "bwd_data":
            return "x"
        is_open = any(size is None and step > 1 for size, step in zip(self.input_size, self.stride))
        return "out" if is_open and self.output_padding is None else "dy"

    @property
    def losses(self) -> list[int]:
        """On each axis, the output's size is (input - loss) // stride."""
        axes = zip(self.filter_size, self.dilation, self.padding, self.stride)
        return [(taps - 1) * gap + 1 - before - after - stride for taps, gap, (before, after), stride in axes]

    def axes(self, tensor: str, layout: str | None = None) -> tuple[tuple[str, ...], ...]:
        """For each axis of "x", "w" or "y", the indices that it flattens, out of g, n, k, c, i0..., f0... and o0...."""
        return _axes(tensor, layout or str(self.layout), self.rank)

    def sizes(self) -> dict[str, Any]:
        """The extent of every index. k and c count the channels of one group."""
        sizes = {"g": self.groups or 1}
        for letter, extents in (("i", self.input_size), ("f", self.filter_size), ("o", self.output_size)):
            sizes |= {f"{letter}{axis}": extent for axis, extent in enumerate(extents)}
        for tensor, name in ARGUMENTS[self.direction].items():
            for size, axis in zip(getattr(self, name).shape, self.axes(tensor)):
                sizes.setdefault(axis[-1], size // sizes["g"] if len(axis) > 1 else size)
        return sizes

    def shape(self, tensor: str, layout: str | None = None) -> tuple[int, ...]:
        """The shape of "x", "w" or "y" in this problem's layout, or in another."""
        sizes = self.sizes()
        return tuple(product(sizes[name] for name in axis) for axis in self.axes(tensor, layout))

    @property
    def flops(self) -> int:
        return 2 * math.prod(size for name, size in self.sizes().items() if name[0] != "i")

    @property
    def sum_length(self) -> int:
        letters = {"fwd": "cf", "bwd_data": "kf", "bwd_weight": "no"}[self.direction]
        length = product(size for name, size in self.sizes().items() if name[0] in letters)
        return length if length is not None else self.size_class.most if self.size_class else LARGEST_SIZE

    def inputs(self) -> dict[str, ArrayType]:
        names = [*ARGUMENTS[self.direction].values(), *["bias"] * bool(self.bias)]
        return {name: getattr(self, name) for name in names}

    def outputs(self) -> list[ArrayType]:
        return [ArrayType(self.shape(RESULTS[self.direction]), self.out_dtype, self.out_order)]

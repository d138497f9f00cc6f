"""What a module asks for, as read from its linalg ops. Schedules see only these records."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

from ckiree.dialects.dtypes import DType
from ckiree.dialects.tile import ReduceTile, Tile
from ckiree.lowering.spec.axes import Axis
from ckiree.lowering.spec.epilogues import Epilogue, Store, Total
from ckiree.lowering.spec.expressions import Expr, Extent, Load, Name, Node, Operand, Poly, Same, node
from ckiree.lowering.spec.sizes import UNKNOWN_SIZE as UNKNOWN_SIZE
from ckiree.lowering.spec.sizes import Limit, extent
from ckiree.lowering.spec.sizes import typical as typical


@node
class Ragged(Node):
    """Group g has the `count` indices from `start`, where the last group ended, to `end` clamped to `limit`."""

    end: Expr
    limit: Poly
    spare: tuple[Store, ...] = ()  # What the rows after the last group hold.


@dataclass(frozen=True, kw_only=True)
class Options:
    """What the `ck.*` attributes of a contraction ask for."""

    tile: Tile | None = None
    split_k: int | None = None
    precision: str | None = None  # The least that products of f32 need: one of `PRECISIONS`, or else f32's own.

    @property
    def tf32(self) -> bool:
        """Whether the operands' low bits may simply be cut off."""
        return self.precision == "tf32"

    @property
    def may_round_to_tf32(self) -> bool:
        return self.precision in ("tf32", "tf32_rounded")


@dataclass(frozen=True, kw_only=True)
class Gemm:
    """For each group g: the results at (m, n) from the sum over k of a(m, k) * b(k, n).

    A result may need several `parts` of the product. Sum(part) then takes the `column` of b that n and "part" give.
    The sizes may depend on g, and on `start` and `count` if the groups are ragged.
    """

    groups: Poly
    m: Poly
    n: Poly
    k: Poly
    a: Operand
    b: Operand
    sum_type: DType
    epilogue: Epilogue
    finishes: tuple[Reduction, ...] = ()  # Of the epilogue's totals.
    parts: int = 1
    column: Poly = Poly.of("n")
    least_splits: int = 1  # With fewer, a share could overflow `sum_type`.
    ragged: Ragged | None = None
    elements: Poly  # A bound on the number of output elements.
    most_elements: int | None = None  # One that holds for all run-time sizes.
    typical: tuple[int, int, int, int]  # Groups, m, n and k to choose a schedule by.
    options: Options

    @property
    def b_of_part(self) -> Operand:
        return self.b.rewrite({"n": self.column})

    @property
    def typical_columns(self) -> int:
        """Of b."""
        return self.typical[2] * self.parts


@dataclass(frozen=True, kw_only=True)
class Convolution:
    """The contraction of x(g, n, c, i0...), w(g, k, c, f0...) and y(g, n, k, o0...). `direction` names the result.

    `inputs` holds the other two by name. They are zero outside their ranges, which their values do not check.
    """

    direction: str  # "y" is forward, "x" backward-data and "w" backward-weight.
    groups: int
    batch: Extent
    k: int
    c: int
    axes: tuple[Axis, ...]
    inputs: dict[str, Expr]
    sum_type: DType
    epilogue: Epilogue
    finishes: tuple[Reduction, ...] = ()  # Of all its `totals`.
    options: Options
    most_pixels: int = 0  # With run-time sizes, a bound on the batch's outputs, with a filter's reach on each axis.
    limits: tuple[Limit, ...] = ()
    weights_gradient: Convolution | None = None  # Beside backward-data, and from the same y.
    bias_gradient: Total | None = None  # Beside those two: the sum of y over its pixels.
    recomputed_y: Expr | None = None  # Their y, where Sum(0) is the layer's forward sum. `inputs` spells that out.
    operand_copy: Load | None = None  # Where the `image`, which is computed, is also written.
    transformed: Load | None = None  # Constant weights again, in the form that Winograd's method multiplies.

    @cached_property
    def typical(self) -> Convolution:
        """For cost models, with the sizes to plan for. Its expressions still have the run-time ones."""
        return replace(self, batch=typical(self.batch), axes=tuple(axis.typical for axis in self.axes))

    @property
    def taps(self) -> int:
        return math.prod(axis.filter for axis in self.axes)

    @property
    def totals(self) -> tuple[Total, ...]:
        return (*self.epilogue.totals, *filter(None, [self.bias_gradient]))

    @property
    def image(self) -> str:
        """The operand that is no weight, forward or in backward-data."""
        return "x" if self.direction == "y" else "y"

    @property
    def is_pointwise(self) -> bool:
        """Whether it is a plain product of a matrix of pixels."""
        return self.groups == 1 and all(
            each == Axis(input=each.output, output=each.output, filter=1) for each in self.axes
        )

    def sizes(self, tensor: str) -> dict[str, Any]:
        """The names that index "x", "w" or "y" and their extents, in channels-last order."""
        letter, side = {"x": ("i", "input"), "w": ("f", "filter"), "y": ("o", "output")}[tensor]
        spatial = {f"{letter}{index}": getattr(axis, side) for index, axis in enumerate(self.axes)}
        if tensor == "w":
            return {"g": self.groups, "k": self.k, **spatial, "c": self.c}
        return {"n": self.batch, **spatial, "g": self.groups, **({"c": self.c} if tensor == "x" else {"k": self.k})}

    def elements(self, tensor: str) -> Any:
        return extent(math.prod(self.sizes(tensor).values()))

    def most_elements(self, tensor: str) -> int:
        if isinstance(elements := self.elements(tensor), int):
            return elements
        channels = self.k if tensor == "y" else self.c * math.prod(axis.stride for axis in self.axes)
        return self.most_pixels * self.groups * channels

    def fills(self, tensor: str, load: Load) -> bool:
        """Whether the load ends where a dense tensor would, so that `most_elements` bounds its offsets."""
        last = load.offset.rewrite({name: size - 1 for name, size in self.sizes(tensor).items()})
        return last + 1 == Poly.of(self.elements(tensor))

    def for_kernel(self, *, adds_zeros: bool = False) -> Convolution:
        """Without its terms, if no zero is multiplied. A kernel may add some to those of the padding."""
        if self.epilogue.terms and (self.epilogue.terms.has_gaps or adds_zeros):
            return self
        return replace(self, epilogue=replace(self.epilogue, terms=None))


@node
class Elements(Node):
    """What a reduction combines: a value for each of its combiners."""

    values: tuple[Expr, ...]

    @property
    def widest_bytes(self) -> int:
        return max(each.dtype.bytes for each in self.values)


@dataclass(frozen=True, kw_only=True)
class Reduction:
    """For each index of the `kept` names, Sum(i) combines the i-th of `elements` over the `reduced` names.

    With one combiner and a `position`, Sum(1) is the position of the first element that gave the result.
    """

    kept: dict[str, Extent]
    reduced: dict[str, Extent]
    elements: Elements
    combiners: tuple[str, ...]  # Out of `combiners.COMBINERS`.
    position: Poly | None = None
    has_short_runs: bool = False  # Whether a few hundred elements of an f64 sum may be computed and added in f32.
    epilogue: Epilogue
    tile: ReduceTile | None = None
    limits: tuple[Limit, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Elementwise:
    """A store at each index of `sizes`, which is dense in that order. Where the `guard` fails, it stores zero."""

    sizes: dict[str, Poly]
    store: Store
    guard: Expr | None = None
    most_elements: int | None = None  # A bound that holds for all run-time sizes.

    @property
    def elements(self) -> Poly:
        return math.prod(self.sizes.values(), start=Poly.of(1))


@dataclass(frozen=True, kw_only=True)
class Sort:
    """The stable order of `count` keys, each of which is a function of its position i, and less than `bins`.

    In `ranks`, Sum(0) is the rank of position i. In `order`, position j has the rank i. In `ends`, i is each of the
    first `counted` keys, and Sum(0) the number of those up to it.
    """

    count: Poly
    key: Expr
    bins: int
    ranks: Epilogue
    order: Epilogue = Epilogue(())
    ends: Epilogue = Epilogue(())
    counted: int = 0
    limits: tuple[Limit, ...] = ()


Spec = Gemm | Convolution | Reduction | Elementwise | Sort


_RECORD = Spec | Axis


def _fields(record: Any) -> dict[str, Any]:
    return record if isinstance(record, dict) else {each.name: getattr(record, each.name) for each in fields(record)}


def trees_of(spec: Any) -> Iterator[Node]:
    """All the expressions in a spec."""
    if isinstance(spec, Node):
        yield spec
    elif isinstance(spec, dict | tuple | _RECORD):
        for part in spec if isinstance(spec, tuple) else _fields(spec).values():
            yield from trees_of(part)


def with_trees(spec: Same, change: Callable[[Any], Any]) -> Same:
    """The spec with each of its expressions changed."""

    def visit(item: Any) -> Any:
        if isinstance(item, _RECORD):
            return replace(item, **visit(_fields(item)))
        if isinstance(item, dict):
            return {name: visit(part) for name, part in item.items()}
        return change(item) if isinstance(item, Node) else tuple(map(visit, item)) if isinstance(item, tuple) else item

    return visit(spec)


def frozen(spec: Any) -> Any:
    """A key that is equal for equal specs."""
    if isinstance(spec, dict | Spec):
        return tuple((name, frozen(part)) for name, part in _fields(spec).items())
    return tuple(map(frozen, spec)) if isinstance(spec, tuple) else spec


def buffers_of(spec: Spec) -> list[str]:
    return list(dict.fromkeys(load.buffer for tree in trees_of(spec) for load in tree.find(Load)))


def sizes_of(spec: Spec) -> list[str]:
    """The names of its run-time sizes, each of which is "buffer.axis"."""
    return list(dict.fromkeys(name.text for tree in trees_of(spec) for name in tree.find(Name) if "." in name.text))


def tile_of(spec: Spec) -> Tile | ReduceTile | None:
    if isinstance(spec, Elementwise | Sort):
        return None
    return spec.tile if isinstance(spec, Reduction) else spec.options.tile


def limits_of(spec: Spec) -> tuple[Limit, ...]:
    return spec.limits if isinstance(spec, Convolution | Reduction | Sort) else ()

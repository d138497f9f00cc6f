"""What a module asks for, as read from its linalg ops. Schedules see only these records."""

import math
from dataclasses import dataclass

from ckiree.dialects.dtypes import DType
from ckiree.dialects.tile import ReduceTile, Tile
from ckiree.lowering.spec.expressions import Expr, Load, Node, Poly, node


@node
class Operand(Node):
    """A factor of a contraction: `value` where `guard` holds, else zero. With the guard false, nothing may be read."""

    value: Expr
    guard: Expr | None = None
    # If known: the buffer has so many rows of this length, and no run along the operand's contiguous axis leaves one.
    table: tuple[int, int] | None = None

    @property
    def plain(self) -> Load | None:
        """The load, if the operand is a copy of memory."""
        return self.value if isinstance(self.value, Load) else None


@node
class Output(Node):
    """`value`, a function of the finished sums, is stored at `place`."""

    place: Load
    value: Expr


@node
class Ragged(Node):
    """Group g has the `count` indices from `start`, where the last group ended, to `end` clamped to `limit`."""

    end: Expr
    limit: Poly
    spare: Output | None = None  # What the rows after the last group hold.


@dataclass(frozen=True, kw_only=True)
class Options:
    """What the `ck.*` attributes of a contraction ask for."""

    tile: Tile | None = None
    split_k: int | None = None
    tf32: bool = False


@dataclass(frozen=True, kw_only=True)
class Gemm:
    """For each group g: output(m, n) from the sum over k of a(m, k) * b(k, n).

    The sizes may depend on g, and on `start` and `count` if the groups are ragged.
    """

    groups: Poly
    m: Poly
    n: Poly
    k: Poly
    a: Operand
    b: Operand
    sum_type: DType
    output: Output
    shifts: tuple[Poly, ...] = (Poly(),)  # Sum(i) of output column n is that of b's column n + shifts[i].
    ragged: Ragged | None = None
    elements: Poly  # A bound on the number of output elements.
    typical: tuple[int, int, int, int]  # Groups, m, n and k to choose a schedule by.
    options: Options


@dataclass(frozen=True, kw_only=True)
class Axis:
    """A spatial axis: output o and filter tap f meet at input i = o * stride + f * dilation - padding."""

    input: int
    output: int
    filter: int
    stride: int = 1
    dilation: int = 1
    padding: int = 0

    @property
    def reads_padding(self) -> bool:
        return self.padding > 0 or (self.output - 1) * self.stride + (self.filter - 1) * self.dilation >= self.input


@dataclass(frozen=True, kw_only=True)
class Convolution:
    """The contraction of x(g, n, c, i0...), w(g, k, c, f0...) and y(g, n, k, o0...). `direction` names the result.

    `inputs` holds the other two by name. They are zero outside their ranges, which their values do not check.
    """

    direction: str  # "y" is forward, "x" backward-data and "w" backward-weight.
    groups: int
    batch: int
    k: int
    c: int
    axes: tuple[Axis, ...]
    inputs: dict[str, Expr]
    sum_type: DType
    output: Output
    options: Options

    @property
    def taps(self) -> int:
        return math.prod(axis.filter for axis in self.axes)

    def sizes(self, tensor: str) -> dict[str, int]:
        """The names that index "x", "w" or "y" and their extents, in channels-last order."""
        letter, extent = {"x": ("i", "input"), "w": ("f", "filter"), "y": ("o", "output")}[tensor]
        spatial = {f"{letter}{index}": getattr(axis, extent) for index, axis in enumerate(self.axes)}
        if tensor == "w":
            return {"g": self.groups, "k": self.k, **spatial, "c": self.c}
        return {"n": self.batch, **spatial, "g": self.groups, **({"c": self.c} if tensor == "x" else {"k": self.k})}

    def elements(self, tensor: str) -> int:
        return math.prod(self.sizes(tensor).values())


@dataclass(frozen=True, kw_only=True)
class Reduction:
    """For each index of the `kept` names, combines `element` over the `reduced` names.

    Sum(0) is the result. With a `position`, Sum(1) is its value at the first element that gave the result.
    """

    kept: dict[str, int]
    reduced: dict[str, int]
    element: Expr
    combiner: str  # One of `combiners.COMBINERS`.
    position: Poly | None = None
    outputs: tuple[Output, ...]
    tile: ReduceTile | None = None


@dataclass(frozen=True, kw_only=True)
class Elementwise:
    """`output` for each row d0, and for each place in a row."""

    rows: Poly
    row_shape: dict[str, int]
    output: Output


Spec = Gemm | Convolution | Reduction | Elementwise

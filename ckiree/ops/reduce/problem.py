"""The shape, type and options of a reduction."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from ckiree.dialects.dtypes import sum_type
from ckiree.dialects.tile import ReduceTile
from ckiree.errors import ArgumentError
from ckiree.limits import LARGEST_SIZE
from ckiree.ops.problem import FLOATS, ArrayType, Problem, SizeClass, choice, integer, product, switch

EXTREMES = ("min", "max", "absmax")
OPS = ("sum", "mean", "prod", *EXTREMES, "norm1", "norm2", "sum_squares")
MOMENTS = ("var", "var_mean")
_INTEGERS = ("bool", "uint8", "int8", "int16", "int32", "int64")


@dataclass(frozen=True, kw_only=True)
class Reduce(Problem):
    """Reduces `x` over `axis`: one axis, several, or all of them if it is None. A size of None takes any value."""

    kind: ClassVar[str] = "reduce"
    tile_class: ClassVar[type[ReduceTile]] = ReduceTile

    x: Any
    axis: Any = None
    op: str = "sum"
    keepdims: bool = False
    return_indices: bool = False
    nan: str = "propagate"
    size_class: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        choice(self.op, "op", (*OPS, *MOMENTS))
        choice(self.nan, "nan", ("propagate", "skip"))
        self._set(x=ArrayType.of(self.x, "x", self.dtype, (*FLOATS, *_INTEGERS), varies=True))
        if self.size_class is not None:
            self._set(size_class=SizeClass.of(self.size_class, len(self.x.shape)))
        self._set(**{name: switch(getattr(self, name), name) for name in ("keepdims", "return_indices")})
        self._set(dtype=self.x.dtype)
        self._check_axes()
        if self.needs_elements and not self.length:
            raise ArgumentError(f"op={self.op!r} has no value over the empty axes {self.axis} of shape {self.x.shape}")
        if self.op not in EXTREMES and (self.return_indices or self.nan == "skip"):
            raise ArgumentError(f"return_indices and nan='skip' need op to be min, max or absmax, not {self.op!r}")
        self._set_out_dtype(self._default_out_dtype(), self.x.dtype)

    def _check_axes(self) -> None:
        rank = len(self.x.shape)
        given = range(rank) if self.axis is None else self.axis if isinstance(self.axis, list | tuple) else [self.axis]
        axes = sorted(integer(axis, f"axis, for x of shape {self.x.shape},", -rank, rank - 1) % rank for axis in given)
        if len(set(axes)) < len(axes):
            raise ArgumentError(f"axis={self.axis!r} names an axis twice")
        self._set(axis=tuple(axes))

    def _default_out_dtype(self) -> str:
        element = self.x.element
        if element.is_float:
            return "float32" if element.is_fp8 and self.op not in EXTREMES else element.name
        if self.op in ("mean", "norm2", *MOMENTS):
            return "float32" if element.bits <= 16 else "float64"
        if self.op in ("min", "max") or self.op == "absmax" and element.is_unsigned:
            return element.name
        return self.sum_dtype if element.name == "int8" or self.op == "absmax" else "int64"

    @property
    def needs_elements(self) -> bool:
        return self.op in (*EXTREMES, *MOMENTS)

    @property
    def sum_dtype(self) -> str:
        """The type in which elements are combined."""
        element = self.x.element
        if self.op in MOMENTS:
            return "float64"
        if element.is_float or self.op in ("min", "max"):
            return sum_type(element).name
        if self.op == "norm2":
            return "float32" if element.bits <= 16 else "float64"
        return "int32" if self._largest < 2**31 else "int64"

    @property
    def may_overflow(self) -> bool:
        """Whether integers could combine to more than 64 bits hold."""
        return self.sum_dtype == "int64" and self.op not in EXTREMES and self._largest >= 2**63

    @property
    def _largest(self) -> int:
        """A bound on what integers combine to."""
        most = max(map(abs, self.x.element.limits))
        if self.op in ("prod", "absmax"):
            return most ** min(self.length if self.op == "prod" else 1, 64)
        return max(self.length, 1) * most ** (2 if self.op == "sum_squares" else 1)

    @property
    def length(self) -> int:
        """The number of elements behind each result; with run-time sizes, the most."""
        length = product(self.x.shape[axis] for axis in self.axis)
        return length if length is not None else self.size_class.most if self.size_class else LARGEST_SIZE

    @property
    def flops(self) -> int:
        return math.prod(self.x.shape)

    def inputs(self) -> dict[str, ArrayType]:
        return {"x": self.x}

    def outputs(self) -> list[ArrayType]:
        sizes = enumerate(self.x.shape)
        shape = tuple(
            1 if axis in self.axis else size for axis, size in sizes if self.keepdims or axis not in self.axis
        )
        dtypes = [*[self.out_dtype] * (1 + (self.op == "var_mean")), *["int64"] * self.return_indices]
        return [ArrayType(shape, dtype, tuple(range(len(shape)))) for dtype in dtypes]

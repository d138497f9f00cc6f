"""What the problem classes share: array types, option checks and their JSON form."""

import math
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import asdict, dataclass
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, ClassVar, Self

import ml_dtypes  # noqa: F401  (registers bfloat16 and fp8 with NumPy)
import numpy as np

from ckiree.dialects.dtypes import BY_MLIR, BY_NAME, DType
from ckiree.dialects.tile import ReduceTile, Tile
from ckiree.errors import ArgumentError, DTypeError
from ckiree.limits import LARGEST_SIZE, MOST_AXES, MOST_ELEMENTS, MOST_INT32_PRODUCTS, MOST_SPLITS

FP8 = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
WIDE_FLOATS = ("float16", "bfloat16", "float32", "float64")
FLOATS = (*WIDE_FLOATS, *FP8)
INDICES = ("int32", "int64")
ACTIVATIONS = ("relu", "gelu", "silu")
PRECISIONS = ("tf32", "tf32_rounded", "bf16x3")  # Less exact ways to multiply float32.
RUN_TIME = "?"  # As alpha or beta, which is then an input.
_ALIASES = {"fp16": "f16", "fp32": "f32", "fp64": "f64", "fp8": "f8E4M3FN", "bf8": "f8E5M2"}


def dtype_name(dtype: Any, argument: str, allowed: Collection[str] = BY_NAME) -> str:
    """NumPy's name for a NumPy or PyTorch type, or for a name such as "f16", "fp8" or "bfloat16"."""
    text = np.dtype(dtype).name if isinstance(dtype, type | np.dtype) else str(dtype).removeprefix("torch.")
    known = BY_NAME.get(text) or BY_MLIR.get(_ALIASES.get(text, text))
    if known is None or known.name not in allowed:
        raise DTypeError(f"{argument} is {text}; it must be one of {', '.join(allowed)}")
    return known.name


def integer(value: Any, argument: str, least: int = 1, most: int = LARGEST_SIZE) -> int:
    if type(value) is not int and (isinstance(value, bool) or not isinstance(value, Integral)):
        raise DTypeError(f"{argument} holds {value!r}; it takes integers")
    if not least <= int(value) <= most:
        raise ArgumentError(f"{argument} holds {value}; it must be from {least} to {most}")
    return int(value)


def switch(value: Any, argument: str) -> bool:
    if isinstance(value, str):  # "false" would count as true.
        raise DTypeError(f"{argument} is the text {value!r}; it must be true or false")
    return bool(value)


def choice(value: Any, argument: str, allowed: Sequence[Any]) -> None:
    if not isinstance(value, Hashable) or value not in allowed:
        raise ArgumentError(f"{argument}={value!r} must be one of {', '.join(map(str, allowed))}")


@dataclass(frozen=True)
class ArrayType:
    """An array without its data. Where a problem takes one, a plain shape does too.

    `order` lists the axes from the outermost in memory; "column" swaps the last two, as `b.T` does.
    """

    shape: tuple[Any, ...]  # None is a run-time size.
    dtype: Any = None
    order: Any = None

    @staticmethod
    def of(given: Any, argument: str, dtype: Any, allowed: Collection[str], *, varies: bool = False) -> "ArrayType":
        """`given`, checked and with its defaults filled in. If it `varies`, it may have run-time sizes."""
        if isinstance(given, dict) and given.keys() - {"dtype", "order"} == {"shape"}:
            given = ArrayType(**given)
        array = given if isinstance(given, ArrayType) else ArrayType(given)
        if not isinstance(array.shape, list | tuple):
            raise DTypeError(f"{argument} is {array.shape!r}; it must be a shape or an ArrayType")
        if len(array.shape) > MOST_AXES:
            raise ArgumentError(f"{argument} has {len(array.shape)} axes; the most is {MOST_AXES}")
        shape = tuple(
            None if varies and size is None else integer(size, f"the shape of {argument}", 0, MOST_ELEMENTS)
            for size in array.shape
        )
        if math.prod(filter(None, shape)) > MOST_ELEMENTS:
            raise ArgumentError(f"{argument} has shape {shape}; an array has at most {MOST_ELEMENTS} elements")
        axes = tuple(range(len(shape)))
        order: tuple[int, ...] | None
        if isinstance(array.order, list | tuple):
            order = tuple(integer(axis, f"the order of {argument}", 0) for axis in array.order)
        else:
            order = {"row": axes, "column": axes[:-2] + axes[-2:][::-1]}.get(
                "row" if array.order is None else str(array.order)
            )
        if order is None or sorted(order) != list(axes):
            raise ArgumentError(f"the order of {argument} is {array.order!r}; it must be 'row', 'column' or its axes")
        name = dtype_name(dtype if array.dtype is None else array.dtype, f"the type of {argument}", allowed)
        return ArrayType(shape, name, order)

    @property
    def element(self) -> DType:
        return BY_NAME[self.dtype]

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.element.bytes


@dataclass(frozen=True)
class SizeClass:
    """What is known of the run-time sizes, for each axis of the array that settles them."""

    typical: tuple[int, ...]  # To plan for.
    multiples: tuple[int, ...]  # What a call's sizes must be multiples of.
    most: int  # A convolution's padded pixels, or the elements behind each of a reduction's results.

    @staticmethod
    def of(given: Any, rank: int) -> "SizeClass":
        fields = given if isinstance(given, dict) else vars(given)
        typical, multiples = (tuple(integer(n, name) for n in fields[name]) for name in ("typical", "multiples"))
        if len(typical) != rank or len(multiples) != rank:
            raise ArgumentError(f"size_class={given!r} must have an entry for each of {rank} axes")
        return SizeClass(typical, multiples, integer(fields["most"], "most"))


def product(sizes: Iterable[int | None]) -> Any:
    """None if it is known only at run time."""
    factors: list[Any] = list(sizes)
    return None if None in factors else math.prod(factors)


@dataclass(frozen=True, kw_only=True)
class Problem:
    """result = alpha * op + beta * out.

    `dtype` is given for the operands that name no type of their own. It then holds the first operand's.
    If `alpha` or `beta` is None, the kernel takes it as an input.
    """

    kind: ClassVar[str]
    tile_class: ClassVar[type[Tile] | type[ReduceTile]] = Tile

    dtype: Any = "float16"
    out_dtype: Any = None
    alpha: Any = 1.0
    beta: Any = 0.0

    def __post_init__(self) -> None:
        self._set(dtype=dtype_name(self.dtype, "dtype"))
        for name in ("alpha", "beta"):
            value = getattr(self, name)
            if value is None or isinstance(value, str) and value == RUN_TIME:
                self._set(**{name: RUN_TIME})
                continue
            if not isinstance(value, Real):
                raise DTypeError(f"{name} is a {type(value).__name__}; it must be a number")
            try:
                self._set(**{name: float(value)})
            except OverflowError as error:
                raise ArgumentError(f"{name} is too large for a float") from error

    def _set(self, **values: Any) -> None:
        """Stores arguments in their checked, canonical form."""
        for name, value in values.items():
            object.__setattr__(self, name, value)

    def with_checked(self, **values: Any) -> Self:
        """A copy with other fields, which are canonical and right. `replace` takes twenty times as long."""
        problem = object.__new__(type(self))
        vars(problem).update(vars(self), **values)
        return problem

    def _set_out_dtype(self, default: str, *more: str) -> None:
        given = default if self.out_dtype is None else self.out_dtype
        self._set(out_dtype=dtype_name(given, "out_dtype", dict.fromkeys((*FLOATS, "int8", *INDICES, *more))))

    @property
    def has_run_time_sizes(self) -> bool:
        return any(isinstance(each, ArrayType) and None in each.shape for each in self.inputs().values())

    def scalars(self) -> dict[str, ArrayType]:
        """The types of alpha and beta, where they are inputs. They follow the others."""
        first = next(iter(self.inputs().values()))
        types = {(first[0] if isinstance(first, tuple) else first).dtype, self.out_dtype}
        dtype = "float32" if types <= set(FLOATS) - {"float64"} else "float64"
        return {name: ArrayType((), dtype, ()) for name in ("alpha", "beta") if getattr(self, name) == RUN_TIME}

    def to_dict(self) -> dict[str, Any]:
        return {"kind": self.kind} | {name: value for name, value in asdict(self).items() if value is not None}

    if TYPE_CHECKING:

        def inputs(self) -> dict[str, Any]:
            """The type of each argument of the kernel, in order, but for `out`."""

        def outputs(self) -> list[ArrayType]: ...

        @property
        def flops(self) -> int: ...


@dataclass(frozen=True, kw_only=True)
class Contraction(Problem):
    """result = activation(alpha * op + bias) + beta * out."""

    bias: Any = None
    activation: str | None = None
    split_k: int | None = None
    compute_dtype: Any = None  # One of PRECISIONS, an fp8 type, or a pair of them for the two operands.

    if TYPE_CHECKING:

        @property
        def sum_length(self) -> int:
            """The most products behind one result."""

    def _check_arithmetic(self, operands: dict[str, ArrayType], *, scaled: bool = False) -> None:
        first, second = (operand.element for operand in operands.values())
        if first != second and not (first.is_fp8 and second.is_fp8 or {first.bits, second.bits} == {8, 16}):
            pair = " and ".join(f"{name} is {operand.dtype}" for name, operand in operands.items())
            raise DTypeError(f"{pair}; they must be the same, or an 8-bit type beside fp8 or a 16-bit float")
        if self.split_k is not None:
            self._set(split_k=integer(self.split_k, "split_k", 1, MOST_SPLITS))
        if self.compute_dtype in PRECISIONS:
            if first.name != "float32":
                raise DTypeError(f"compute_dtype={self.compute_dtype!r} needs float32 operands, not {first}")
        elif self.compute_dtype is not None:
            pair_of_types = (
                self.compute_dtype if isinstance(self.compute_dtype, list | tuple) else [self.compute_dtype] * 2
            )
            if len(pair_of_types) != 2 or not (first.is_float and second.is_float and first.bits < 64):
                raise DTypeError(
                    f"compute_dtype={self.compute_dtype!r} must be one or two types, for floats of up to 32 bits"
                )
            self._set(
                compute_dtype=tuple(
                    dtype_name(each, f"compute_dtype, unless one of {PRECISIONS},", FP8) for each in pair_of_types
                )
            )
        widest = max(first, second, key=lambda dtype: dtype.bits)
        exact = not scaled and self.activation in (None, "relu")
        integers = "int64" if self.sum_length > MOST_INT32_PRODUCTS else "int32"
        self._set_out_dtype(
            "bfloat16" if widest.is_fp8 else widest.name if widest.is_float else integers if exact else "float32"
        )

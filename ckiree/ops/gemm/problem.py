"""The shapes, types and options of a grouped GEMM."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from ckiree.dialects.dtypes import BY_NAME
from ckiree.errors import ArgumentError, DTypeError
from ckiree.limits import MOST_LISTED, require_at_most
from ckiree.ops.gemm.blocks import PACKINGS, SCALES, Blocks, check_packing, check_zero, unpacked
from ckiree.ops.problem import (
    ACTIVATIONS,
    FLOATS,
    INDICES,
    WIDE_FLOATS,
    ArrayType,
    Contraction,
    choice,
    integer,
    switch,
)

_MATRIX_TYPES = (*FLOATS, "int8")
_FACTOR_TYPES = (*WIDE_FLOATS, "int32")


@dataclass(frozen=True, kw_only=True)
class GroupedGemm(Contraction):
    """One of three forms:

    - "list": `a` and `b` are lists of [M, K] and [K, N] shapes, and `bias` and the scales are lists too.
    - "ragged_m": `a` [M, K], `b` [G, K, N] and `offsets` [G] give [M, N]. With `gather` [M], `a` has any rows.
    - "ragged_k": `a` [M, K], `b` [K, N] and `offsets` [G] give [G, M, N].

    In "ragged_m", scales with as many axes as their matrix are those of its blocks, and with a `packing`, `b` holds two
    numbers of K in each byte. `zero_b` has a zero point for each scale of "uint4".

    A list's shapes, and the ragged size, only guide the schedule: the kernel takes others too.
    An `aligned` list kernel needs every row of every matrix to start and end on 16 bytes; by default it is
    aligned if these shapes allow it.
    """

    kind: ClassVar[str] = "grouped_gemm"

    a: Any
    b: Any
    offsets: Any = None
    gather: Any = None
    scale_a: Any = None
    scale_b: Any = None
    zero_b: Any = None
    aligned: bool | None = None
    packing: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        choice(self.activation, "activation", (None, *ACTIVATIONS, "swiglu"))
        choice(self.packing, "packing", (None, *PACKINGS))
        if self.offsets is None:
            self._check_list()
        else:
            self._check_ragged()
        for sizes in self.shapes:
            for size in sizes:
                integer(size, "a matrix's shape", 0)
            if self.activation == "swiglu" and sizes[1] % 2:
                raise ArgumentError(f"activation='swiglu' halves N, so N={sizes[1]} must be even")
        operands = {name: self.first(name) for name in "ab"}
        self._check_arithmetic(operands, scaled=bool(self.scale_a or self.scale_b))
        self._set(dtype=operands["a"].dtype)
        if self.form == "list":
            self._check_alignment()
        else:
            ArrayType.of(self.outputs()[0], "the result", self.out_dtype, [self.out_dtype])

    def _checked(self, name: str, given: Any, label: str) -> ArrayType:
        if name in ("a", "b"):
            return ArrayType.of(
                given, label, self.dtype, (*_MATRIX_TYPES, "uint8") if self.packing and name == "b" else _MATRIX_TYPES
            )
        if name in ("offsets", "gather"):
            return ArrayType.of(given, label, "int32", INDICES)
        if name == "zero_b":
            return ArrayType.of(given, label, "int8", ["int8"])
        if name == "scale_b" and self.packing == "mxfp4":
            return ArrayType.of(given, label, "uint8", SCALES)
        like_operands = self.dtype in WIDE_FLOATS if name == "bias" else self.dtype == "float64"
        return ArrayType.of(given, label, self.dtype if like_operands else "float32", _FACTOR_TYPES)

    def _check_list(self) -> None:
        for name in ("gather", "packing", "zero_b"):
            if getattr(self, name) is not None:
                raise ArgumentError(f"{name} needs offsets, and b of shape [G, K, N]")
        for name, given in self.inputs().items():
            if not isinstance(given, list | tuple) or not given or isinstance(given[0], int):
                raise ArgumentError(f"without offsets, {name} must be a list with an entry for each group")
            require_at_most(MOST_LISTED, len(given), f"the length of {name}")
            if len(given) != len(self.a):
                raise ArgumentError(f"a has {len(self.a)} groups and {name} has {len(given)}; they must be equal")
            arrays = tuple(self._checked(name, each, f"{name}[{index}]") for index, each in enumerate(given))
            if len({(array.dtype, array.order) for array in arrays}) > 1:
                raise ArgumentError(f"the entries of {name} must all have one type, rank and layout")
            self._set(**{name: arrays})
        for index, (a, b) in enumerate(zip(self.a, self.b)):
            if len(a.shape) != 2 or len(b.shape) != 2 or a.shape[1] != b.shape[0]:
                raise ArgumentError(
                    f"a[{index}] is {a.shape} and b[{index}] is {b.shape}; they must be [M, K] and [K, N]"
                )
            m, n = a.shape[0], b.shape[1]
            for name, shapes in {"bias": [(n,)], "scale_a": [(), (m,)], "scale_b": [(), (n,)]}.items():
                if arrays := getattr(self, name):
                    _require_shape(arrays[index], f"{name}[{index}]", shapes)

    def _check_ragged(self) -> None:
        self._set(**{name: self._checked(name, given, name) for name, given in self.inputs().items()})
        self._set(b=check_packing(self.packing, self.b, self.scale_b, "b", "scale_b"))
        check_zero(self.packing, self.zero_b, self.scale_b, "zero_b")
        if self.packing and self.a.dtype not in ("float16", "bfloat16"):
            raise DTypeError(f"a is {self.a.dtype}; beside 4-bit weights it must be float16 or bfloat16")
        a, b = self.a.shape, unpacked(self.b, self.packing)
        if len(a) != 2 or len(b) not in (2, 3) or a[1] != b[-2]:
            raise ArgumentError(f"a is {a} and b is {b}; with offsets they must be [M, K], and [G, K, N] or [K, N]")
        if len(self.offsets.shape) != 1 or not self.groups or len(b) == 3 and b[0] != self.groups:
            raise ArgumentError(
                f"offsets is {self.offsets.shape} and b is {b}; offsets must hold the end of each group"
            )
        integer(self.groups, "the shape of offsets")
        integer(a[0], "the shape of a", 0)
        if self.gather and (len(self.gather.shape) != 1 or len(b) != 3):
            raise ArgumentError(f"gather is {self.gather.shape} and b is {b}; they must be [M] and [G, K, N]")
        groups, m, n = self.groups, a[0], b[-1]
        per_row = [(), (m,)] + [(groups, m)] * (self.form == "ragged_k")
        for name, shapes in {
            "bias": [(groups, n)],
            "scale_a": per_row,
            "scale_b": [(), (groups,), (groups, n)],
        }.items():
            if (array := getattr(self, name)) and not (name != "bias" and self.blocks(name[-1])):
                _require_shape(array, name, shapes)
        if self.is_quantised and self.compute_dtype:
            raise ArgumentError(f"compute_dtype={self.compute_dtype!r} cannot go with a packing or with block scales")

    def blocks(self, name: str) -> Blocks | None:
        """Those that share a scale, of "a" or "b". None unless the scales vary along K."""
        scale, shape = getattr(self, f"scale_{name}"), self.form == "ragged_m" and getattr(self, name).shape
        if not scale or not shape or len(scale.shape) != len(shape):
            return None
        if name == "a":
            return Blocks.of(shape, scale.shape, "scale_a", "mk")
        return Blocks.of(unpacked(self.b, self.packing), scale.shape, "scale_b", "gkn")

    @property
    def is_quantised(self) -> bool:
        return bool(self.packing or self.blocks("a") or self.blocks("b"))

    @property
    def decoded_dtype(self) -> str:
        """The type that a quantised number times its block's scale is rounded to."""
        return next((each.dtype for each in (self.a, self.b) if each.dtype in WIDE_FLOATS), "float32")

    def _check_alignment(self) -> None:
        multiples = self.aligned_sizes()
        possible = all(size % multiple == 0 for sizes in self.shapes for size, multiple in zip(sizes, multiples))
        if self.aligned and not possible:
            raise ArgumentError(f"aligned=True needs every (M, N, K) to be a multiple of {multiples}")
        self._set(aligned=possible if self.aligned is None else switch(self.aligned, "aligned"))

    def aligned_sizes(self) -> tuple[int, int, int]:
        """What M, N and K must be multiples of, for all rows of a list's matrices to be whole 16-byte vectors."""
        multiples = {
            "m": 1,
            "n": (2 if self.activation == "swiglu" else 1) * 16 // BY_NAME[self.out_dtype].bytes,
            "k": 1,
        }
        for array, axes in ((self.first("a"), "mk"), (self.first("b"), "kn")):
            inner = axes[array.order[-1]]
            multiples[inner] = max(multiples[inner], 16 // array.element.bytes)
        return multiples["m"], multiples["n"], multiples["k"]

    @property
    def form(self) -> str:
        return "list" if self.offsets is None else "ragged_m" if len(self.b.shape) == 3 else "ragged_k"

    @property
    def groups(self) -> int:
        return len(self.a) if self.form == "list" else self.offsets.shape[0]

    @property
    def shapes(self) -> list[tuple[int, int, int]]:
        """The (M, N, K) of each group of a list, or of the whole of a ragged problem."""
        pairs = zip(self.a, self.b) if self.form == "list" else [(self.a, self.b)]
        return [((self.gather or a).shape[0], b.shape[-1], a.shape[1]) for a, b in pairs]

    @property
    def flops(self) -> int:
        return sum(2 * math.prod(sizes) for sizes in self.shapes)

    @property
    def sum_length(self) -> int:
        return max(k for _, _, k in self.shapes)

    def first(self, name: str) -> ArrayType:
        """The type of an input, or of its first group."""
        return getattr(self, name)[0] if self.form == "list" else getattr(self, name)

    def inputs(self) -> dict[str, Any]:
        names = ("a", "b", "offsets", "gather", "bias", "scale_a", "scale_b", "zero_b")
        return {name: getattr(self, name) for name in names if name in ("a", "b") or getattr(self, name) is not None}

    def outputs(self) -> list[ArrayType]:
        leading = (self.groups,) if self.form == "ragged_k" else ()
        halves = 2 if self.activation == "swiglu" else 1
        order = tuple(range(len(leading) + 2))
        return [ArrayType((*leading, m, n // halves), self.out_dtype, order) for m, n, _ in self.shapes]


def _require_shape(array: ArrayType, argument: str, shapes: list[Any]) -> None:
    if array.shape not in shapes:
        raise ArgumentError(f"{argument} has shape {array.shape}; it must be {' or '.join(map(str, shapes))}")

"""What a kernel computes, apart from its sizes."""

from dataclasses import dataclass
from typing import Self

from ckiree.builder.tree import Tree
from ckiree.errors import ArgumentError
from ckiree.ops import Conv, GroupedGemm, Reduce
from ckiree.ops.conv.problem import ARGUMENTS, LAYOUTS, spatial_rank
from ckiree.ops.problem import Problem, choice, dtype_name
from ckiree.ops.reduce.problem import OPS

_NOTHING = "PASS_THROUGH"
_DIRECTIONS = {"fwd": "Forward", "bwd_data": "Backward Data", "bwd_weight": "Backward Weight"}
_FORMS = {"list": "List", "ragged_m": "Ragged M", "ragged_k": "Ragged K"}
_TYPES = {
    "float16": "FP16", "bfloat16": "BF16", "float32": "FP32", "float64": "FP64", "int8": "I8", "int32": "I32",
    "float8_e4m3fn": "FP8", "float8_e4m3fnuz": "FP8", "float8_e5m2": "BF8", "float8_e5m2fnuz": "BF8",
}  # fmt: skip
_REDUCTIONS = {"sum": "ADD", "mean": "AVG", "prod": "MUL", "absmax": "AMAX", "sum_squares": "SQUARE_ADD"}


@dataclass(frozen=True, kw_only=True)
class Signature:
    data_type: str = "float16"
    output_operation: str = _NOTHING

    def __post_init__(self) -> None:
        object.__setattr__(self, "data_type", dtype_name(self.data_type, "data_type", _TYPES))


def _epilogue(problem: Problem) -> str:
    """CK's names for its steps, in the order in which they apply."""
    scaled = problem.alpha != 1 or any(getattr(problem, name, None) for name in ("scale_a", "scale_b"))
    steps = ["SCALE"] * scaled + ["BIAS"] * bool(getattr(problem, "bias", None))
    steps += [activation.upper()] if (activation := getattr(problem, "activation", None)) else []
    if problem.beta:
        steps = ["BILINEAR"] if steps in ([], ["SCALE"]) else [*steps, "SCALEADD"]
    return "_".join(steps) or _NOTHING


@dataclass(frozen=True, kw_only=True)
class ConvSignature(Signature):
    """`layout` is the image's, which settles those of the weights and the output."""

    spatial_dim: int
    layout: str
    direction: str = "fwd"
    input_operation: str = _NOTHING
    weights_operation: str = _NOTHING

    def __post_init__(self) -> None:
        super().__post_init__()
        choice(self.direction, "direction", list(_DIRECTIONS))
        choice(self.spatial_dim, "spatial_dim", (1, 2, 3))
        choice(self.layout, "layout", list(LAYOUTS))
        if spatial_rank(self.layout) != self.spatial_dim:
            raise ArgumentError(f"layout={self.layout!r} must have spatial_dim={self.spatial_dim} of D, H and W")

    @classmethod
    def of(cls, conv: Conv) -> Self:
        first = next(iter(ARGUMENTS[conv.direction].values()))
        return cls(
            spatial_dim=conv.rank,
            layout=str(conv.layout),
            direction=conv.direction,
            data_type=getattr(conv, first).dtype,
            output_operation=_epilogue(conv),
        )

    def names(self) -> tuple[str, str]:
        """The brief one, and the tree's title."""
        kind = f"{self.spatial_dim}D {_DIRECTIONS[self.direction]}"
        return f"{kind} convolution", f"{kind} Convolution Kernel"

    def tree(self) -> Tree:
        # CK spells out the group axis, which the plain layouts fold into the channels.
        image = self.layout if "G" in self.layout else self.layout.replace("C", "GC")
        taps = "ZYX"[-self.spatial_dim :]
        weights = f"GKC{taps}" if self.layout.startswith("NC") else f"GK{taps}C"
        return {
            "Tensor Type": _TYPES[self.data_type],
            "Memory Layout": f"{image}_{weights}_{image.replace('C', 'K')}",
            "Input elementwise operation": self.input_operation,
            "Weights elementwise operation": self.weights_operation,
            "Output elementwise operation": self.output_operation,
        }


@dataclass(frozen=True, kw_only=True)
class GemmSignature(Signature):
    form: str = "list"
    a_layout: str = "row"
    b_layout: str = "column"
    gather: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        choice(self.form, "form", list(_FORMS))
        for name in ("a_layout", "b_layout"):
            choice(getattr(self, name), name, ("row", "column"))

    @classmethod
    def of(cls, gemm: GroupedGemm) -> Self:
        a, b = ("row" if (order := gemm.first(name).order)[-1] == len(order) - 1 else "column" for name in "ab")
        return cls(
            form=gemm.form,
            a_layout=a,
            b_layout=b,
            gather=bool(gemm.gather),
            data_type=gemm.first("a").dtype,
            output_operation=_epilogue(gemm),
        )

    def names(self) -> tuple[str, str]:
        return f"{_FORMS[self.form]} grouped GEMM", f"{_FORMS[self.form]} Grouped GEMM Kernel"

    def tree(self) -> Tree:
        return {
            "Tensor Type": _TYPES[self.data_type],
            "Memory Layout": f"{self.a_layout}_{self.b_layout}_row".upper(),
            "Rows of A": "GATHERED" if self.gather else "IN_ORDER",
            "Output elementwise operation": self.output_operation,
        }


@dataclass(frozen=True, kw_only=True)
class ReduceSignature(Signature):
    rank: int
    axes: tuple[int, ...]
    op: str = "sum"
    return_indices: bool = False
    nan: str = "propagate"

    def __post_init__(self) -> None:
        super().__post_init__()
        choice(self.op, "op", OPS)
        choice(self.nan, "nan", ("propagate", "skip"))
        for axis in self.axes:
            choice(axis, "an entry of axes", range(self.rank))

    @classmethod
    def of(cls, reduce: Reduce) -> Self:
        return cls(
            rank=len(reduce.x.shape),
            axes=reduce.axis,
            op=reduce.op,
            return_indices=reduce.return_indices,
            nan=reduce.nan,
            data_type=reduce.x.dtype,
            output_operation=_epilogue(reduce),
        )

    def names(self) -> tuple[str, str]:
        return f"{self.rank}D {self.op} reduction", f"{self.rank}D Reduction Kernel"

    def tree(self) -> Tree:
        return {
            "Tensor Type": _TYPES[self.data_type],
            "Reduced axes": ", ".join(map(str, self.axes)) or "none",
            "Reduce operation": _REDUCTIONS.get(self.op, self.op.upper()),
            "Indices": "RETURNED" if self.return_indices else "NONE",
            "NaN": self.nan.upper(),
            "Output elementwise operation": self.output_operation,
        }

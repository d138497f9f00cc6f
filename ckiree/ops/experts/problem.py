"""The shapes, types and options of an expert layer, or of its gradients."""

from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, ClassVar

from ckiree.errors import ArgumentError, DTypeError
from ckiree.limits import LARGEST_SIZE, MOST_CHOICES, MOST_EXPERTS, require_at_most
from ckiree.ops.gemm.blocks import NARROW, PACKINGS, SCALES, Blocks, check_packing, check_zero, unpacked
from ckiree.ops.problem import INDICES, PRECISIONS, WIDE_FLOATS, ArrayType, Problem, choice, integer, switch

UNGATED = ("relu", "relu2", "gelu", "gelu_tanh", "silu")
GATED = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh", "reglu": "relu", "gpt_oss": None}
DIFFERENTIABLE = ("x", "up", "down", "weights", "up_bias", "down_bias")
REQUIRED = ("x", "up", "down", "index", "weights")
OPTIONAL = ("up_bias", "down_bias", "up_scale", "down_scale", "up_zero", "down_zero")
KEPT = ("sums", "hidden")
FP8_BLOCK = 128  # Of a row's elements, so many share a scale.
FEW_ROWS = 48  # With up to so many for an average expert, the time is that of reading the matrices.


@dataclass(frozen=True, kw_only=True)
class Experts(Problem):
    """For each token, the sum over its choices e of weight * (activation(x @ up[e] + up_bias[e]) @ down[e] + ...).

    `x` is [T, H], `up` [E, H, 2 I] ([E, H, I] without a gate), `down` [E, I, H], and `index` and `weights` [T, top].
    T only guides the schedule: the kernel takes any number of tokens. Only that for one token's result takes no other.

    A kernel that `keeps` also gives the activation's input and its weighted output, sorted by expert. One for some
    `gradients` takes the result's gradient and those two after the other inputs, and gives just these gradients.
    """

    kind: ClassVar[str] = "experts"

    x: Any
    up: Any
    down: Any
    index: Any
    weights: Any
    up_bias: Any = None
    down_bias: Any = None
    up_scale: Any = None
    down_scale: Any = None
    up_zero: Any = None
    down_zero: Any = None
    packing: str | None = None
    activation: str = "swiglu"
    limit: float = 7.0
    slope: float = 1.702
    compute_dtype: str | None = None
    keeps: bool = False
    gradients: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        choice(self.activation, "activation", (*GATED, *UNGATED))
        choice(self.packing, "packing", (None, *PACKINGS))
        if (self.alpha, self.beta) != (1, 0):
            raise ArgumentError(f"alpha={self.alpha} and beta={self.beta}; an expert layer takes neither")
        for name in ("limit", "slope"):
            if not isinstance(value := getattr(self, name), Real) or not float(value) > 0:
                raise ArgumentError(f"{name}={value!r} must be a positive number")
            self._set(**{name: float(value)})
        self._check_types()
        self._check_shapes()
        self._set(keeps=switch(self.keeps, "keeps"), gradients=tuple(self.gradients))
        for name in self.gradients:
            choice(name, "gradients", [each for each in DIFFERENTIABLE if self._is_differentiable(each)])

    def _is_differentiable(self, name: str) -> bool:
        array = getattr(self, name)
        return array is not None and array.dtype in WIDE_FLOATS

    def _check_types(self) -> None:
        def check(name: str, default: Any, allowed: Any, *, any_order: bool = False) -> None:
            if getattr(self, name) is not None or name in REQUIRED:
                array = ArrayType.of(getattr(self, name), name, default, allowed)
                self._set(**{name: array if any_order else replace(array, order=tuple(sorted(array.order)))})

        check("x", self.dtype, WIDE_FLOATS)
        self._set(dtype=self.x.dtype)
        self._set_out_dtype(self.dtype)
        if self.out_dtype not in WIDE_FLOATS:
            raise DTypeError(f"the result's type is {self.out_dtype}; it must be one of {', '.join(WIDE_FLOATS)}")
        check("index", "int64", INDICES)
        for name in ("weights", "up_bias", "down_bias"):
            check(name, self.dtype, WIDE_FLOATS)
        for name in ("up", "down"):
            check(name, "uint8" if self.packing else self.dtype, (self.dtype, *NARROW), any_order=True)
            check(f"{name}_scale", "uint8" if self.packing == "mxfp4" else "float32", SCALES, any_order=True)
            weights, scale = getattr(self, name), getattr(self, f"{name}_scale")
            if len(weights.shape) != 3:
                raise ArgumentError(f"{name} has shape {weights.shape}; it must have a matrix for each expert")
            if scale and weights.dtype == self.dtype:
                raise DTypeError(f"{name}_scale needs weights of 8 or 4 bits, and {name} is {weights.dtype}")
            self._set(**{name: check_packing(self.packing, weights, scale, name, f"{name}_scale")})
            check(f"{name}_zero", "int8", ["int8"], any_order=True)
            check_zero(self.packing, getattr(self, f"{name}_zero"), scale, f"{name}_zero")
        choice(self.compute_dtype, "compute_dtype", (None, "fp8", *PRECISIONS))
        if self.compute_dtype in PRECISIONS and self.dtype != "float32":
            raise DTypeError(f"compute_dtype={self.compute_dtype!r} needs float32 operands, not {self.dtype}")

    def _check_shapes(self) -> None:
        x, index = self.x.shape, self.index.shape
        if len(x) != 2 or len(index) != 2 or x[0] != index[0]:
            raise ArgumentError(f"x is {x} and index is {index}; they must be [T, H] and [T, top]")
        up, down = (unpacked(each, self.packing) for each in (self.up, self.down))
        if up != (down[0], x[1], self.columns) or down[2] != x[1]:
            width = "2 I" if self.is_gated else "I"
            raise ArgumentError(
                f"x is {x}, up is {up} and down is {down}; for activation={self.activation!r} they must be [T, H], "
                f"[E, H, {width}] and [E, I, H]. Pass w.mT for weights that are stored transposed"
            )
        integer(self.experts, "the number of experts", 1, MOST_EXPERTS)
        integer(self.top, "the number of choices of a token", 1, MOST_CHOICES)
        for size in (x[1], self.columns):
            integer(size, "the shape of up")
        require_at_most(LARGEST_SIZE, self.rows, "the number of all tokens' choices")
        for name, shape in {"weights": index, "up_bias": (up[0], up[2]), "down_bias": (up[0], x[1])}.items():
            if (array := getattr(self, name)) and array.shape != shape:
                raise ArgumentError(f"{name} has shape {array.shape}; it must be {shape}")
        for name in ("up", "down"):
            self.blocks(name)
        is_fp8 = self.up.element.is_fp8 and self.down.element.is_fp8 and self.x.element.bits == 16
        if self.compute_dtype == "fp8" and not (is_fp8 and x[1] % FP8_BLOCK == self.inner % FP8_BLOCK == 0):
            raise ArgumentError(
                f"x is {self.dtype} {x} and down is {self.down.dtype} {down}; compute_dtype='fp8' needs x of 16 bits, "
                f"fp8 matrices, and H and I that are multiples of {FP8_BLOCK}"
            )

    def blocks(self, name: str) -> Blocks | None:
        """Those that share a scale, of "up" or "down"."""
        scale = getattr(self, f"{name}_scale")
        return scale and Blocks.of(unpacked(getattr(self, name), self.packing), scale.shape, f"{name}_scale", "gkn")

    @property
    def is_gated(self) -> bool:
        return self.activation in GATED

    @property
    def is_one_token(self) -> bool:
        return self.x.shape[0] == 1 and not self.keeps and not self.gradients

    @property
    def rounds_to_fp8(self) -> bool:
        """Whether both products' left operands are quantised."""
        is_large = self.rows > FEW_ROWS * self.experts and not self.is_one_token
        return self.compute_dtype == "fp8" and is_large and not self.gradients

    @property
    def experts(self) -> int:
        return self.down.shape[0]

    @property
    def inner(self) -> int:
        return unpacked(self.down, self.packing)[1]

    @property
    def columns(self) -> int:
        """Of `up`."""
        return self.inner * (2 if self.is_gated else 1)

    @property
    def top(self) -> int:
        return self.index.shape[1]

    @property
    def rows(self) -> int:
        """One for each choice of each token."""
        return self.x.shape[0] * self.top

    @property
    def flops(self) -> int:
        of_up, of_down = (2 * self.rows * self.x.shape[1] * size for size in (self.columns, self.inner))
        if not (wanted := set(self.gradients)):
            return of_up + of_down
        through_down = not wanted <= {"down", "down_bias"}
        return of_up * len(wanted & {"x", "up"}) + of_down * (through_down + ("down" in wanted))

    def _kept(self) -> dict[str, ArrayType]:
        sizes = self.columns, self.inner
        return {name: ArrayType((self.rows, size), self.dtype, (0, 1)) for name, size in zip(KEPT, sizes)}

    def inputs(self) -> dict[str, Any]:
        given = {name: array for name in (*REQUIRED, *OPTIONAL) if (array := getattr(self, name))}
        return given | ({"dy": self.x, **self._kept()} if self.gradients else {})

    def named_outputs(self) -> dict[str, ArrayType]:
        if self.gradients:
            return {f"d{name}": getattr(self, name) for name in self.gradients}
        return {"out": replace(self.x, dtype=self.out_dtype)} | (self._kept() if self.keeps else {})

    def outputs(self) -> list[ArrayType]:
        return list(self.named_outputs().values())

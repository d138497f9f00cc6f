"""An expert layer in NumPy, in float64."""

import math
from typing import Any

import ml_dtypes
import numpy as np

from ckiree.ops.experts.problem import FP8_BLOCK, GATED, Experts
from ckiree.ops.gemm.reference import decoded

_FUNCTIONS: dict[str | None, Any] = {
    "relu": lambda z: np.maximum(z, 0),
    "relu2": lambda z: np.maximum(z, 0) ** 2,
    "gelu": lambda z: z / 2 * np.vectorize(math.erfc, otypes=[float])(z / -math.sqrt(2)),
    "gelu_tanh": lambda z: z / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))),
    "silu": lambda z: z / (1 + np.exp(-z)),
}
_NUDGE = 2.0**-20


def _activated(problem: Experts, sums: np.ndarray) -> np.ndarray:
    if not problem.is_gated:
        return _FUNCTIONS[problem.activation](sums)
    if function := GATED[problem.activation]:
        return _FUNCTIONS[function](sums[:, : problem.inner]) * sums[:, problem.inner :]
    gate, factor = np.minimum(sums[:, ::2], problem.limit), np.clip(sums[:, 1::2], -problem.limit, problem.limit)
    return gate / (1 + np.exp(-problem.slope * gate)) * (factor + 1)


def layer(problem: Experts, inputs: dict[str, Any], sum_error: float) -> tuple[np.ndarray, np.ndarray]:
    """The result, and how far a kernel may be from it. A sum may err by `sum_error` of its terms' magnitudes.

    The activation's input, its weighted output and each expert's result may be rounded to the type of x.
    """
    x, weights = (inputs[name].astype(np.float64) for name in ("x", "weights"))
    roundoff = 2.0 ** -(problem.x.element.mantissa + 1)
    tiny = 2.0 ** (1 - problem.x.element.bias) * roundoff
    value, error = np.zeros_like(x), np.zeros_like(x)

    def product(a: np.ndarray, a_error: Any, name: str, expert: int, of_bias: Any) -> tuple[np.ndarray, np.ndarray]:
        own = {
            key.removeprefix(name): each[expert : expert + 1] for key, each in inputs.items() if key.startswith(name)
        }
        if problem.rounds_to_fp8:
            a_error = a_error + _fp8_error(abs(a) + a_error, getattr(problem, name).dtype)
        dtype = "float32" if problem.rounds_to_fp8 else problem.dtype
        (b,) = decoded(own[""], dtype, own.get("_scale"), problem.blocks(name), problem.packing, own.get("_zero"))
        addend = of_bias * own["_bias"].astype(np.float64) if "_bias" in own else 0
        sums = a @ b + addend
        return sums, (a_error + sum_error * abs(a)) @ abs(b) + sum_error * abs(addend) + roundoff * abs(sums) + tiny

    for expert in range(problem.experts):
        tokens, choices = np.nonzero(inputs["index"] == expert)
        weight = weights[tokens, choices, None]
        sums, sums_error = product(x[tokens], 0, "up", expert, 1)
        hidden = _activated(problem, sums)
        moved = sum(abs(_activated(problem, sums + sums_error * way) - hidden) for way in _ways(problem))
        hidden_error = abs(weight) * (moved + (roundoff + _NUDGE * (roundoff > 2.0**-50)) * abs(hidden)) + tiny
        rows, rows_error = product(weight * hidden, hidden_error, "down", expert, weight)
        np.add.at(value, tokens, rows)
        np.add.at(error, tokens, rows_error + sum_error * abs(rows))
    return value, error


def _fp8_error(magnitudes: np.ndarray, dtype: str) -> np.ndarray:
    """Of rounding each block of a row, once its largest number is the type's."""
    limits = ml_dtypes.finfo(dtype)
    largest = (
        magnitudes.reshape(len(magnitudes), magnitudes.shape[1] // FP8_BLOCK, FP8_BLOCK).max(2).repeat(FP8_BLOCK, 1)
    )
    return (magnitudes * float(limits.eps) + largest * float(limits.smallest_subnormal) / float(limits.max)) / 2


def _ways(problem: Experts) -> list[np.ndarray]:
    """Each part of the columns, up and down."""
    part = np.arange(problem.columns)
    part = part % 2 if problem.activation == "gpt_oss" else part // problem.inner
    return [(part == number) * sign for number in range(1 + problem.is_gated) for sign in (1, -1)]

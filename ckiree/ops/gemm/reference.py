"""Grouped GEMM in NumPy."""

from typing import Any

import numpy as np

from ckiree.ops.gemm.blocks import UINT4_ZERO, Blocks
from ckiree.ops.gemm.problem import GroupedGemm

_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
NUMBERS = {
    "mxfp4": np.concatenate([_MAGNITUDES, -_MAGNITUDES]),
    "int4": np.roll(np.arange(-8, 8), 8),
    "uint4": np.arange(16) - UINT4_ZERO,
}


def linear(problem: GroupedGemm, inputs: dict[str, Any], alpha: float) -> list[np.ndarray]:
    """alpha * scales * (a @ b) + bias for each output, from float64 inputs."""
    if problem.form == "list":
        return [_product(alpha, **dict(zip(inputs, group))) for group in zip(*inputs.values())]
    return [(_ragged_m if problem.form == "ragged_m" else _ragged_k)(alpha, **inputs)]


@np.errstate(all="ignore")
def decoded(
    stored: np.ndarray, dtype: str, scale: Any, blocks: Blocks | None, packing: str | None, zero: Any
) -> np.ndarray:
    """A matrix's numbers, less their blocks' zero points and times their scales, rounded to `dtype`, as float64."""
    if packing:
        codes = np.stack([stored & 15, stored >> 4], 2).reshape(len(stored), -1, stored.shape[2])
        stored = NUMBERS[packing][codes]
    values = stored.astype(np.float64)
    if blocks:
        factors = (scale.view("float8_e8m0fnu") if scale.dtype == np.uint8 else scale).astype(np.float64)
        owners = np.ix_(*(np.arange(size) // each for size, each in zip(values.shape, blocks.values())))
        values = (values if zero is None else values + UINT4_ZERO - zero[owners]) * factors[owners]
    # The product is taken in float32.
    return values if dtype == "float64" else values.astype(np.float32).astype(dtype).astype(np.float64)


def dequantised(problem: GroupedGemm, inputs: dict[str, Any]) -> dict[str, Any]:
    """The inputs with plain matrices, and without block scales."""
    inputs = dict(inputs)
    for name, packing in (("a", None), ("b", problem.packing)) if problem.is_quantised else ():
        scale = inputs.pop(f"scale_{name}") if (blocks := problem.blocks(name)) else None
        zero = inputs.pop(f"zero_{name}", None)
        inputs[name] = decoded(inputs[name], problem.decoded_dtype, scale, blocks, packing, zero)
    return inputs


def terms(problem: GroupedGemm, inputs: dict[str, Any]) -> list[Any]:
    """How many products each element of each output adds up."""
    if problem.form == "ragged_k":
        spans = _spans(inputs["offsets"], inputs["a"].shape[1])
        return [np.array([span.stop - span.start for span in spans])[:, None, None]]
    return [b.shape[-2] for b in (inputs["b"] if problem.form == "list" else [inputs["b"]])]


def _product(alpha: float, a: Any, b: Any, bias: Any = 0.0, scale_a: Any = 1.0, scale_b: Any = 1.0) -> np.ndarray:
    return alpha * ((a @ b) * np.reshape(scale_a, (-1, 1)) * scale_b) + bias


def _spans(offsets: np.ndarray, rows: int) -> list[slice]:
    ends = np.maximum.accumulate(np.clip(offsets.astype(np.int64), 0, rows)).tolist()
    return [slice(start, end) for start, end in zip([0, *ends], ends)]


def _of_group(factors: dict[str, np.ndarray], group: int) -> dict[str, np.ndarray]:
    # A vector scale_a has an entry for each row, where every other factor's first axis is the group.
    shared = {"scale_a": 1}
    return {name: each[group] if each.ndim > shared.get(name, 0) else each for name, each in factors.items()}


def _gathered(rows: np.ndarray, indices: np.ndarray) -> np.ndarray:
    result = np.zeros((len(indices), *rows.shape[1:]))
    valid = (indices >= 0) & (indices < len(rows))
    result[valid] = rows[indices[valid]]
    return result


def _ragged_m(alpha: float, a: Any, b: Any, offsets: Any, gather: Any = None, **factors: Any) -> np.ndarray:
    scale_a = np.broadcast_to(factors.pop("scale_a", 1.0), len(a))
    result = np.zeros((len(a if gather is None else gather), b.shape[2]))
    for group, span in enumerate(_spans(offsets, len(result))):
        rows, scales = (each[span] if gather is None else _gathered(each, gather[span]) for each in (a, scale_a))
        result[span] = _product(alpha, rows, b[group], scale_a=scales, **_of_group(factors, group))
    return result


def _ragged_k(alpha: float, a: Any, b: Any, offsets: Any, **factors: Any) -> np.ndarray:
    spans = enumerate(_spans(offsets, len(b)))
    return np.stack([_product(alpha, a[:, span], b[span], **_of_group(factors, group)) for group, span in spans])

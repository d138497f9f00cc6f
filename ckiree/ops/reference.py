"""What a problem's result should be, and how far from that a right kernel may land."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ckiree.dialects.dtypes import BY_NAME
from ckiree.errors import ArgumentError
from ckiree.ops.conv import reference as conv
from ckiree.ops.experts import reference as experts
from ckiree.ops.experts.problem import Experts
from ckiree.ops.gemm import reference as gemm
from ckiree.ops.gemm.problem import GroupedGemm
from ckiree.ops.problem import FP8, Contraction, Problem
from ckiree.ops.reduce.problem import EXTREMES, MOMENTS, Reduce
from ckiree.ops.reduce.reference import reduced

_ROUNDOFF = {"float32": 2.0**-24, "float64": 2.0**-52}  # In float64 the reference errs as much as the kernel.
# Both operands may be cut to 10 fraction bits, or lose the product of what follows their first 7.
_PRODUCT_ERRORS: dict[Any, float] = {"tf32": 2.0**-9, "tf32_rounded": 2.0**-10, "bf16x3": 2.0**-13}
_FP8_STEP_ERROR = 2.0**-11  # Within each 128 terms, Hopper adds fp8 products with only about 14 bits.
_COMPARED_AT_ONCE = 1 << 16  # Elements. Comparing takes many temporary arrays.
_STEEPEST = 1.2  # No activation has a greater slope.
_ACTIVATIONS: dict[str | None, Callable[[Any], Any]] = {
    None: lambda z: z,
    "relu": lambda z: np.maximum(z, 0),
    "gelu": lambda z: z / 2 * np.fromiter(map(math.erfc, (z / -math.sqrt(2)).flat), float, z.size).reshape(z.shape),
    "silu": lambda z: z / (1 + np.exp(-z)),
}


@np.errstate(all="ignore")
def reference(problem: Problem, *inputs: Any, out: Any = None) -> Any:
    """The result for NumPy `inputs`, arranged as a kernel returns it. `out` holds the old values, for beta.

    Floats are float64, not rounded to the output type. Integers are rounded to nearest even, and saturate.
    """
    values = [value for value, _ in _estimates(problem, inputs, out, with_errors=False)]
    results = [
        value.astype(np.float64) if output.element.is_float else rounded(value, output.dtype)
        for value, output in zip(values, problem.outputs())
    ]
    if isinstance(problem, GroupedGemm) and problem.form == "list":
        return results
    return results[0] if len(results) == 1 else tuple(results)


def mismatch(problem: Problem, result: Any, *inputs: Any, out: Any = None) -> str | None:
    """One line on how `result` is wrong, or None if it is right.

    An element is right if it is the rounding of a value within the summation error of the reference.
    """
    return checker(problem, *inputs, out=out)(result)


@np.errstate(all="ignore")
def checker(problem: Problem, *inputs: Any, out: Any = None) -> Callable[[Any], str | None]:
    """`mismatch` for any number of results of the same inputs."""
    return functools.partial(_mismatch, problem, _estimates(problem, inputs, out, with_errors=True))


@np.errstate(all="ignore")
def _mismatch(problem: Problem, estimates: list[tuple[Any, Any]], result: Any) -> str | None:
    results, outputs = _as_list(result), problem.outputs()
    if len(results) != len(outputs):
        return f"there are {len(results)} results, not {len(outputs)}"
    for number, (got, output, (value, error)) in enumerate(zip(results, outputs, estimates)):
        if (got.shape, got.dtype.name) != (value.shape, output.dtype):
            return f"result {number} is {got.dtype.name} {got.shape}, not {output.dtype} {value.shape}"
        error, right = np.broadcast_to(error, value.shape), np.empty(value.shape, bool)
        flat = [each.reshape(-1) for each in (got, value, error)]
        for start in range(0, right.size, _COMPARED_AT_ONCE):
            piece = slice(start, start + _COMPARED_AT_ONCE)
            right.reshape(-1)[piece] = _within(*(each[piece] for each in flat))
        if not right.all():
            first = tuple(map(int, np.unravel_index(right.argmin(), right.shape)))
            return (
                f"{right.size - np.count_nonzero(right)} of {right.size} elements of result {number} are wrong; "
                f"{list(first)} is {got[first].item()}, not {value[first]} +- {error[first]:.2g}"
            )
    return None


def _within(got: np.ndarray, value: np.ndarray, error: np.ndarray) -> np.ndarray:
    error = np.where(np.isfinite(error), error, 0)
    ends = (value - error, value + error) if error.any() else (value, value)
    wide = np.int64 if got.dtype.kind == "i" else np.float64
    low, high = (rounded(end, got.dtype.name).astype(wide) for end in ends)
    got = got.astype(wide)
    # An end is NaN where the reference is, or where it overflows a type without infinities.
    return (np.fmin(low, high) <= got) & (got <= np.fmax(low, high)) | np.isnan(got) & np.isnan(low + high)


def check(problem: Problem, result: Any, *inputs: Any, out: Any = None) -> None:
    """Raises an AssertionError if there is a `mismatch`."""
    if message := mismatch(problem, result, *inputs, out=out):
        raise AssertionError(message)


def rounded(values: Any, dtype: str) -> np.ndarray:
    values = np.asarray(values)
    if BY_NAME[dtype].is_float:
        return values.astype(np.float64).astype(dtype)
    least, most = BY_NAME[dtype].limits
    whole = np.rint(np.nan_to_num(values)) if values.dtype.kind == "f" else values.astype(np.int64)
    return np.where(whole >= most, np.array(most, dtype), np.maximum(whole, least).astype(dtype))


def _as_list(arrays: Any) -> list[np.ndarray]:
    return [np.asarray(each) for each in (arrays if isinstance(arrays, list | tuple) else [arrays])]


def _each(function: Callable[[Any], Any], given: Any) -> Any:
    return [function(each) for each in given] if isinstance(given, list | tuple) else function(given)


def _estimates(problem: Any, inputs: Sequence[Any], out: Any, *, with_errors: bool) -> list[tuple[Any, Any]]:
    """Each output's exact values, and the error that a kernel may have before its last rounding."""
    if isinstance(problem, Reduce):
        estimates = _reduction(problem, np.asarray(inputs[0]), with_errors)
    elif isinstance(problem, Experts):
        estimates = [_experts(problem, inputs)]
    else:
        estimates = _contraction(problem, inputs, with_errors)
    if problem.beta:
        olds = _as_list(out)[: 1 if isinstance(problem, Reduce) else None]
        for number, old in enumerate(olds):
            (value, error), addend = estimates[number], problem.beta * old.astype(np.float64)
            estimates[number] = value + addend, error + 3 * _roundoff(problem) * (abs(value) + abs(addend))
    return [(np.asarray(value), error) for value, error in estimates]


def _roundoff(problem: Any) -> float:
    first = next(iter(problem.inputs().values()))
    dtype = (first[0] if isinstance(first, tuple) else first).dtype
    is_wide = dtype == "float64" or dtype in ("int32", "int64") and problem.out_dtype == "float64"
    return _ROUNDOFF["float64" if is_wide else "float32"]


def _summation_error(terms: Any, magnitude: Any, total: Any) -> Any:
    """In roundoffs, for a sum in any order whose terms' absolute values add up to `magnitude`.

    Independent roundings grow as the square root of their number. The worst case, `terms * magnitude`, would
    exceed the result itself in a long sum, and let anything pass.
    """
    return (8 + np.sqrt(terms) / 2) * magnitude + np.sqrt(terms) * abs(total)


def _reduction(problem: Reduce, x: np.ndarray, with_errors: bool) -> list[tuple[Any, Any]]:
    value, *indices = reduced(problem, x)
    if problem.op in MOMENTS:  # Their sums are in float64.
        size = np.abs(x.astype(np.float64)).mean(problem.axis).reshape(value.shape)
        error = _ROUNDOFF["float64"] * _summation_error(problem.length, 2, 2)
        variance = problem.alpha * value, abs(problem.alpha) * error * (value + size * size)
        return [variance, *((mean, error * size) for mean in indices)]
    roundoffs = np.zeros(())
    if with_errors and problem.op not in EXTREMES and value.dtype.kind == "f":
        is_rough = problem.sum_dtype[0] == "f" or problem.may_overflow
        magnitude = reduced(problem, np.abs(x))[0] if problem.op in ("sum", "mean") else abs(value)
        roundoffs = _summation_error(problem.length * is_rough, abs(magnitude), value)
        roundoffs = roundoffs + problem.length * abs(value) * (problem.op == "prod")
    if problem.alpha != 1:
        value = problem.alpha * value
        roundoffs = abs(problem.alpha) * roundoffs + 3 * abs(value)
    return [(value, _roundoff(problem) * roundoffs), *((each, 0) for each in indices)]


def _experts(problem: Experts, inputs: Sequence[Any]) -> tuple[Any, Any]:
    if problem.keeps or problem.gradients:
        raise ArgumentError(
            "there is a reference for an expert layer's result, but none for what it keeps or its gradients"
        )
    terms = max(problem.x.shape[1], problem.inner)
    error = _roundoff(problem) * (_summation_error(terms, 1, 1) + terms / 8)
    error += _PRODUCT_ERRORS.get(problem.compute_dtype, 0)
    return experts.layer(problem, dict(zip(problem.inputs(), map(np.asarray, inputs), strict=True)), error)


def _contraction(problem: Contraction, inputs: Sequence[Any], with_errors: bool) -> list[tuple[Any, Any]]:
    op: Any = gemm if isinstance(problem, GroupedGemm) else conv
    given = dict(zip(problem.inputs(), inputs, strict=True))
    numbers = [name for name in given if name not in ("offsets", "gather")]
    types = [_as_list(given[name])[0].dtype for name in numbers]
    integers, both_fp8 = [each.kind == "i" for each in types], all(each.name in FP8 for each in types[:2])
    if isinstance(problem, GroupedGemm) and problem.is_quantised:
        given, integers = gemm.dequantised(problem, given), [False]
        numbers = [name for name in numbers if name in given]
    if isinstance(problem.compute_dtype, tuple):
        for name, dtype in zip(numbers, problem.compute_dtype):
            given[name] = _each(lambda array: array.astype(np.float32).astype(dtype), given[name])
    given |= {name: _each(lambda array: np.asarray(array).astype(np.float64), given[name]) for name in numbers}
    sums = op.linear(problem, given, problem.alpha)
    exact = all(integers) and problem.alpha == 1 and problem.activation in (None, "relu")
    if not with_errors or exact and not given.keys() & {"scale_a", "scale_b"}:
        return [_activated(problem.activation, value, np.zeros_like(value)) for value in sums]

    magnitudes = op.linear(problem, given | {name: _each(np.abs, given[name]) for name in numbers}, abs(problem.alpha))
    estimates = []
    for value, magnitude, terms in zip(sums, magnitudes, op.terms(problem, given)):
        terms = 0 if all(integers[:2]) else terms
        # Matrix units truncate after every 8 or more terms, which errs to one side. Activations are approximated.
        steps = terms / 8 + 16 * (problem.activation not in (None, "relu"))
        error = _roundoff(problem) * (_summation_error(terms, magnitude, value) + steps * abs(value))
        error += _PRODUCT_ERRORS.get(problem.compute_dtype, 0) * magnitude
        error += _FP8_STEP_ERROR * magnitude * both_fp8
        estimates.append(_activated(problem.activation, value, error))
    return estimates


def _activated(activation: str | None, value: np.ndarray, error: np.ndarray) -> tuple[Any, Any]:
    if activation != "swiglu":
        return _ACTIVATIONS[activation](value), error * (_STEEPEST if activation else 1)
    (gate, factor), (gate_error, factor_error) = np.split(value, 2, axis=-1), np.split(error, 2, axis=-1)
    gate, gate_error = _activated("silu", gate, gate_error)
    return gate * factor, gate_error * (abs(factor) + factor_error) + abs(gate) * factor_error

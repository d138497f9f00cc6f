"""Reductions in NumPy."""

import math
from typing import Any

import numpy as np

from ckiree.ops.reduce.problem import EXTREMES, MOMENTS, Reduce


def reduced(problem: Reduce, x: np.ndarray) -> list[np.ndarray]:
    """The values before alpha and beta, then the indices or the mean if the problem has them."""
    kept = [axis for axis in range(x.ndim) if axis not in problem.axis]
    is_exact = not problem.x.element.is_float and problem.op not in ("norm2", *MOMENTS)
    exact = object if problem.may_overflow or problem.x.dtype == "int64" and problem.op == "absmax" else np.int64
    rows = x.transpose([*kept, *problem.axis]).astype(exact if is_exact else np.float64, order="C")
    rows = rows.reshape(math.prod(x.shape[axis] for axis in kept), problem.length)
    if problem.op in MOMENTS:
        results = [rows.var(axis=1), rows.mean(axis=1)]
    else:
        results = _extreme(problem, rows) if problem.op in EXTREMES else [_combined(problem.op, rows)]
    if results[0].dtype == object:
        results[0] = _bounded(problem, results[0])
    return [result.reshape(output.shape) for result, output in zip(results, problem.outputs())]


def _bounded(problem: Reduce, values: np.ndarray) -> np.ndarray:
    """Python's integers as NumPy's, if they are the result as they are, and else as floats."""
    if (problem.alpha, problem.beta) == (1, 0) and problem.op != "mean" and "int" in problem.out_dtype:
        return np.clip(values, -(2**63), 2**63 - 1).astype(np.int64)
    return np.array([float(each) if abs(each) < 2**1023 else math.inf * (1 if each > 0 else -1) for each in values])


def _combined(op: str, rows: np.ndarray) -> Any:
    if op == "prod":
        return rows.prod(axis=1, dtype=rows.dtype)
    addends = np.abs(rows) if op == "norm1" else rows * rows if op in ("norm2", "sum_squares") else rows
    total = addends.sum(axis=1, dtype=rows.dtype)
    return np.sqrt(total) if op == "norm2" else total.astype(np.float64) / rows.shape[1] if op == "mean" else total


def _extreme(problem: Reduce, rows: np.ndarray) -> list[np.ndarray]:
    rows = np.abs(rows) if problem.op == "absmax" else rows
    if problem.nan == "skip":
        best = (np.fmin if problem.op == "min" else np.fmax).reduce(rows, axis=1)
        indices = (rows == best[:, None]).argmax(axis=1)
    else:
        indices = rows.argmin(axis=1) if problem.op == "min" else rows.argmax(axis=1)
    return [rows[np.arange(len(rows)), indices], indices]

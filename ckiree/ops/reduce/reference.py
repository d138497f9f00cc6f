"""Reductions in NumPy."""

import math
from typing import Any

import numpy as np

from ckiree.ops.reduce.problem import EXTREMES, Reduce


def reduced(problem: Reduce, x: np.ndarray) -> list[np.ndarray]:
    """The values before alpha and beta, then the indices if the problem has them.

    Integers are combined in the problem's sum type, so that they wrap around where a kernel's do.
    """
    kept = [axis for axis in range(x.ndim) if axis not in problem.axis]
    exact = problem.sum_dtype.startswith("int")
    rows = x.transpose([*kept, *problem.axis]).astype(problem.sum_dtype if exact else np.float64, order="C")
    rows = rows.reshape(math.prod(x.shape[axis] for axis in kept), problem.length)
    results = _extreme(problem, rows) if problem.op in EXTREMES else [_combined(problem.op, rows)]
    return [result.reshape(output.shape) for result, output in zip(results, problem.outputs())]


def _combined(op: str, rows: np.ndarray) -> Any:
    if op == "prod":
        return rows.prod(axis=1, dtype=rows.dtype)
    addends = np.abs(rows) if op == "norm1" else rows * rows if op in ("norm2", "sum_squares") else rows
    total = addends.sum(axis=1, dtype=rows.dtype)
    return np.sqrt(total) if op == "norm2" else total / rows.shape[1] if op == "mean" else total


def _extreme(problem: Reduce, rows: np.ndarray) -> list[np.ndarray]:
    rows = np.abs(rows) if problem.op == "absmax" else rows
    if problem.nan == "skip":
        best = (np.fmin if problem.op == "min" else np.fmax).reduce(rows, axis=1)
        indices = (rows == best[:, None]).argmax(axis=1)
    else:
        indices = rows.argmin(axis=1) if problem.op == "min" else rows.argmax(axis=1)
    return [rows[np.arange(len(rows)), indices], indices]

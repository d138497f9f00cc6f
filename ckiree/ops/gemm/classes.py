"""Sorts GEMMs into so few classes of sizes that a new size seldom needs a new kernel."""

import math
from dataclasses import replace
from typing import Any

from ckiree.limits import LARGEST_SIZE, MOST_INT32_PRODUCTS
from ckiree.ops.gemm.problem import GroupedGemm


def typical(problem: GroupedGemm) -> tuple[int, int, int, int]:
    """Groups, M, N and K of a like problem."""
    if splits := _list_splits(problem):
        return 64 // splits, 128, 128, 8192
    if problem.form == "list":
        area = sum(m * n for m, n, _ in problem.shapes) / problem.groups
        side = min((problem.flops / 2 / 16) ** (1 / 3), 2 * math.sqrt(area))
        size = 256 if side < 320 else 512 if side < 720 else 1024
        return 16, size, size, size
    m, n, k = problem.shapes[0]
    per_group = (m if problem.form == "ragged_m" else k) / problem.groups
    size = 32 if per_group <= 48 else 256 if per_group <= 384 else 1024 if per_group <= 3072 else 8192
    if problem.is_quantised and per_group <= 48:  # Decoding has no time to spare for absent rows.
        size = 2 if per_group <= 6 else 16
    return (problem.groups, size, n, k) if problem.form == "ragged_m" else (problem.groups, m, n, size)


def representative(problem: GroupedGemm) -> GroupedGemm:
    """The one problem that stands for all those with the same kernel."""
    groups, m, n, k = typical(problem)
    if problem.form == "list":
        k = _as_wide(problem, k)
        shapes = {"a": (m, k), "b": (k, n), "bias": (n,), "scale_a": (m,), "scale_b": (n,)}
    elif problem.form == "ragged_m":
        rows = min(groups * m, LARGEST_SIZE)
        shapes = {"a": (rows, k), "gather": (rows,), "scale_a": (rows, *(problem.scale_a or problem.a).shape[1:])}
    else:
        depth = _as_wide(problem, min(groups * k, LARGEST_SIZE))
        shapes = {"a": (m, depth), "b": (depth, n)}
    changes: dict[str, Any] = {}
    for name in shapes.keys() & problem.inputs().keys():
        array = problem.first(name)
        array = replace(array, shape=shapes[name] if array.shape else ())
        changes[name] = [array] * groups if problem.form == "list" else array
    return replace(problem, split_k=problem.split_k or _list_splits(problem), **changes)


def _as_wide(problem: GroupedGemm, depth: int) -> int:
    """The nearest depth whose integer sums need the same type as the problem's."""
    if any(problem.first(name).element.is_float for name in "ab"):
        return depth
    return (
        max(depth, MOST_INT32_PRODUCTS + 1)
        if problem.sum_length > MOST_INT32_PRODUCTS
        else min(depth, MOST_INT32_PRODUCTS)
    )


def _list_splits(problem: GroupedGemm) -> int | None:
    """A list of a few small results with long sums is a class of its own: it fills a GPU only if K is split."""
    if problem.form != "list" or problem.sum_length < 4096:
        return None
    tiles = sum(math.ceil(m / 128) * math.ceil(n / 128) for m, n, _ in problem.shapes)
    return 16 if tiles <= 8 else 4 if tiles <= 24 else None

"""Gathering rows, and summing them back. Each is the other's gradient, and both ignore an index out of range."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ckiree.errors import ArgumentError, DTypeError
from ckiree.limits import LARGEST_SIZE
from ckiree.torch import row_kernels
from ckiree.torch.operators import check_floats, define


def scatter_add_rows(matrix: Tensor, index: Tensor, rows: int) -> Tensor:
    """[rows, N], where row r is the sum of the rows of `matrix` [M, N] whose `index` [M] is r, in their order."""
    check_floats("matrix", matrix.dtype)
    if index.dtype not in (torch.int32, torch.int64):
        raise DTypeError(f"index is {index.dtype}; it must be int32 or int64")
    if matrix.dim() != 2 or index.shape != matrix.shape[:1] or not 0 <= rows <= LARGEST_SIZE:
        raise ArgumentError(
            f"matrix is {tuple(matrix.shape)}, index {tuple(index.shape)} and rows {rows}; "
            f"they must be [M, N], [M] and from 0 to {LARGEST_SIZE}"
        )
    return _scatter_add_rows(matrix, index.to(matrix.device), rows)


def _empty_gathered(matrix: Tensor, index: Tensor) -> Tensor:
    return matrix.new_empty((index.shape[0], matrix.shape[1]))


def _gather(matrix: Tensor, index: Tensor) -> Tensor:
    if not matrix.numel():
        return _empty_gathered(matrix, index).zero_()
    return row_kernels.gather.run((matrix, index, None))


def _empty_sums(matrix: Tensor, index: Tensor, rows: int) -> Tensor:
    return matrix.new_empty((rows, matrix.shape[1]))


def _scatter_add(matrix: Tensor, index: Tensor, rows: int) -> Tensor:
    if not matrix.numel():
        return _empty_sums(matrix, index, rows).zero_()
    # Atomic additions come in any order. Sorted by their destinations, the rows are summed in a fixed one.
    # Those out of range come last, after the last sum's end.
    destinations, sources = index.clamp(-1, rows).int().remainder_(rows + 1).sort(stable=True)
    ends = torch.searchsorted(destinations, torch.arange(rows, dtype=torch.int32, device=index.device), right=True)
    return row_kernels.sums.run((matrix, sources, ends, None))


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.rows = inputs[0].shape[0]


def _gather_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor]:
    return (_scatter_add_rows(gradient, *ctx.saved_tensors, ctx.rows),)


def _scatter_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor]:
    return (gather_rows(gradient, *ctx.saved_tensors),)


gather_rows = define(
    "gather_rows(Tensor matrix, Tensor index) -> Tensor",
    run=_gather, empty=_empty_gathered, save=_save, backward=_gather_gradients,
)  # fmt: skip
_scatter_add_rows = define(
    "scatter_add_rows(Tensor matrix, Tensor index, SymInt rows) -> Tensor",
    run=_scatter_add, empty=_empty_sums, save=_save, backward=_scatter_gradients,
)  # fmt: skip

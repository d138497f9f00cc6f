"""Gathering rows, and summing them back. Each is the other's gradient, and both ignore an index out of range."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ckiree.torch.operators import define


def _empty_gathered(matrix: Tensor, index: Tensor) -> Tensor:
    return matrix.new_empty((index.shape[0], matrix.shape[1]))


def _gather(matrix: Tensor, index: Tensor) -> Tensor:
    if not matrix.numel():
        return _empty_gathered(matrix, index).zero_()
    clamped = index.clamp(0, len(matrix) - 1)
    return matrix.index_select(0, clamped).masked_fill_((clamped != index).unsqueeze(1), 0)


def _empty_sums(matrix: Tensor, index: Tensor, rows: int) -> Tensor:
    return matrix.new_empty((rows, matrix.shape[1]))


def _scatter_add(matrix: Tensor, index: Tensor, rows: int) -> Tensor:
    if not matrix.numel():
        return _empty_sums(matrix, index, rows).zero_()
    # Atomic additions come in any order. Sorted into a bag for each destination, the rows are summed in a fixed one.
    # Those out of range fill one more bag, which is dropped.
    destinations, sources = torch.where((index >= 0) & (index < rows), index.long(), rows).sort(stable=True)
    starts = torch.searchsorted(destinations, torch.arange(rows + 1, device=index.device))
    return torch.nn.functional.embedding_bag(sources, matrix.detach().contiguous(), starts, mode="sum")[:rows]


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.rows = inputs[0].shape[0]


def _gather_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor]:
    return (scatter_add_rows(gradient, *ctx.saved_tensors, ctx.rows),)


def _scatter_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor]:
    return (gather_rows(gradient, *ctx.saved_tensors),)


gather_rows = define(
    "gather_rows(Tensor matrix, Tensor index) -> Tensor",
    run=_gather, empty=_empty_gathered, save=_save, backward=_gather_gradients,
)  # fmt: skip
scatter_add_rows = define(
    "scatter_add_rows(Tensor matrix, Tensor index, SymInt rows) -> Tensor",
    run=_scatter_add, empty=_empty_sums, save=_save, backward=_scatter_gradients,
)  # fmt: skip

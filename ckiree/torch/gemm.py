"""Grouped matrix products with the signature of `torch.nn.functional.grouped_mm`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ckiree.errors import ArgumentError
from ckiree.torch.gemm_operators import grouped_gemm
from ckiree.torch.swiglu import swiglu


def _swiglu(values: Tensor) -> Tensor:
    if values.shape[-1] % 2:
        raise ArgumentError(f"activation='swiglu' halves N, so N={values.shape[-1]} must be even")
    return swiglu(values)


_ACTIVATIONS = {"relu": functional.relu, "gelu": functional.gelu, "silu": functional.silu, "swiglu": _swiglu}


def grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    *,
    activation: str | None = None,
    gather: Tensor | None = None,
) -> Tensor:
    """activation(mat_a[gather] @ mat_b + bias) for each group. `offs` [G] holds the end of each group.

    - [M, K] and [G, K, N] give [M, N]; `offs` divides M.
    - [M, K] and [K, N] give [G, M, N]; `offs` divides K.
    - [G, M, K] and [K, N] give [M, N]; `offs` divides N.
    - [G, M, K] and [G, K, N] give [G, M, N], without `offs`.

    `bias` [G, N] or [N] and `activation` need a `mat_b` of [G, K, N]. `gather` needs the first form.
    """
    ranks = mat_a.dim(), mat_b.dim()
    if ranks[0] not in (2, 3) or ranks[1] not in (2, 3) or mat_a.shape[-1] != mat_b.shape[-2]:
        raise ArgumentError(
            f"mat_a is {tuple(mat_a.shape)} and mat_b is {tuple(mat_b.shape)}; "
            "they must be [M, K] or [G, M, K], and [K, N] or [G, K, N]"
        )
    if (offs is None) != (ranks == (3, 3)):
        raise ArgumentError("offs must be given if mat_a or mat_b has two axes, and only then")
    if gather is not None and ranks != (2, 3):
        raise ArgumentError("gather needs mat_a of shape [M, K] and mat_b of shape [G, K, N]")
    if activation is not None and activation not in _ACTIVATIONS:
        raise ArgumentError(f"activation={activation!r} must be one of {', '.join(_ACTIVATIONS)}")
    if offs is None:
        return _batched(mat_a, mat_b, bias, activation, out_dtype)
    if ranks == (3, 2):
        if bias is not None or activation is not None:
            raise ArgumentError("bias and activation need mat_b of shape [G, K, N]")
        return _ragged(mat_b.mT, mat_a.mT, offs, None, None, None, out_dtype).mT.contiguous()
    return _ragged(mat_a, mat_b, offs, bias, gather, activation, out_dtype)


def _batched(a: Tensor, b: Tensor, bias: Tensor | None, activation: str | None, out_dtype: Any) -> Tensor:
    groups, rows = a.shape[:2]
    if groups != b.shape[0]:
        raise ArgumentError(f"mat_a has {groups} groups and mat_b has {b.shape[0]}; they must be equal")
    offsets = torch.arange(1, groups + 1, dtype=torch.int32, device=a.device) * rows
    return _ragged(a.flatten(0, 1), b, offsets, bias, None, activation, out_dtype).unflatten(0, (groups, rows))


def _ragged(
    a: Tensor, b: Tensor, offsets: Tensor, bias: Tensor | None, gather: Tensor | None,
    activation: str | None, out_dtype: Any,
) -> Tensor:  # fmt: skip
    if bias is not None and bias.dim() == 1:
        bias = bias.expand(b.shape[0], -1)
    if gather is not None:
        gather = gather.to(a.device)
    if activation is not None and b.dim() == 3 and _needs_gradient(a, b, bias):
        # The gradient needs the activation's input, and keeping that costs less than a second product.
        return _ACTIVATIONS[activation](grouped_gemm(a, b, offsets, bias, gather, None, out_dtype))
    return grouped_gemm(a, b, offsets, bias, gather, activation, out_dtype)


def _needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)

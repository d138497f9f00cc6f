"""The ragged GEMM as an operator: `a` [M, K] with `b` [G, K, N] (ragged M) or [K, N] (ragged K)."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ckiree import functions
from ckiree.errors import ArgumentError
from ckiree.torch.operators import Gradients, check_floats, define
from ckiree.torch.precision import matmul_compute_dtype
from ckiree.torch.rows import gather_rows, scatter_add_rows

_ONES_ROWS = 8  # The fewest for which a column of 16-bit ones is a whole 16-byte vector.


def _check(a: Tensor, b: Tensor, bias: Tensor | None, gather: Tensor | None, activation: str | None) -> None:
    check_floats("mat_a", a.dtype, b.dtype)
    if (bias is not None or gather is not None or activation is not None) and b.dim() != 3:
        raise ArgumentError("bias, gather and activation need mat_b of shape [G, K, N]")


def _empty(
    a: Tensor, b: Tensor, offsets: Tensor, bias: Tensor | None, gather: Tensor | None,
    activation: str | None, out_dtype: Any,
) -> Tensor:  # fmt: skip
    _check(a, b, bias, gather, activation)
    rows = (a if gather is None else gather).shape[0]
    columns = b.shape[-1] // 2 if activation == "swiglu" else b.shape[-1]
    return a.new_empty((rows, columns) if b.dim() == 3 else (offsets.shape[0], rows, columns), dtype=out_dtype)


def _flops(result: Sequence[int], a: Sequence[int], b: Sequence[int], *_: Any) -> int:
    return 2 * result[-2] * b[-2] * b[-1]


def _run(
    a: Tensor, b: Tensor, offsets: Tensor, bias: Tensor | None, gather: Tensor | None,
    activation: str | None, out_dtype: Any,
) -> Tensor:  # fmt: skip
    _check(a, b, bias, gather, activation)
    return functions.grouped_gemm(
        a, b, offsets=offsets, bias=bias, gather=gather, activation=activation, out_dtype=out_dtype,
        compute_dtype=matmul_compute_dtype(a),
    )  # fmt: skip


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    a, b, offsets, bias, gather, ctx.activation, _ = inputs
    ctx.save_for_backward(a, b, offsets, gather)
    ctx.bias_dtype = None if bias is None else bias.dtype


def _product(a: Tensor, b: Tensor, offsets: Tensor, out_dtype: Any = None) -> Tensor:
    return grouped_gemm(a, b, offsets, None, None, None, out_dtype)


def _gradients(ctx: Any, gradient: Tensor) -> Gradients:
    if ctx.activation is not None:
        raise ArgumentError(
            f"activation={ctx.activation!r} was fused, so its input is lost; "
            "call ckiree.torch.grouped_mm on tensors that require gradients"
        )
    (a, b, offsets, gather), needs = ctx.saved_tensors, ctx.needs_input_grad
    gradient = gradient.to(a.dtype)
    if b.dim() == 2:
        return (
            _product(b, gradient.mT, offsets).mT if needs[0] else None,
            _product(a.mT, gradient, offsets) if needs[1] else None,
        )
    da = db = dbias = None
    if needs[0]:
        da = _product(gradient, b.mT, offsets)
        if gather is not None:
            da = scatter_add_rows(da, gather, a.shape[0])
    if needs[1]:
        rows = a if gather is None else gather_rows(a, gather)
        # In b's layout, or autograd would copy it: weights are usually stored as [G, N, K].
        is_transposed = b.stride(1) < b.stride(2)
        db = _product(gradient.mT, rows, offsets).mT if is_transposed else _product(rows.mT, gradient, offsets)
    if needs[3]:
        ones = gradient.new_ones((gradient.shape[0], _ONES_ROWS)).mT
        dbias = _product(ones, gradient, offsets, ctx.bias_dtype)[:, 0]
    return da, db, None, dbias


grouped_gemm = define(
    "grouped_gemm(Tensor a, Tensor b, Tensor offsets, Tensor? bias, Tensor? gather, str? activation, "
    "ScalarType? out_dtype) -> Tensor",
    run=_run, empty=_empty, save=_save, backward=_gradients, autocast=True, flops=_flops,
)  # fmt: skip

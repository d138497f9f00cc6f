"""cuBLAS's grouped GEMM, which PyTorch does not expose."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch

from ckiree.errors import DeviceError

_DATA_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14}
_COMPUTE_32F = 68
_AS_IS, _TRANSPOSED = 0, 1


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(f"libcublas.so.{str(torch.version.cuda).partition('.')[0]}")  # PyTorch has loaded it.


def grouped_batched_gemm(a: list[torch.Tensor], b: list[torch.Tensor]) -> Callable[[], Any]:
    """For row-major `a` and column-major `b`. The pointer tables are uploaded ahead, which favours cuBLAS."""
    groups, data_type = len(a), _DATA_TYPES[a[0].dtype]
    c = [left.new_empty(left.shape[0], right.shape[1]) for left, right in zip(a, b)]
    tables = [torch.tensor([each.data_ptr() for each in matrices], device=a[0].device) for matrices in (b, a, c)]
    first, second, result = (ctypes.c_void_p(table.data_ptr()) for table in tables)

    def array(values: list[Any], kind: Any = ctypes.c_int) -> Any:
        return (kind * groups)(*values)

    m, n, k = (array([each.shape[axis] for each in matrices]) for matrices, axis in ((c, 0), (c, 1), (a, 1)))
    alpha, beta = (array([value] * groups, ctypes.c_float) for value in (1, 0))
    # cuBLAS is column-major, so it computes the transpose: c.T = b.T @ a.T.
    arguments = (
        array([_TRANSPOSED] * groups), array([_AS_IS] * groups), n, m, k, alpha, first, data_type, k,
        second, data_type, k, beta, result, data_type, n, groups, array([1] * groups), _COMPUTE_32F,
    )  # fmt: skip

    def run() -> Any:
        handle = ctypes.c_void_p(torch.cuda.current_blas_handle())
        if status := _library().cublasGemmGroupedBatchedEx(handle, *arguments):
            raise DeviceError(f"cublasGemmGroupedBatchedEx returned status {status}")
        return c, tables  # Naming them here keeps them alive.

    return run

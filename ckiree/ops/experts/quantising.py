"""Rounds a matrix to fp8, with a scale for each block of a row."""

import ml_dtypes
from iree.compiler import ir
from iree.compiler.dialects import arith, math

from ckiree.dialects import tensors
from ckiree.dialects.dtypes import F32, DType
from ckiree.dialects.tensors import Tensor, cast, scalar
from ckiree.ops.experts.layer import own_kernel
from ckiree.ops.experts.problem import FP8_BLOCK

_LEAST_MAGNITUDE = 2.0**-100  # Even a block of zeros has a scale to divide by.


def quantised(matrix: Tensor, dtype: DType) -> tuple[Tensor, Tensor]:
    """The numbers and the scales. A block's largest magnitude becomes the type's largest number."""
    (row, rows), (column, length) = matrix.axes.items()
    kept = {row: rows, column: length // FP8_BLOCK}
    blocks = tensors.expand(matrix.ir, [[row], [column, "within"]], kept | {"within": FP8_BLOCK})

    def larger(element: ir.Value, so_far: ir.Value) -> list[ir.Value]:
        return [arith.maximumf(so_far, math.absf(cast(element, F32)))]

    def scaled(element: ir.Value, scale: ir.Value) -> ir.Value:
        return cast(arith.mulf(cast(element, F32), arith.divf(scalar(1, F32), scale)), dtype)

    (largest,) = tensors.generic(list(blocks.axes), [blocks], [tensors.filled(kept, F32, _LEAST_MAGNITUDE)], larger)
    step = 1 / float(ml_dtypes.finfo(dtype.name).max)
    scales = tensors.elementwise(kept, F32, [largest], lambda each: arith.mulf(each, scalar(step, F32)))
    numbers = own_kernel(tensors.elementwise(blocks.axes, dtype, [blocks, scales], scaled))
    whole = tensors.collapse(numbers, [[row], [column, "within"]], tensors.tensor_type([rows, length], dtype))
    return Tensor(whole, matrix.axes), scales

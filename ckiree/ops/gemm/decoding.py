"""The numbers of a quantised matrix, in linalg. A kernel computes them as it reads, so they are never stored."""

import math

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg

from ckiree.dialects import tensors
from ckiree.dialects.dtypes import BF16, E2M1, F32, I4, I8, INTEGERS, DType, sum_type
from ckiree.dialects.tensors import Tensor, cast, index, scalar
from ckiree.ops.gemm.blocks import UINT4_ZERO, Blocks

_NAN_EXPONENT = 255


def decoded(
    stored: Tensor,
    dtype: DType,
    scale: Tensor | None,
    blocks: Blocks | None,
    packing: str | None = None,
    zero: Tensor | None = None,
) -> Tensor:
    """Each number, less its block's zero point and times its scale, rounded once to `dtype`."""
    if packing:
        stored = tensors.unpacked(stored, E2M1 if packing == "mxfp4" else I4)
    elif not scale:
        return stored if stored.dtype == dtype else tensors.converted(stored, dtype)
    # The product of a narrow number and a scale of that type is rounded once there too, and takes less work.
    is_narrow = not scale or (BF16 if scale.dtype == I8 else scale.dtype) == dtype
    real = dtype if is_narrow else max(sum_type(dtype), scale.dtype if scale else F32, key=lambda each: each.bits)

    def body(element: ir.Value) -> ir.Value:
        at = {axis: linalg.IndexOp(loop).result for loop, axis in enumerate(stored.axes)} if blocks else {}
        at |= {axis: arith.divui(at[axis], index(length)) for axis, length in (blocks or {}).items() if length > 1}
        if packing == "uint4":
            point = cast(tensors.element(zero, **at), real) if zero else scalar(UINT4_ZERO, real)
            value = arith.subf(arith.uitofp(ir.Type.parse(real.mlir), element), point)
        else:
            value = cast(element, real)
        if not scale or not blocks:
            return value
        factor = tensors.element(scale, **at)
        factor = _power_of_two(factor, BF16 if real == BF16 else F32) if scale.dtype == I8 else factor
        return cast(arith.mulf(value, cast(factor, real)), dtype)

    return tensors.elementwise(stored.axes, dtype, [stored], body)


def _power_of_two(byte: ir.Value, dtype: DType) -> ir.Value:
    """E8M0 is the exponent of bf16 and f32, but that 0 is one more power of two, and 255 is NaN."""
    whole = INTEGERS[dtype.bits]
    exponent = arith.extui(ir.Type.parse(whole.mlir), byte)
    bits = arith.maxui(arith.shli(exponent, scalar(dtype.mantissa, whole)), scalar(1 << dtype.mantissa - 1, whole))
    is_nan = arith.cmpi(arith.CmpIPredicate.eq, exponent, scalar(_NAN_EXPONENT, whole))
    return arith.select(is_nan, scalar(math.nan, dtype), arith.bitcast(ir.Type.parse(dtype.mlir), bits))

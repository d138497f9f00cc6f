"""A 64-bit sum of int8 products, as shares that the 32-bit matrix instructions can take without overflow."""

from dataclasses import replace

from ckiree.dialects.dtypes import I8, I32, I64
from ckiree.dialects.values import ceil_div
from ckiree.limits import MOST_INT32_PRODUCTS
from ckiree.lowering.spec.specs import Gemm

_LONGEST_SHARE = (MOST_INT32_PRODUCTS + 1) // 2  # Leaves room for shares to be rounded up to whole steps.


def in_short_shares(gemm: Gemm) -> Gemm:
    """The GEMM itself, unless it has such a sum of a known length."""
    if (gemm.a.value.dtype, gemm.b.value.dtype, gemm.sum_type) != (I8, I8, I64) or gemm.k.static is None:
        return gemm
    if gemm.epilogue.totals:
        return gemm
    return replace(gemm, sum_type=I32, least_splits=max(2, ceil_div(gemm.k.static, _LONGEST_SHARE)))

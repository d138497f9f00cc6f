"""Conversions between element types, rounding to nearest even."""

from functools import partial

import ml_dtypes
import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith, llvm, nvvm

from ckiree.dialects.dtypes import BF16, E4M3, E5M2, F16, F32, F64, I8, I32, I64, INTEGERS, DType
from ckiree.dialects.values import Value, constant, ir_type, pack, select

_INFINITY_BITS = 0x7F800000


def convert(value: Value, dtype: DType, *, cuda: bool) -> Value:
    """`value` as `dtype`. Integers count as signed, and floats become integers by truncation.

    `cuda` has instructions that IREE's own lowering of the arith dialect passes over.
    """
    source, lanes, finish = value.dtype, value.lanes, partial(convert, dtype=dtype, cuda=cuda)
    if source == dtype:
        return value
    if source == I8 and dtype.bits > I8.bits:
        return finish(_extend_signs(value, cuda))
    if not source.is_float and not dtype.is_float:
        return value.resize(dtype)
    if source == BF16:
        return finish(_in_upper_halves(value, cuda).bitcast(F32))
    if source.is_fp8:
        return finish(_widen_fp8(value, cuda))
    if dtype == BF16:
        wide = _on_the_way_down(value, cuda)
        truncate = llvm.fptrunc if cuda else arith.truncf
        narrow = truncate(ir.Type.parse("bf16" if lanes == 1 else f"vector<{lanes}xbf16>"), wide.ir)
        return Value(arith.bitcast(ir_type(BF16, lanes), narrow), BF16, lanes)
    if dtype.is_fp8:
        return _round_to_fp8(_on_the_way_down(value, cuda), dtype)
    if {source, dtype} == {F64, F16}:  # CPUs have no such instruction.
        return finish(_on_the_way_down(value, cuda))
    if source.is_float and dtype.is_float:
        change = arith.extf if dtype.bits > source.bits else arith.truncf
    else:
        change = arith.fptosi if source.is_float else arith.sitofp
    return Value(change(ir_type(dtype, lanes), value.ir), dtype, lanes)


def _extend_signs(value: Value, cuda: bool) -> Value:
    """Bytes as i32. LLVM can turn `arith.extsi` of a whole vector into a zero extension, so that is avoided."""
    if not cuda:
        return pack([element.resize(I32) for element in value.elements()])
    each = 1 if value.lanes % 4 else 4
    words = (value.bitcast(I32) if each == 4 else value.resize(I32, signed=False)).elements()
    # A selector's digit names a byte, or with 8 added, that byte's sign.
    selectors = [constant(0x8880 + 0x1111 * byte, I32).ir for byte in range(each)]
    mode = ir.Attribute.parse("#nvvm.permute_mode<default>")
    return pack([Value(nvvm.prmt(word.ir, which, mode, hi=word.ir), I32) for word in words for which in selectors])


def _on_the_way_down(value: Value, cuda: bool) -> Value:
    """As f32. An f64 gets its last bit set if any are dropped, so that a second rounding gives what one would."""
    if value.dtype != F64:
        return convert(value, F32, cuda=cuda)
    bits, dropped = value.bitcast(I64), (1 << F64.mantissa - F32.mantissa) - 1
    return convert(((bits | (bits & dropped) + dropped) & ~dropped).bitcast(F64), F32, cuda=cuda)


def _in_upper_halves(value: Value, cuda: bool) -> Value:
    """Integers twice as wide, with the bits of `value` on top and zeros below."""
    narrow, wide = INTEGERS[value.dtype.bits], INTEGERS[2 * value.dtype.bits]
    if cuda and value.lanes > 1:  # One byte permutation for each word, in place of unpacking and shifting.
        zero = constant(0, narrow)
        return pack([part for element in value.bitcast(narrow).elements() for part in (zero, element)]).bitcast(wide)
    return value.bitcast(narrow).resize(wide, signed=False) << narrow.bits


def _widen_fp8(value: Value, cuda: bool) -> Value:
    dtype, bits = value.dtype, _in_upper_halves(value, cuda)
    if dtype == E5M2:
        return bits.bitcast(F16)
    rebias = 2.0 ** (F16.bias - dtype.bias)
    if dtype == E4M3:  # Two numbers to a word. Only NaN's magnitude carries, which fills f16's exponent.
        bits, each = (bits, 1) if value.lanes % 2 else (bits.bitcast(I32), 0x10001)
        magnitude, top = bits & 0x7F00 * each, constant(0x8000 * each, bits.dtype)
        return ((magnitude | magnitude + 0x100 * each & top) >> 1 | bits & top).bitcast(F16) * rebias
    magnitude, sign = bits & 0x7F00, bits & 0x8000
    if dtype.mantissa == 3:  # Every exponent fits in f16's field, subnormals included.
        half = (magnitude >> 1 | sign).bitcast(F16) * rebias
    else:  # The top exponent would read as infinity, so normal numbers are halved by their exponent.
        half = select(magnitude < 0x800, bits.bitcast(F16) * rebias, (bits - (1 << 10)).bitcast(F16))
    return select(bits.eq(0x8000), float("nan"), half)


def _round_to_fp8(value: Value, dtype: DType) -> Value:
    """Values past the largest become NaN, or infinity in E5M2, as in NumPy and PyTorch."""
    bits = value.bitcast(I32)
    magnitude, sign = bits & 0x7FFFFFFF, bits >> 24 & 0x80
    dropped = F32.mantissa - dtype.mantissa
    rebiased = magnitude - (F32.bias - dtype.bias << F32.mantissa)
    normal = (rebiased + ((1 << dropped - 1) - 1) + (magnitude >> dropped & 1)) >> dropped
    # Adding a large power of two leaves a subnormal's rounded fraction in the low bits.
    large = constant(2.0 ** (dropped + 1 - dtype.bias), F32)
    subnormal = (magnitude.bitcast(F32) + large).bitcast(I32) - large.bitcast(I32)
    code = select(rebiased < 1 << F32.mantissa, subnormal, normal)
    largest = int(np.array(ml_dtypes.finfo(dtype.name).max).view(np.uint8))
    if dtype in (E4M3, E5M2):
        code = select(magnitude > _INFINITY_BITS, 0x7F, select(code > largest, largest + 1, code)) | sign
    else:  # The code of negative zero is the only NaN.
        code = select(code > largest, 0x80, select(code.eq(0), 0, code | sign))
    return code.resize(I8).bitcast(dtype)

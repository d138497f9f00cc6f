"""Numbers of 4 bits, two to a byte with the first in its low half.

A run of them stays packed, as a value whose `ir` holds the bytes. Any others take a byte each, whose top is ignored.
"""

from ckiree.dialects import nvvm
from ckiree.dialects.convert import convert
from ckiree.dialects.dtypes import BF16, E2M1, F16, F32, I8, I16, I32, DType
from ckiree.dialects.values import Value, constant, pack, select

_LOW_HALVES, _BOTH = 0x0F0F0F0F, 0x10001


def packed(data: Value, dtype: DType) -> Value:
    return Value(data.bitcast(I8).ir, dtype, data.lanes * data.dtype.bits // dtype.bits)


def at_offsets(data: Value, offsets: Value) -> Value:
    """From the bytes that hold the numbers with these offsets."""
    return data >> ((offsets & 1) << 2).resize(I8)


def widened(value: Value, source: DType, dtype: DType, *, signed: bool, cuda: bool) -> Value:
    """Exactly, as any wider type."""
    if value.dtype == source:
        data = Value(value.ir, I8, value.lanes // 2)
        if cuda and dtype in (F16, BF16) and value.lanes % 8 == 0:
            return _in_pairs(data.bitcast(I32), source, dtype, signed)
        pairs = data.resize(I16, signed=False)
        value = (pairs | pairs << 4).bitcast(I8)
    code = value.resize(I32, signed=False) & 15
    if source != E2M1:
        return convert((code ^ 8) - 8 if signed else code, dtype, cuda=cuda)
    magnitude, shift = code & 7, F32.mantissa - E2M1.mantissa
    normal = magnitude + (F32.bias - E2M1.bias << E2M1.mantissa) << shift
    bits = select(magnitude < 2, magnitude * (F32.bias - 1 << F32.mantissa), normal)
    return convert((bits | (code & 8) << 28).bitcast(F32), dtype, cuda=cuda)


def _in_pairs(words: Value, source: DType, dtype: DType, signed: bool) -> Value:
    """Conversions are slow, so the bits are moved into place, two numbers at a time, and one product mends them."""
    flipped = signed and source != E2M1
    pairs = []
    for word in words.elements():
        low, high = ((each & _LOW_HALVES) ^ 0x08080808 * flipped for each in (word, word >> 4))
        # A selector's digit names a byte, or with 8 added, that byte's sign, which is 0 here.
        pairs += [nvvm.permuted_bytes(low, high, 0x8480 + 0x0101 * byte) for byte in range(4)]
    codes = pack(pairs)
    if source == E2M1:  # One copy gives the sign. The other makes a number with the least exponents.
        shift = dtype.mantissa - E2M1.mantissa
        bits = _spread(codes, shift) & constant((0x8000 | 7 << shift) * _BOTH, I32)
        return nvvm.paired("mulf", bits.bitcast(dtype), constant(2.0 ** (dtype.bias - E2M1.bias), dtype))
    # The last bits of this power of two count ones.
    large = codes | (dtype.bias + dtype.mantissa << dtype.mantissa) * _BOTH
    return nvvm.paired("subf", large.bitcast(dtype), constant(2**dtype.mantissa + 8 * flipped, dtype))


def _spread(codes: Value, shift: int) -> Value:
    """At the top, and also `shift` bits up. A product does it in one, if the two do not overlap."""
    return codes * (1 << 12 | 1 << shift) if shift + 4 <= 12 else (codes & 8 * _BOTH) << 12 | codes << shift

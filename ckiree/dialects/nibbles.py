"""Numbers of 4 bits, two to a byte with the first in its low half.

A run of them stays packed, as a value whose `ir` holds the bytes. Any others take a byte each, whose top is ignored.
"""

from collections.abc import Iterator

from ckiree.dialects import nvvm
from ckiree.dialects.convert import convert
from ckiree.dialects.dtypes import BF16, E2M1, F16, F32, I8, I16, I32, DType
from ckiree.dialects.values import Value, constant, pack, select

PER_WORD = 8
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
        if cuda and dtype in (F16, BF16) and value.lanes % PER_WORD == 0:
            return in_pairs(data.bitcast(I32), source, dtype, signed=signed)
        pairs = data.resize(I16, signed=False)
        value = (pairs | pairs << 4).bitcast(I8)
    code = value.resize(I32, signed=False) & 15
    if source != E2M1:
        return convert((code ^ 8) - 8 if signed else code, dtype, cuda=cuda)
    magnitude, shift = code & 7, F32.mantissa - E2M1.mantissa
    normal = magnitude + (F32.bias - E2M1.bias << E2M1.mantissa) << shift
    bits = select(magnitude < 2, magnitude * (F32.bias - 1 << F32.mantissa), normal)
    return convert((bits | (code & 8) << 28).bitcast(F32), dtype, cuda=cuda)


def in_pairs(
    words: Value, source: DType, dtype: DType, *, signed: bool, zero: Value | None = None, shuffled: bool = False
) -> Value:
    """As f16 or bf16 on CUDA, less a `zero` from -128 to 127 if they are unsigned. They may come as by `shuffle`.

    Conversions are slow, so the bits are moved into place, two numbers at a time, and one product mends them.
    """
    if source == E2M1:
        bits = pack([_as_float(codes, shift, dtype) for codes, shift in _alone(words, shuffled)])
        return nvvm.paired("mulf", bits.bitcast(dtype), constant(2.0 ** (dtype.bias - E2M1.bias), dtype))
    # The last bits of this power of two count ones.
    large = (dtype.bias + dtype.mantissa << dtype.mantissa | 8 * signed) * _BOTH
    codes = pack([nvvm.masked_xor(pair, 15 * _BOTH, large) for pair in _pairs(words, shuffled)])
    start = constant(2**dtype.mantissa + 8 * signed, dtype, 2)
    if zero is not None:
        start = nvvm.paired("subf", start, nvvm.paired("mulf", zero, constant(-1, dtype, 2)))
    return nvvm.paired("subf", codes.bitcast(dtype), pack([start] * codes.lanes))


def shuffle(words: list[Value]) -> list[Value]:
    """Pairs of 16-bit numbers, with each 8 numbers in the order 0, 4, 1, 5, 2, 6, 3, 7."""
    return [
        nvvm.permuted_bytes(words[first + pair], words[first + pair + 2], halves)
        for first in range(0, len(words), PER_WORD // 2)
        for pair in (0, 1)
        for halves in (0x5410, 0x7632)
    ]


def _pairs(words: Value, shuffled: bool) -> Iterator[Value]:
    """Words whose halves each start with a number."""
    for word in words.elements():
        for pair in range(4):
            yield word >> 4 * pair if shuffled else nvvm.permuted_bytes(word, word >> 4, 0x0400 + 0x0101 * pair)


def _alone(words: Value, shuffled: bool) -> Iterator[tuple[Value, int]]:
    """Words whose halves each hold a number and nothing else, and how many bits up it is."""
    for word in words.elements():
        if shuffled:
            yield from ((word >> byte & (15 << shift) * _BOTH, shift) for byte in (0, 8) for shift in (0, 4))
        else:  # A selector's digit names a byte, or with 8 added, that byte's sign, which is 0 here.
            low, high = word & _LOW_HALVES, word >> 4 & _LOW_HALVES
            yield from ((nvvm.permuted_bytes(low, high, 0x8480 + 0x0101 * byte), 0) for byte in range(4))


def _as_float(codes: Value, shift: int, dtype: DType) -> Value:
    """One copy of a number gives the sign. The other makes a number with the least exponents."""
    low, top = dtype.mantissa - E2M1.mantissa - shift, 12 - shift
    # A product makes both, if they do not overlap.
    both = codes * (1 << top | 1 << low) if low + 4 <= top else (codes & (8 << shift) * _BOTH) << top | codes << low
    return both & constant((0x8000 | 7 << low + shift) * _BOTH, I32)

"""What each vector ALU instruction computes in one lane."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from ckiree.tools.emulators.cdna.operands import bits_of

Function = Callable[..., Any]


@dataclass(frozen=True)
class Operation:
    results: list[str]
    sources: list[str]
    function: Function


def table(*rows: tuple[str, str, str, Function]) -> dict[str, Operation]:
    """A row has names, types, "results < sources" and a function. T stands for each of the types in turn."""
    return {
        name.replace("T", kind): Operation(results.split(), sources.split(), function)
        for names, kinds, signature, function in rows
        for name in names.split()
        for kind in kinds.split() or [""]
        for results, sources in [signature.replace("T", kind).split("<")]
    }


def _wide(values: np.ndarray) -> np.ndarray:
    return values.astype(f"{values.dtype.kind}8")


def _count(shift: np.ndarray, values: np.ndarray) -> np.ndarray:
    return shift.astype(values.dtype) & 8 * values.itemsize - 1


def shift_left(values: np.ndarray, shift: np.ndarray) -> np.ndarray:
    return values << _count(shift, values)


def shift_right(values: np.ndarray, shift: np.ndarray) -> np.ndarray:
    return values >> _count(shift, values)


def multiply_high(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return _wide(a) * _wide(b) >> 32


def bit_field(values: np.ndarray, lowest: np.ndarray, width: np.ndarray) -> np.ndarray:
    """Sign-extended if the values are signed."""
    spare = 8 * values.itemsize - np.minimum(width, 8 * values.itemsize).astype(values.dtype)
    return shift_right(values, lowest) << spare >> spare


def reverse_bits(words: np.ndarray) -> np.ndarray:
    return functools.reduce(operator.or_, ((words >> bit & 1) << 31 - bit for bit in range(32)))


def _leading_zeros(words: np.ndarray) -> np.ndarray:
    return np.where(words == 0, -1, 32 - np.frexp(words.astype(np.float64))[1])


def _carrying(exact: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return exact, exact >> 32 != 0


def _multiply_add_64(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sum, and bit 64 of its exact value."""
    product = _wide(a) * _wide(b)
    total = product + c
    return total, (bits_of(total) < bits_of(c)) ^ (product < 0) ^ (c < 0)


def _permute_bytes(high: np.ndarray, low: np.ndarray, selectors: np.ndarray) -> np.ndarray:
    """Selectors 0 to 7 pick a byte, 8 to 11 spread the sign of a half, 12 gives zeros and the rest ones."""
    pool = _wide(high) << 32 | low

    def pick(selector: np.ndarray) -> np.ndarray:
        byte = pool >> 8 * (selector & 7) & 255
        if selector.max() < 8:
            return byte
        sign = np.where(selector < 12, pool >> 16 * (selector & 3) + 15 & 1, selector > 12)
        return np.where(selector < 8, byte, sign * 255)

    return functools.reduce(operator.or_, (pick(selectors >> shift & 255) << shift for shift in (0, 8, 16, 24)))


def _fused(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    return a.astype(np.longdouble if a.itemsize == 8 else np.float64) * b + c


def _median(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """If one of them is NaN, it is the least of the others."""
    least = np.fmin(a, b)
    return np.fmax(np.fmin(least, c), np.maximum(least, np.minimum(np.maximum(a, b), c)))


def _fix_quotient(quotient: np.ndarray, denominator: np.ndarray, numerator: np.ndarray) -> np.ndarray:
    """v_div_scale is modelled as never scaling, so operands that might need it are divided here."""
    ordinary = [(abs(each) > 2.0**-40) & (abs(each) < 2.0**40) for each in (denominator, numerator)]
    exact = numerator / denominator
    return np.where(ordinary[0] & ordinary[1], np.copysign(quotient, exact), exact)


def _in_class(values: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Bits 0 and 1 are signalling and quiet NaN; 2 to 9 run from minus infinity to infinity."""
    info = np.finfo(values.dtype)
    rank = (values != 0).astype(int) + (abs(values) >= info.smallest_normal) + np.isinf(values)
    quiet = (bits_of(values) >> info.nmant - 1 & 1).astype(int)
    return classes >> np.where(np.isnan(values), quiet, np.where(np.signbit(values), 5 - rank, 6 + rank)) & 1 == 1


def _saturated(dtype: type[np.integer]) -> Function:
    return lambda a: np.clip(np.nan_to_num(_wide(a)), np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def pack(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return bits_of(low).astype(np.uint32) | bits_of(high).astype(np.uint32) << 8 * low.itemsize


def _dot(dtype: Any, sum_type: type[np.number]) -> Function:
    def elements(words: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(words)[..., None].view(dtype).astype(sum_type)

    return lambda a, b, c: (elements(a) * elements(b)).sum(axis=-1) + c


def _negation(test: Function) -> Function:
    return lambda a, b: ~test(a, b)


ORDERINGS: dict[str, Function] = {name: getattr(operator, name) for name in ("lt", "le", "eq", "ge", "gt")}
_FLOAT_TESTS = ORDERINGS | {"lg": lambda a, b: (a < b) | (a > b), "o": lambda a, b: (a == a) & (b == b)}
_FLOAT_TESTS |= {"u" if name == "o" else f"n{name}": _negation(test) for name, test in _FLOAT_TESTS.items()}
_FLOATS, _INTEGERS = "f16 f32 f64", "i16 u16 i32 u32"
_ANY = f"{_FLOATS} {_INTEGERS}"

OPERATIONS = table(
    ("mov_T accvgpr_read_T accvgpr_write_T accvgpr_mov_T", "b32", "T < T", lambda a: a),
    ("mov_T", "b64", "T < T", lambda a: a),
    ("cndmask_T", "b32", "T < T T mask", lambda a, b, chosen: np.where(chosen, b, a)),
    # Bits.
    ("not_T", "b32", "T < T", operator.invert),
    ("bfrev_T", "b32", "T < T", reverse_bits),
    ("ffbh_T", "u32", "T < T", _leading_zeros),
    ("ffbh_T", "i32", "T < T", lambda a: _leading_zeros(a ^ a >> 31)),
    ("bcnt_u32_T", "b32", "T < T T", lambda a, b: np.bitwise_count(a) + b),
    ("and_T", "b32", "T < T T", operator.and_),
    ("or_T", "b32", "T < T T", operator.or_),
    ("xor_T", "b32", "T < T T", operator.xor),
    ("xnor_T", "b32", "T < T T", lambda a, b: ~(a ^ b)),
    ("or3_T", "b32", "T < T T T", lambda a, b, c: a | b | c),
    ("and_or_T", "b32", "T < T T T", lambda a, b, c: a & b | c),
    ("bfi_T", "b32", "T < T T T", lambda a, b, c: a & b | ~a & c),
    ("bfe_T", "u32 i32", "T < T u32 u32", lambda a, b, c: bit_field(a, b, c & 31) * (c & 31 != 0)),
    ("lshlrev_T", "b16 b32 b64", "T < u32 T", lambda a, b: shift_left(b, a)),
    ("lshrrev_T", "b16 b32 b64", "T < u32 T", lambda a, b: shift_right(b, a)),
    ("ashrrev_T", "i16 i32 i64", "T < u32 T", lambda a, b: shift_right(b, a)),
    ("lshl_or_T", "b32", "T < T T T", lambda a, b, c: shift_left(a, b) | c),
    ("alignbit_T", "b32", "T < T T T", lambda a, b, c: (_wide(a) << 32 | b) >> (c & 31)),
    ("alignbyte_T", "b32", "T < T T T", lambda a, b, c: (_wide(a) << 32 | b) >> 8 * (c & 3)),
    ("perm_T", "b32", "T < T T T", _permute_bytes),
    # Integers and floats alike.
    ("add_T", _ANY, "T < T T", operator.add),
    ("sub_T", _ANY, "T < T T", operator.sub),
    ("subrev_T", _ANY, "T < T T", lambda a, b: b - a),
    ("min_T", _ANY, "T < T T", np.fmin),
    ("max_T", _ANY, "T < T T", np.fmax),
    ("min3_T", _ANY, "T < T T T", lambda a, b, c: np.fmin(np.fmin(a, b), c)),
    ("max3_T", _ANY, "T < T T T", lambda a, b, c: np.fmax(np.fmax(a, b), c)),
    ("med3_T", _ANY, "T < T T T", _median),
    # Integers.
    ("add3_T", "u32", "T < T T T", lambda a, b, c: a + b + c),
    ("xad_T", "u32", "T < T T T", lambda a, b, c: (a ^ b) + c),
    ("lshl_add_T", "u32 u64", "T < T u32 T", lambda a, b, c: shift_left(a, b) + c),
    ("add_lshl_T", "u32", "T < T T T", lambda a, b, c: shift_left(a + b, c)),
    ("add_co_T", "u32", "T mask < T T", lambda a, b: _carrying(_wide(a) + b)),
    ("sub_co_T", "u32", "T mask < T T", lambda a, b: _carrying(_wide(a) - b)),
    ("subrev_co_T", "u32", "T mask < T T", lambda a, b: _carrying(_wide(b) - a)),
    ("addc_co_T", "u32", "T mask < T T mask", lambda a, b, c: _carrying(_wide(a) + b + c)),
    ("subb_co_T", "u32", "T mask < T T mask", lambda a, b, c: _carrying(_wide(a) - b - c)),
    ("subbrev_co_T", "u32", "T mask < T T mask", lambda a, b, c: _carrying(_wide(b) - a - c)),
    ("mul_lo_T", "u16 u32", "T < T T", operator.mul),
    ("mul_hi_T", "u32 i32", "T < T T", multiply_high),
    ("mad_T mad_legacy_T", "u16 i16", "T < T T T", lambda a, b, c: a * b + c),
    *(
        row
        for sign in "ui"
        for row in (
            (f"mul_T_{sign}24", f"{sign}32", f"T < {sign}24 {sign}24", operator.mul),
            (f"mul_hi_T_{sign}24", f"{sign}32", f"T < {sign}24 {sign}24", multiply_high),
            (f"mad_T_{sign}24", f"{sign}32", f"T < {sign}24 {sign}24 T", lambda a, b, c: a * b + c),
            (f"mad_T_{sign}16", f"{sign}32", f"T < {sign}16 {sign}16 T", lambda a, b, c: _wide(a) * b + c),
            (f"mad_T_{sign}32", f"{sign}64", f"T mask < {sign}32 {sign}32 T", _multiply_add_64),
        )
    ),
    ("dot4_T_i8 dot4c_T_i8", "i32", "T < b32 b32 T", _dot(np.int8, np.int32)),
    ("dot2_T_i16 dot2c_T_i16", "i32", "T < b32 b32 T", _dot(np.int16, np.int32)),
    # Floats.
    ("mul_T", _FLOATS, "T < T T", operator.mul),
    ("fma_T fmac_T fmaak_T fmamk_T", _FLOATS, "T < T T T", _fused),
    ("mac_T mad_T madak_T madmk_T", "f32", "T < T T T", lambda a, b, c: a * b + c),
    ("minimum3_T", "f32", "T < T T T", lambda a, b, c: np.minimum(np.minimum(a, b), c)),
    ("maximum3_T", "f32", "T < T T T", lambda a, b, c: np.maximum(np.maximum(a, b), c)),
    ("dot2_T_f16 dot2c_T_f16", "f32", "T < b32 b32 T", _dot(np.float16, np.float64)),
    ("rcp_T rcp_iflag_T", _FLOATS, "T < T", np.reciprocal),
    ("sqrt_T", _FLOATS, "T < T", np.sqrt),
    ("rsq_T", _FLOATS, "T < T", lambda a: 1 / np.sqrt(_wide(a))),
    ("exp_T", "f16 f32", "T < T", np.exp2),
    ("log_T", "f16 f32", "T < T", np.log2),
    ("rndne_T", _FLOATS, "T < T", np.rint),
    ("trunc_T", _FLOATS, "T < T", np.trunc),
    ("floor_T", _FLOATS, "T < T", np.floor),
    ("ldexp_T", "f32 f64", "T < T i32", np.ldexp),
    ("div_scale_T", "f32 f64", "T mask < T T T", lambda a, b, c: (a, np.False_)),
    ("div_fmas_T", "f32 f64", "T < T T T", _fused),
    ("div_fixup_T", "f32 f64", "T < T T T", _fix_quotient),
    # Conversions.
    ("cvt_f16_T", "f32 i16 u16", "f16 < T", lambda a: a),
    ("cvt_f32_T", "f16 f64 i32 u32", "f32 < T", lambda a: a),
    ("cvt_f64_T", "f32 i32 u32", "f64 < T", lambda a: a),
    ("cvt_i32_T", "f32 f64", "i32 < T", _saturated(np.int32)),
    ("cvt_u32_T", "f32 f64", "u32 < T", _saturated(np.uint32)),
    *((f"cvt_f32_ubyte{byte}", "", "f32 < b32", lambda a, byte=byte: a >> 8 * byte & 255) for byte in range(4)),
    ("cvt_f32_bf16", "", "b32 < b32", lambda a: a << 16),
    ("cvt_pk_f16_T", "f32", "b32 < T T", lambda a, b: pack(a.astype(np.float16), b.astype(np.float16))),
    ("cvt_pk_bf16_T", "f32", "b32 < T T", lambda *pair: pack(*(each.astype(ml_dtypes.bfloat16) for each in pair))),
    ("pack_b32_T", "f16", "b32 < T T", pack),
    # Comparisons.
    *((f"cmp_{name}_T", _FLOATS, "mask < T T", test) for name, test in _FLOAT_TESTS.items()),
    *((f"cmp_{name}_T", f"{_INTEGERS} i64 u64", "mask < T T", test) for name, test in ORDERINGS.items()),
    ("cmp_ne_T", f"{_INTEGERS} i64 u64", "mask < T T", operator.ne),
    ("cmp_class_T", _FLOATS, "mask < T u32", _in_class),
)

"""The liberties that a framework's own compiler takes with a model's arithmetic."""

import functools
from collections.abc import Callable
from dataclasses import replace

from iree.compiler.dialects import arith

from ckiree.dialects.dtypes import BF16, F16, F32
from ckiree.lowering.spec.expressions import Apply, Const, Expr, converted

_NARROW = (F16, BF16)
_EQUALITIES = {f"{int(getattr(arith.CmpFPredicate, name))} : i64" for name in ("OEQ", "ONE", "UEQ", "UNE")}
_STEPS = ("math.floor", "math.ceil", "math.round", "math.roundeven", "math.trunc", "arith.remf")
_LINEAR = ("arith.addf", "arith.subf", "arith.mulf", "arith.divf")

Line = tuple[Expr, Expr | None, Expr | None]  # A value, and the constants that it is multiplied by and then added to.


def widened(value: Expr) -> Expr:
    """With 16-bit floats computed in 32 bits, and rounded only at the end."""

    @functools.cache
    def wide(item: Expr) -> Expr:
        dtype = F32 if item.dtype in _NARROW else item.dtype
        if isinstance(item, Const):
            return Const(item.number, dtype)
        if not isinstance(item, Apply):
            return converted(item, dtype)
        if item.op == "convert":
            return converted(wide(item.arguments[0]), dtype)
        # A value that is compared with its own stored copy must be rounded as that was.
        if item.op == "arith.bitcast" or item.op == "arith.cmpf" and item.attributes[0][1] in _EQUALITIES:
            return converted(replace(item, arguments=tuple(map(rounded, item.arguments))), dtype)
        return _cheaper(replace(item, dtype=dtype, arguments=tuple(map(wide, item.arguments))))

    def rounded(item: Expr) -> Expr:
        result = wide(item)
        if isinstance(result, Apply) and result.op == "convert" and result.arguments[0].dtype.bits <= item.dtype.bits:
            return converted(result.arguments[0], item.dtype) if item.dtype in _NARROW else result
        return converted(result, item.dtype)

    return rounded(value)


def _cheaper(item: Apply) -> Expr:
    base, exponent = item.arguments[0], item.arguments[-1]
    if item.op in ("math.fpowi", "math.powf") and isinstance(exponent, Const) and exponent.number in (2, 3):
        return functools.reduce(functools.partial(_applied, "arith.mulf"), [base] * int(exponent.number))
    return item


def with_constants_joined(value: Expr, is_constant: Callable[[Expr], bool]) -> Expr:
    """Each run of sums and products with constants, such as a batch norm, becomes one of each."""

    @functools.cache
    def line(item: Expr) -> Line:
        if not isinstance(item, Apply) or is_constant(item) or _is_a_step(item):
            return item, None, None
        fixed = list(map(is_constant, item.arguments))
        is_linear = item.op in _LINEAR and (fixed[1] or fixed[0] and item.op in ("arith.addf", "arith.mulf"))
        constant = item.arguments[fixed[-1]] if is_linear else None
        if constant is None or isinstance(constant, Const) and not 2**-60 < abs(constant.number) < 2**60:
            return replace(item, arguments=tuple(map(joined, item.arguments))), None, None
        base, scale, shift = line(item.arguments[not fixed[1]])
        if item.op in ("arith.addf", "arith.subf"):
            return base, scale, _applied(item.op, shift or Const(-0.0, item.dtype), constant)
        scaled = _applied(item.op, scale or Const(1, item.dtype), constant)
        return base, scaled, shift and _applied(item.op, shift, constant)

    def joined(item: Expr) -> Expr:
        base, scale, shift = line(item)
        return _applied("arith.addf", _applied("arith.mulf", base, scale), shift)

    return joined(value)


def _is_a_step(item: Apply) -> bool:
    """Whether the last bit of its operand can decide its result, as in floor(41 / 41)."""
    to_integer = item.op in ("convert", "arith.fptoui") and not item.dtype.is_float
    return to_integer or item.op in _STEPS or item.op == "arith.cmpf" and item.attributes[0][1] in _EQUALITIES


def _applied(op: str, left: Expr, right: Expr | None) -> Expr:
    if right is None:
        return left
    if left == {"arith.addf": Const(-0.0, left.dtype), "arith.mulf": Const(1, left.dtype)}.get(op):
        return right
    return Apply(op, left.dtype, (left, right))

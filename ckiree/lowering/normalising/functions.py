"""Mends the scalar functions that IREE's importers, or its approximations, get wrong for some operands."""

import math
from collections.abc import Callable
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith

from ckiree.lowering.normalising.building import body_of, made_by
from ckiree.lowering.reading.operations import reduces

_P = arith.CmpFPredicate
_TWINS = {_P.OGT: _P.UGT, _P.OGE: _P.UGE, _P.OLT: _P.ULT, _P.OLE: _P.ULE}  # The second of each holds for NaN.
_ORDERED = {int(each): ordered for ordered, unordered in _TWINS.items() for each in (ordered, unordered)}
_LARGE = 2.0**14  # From here on, the inverse hyperbolic functions are log(2 x), and x * x may overflow.


def mend_functions(op: Any) -> bool:
    """For an op that is one of a framework's, not yet fused with others. In it, a choice of two is an extreme."""
    for each in [each.operation for each in body_of(op)] if op.name == "linalg.generic" and not reduces(op) else ():
        with ir.InsertionPoint(each):
            if each.name == "arith.select":
                mended = _extreme(op, each)
            else:
                mended = _MENDED[each.name](*each.operands) if each.name in _MENDED else None
        if mended is not None:
            each.result.replace_all_uses_with(mended)
            each.erase()
    return False


def _extreme(op: Any, choice: Any) -> ir.Value | None:
    """Clamps and the larger of two would drop NaN. Beside a constant, one comparison can still keep it."""
    condition, chosen, otherwise = choice.operands
    test = made_by(condition, "arith.cmpf")
    ordered = test and _ORDERED.get(test.attributes["predicate"].value)
    if not ordered or set(test.operands) != {chosen, otherwise}:
        return None
    if _is_number(op, chosen) or _is_number(op, otherwise):
        predicate = _TWINS[ordered] if _is_number(op, otherwise) else ordered
        return arith.select(arith.cmpf(predicate, *test.operands), chosen, otherwise)
    is_larger = (ordered in (_P.OGT, _P.OGE)) == (test.operands[0] == chosen)
    return (arith.maximumf if is_larger else arith.minimumf)(chosen, otherwise)


def _is_number(op: Any, value: ir.Value) -> bool:
    elements = list(body_of(op).arguments)
    constant = made_by(op.operands[elements.index(value)] if value in elements else value, "arith.constant")
    number = constant and constant.attributes["value"]
    if isinstance(number, ir.DenseElementsAttr) and number.is_splat:
        number = number.get_splat_value()
    return isinstance(number, ir.FloatAttr) and not math.isnan(number.value)


def _power(x: ir.Value, y: ir.Value) -> ir.Value:
    """IREE takes exp(y log x), which is NaN for a negative base, and for 0 to the power of 0."""
    size = _math("absf", x)
    is_one = arith.ori(_is(y, _P.OEQ, 0), _is(size, _P.OEQ, 1))
    power = arith.select(is_one, _like(x, 1), _math("powf", size, y))
    is_whole, is_even = (arith.cmpf(_P.OEQ, _math("floor", each), each) for each in (y, arith.mulf(y, _like(y, 0.5))))
    has_no_root = arith.andi(_is(x, _P.OLT, 0), _is(x, _P.OGT, -math.inf))
    signed = arith.select(is_even, power, _math("copysign", power, x))
    return arith.select(is_whole, signed, arith.select(has_no_root, _like(x, math.nan), power))


def _asinh(x: ir.Value) -> ir.Value:
    """For a negative operand, its formula would cancel."""
    return _math("copysign", _inverse_hyperbolic("asinh", _math("absf", x)), x)


def _acosh(x: ir.Value) -> ir.Value:
    return arith.select(_is(x, _P.OLT, 1), _like(x, math.nan), _inverse_hyperbolic("acosh", x))


def _inverse_hyperbolic(name: str, x: ir.Value) -> ir.Value:
    return arith.select(_is(x, _P.OGT, _LARGE), arith.addf(_math("log", x), _like(x, math.log(2))), _math(name, x))


def _angle(y: ir.Value, x: ir.Value) -> ir.Value:
    """IREE starts from y / x, so the phase of silence would be NaN."""
    height = _math("absf", y)
    is_degenerate = arith.ori(_is(height, _P.OEQ, 0), arith.cmpf(_P.OEQ, height, _math("absf", x)))
    width = arith.select(arith.andi(is_degenerate, arith.cmpf(_P.ORD, x, x)), _math("copysign", _like(x, 1), x), x)
    height = arith.select(arith.andi(is_degenerate, _is(height, _P.OGT, 0)), _like(y, 1), height)
    return _math("copysign", _math("atan2", height, width), y)


def _math(name: str, *operands: ir.Value) -> ir.Value:
    return ir.Operation.create(f"math.{name}", [operands[0].type], list(operands)).result


def _like(value: ir.Value, number: float) -> ir.Value:
    return arith.constant(value.type, float(number))


def _is(value: ir.Value, predicate: arith.CmpFPredicate, number: float) -> ir.Value:
    return arith.cmpf(predicate, value, _like(value, number))


_MENDED: dict[str, Callable[..., ir.Value]] = {
    "math.acosh": _acosh,
    "math.asinh": _asinh,
    "math.atan2": _angle,
    "math.log10": lambda x: arith.mulf(_math("log", x), _like(x, math.log10(math.e))),  # The CPU has none.
    "math.powf": _power,
}

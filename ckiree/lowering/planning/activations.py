"""Cheaper forms of a model's GELU and exponentials, which can cost more than the product before them."""

import math
from collections.abc import Sequence

from iree.compiler.dialects import arith

from ckiree.dialects.dtypes import BOOL, F32, I32
from ckiree.lowering.spec.expressions import Apply, Const, Expr
from ckiree.lowering.targets import Target

# Polynomials in z^2. With the first, 2 / (1 + exp(z p)) is within 1e-5 of 1 + erf(z).
ERF_EXPONENT = (-2.256641073, -0.206196841, 1.341574494e-3, 7.097868172e-4, -5.203397002e-5)
# z p / q is within 4e-7 of erf(z) in f32, until that rounds to 1.
_NUMERATOR = (1.12837915, 0.190404238, 0.0527484008, 0.00376551524, 0.000284879454, 2.05009065e-06)
_DENOMINATOR = (1.0, 0.502074104, 0.114108166, 0.0149690117, 0.00116250912, 3.80915809e-05)
_SATURATED = 3.92
# A polynomial in f, within 1e-7 of 2^f from -1/2 to 1/2.
_POWER_OF_TWO = (1.0, 0.693146978, 0.240222421, 0.0555073374, 0.00967151264, 0.00132647272)
# Adding this rounds to an integer n, and leaves the exponent of 2^(n - 1) in the last bits.
_ROUNDER = 1.5 * 2**F32.mantissa + F32.bias - 1
_VANISHING, _OVERFLOWING = -87.3, 89.4  # At these, that exponent is zero's, or infinity's.


def with_cheap_activations(value: Expr, target: Target) -> Expr:
    """Replaces each 1 + erf(z) in f32, and on a CPU each exp(z).

    CUDA has instructions for the latter, and so its logistic form of erf serves 16-bit results.
    """
    forms = {"math.erf": _logistic if target.is_cuda and value.dtype.bits <= 16 else _rational}
    forms |= {"math.exp": lambda z: _op("math.fma", *_factors_of_exp(z), 1)} if target.is_cpu else {}
    for item in reversed(value.find(Apply)):  # Outermost first, so that the others stay as they were found.
        if item.op == "arith.addf" and Const(1, F32) in item.arguments:
            function = item.arguments[item.arguments[0] == Const(1, F32)]
            if isinstance(function, Apply) and function.op in forms:
                value = value.rewrite({item: forms[function.op](function.arguments[0])})
        elif item.op == "math.exp" and item.dtype == F32 and target.is_cpu:
            value = value.rewrite({item: _op("arith.mulf", *_factors_of_exp(item.arguments[0]))})
    return value


def _factors_of_exp(z: Expr) -> tuple[Expr, Expr]:
    z = _clamped(z, _VANISHING, _OVERFLOWING)
    rounded = _op("math.fma", z, math.log2(math.e), _ROUNDER)
    fraction = _op("math.fma", z, math.log2(math.e), _op("arith.subf", _ROUNDER, rounded))
    bits = Apply("arith.shli", I32, (Apply("arith.bitcast", I32, (rounded,)), Const(F32.mantissa, I32)))
    return _polynomial([2 * each for each in _POWER_OF_TWO], fraction), _op("arith.bitcast", bits)


def _logistic(z: Expr) -> Expr:
    power = _op("math.exp", _op("arith.mulf", z, _polynomial(ERF_EXPONENT, _op("arith.mulf", z, z))))
    return _op("arith.divf", 2, _op("arith.addf", 1, power))


def _rational(z: Expr) -> Expr:
    square = _op("arith.mulf", z, z)
    ratio = _op("arith.divf", _polynomial(_NUMERATOR, square), _polynomial(_DENOMINATOR, square))
    value = _op("arith.select", _is_beyond(z, arith.CmpFPredicate.OGT, _SATURATED), 2, _op("math.fma", z, ratio, 1))
    return _op("arith.select", _is_beyond(z, arith.CmpFPredicate.OLT, -_SATURATED), 0, value)


def _clamped(z: Expr, least: float, most: float) -> Expr:
    """NaN stays."""
    for predicate, edge in ((arith.CmpFPredicate.OLT, least), (arith.CmpFPredicate.OGT, most)):
        z = _op("arith.select", _is_beyond(z, predicate, edge), edge, z)
    return z


def _is_beyond(z: Expr, predicate: arith.CmpFPredicate, edge: float) -> Expr:
    return Apply("arith.cmpf", BOOL, (z, Const(edge, F32)), (("predicate", f"{int(predicate)} : i64"),))


def _polynomial(factors: Sequence[float], x: Expr) -> Expr:
    return _op("math.fma", _polynomial(factors[1:], x), x, factors[0]) if factors[1:] else Const(factors[0], F32)


def _op(name: str, *arguments: Expr | float) -> Expr:
    return Apply(name, F32, tuple(Const(each, F32) if isinstance(each, int | float) else each for each in arguments))

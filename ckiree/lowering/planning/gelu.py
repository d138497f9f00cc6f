"""Cheaper forms of the error function in a model's GELU, where it would cost more than the product before it."""

from collections.abc import Sequence

from iree.compiler.dialects import arith

from ckiree.dialects.dtypes import BOOL, F32
from ckiree.lowering.spec.expressions import Apply, Const, Expr
from ckiree.lowering.targets import Target

# Polynomials in z^2. With the first, 2 / (1 + exp(z p)) is within 1e-5 of 1 + erf(z).
_EXPONENT = (-2.256641073, -0.206196841, 1.341574494e-3, 7.097868172e-4, -5.203397002e-5)
# z p / q is within 4e-7 of erf(z) in f32, until that rounds to 1.
_NUMERATOR = (1.12837915, 0.190404238, 0.0527484008, 0.00376551524, 0.000284879454, 2.05009065e-06)
_DENOMINATOR = (1.0, 0.502074104, 0.114108166, 0.0149690117, 0.00116250912, 3.80915809e-05)
_SATURATED = 3.92


def with_cheap_gelu(value: Expr, target: Target) -> Expr:
    """Replaces each 1 + erf(z) in f32. CUDA has instructions for the logistic form, which serves 16-bit results."""
    form = _logistic if target.is_cuda and value.dtype.bits <= 16 else _rational
    changes = {}
    for item in value.find(Apply):
        if item.op == "arith.addf" and Const(1, F32) in item.arguments:
            erf = item.arguments[item.arguments[0] == Const(1, F32)]
            if isinstance(erf, Apply) and erf.op == "math.erf":
                changes[item] = form(erf.arguments[0])
    return value.rewrite(changes) if changes else value


def _logistic(z: Expr) -> Expr:
    power = _op("math.exp", _op("arith.mulf", z, _polynomial(_EXPONENT, _op("arith.mulf", z, z))))
    return _op("arith.divf", 2, _op("arith.addf", 1, power))


def _rational(z: Expr) -> Expr:
    square = _op("arith.mulf", z, z)
    ratio = _op("arith.divf", _polynomial(_NUMERATOR, square), _polynomial(_DENOMINATOR, square))
    value = _op("math.fma", z, ratio, 1)
    for predicate, edge, limit in ((arith.CmpFPredicate.OGT, _SATURATED, 2), (arith.CmpFPredicate.OLT, -_SATURATED, 0)):
        is_beyond = Apply("arith.cmpf", BOOL, (z, Const(edge, F32)), (("predicate", f"{int(predicate)} : i64"),))
        value = _op("arith.select", is_beyond, limit, value)
    return value


def _polynomial(factors: Sequence[float], x: Expr) -> Expr:
    return _op("math.fma", _polynomial(factors[1:], x), x, factors[0]) if factors[1:] else Const(factors[0], F32)


def _op(name: str, *arguments: Expr | float) -> Expr:
    return Apply(name, F32, tuple(Const(each, F32) if isinstance(each, int | float) else each for each in arguments))

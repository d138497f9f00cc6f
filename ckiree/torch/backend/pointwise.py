"""ATen's elementwise operators, on one element of each operand."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from iree.compiler.dialects import arith
from iree.compiler.dialects import math as math_ops

from ckiree.dialects.values import Value, constant, select
from ckiree.lowering.planning.activations import ERF_EXPONENT


def _unary(op: Callable[..., Any]) -> Callable[[Value], Value]:
    return lambda x: Value(op(x.ir), x.dtype)


def _quotient(x: Value, y: Value) -> Value:
    """It may be a few units in the last place off, as in Inductor's kernels."""
    return Value(arith.divf(x.ir, y.ir, fastmath=arith.FastMathFlags.afn), x.dtype)


_exp, _negated = _unary(math_ops.exp), _unary(arith.negf)


def _sigmoid(x: Value) -> Value:
    return _quotient(constant(1, x.dtype), _exp(_negated(x)) + 1.0)


def rough_erf(x: Value) -> Value:
    """Within 1e-5, in a third of the instructions."""
    square, factors = x * x, (constant(each, x.dtype) for each in reversed(ERF_EXPONENT))
    exponent = x * functools.reduce(lambda total, factor: multiply_add(total, square, factor), factors)
    return _quotient(constant(2, x.dtype), _exp(exponent) + 1.0) - 1.0


def _maximum(x: Value, y: Value) -> Value:
    return Value(arith.maximumf(x.ir, y.ir), x.dtype)


def _minimum(x: Value, y: Value) -> Value:
    return Value(arith.minimumf(x.ir, y.ir), x.dtype)


# These take and give floats of one type.
CHEAP: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": _negated,
    "abs": _unary(math_ops.absf),
    "relu": lambda x: _maximum(x, constant(0, x.dtype)),
    "maximum": _maximum,
    "minimum": _minimum,
    "clamp_min": _maximum,
    "clamp_max": _minimum,
}
COSTLY: dict[str, Callable[..., Value]] = {
    "div": _quotient,
    "reciprocal": lambda x: _quotient(constant(1, x.dtype), x),
    "sqrt": _unary(math_ops.sqrt),
    "rsqrt": _unary(math_ops.rsqrt),
    "exp": _exp,
    "sigmoid": _sigmoid,
    "erf": _unary(math_ops.erf),
}
COMPARISONS: dict[str, Callable[..., Value]] = {
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "eq": Value.eq,
    "ne": Value.ne,
}
LOGIC: dict[str, Callable[..., Value]] = {
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_not": operator.invert,
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "logical_not": operator.invert,
}
WHERE = select


def multiply_add(x: Value, scale: Value, shift: Value) -> Value:
    return Value(math_ops.fma(x.ir, scale.ir, shift.ir), x.dtype)

"""The activations of an expert layer, each with its derivatives."""

import math
from collections.abc import Callable, Sequence

from iree.compiler.dialects import math as math_ops

from ckiree.dialects.values import Value, constant, select
from ckiree.ops.arithmetic import times_logistic
from ckiree.ops.experts.problem import GATED, Experts

Sloped = tuple[Value, Value]  # A function's value and its derivative.

_TANH_SCALE, _TANH_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


def _swish(x: Value, inner: Value, inner_slope: Value | float) -> Sloped:
    """x * logistic(inner)."""
    logistic = times_logistic(constant(1, x.dtype), inner)
    value = x * logistic
    return value, logistic + value * (1.0 - logistic) * inner_slope


def _gelu(x: Value) -> Sloped:
    below = (Value(math_ops.erf((x * math.sqrt(0.5)).ir), x.dtype) + 1.0) * 0.5
    density = Value(math_ops.exp((x * x * -0.5).ir), x.dtype) * (2 * math.pi) ** -0.5
    return x * below, below + x * density


def _gelu_tanh(x: Value) -> Sloped:
    cubic = x * x * (_TANH_SCALE * _TANH_CUBIC)
    return _swish(x, x * (cubic + _TANH_SCALE), cubic * 3.0 + _TANH_SCALE)


def _relu(x: Value) -> Sloped:
    return select(x < 0, 0, x), select(x <= 0, 0, constant(1, x.dtype))


def _relu2(x: Value) -> Sloped:
    positive = _relu(x)[0]
    return positive * positive, positive * 2.0


_FUNCTIONS: dict[str | None, Callable[[Value], Sloped]] = {
    "relu": _relu,
    "relu2": _relu2,
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "silu": lambda x: _swish(x, x, 1.0),
}


def activated(problem: Experts, parts: Sequence[Value]) -> tuple[Value, list[Value]]:
    """The activation of one column, or of a gate and its factor, and the derivative by each of those."""
    if not problem.is_gated:
        value, slope = _FUNCTIONS[problem.activation](parts[0])
        return value, [slope]
    gate, factor = parts
    if function := GATED[problem.activation]:
        value, slope = _FUNCTIONS[function](gate)
        return value * factor, [slope * factor, value]
    limit = problem.limit
    is_over, is_high, is_low = gate > limit, factor > limit, factor < -limit
    gate, factor = select(is_over, limit, gate), select(is_high, limit, select(is_low, -limit, factor)) + 1.0
    value, slope = _swish(gate, gate * problem.slope, problem.slope)
    return value * factor, [select(is_over, 0, slope * factor), select(is_high | is_low, 0, value)]

"""Run-time sizes in a module's host code. They are what `runtime.formulas` computes for a direct launch."""

import math
from collections.abc import Callable, Mapping

from iree.compiler import ir
from iree.compiler.dialects import arith, tensor
from iree.compiler.dialects import math as math_ops

from ckiree.dialects import tensors
from ckiree.dialects.dtypes import I64
from ckiree.dialects.values import Value, ceil_div, constant, ir_type, maximum, minimum, select, value_of
from ckiree.lowering.spec.expressions import Derived, Node, Poly
from ckiree.runtime.formulas import DIVIDEND_BITS


def _quotient(dividend: Value, divisor: Value) -> Value:
    divisor = maximum(divisor, 1)
    return select(dividend < 0, 0 - ceil_div(0 - dividend, divisor), dividend // divisor)


def _shift(divisor: Value) -> Value:
    return DIVIDEND_BITS + I64.bits - Value(math_ops.ctlz((maximum(divisor, 1) - 1).ir), I64)


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "planned": lambda size, typical: size,
    "max": maximum,
    "min": minimum,
    "quotient": _quotient,
    "shift": _shift,
    "reciprocal": lambda divisor: ceil_div(constant(1, I64) << _shift(divisor), maximum(divisor, 1)),
    "low": lambda number: number & 0xFFFFFFFF,
    "high": lambda number: number >> 32,
}


class HostSizes:
    """Emits each size once, at the current insertion point."""

    def __init__(self, buffers: Mapping[str, ir.Value]) -> None:
        self._buffers = buffers
        self._factors: dict[Node, Value] = {}

    def index(self, size: Poly) -> ir.Value:
        return tensors.as_index(self.value(size).ir)

    def value(self, size: Poly) -> Value:
        return value_of(sum(math.prod(map(self._factor, factors), start=scale) for factors, scale in size.terms), I64)

    def _factor(self, factor: Node) -> Value:
        if factor not in self._factors:
            if isinstance(factor, Derived):
                self._factors[factor] = _FUNCTIONS[factor.function](*map(self.value, factor.arguments))
            else:
                buffer, axis = repr(factor).split(".")
                size = tensor.dim(self._buffers[buffer], tensors.index(int(axis)))
                self._factors[factor] = Value(arith.index_cast(ir_type(I64), size), I64)
        return self._factors[factor]

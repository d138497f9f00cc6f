"""The error function in f64, which IREE's CPU backend lacks."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from iree.compiler.dialects import math as math_ops

from ckiree.dialects.values import Value, constant, fma, select

_NEAR, _FAR = 0.5, 6.0  # Taylor's series serves below the first, and erf rounds to 1 above the second.
_TAYLOR = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(13)]
_POLE, _DEGREE = 3.0, 16


def erf(x: Value) -> Value:
    size = Value(math_ops.absf(x.ir), x.dtype, x.lanes)
    size = select(size > _FAR, _FAR, size)
    decay = Value(math_ops.exp((size * size * -1.0).ir), x.dtype, x.lanes)
    offset, scale, coefficients = _tail()
    far = 1.0 - decay * _polynomial(coefficients, scale / (size + _POLE) + offset)
    return select(size < _NEAR, x * _polynomial(_TAYLOR, x * x), select(x < 0.0, far * -1.0, far))


@functools.cache
def _tail() -> tuple[float, float, list[float]]:
    """erfc(x) exp(x^2) as a polynomial in offset + scale / (x + pole), in which it is nearly straight."""
    points = np.geomspace(_NEAR, _FAR, 400)
    values = [math.erfc(x) * math.exp(x * x) for x in points]
    fit = np.polynomial.Chebyshev.fit(1 / (points + _POLE), values, _DEGREE)
    offset, scale = map(float, fit.mapparms())
    return offset, scale, np.polynomial.chebyshev.cheb2poly(fit.coef).tolist()


def _polynomial(coefficients: Sequence[float], x: Value) -> Value:
    """The lowest power comes first."""
    terms = (constant(each, x.dtype, x.lanes) for each in reversed(coefficients))
    return functools.reduce(lambda total, term: fma(total, x, term), terms)

"""Computes expressions with NumPy, for what is known before a kernel runs."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import ml_dtypes  # noqa: F401  It gives NumPy the names of bf16 and fp8.
import numpy as np

from ckiree.dialects.dtypes import BOOL, DType
from ckiree.lowering.spec.expressions import Apply, Const, Derived, Digit, Load, Multiple, Name, Node, Poly
from ckiree.lowering.spec.strides import static_strides
from ckiree.runtime.formulas import FUNCTIONS

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{
        f"arith.{name}{kind}": each
        for name, each in dict(add=np.add, sub=np.subtract, mul=np.multiply).items()
        for kind in "fi"
    },
    **{f"math.{name}": getattr(np, name) for name in ("sqrt", "exp", "exp2", "log", "log1p", "tanh", "floor", "ceil")},
    "arith.divf": np.divide,
    "arith.negf": np.negative,
    "arith.maximumf": np.maximum,
    "arith.minimumf": np.minimum,
    "arith.maxsi": np.maximum,
    "arith.minsi": np.minimum,
    "arith.andi": np.bitwise_and,
    "arith.select": np.where,
    "math.absf": np.abs,
    "math.rsqrt": lambda x: 1 / np.sqrt(x),
    "within": lambda index, size: (index >= 0) & (index < size),
}


def is_computable(item: Node) -> bool:
    """Whether `evaluate` knows this node, given its children."""
    if isinstance(item, Apply) and item.op == "convert":
        source, dtype = item.arguments[0].dtype, item.dtype
        return not dtype.is_fp8 and BOOL not in (source, dtype) and (dtype.is_float or not source.is_float)
    if isinstance(item, Apply):
        return item.op in _FUNCTIONS and not item.dtype.is_fp8
    return isinstance(item, Poly | Name | Digit | Multiple | Const | Load)


def evaluate(item: Node, sizes: Mapping[str, int], buffer: Callable[[str], np.ndarray] | None = None) -> np.ndarray:
    """The values with an axis for each name, perhaps as a view."""
    places = dict(zip(sizes, np.ogrid[tuple(map(slice, sizes.values()))])) if sizes else {}
    with np.errstate(all="ignore"):
        return np.broadcast_to(_Evaluation(places, sizes, buffer).run(item), list(sizes.values()))


def value_at(index: Poly, places: Mapping[str, int]) -> int:
    return int(_Evaluation(places, {}, None).run(index))


class _Evaluation:
    def __init__(self, places: Mapping[str, Any], sizes: Mapping[str, int], buffer: Any) -> None:
        self._places, self._sizes, self._buffer = places, sizes, buffer
        self._done: dict[Node, Any] = {}

    def run(self, item: Node) -> Any:
        if item not in self._done:
            self._done[item] = self._compute(item)
        return self._done[item]

    def _compute(self, item: Node) -> Any:
        match item:
            case Derived(function="planned"):
                return self.run(item.arguments[0])
            case Derived():
                return FUNCTIONS[item.function](*map(self.run, item.arguments))
            case Name():
                return self._places[item.text]
            case Const():
                return np.array(item.number).astype(item.dtype.name)
            case Poly():
                return sum(math.prod(map(self.run, factors), start=scale) for factors, scale in item.terms)
            case Multiple():
                return self.run(item.index)
            case Digit():
                quotient = self.run(item.index) // self.run(item.unit)
                return quotient if item.size.static == 0 else quotient % self.run(item.size)
            case Load():
                return self._load(item)
            case Apply():
                arguments = [_widened(self.run(each), each.dtype) for each in item.arguments]
                result = arguments[0] if item.op == "convert" else _FUNCTIONS[item.op](*arguments)
                return np.asarray(result).astype(item.dtype.name, copy=False)
        raise AssertionError(item)

    def _load(self, load: Load) -> np.ndarray:
        """Where it can, without an array of offsets, which would be larger than the result."""
        elements = self._buffer(load.buffer).view(load.dtype.name)
        if linear := static_strides(load.offset, self._sizes):
            first, steps = linear[0], [linear[1].get(name, 0) for name in self._sizes]
            shape = [size if step else 1 for size, step in zip(self._sizes.values(), steps)]
            ends = [first + sum(side(step * (size - 1), 0) for size, step in zip(shape, steps)) for side in (min, max)]
            if ends[0] >= 0 and ends[1] < elements.size:
                strides = [step * elements.itemsize for step in steps]
                return np.ndarray(shape, elements.dtype, elements.view(np.uint8), first * elements.itemsize, strides)
        return elements.take(self.run(load.offset), mode="clip")


def _widened(values: Any, dtype: DType) -> Any:
    """Kernels compute on narrow floats in 32 bits."""
    return values.astype(np.float32) if dtype.is_float and dtype.bits < 32 else values

"""Integers that the host computes from a call's sizes: grids, scratch, derived sizes and constants for dividing."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Formula = int | str | list[Any]  # A number, the name of a size, or a function's name and its arguments.

DIVIDEND_BITS = 31


def _shift(divisor: int) -> int:
    return DIVIDEND_BITS + (max(divisor, 1) - 1).bit_length()


FUNCTIONS: dict[str, Callable[..., int]] = {
    "sum": lambda *terms: sum(terms),
    "product": lambda *factors: math.prod(factors),
    "max": max,
    "min": min,
    "quotient": lambda dividend, divisor: dividend // max(divisor, 1),  # An empty axis divides nothing.
    # n // divisor == n * reciprocal >> shift, for any n of DIVIDEND_BITS. The reciprocal has 32 bits.
    "shift": _shift,
    "reciprocal": lambda divisor: -(-(1 << _shift(divisor)) // max(divisor, 1)),
    "low": lambda number: number & 0xFFFFFFFF,
    "high": lambda number: number >> 32 & 0xFFFFFFFF,
}
_OPERATORS = {"sum": " + ", "product": " * "}


def evaluator(derived: Mapping[str, Formula], more: Sequence[Formula]) -> Callable[[dict[str, int]], list[int]]:
    """A function that adds the `derived` sizes, in order, to the given ones, and returns the values of `more`.

    Walking the trees would take longer than all the rest of a call, so they become Python. No name enters its text.
    """
    names: dict[str, int] = {}

    def text(formula: Formula) -> str:
        if isinstance(formula, str):
            return f"sizes[names[{names.setdefault(formula, len(names))}]]"
        if not isinstance(formula, list):
            return str(int(formula))
        arguments = map(text, formula[1:])
        if formula[0] == "quotient" and type(formula[2]) is int and formula[2] > 0:
            return f"({' // '.join(arguments)})"
        if formula[0] in _OPERATORS:
            return f"({_OPERATORS[formula[0]].join(arguments)})"
        return f"functions[{list(FUNCTIONS).index(formula[0])}]({', '.join(arguments)})"

    lines = [f"{text(name)} = {text(formula)}" for name, formula in derived.items()]
    lines.append(f"return [{', '.join(map(text, more))}]")
    scope: dict[str, Any] = {"names": list(names), "functions": list(FUNCTIONS.values())}
    exec("\n    ".join(["def evaluate(sizes):", *lines]), scope)
    return scope["evaluate"]

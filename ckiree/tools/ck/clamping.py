"""CK's Clamp, which no problem has. It is one more op in the problem's module, and the reader fuses it."""

from typing import Any

import numpy as np
from iree.compiler import ir

from ckiree import compilation
from ckiree.dialects import attributes, tensors
from ckiree.dialects.dtypes import F32
from ckiree.dialects.values import Value, select
from ckiree.ops.problem import Problem
from ckiree.ops.reference import mismatch, reference, rounded

FLOOR, CEILING = 0, 256  # ckProfiler's. Rounding never crosses them, so it may come first.


def clamped_module(problem: Problem) -> str:
    def clamp(element: ir.Value) -> ir.Value:
        value = Value(tensors.cast(element, F32), F32)
        return tensors.cast(select(value < FLOOR, FLOOR, select(value > CEILING, CEILING, value)).ir, result.dtype)

    with attributes.new_context(), ir.Location.unknown():
        module = ir.Module.parse(compilation.linalg(problem))
        (function,) = module.body
        *_, end = function.regions[0].blocks[0].operations
        result = tensors.named(end.operands[0], [f"d{axis}" for axis in problem.outputs()[0].order])
        with ir.InsertionPoint(end):
            end.operands[0] = tensors.elementwise(result.axes, result.dtype, [result], clamp).ir
        return str(module)


def clamped_mismatch(problem: Problem, result: Any, *inputs: Any, out: Any = None) -> str | None:
    """A result at a bound stands for the exact one, if that lies beyond the bound."""
    exact, got = reference(problem, *inputs, out=out), result.astype(np.float64)
    if outside := np.count_nonzero((got < FLOOR) | (got > CEILING)):
        return f"{outside} of {got.size} elements lie outside {FLOOR} to {CEILING}"
    is_cut = (got == FLOOR) & (exact < FLOOR) | (got == CEILING) & (exact > CEILING)
    return mismatch(problem, np.where(is_cut, rounded(exact, problem.out_dtype), result), *inputs, out=out)

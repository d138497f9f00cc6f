"""The ops of the arith dialect that a reduction may combine with."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith

from ckiree.dialects.dtypes import DType

_FLOAT_IDENTITIES = {
    "addf": 0,
    "mulf": 1,
    "maximumf": -math.inf,
    "minimumf": math.inf,
    "maxnumf": math.nan,
    "minnumf": math.nan,
}
COMBINERS = tuple(f"arith.{name}" for name in (*_FLOAT_IDENTITIES, "addi", "muli", "maxsi", "minsi"))
_KEEPING_NAN = {"arith.maximumf": "llvm.intr.maximum", "arith.minimumf": "llvm.intr.minimum"}


def identity(combiner: str, dtype: DType) -> float:
    limit = 1 << dtype.bits - 1
    return (_FLOAT_IDENTITIES | {"addi": 0, "muli": 1, "maxsi": -limit, "minsi": limit - 1})[
        combiner.removeprefix("arith.")
    ]


def apply_op(name: str, type_: ir.Type, operands: Sequence[ir.Value], *, on_gpu: bool, **attributes: Any) -> ir.Value:
    """An op of the arith or math dialect. For GPUs, IREE would turn these two into instructions that drop NaN."""
    name = _KEEPING_NAN.get(name, name) if on_gpu else name
    return ir.Operation.create(name, [type_], list(operands), attributes).result


def takeover_tests(combiner: str, new: Any, best: Any) -> list[tuple[str, int, Any, Any]]:
    """An op, its predicate and its operands for each comparison that must hold for `takes_over`."""
    greater = "max" in combiner
    if combiner.endswith("si"):
        return [("arith.cmpi", arith.CmpIPredicate.sgt if greater else arith.CmpIPredicate.slt, new, best)]
    must_be_number = new if combiner.endswith("numf") else best
    return [
        ("arith.cmpf", arith.CmpFPredicate.UGT if greater else arith.CmpFPredicate.ULT, new, best),
        ("arith.cmpf", arith.CmpFPredicate.ORD, must_be_number, must_be_number),
    ]


def takes_over(combiner: str, new: ir.Value, best: ir.Value) -> ir.Value:
    """Whether a later element is strictly better than the extreme so far, under the combiner's rule for NaN."""
    tests = [getattr(arith, op.removeprefix("arith."))(*rest) for op, *rest in takeover_tests(combiner, new, best)]
    return functools.reduce(arith.andi, tests)

"""Keeps a model's quantised tensors in bytes between kernels, and only those."""

from typing import Any

from iree.compiler import ir

from ckiree.lowering.normalising.building import clone, made_by
from ckiree.lowering.reading.operations import RESHAPES, reduces


def store_quantised(op: Any) -> bool:
    """A tensor that gets its scale at run time is read three times, so it is stored, and so are its bytes."""
    if (
        op.name == "linalg.generic"
        and not reduces(op)
        and _elements(op.results[0]) == "i8" != _elements(op.operands[0])
    ):
        scalars = (each for each in op.operands if not isinstance(each.type, ir.ShapedType))
        if any(made_by(each, "tensor.extract") for each in scalars):
            for each in filter(None, (op, made_by(op.operands[0], "linalg.generic"))):
                each.attributes["ck.stored"] = ir.UnitAttr.get()
    return False


def widen_factors_apart(op: Any) -> bool:
    """Each product of integers widens its own bytes. What several share would be stored, in 32 bits."""
    if reduces(op) and len(op.operands) == 3 and _elements(op.results[0]) == "i32":
        for number in range(2):
            if chain := _widening(op.operands[number]):
                copies: dict[ir.Value, ir.Value] = {}
                for each in chain:
                    clone(each, copies)
                op.operands[number] = copies[op.operands[number]]
    return False


def _widening(value: ir.Value) -> list[Any]:
    """The elementwise ops from a tensor of bytes to this one, if there is such a chain."""
    chain: list[Any] = []
    while _elements(value) == "i32" and (op := made_by(value, "linalg.generic", *RESHAPES)) and not reduces(op):
        chain.insert(0, op)
        value = op.operands[0]
    return chain if _elements(value) == "i8" else []


def _elements(value: ir.Value) -> str:
    return str(getattr(value.type, "element_type", ""))

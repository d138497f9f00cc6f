"""The fitted constants of the GPU cost models. Each model declares a record, whose values `fitted.json` holds."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from ckiree.lowering.spec.expressions import APPROXIMATE, Apply, Expr

Record = TypeVar("Record")

_FUNCTION_INSTRUCTIONS = 30

FILE = Path(__file__).with_name("fitted.json")


class Costs:
    """`values` has the fields of each record, under the name of its class."""

    def __init__(self, values: Mapping[str, Mapping[str, float]]) -> None:
        self.values = values
        self._records: dict[type, Any] = {}

    def __getitem__(self, record: type[Record]) -> Record:
        if record not in self._records:
            self._records[record] = record(**self.values[record.__name__])
        return self._records[record]


FITTED = Costs(json.loads(FILE.read_text()))


def fused_instructions(value: Expr) -> int:
    """About those of an element's arithmetic, without its masks and its cheap conversions."""
    ops = (each for each in value.find(Apply) if each.arguments[0].dtype.is_float)
    costly = [each.op for each in ops if each.op != "convert" or each.dtype.is_fp8]
    logistics = sum(each.attributes == APPROXIMATE for each in value.find(Apply))  # Each takes over an exponential.
    functions = sum(op.startswith(("math.", "convert")) and op != "math.fma" for op in costly)
    return len(costly) + (functions - min(logistics, costly.count("math.exp"))) * (_FUNCTION_INSTRUCTIONS - 1)


def element_instructions(values: Sequence[Expr]) -> int:
    """With the conversions, for several values that may share their arithmetic."""
    whole = Apply("", values[0].dtype, tuple(values))
    return (
        fused_instructions(whole) - values[0].dtype.is_float + sum(each.op == "convert" for each in whole.find(Apply))
    )

"""The tensors of a function that are in memory."""

from typing import Any

from iree.compiler import ir

from ckiree.limits import MOST_BUFFERS
from ckiree.lowering.reading.operations import (
    RESHAPES,
    Unsupported,
    inputs_of,
    is_pure,
    is_scalar_op,
    is_structured,
    producer,
    reduces,
    window_of,
)

CHOOSING = ("tensor.concat", "tensor.insert_slice")
_BODY_OPS = ("linalg.index", "linalg.yield", "tensor.extract", "tensor.dim")


class Buffers:
    """They go by name, and their run-time sizes are named "buffer.axis"."""

    def __init__(self, function: Any, most: int = MOST_BUFFERS) -> None:
        self.most = most  # Of one kernel.
        self.body = function.regions[0].blocks[0]
        self.names: dict[ir.Value, str] = {value: f"in{number}" for number, value in enumerate(self.body.arguments)}
        self.written: set[ir.Value] = set()  # By the matches so far.
        self.orders: dict[ir.Value, list[int]] = {}  # The axes, outermost first, of those that are not row-major.
        self.row_major: set[ir.Value] = set()  # What has no choice of order.
        self.constant: set[ir.Value] = set()  # What elementwise ops make of constants alone.

    def name(self, tensor: ir.Value) -> str:
        if tensor not in self.names and (producer(tensor) is None or producer(tensor).block != self.body):
            raise Unsupported("a tensor that is computed inside the loop over the groups")
        return self.names.setdefault(tensor, f"in{len(self.names)}")

    def tensors(self) -> dict[str, ir.Value]:
        return {name: tensor for tensor, name in self.names.items()}

    def base(self, tensor: ir.Value) -> ir.Value:
        """The tensor whose memory a reshaped one shares."""
        while tensor not in self.written and (op := producer(tensor)) and op.name in RESHAPES:
            tensor = op.operands[0]
        return tensor

    def survey(self) -> None:
        """Finds the constant tensors, and those that a caller or IREE will want in row-major order."""
        for op in (each.operation for each in self.body):
            if op.name in ("arith.constant", "tensor.empty"):
                self.constant.update(op.results)
            elif is_traceable(op) or is_costly(op):
                outer = (each for each in inputs_of(op) if isinstance(each.type, ir.ShapedType) or each in op.operands)
                self.constant.update(op.results if all(each in self.constant for each in outer) else ())
            elif op.name != "tensor.dim" and not (is_structured(op) and is_pure(op)):
                for tensor in inputs_of(op):
                    self.row_major.add(tensor)
                    while (reshape := producer(tensor)) and reshape.name in RESHAPES:
                        self.row_major.add(tensor := reshape.operands[0])


def is_traceable(op: Any) -> bool:
    """Whether each element of its result takes one element of each operand."""
    if is_structured(op):
        return not reduces(op) and all(is_scalar_op(each) or each.name in _BODY_OPS for each in op.regions[0].blocks[0])
    if op.name == "arith.constant":
        return getattr(op.attributes["value"], "is_splat", False)
    is_boxed_scalar = op.name == "tensor.from_elements" and len(op.operands) == 1
    return is_boxed_scalar or op.name in (*RESHAPES, "tensor.extract_slice", "tensor.pad") or is_scalar_op(op)


def is_costly(op: Any) -> bool:
    """Whether it can be traced, but each element takes so many loads that it is better done once."""
    return op.name in CHOOSING or bool(window_of(op))

"""The entry function of a problem's module. Its attributes say how callers' arrays map to its arguments."""

from collections.abc import Sequence
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import func

from ckiree.dialects.attributes import to_attribute
from ckiree.dialects.tensors import tensor_type
from ckiree.ops.problem import ArrayType, Problem


@dataclass(frozen=True)
class Slot:
    """An argument or a result. A string in the array's shape names a run-time size."""

    name: str
    array: ArrayType

    @property
    def type(self) -> ir.Type:
        return tensor_type(self.stored(self.array.shape), self.array.element)

    def stored(self, per_axis: Sequence) -> list:
        """Entries for the caller's axes, in the order of the axes in memory."""
        return [per_axis[axis] for axis in self.array.order]

    def attribute(self) -> ir.Attribute:
        fields = {"ck.name": self.name, "ck.shape": self.array.shape, "ck.order": self.array.order}
        return to_attribute(fields | ({"ck.unsigned": 1} if self.array.dtype == "uint8" else {}))


def old_output(problem: Problem, result: Slot) -> list[Slot]:
    """The extra input that beta needs."""
    return [Slot("out", result.array)] if problem.beta else []


def begin_function(inputs: Sequence[Slot], results: Sequence[Slot]) -> tuple[ir.Block, dict[str, ir.Value]]:
    """The body of a new `@main`, and its arguments by name."""
    function = func.FuncOp("main", ([slot.type for slot in inputs], [slot.type for slot in results]))
    function.attributes["arg_attrs"] = ir.ArrayAttr.get([slot.attribute() for slot in inputs])
    function.attributes["res_attrs"] = ir.ArrayAttr.get([slot.attribute() for slot in results])
    block = function.add_entry_block()
    return block, {slot.name: argument for slot, argument in zip(inputs, block.arguments)}

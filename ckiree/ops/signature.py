"""The entry function of a problem's module. Its attributes say how callers' arrays map to its arguments."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import func

from ckiree.dialects.attributes import read, to_attribute
from ckiree.dialects.tensors import Tensor, tensor_type
from ckiree.ops.problem import ArrayType, Problem, SizeClass


@dataclass(frozen=True)
class Slot:
    """An argument or a result. A string in the array's shape names a run-time size, and None is one of its own."""

    name: str
    array: ArrayType
    size_class: SizeClass | None = None
    by_value: bool = False

    @property
    def type(self) -> ir.Type:
        return tensor_type(self.stored(self.array.shape), self.array.element)

    def stored(self, per_axis: Sequence) -> list:
        """Entries for the caller's axes, in the order of the axes in memory."""
        return [per_axis[axis] for axis in self.array.order]

    def attribute(self) -> ir.Attribute:
        shape = [f"{self.name}.{axis}" if size is None else size for axis, size in enumerate(self.array.shape)]
        fields: dict[str, Any] = {"ck.name": self.name, "ck.shape": shape, "ck.order": self.array.order}
        if known := self.size_class:
            fields |= {"ck.typical": self.stored(known.typical), "ck.multiples": self.stored(known.multiples)}
        if self.by_value:
            fields["ck.by_value"] = 1
        return to_attribute(fields | ({"ck.unsigned": 1} if self.array.dtype == "uint8" else {}))


def scalar_slots(problem: Problem) -> list[Slot]:
    return [Slot(name, array, by_value=True) for name, array in problem.scalars().items()]


def scalar_argument(name: str) -> Tensor:
    """Alpha or beta, from the function that is being built."""
    function = ir.InsertionPoint.current.block.owner.operation
    while function.name != "func.func":
        function = function.parent.operation
    names = [read(each, "ck.name") for each in function.attributes["arg_attrs"]]
    return Tensor(function.regions[0].blocks[0].arguments[names.index(name)], {})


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

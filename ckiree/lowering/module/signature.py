"""The manifest's view of a function: its arguments and results, and the names of their run-time sizes."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from iree.compiler import ir

from ckiree.dialects import attributes
from ckiree.dialects.dtypes import ALL, BY_MLIR, DType
from ckiree.dialects.tensors import DYNAMIC
from ckiree.errors import CompileError
from ckiree.lowering.reading.operations import Unsupported, subscripts
from ckiree.lowering.reading.tracer import Buffers, Tracer
from ckiree.runtime.manifest import Argument

_TYPES = {dtype.mlir: dtype.name for dtype in ALL}


def inputs_of(function: Any) -> list[Argument]:
    return _arguments(function, "arg", function.type.inputs, _equal_sizes(function))


def outputs_of(function: Any) -> list[Argument]:
    return _arguments(function, "res", function.type.results, {})


def scalars_of(function: Any) -> dict[str, DType]:
    """The arguments that are passed by value, as specs call them."""
    described = attributes.raw(function.attributes, "arg_attrs", ())
    marked = [number for number, entry in enumerate(described) if "ck.by_value" in entry]
    types = [str(function.type.inputs[number]) for number in marked]
    if not set(types) <= {"tensor<f32>", "tensor<f64>"} or marked and marked[0] != len(described) - len(marked):
        raise CompileError("ck.by_value belongs on the last arguments, which must be f32 or f64 without axes")
    return {f"in{number}": BY_MLIR[str(function.type.inputs[number].element_type)] for number in marked}


def size_name(name: str, inputs: Sequence[Argument]) -> str:
    """The manifest's name for the size that a spec calls "in<number>.<axis>"."""
    number, axis = name.removeprefix("in").split(".")
    argument = inputs[int(number)]
    return str(argument.shape[argument.order[int(axis)]])


def _equal_sizes(function: Any) -> dict[str, str]:
    """Sizes of arguments that one linalg loop runs over share a name, so that a caller's mismatch is refused."""
    tracer = Tracer(Buffers(function))
    same: dict[str, str] = {}
    arguments = list(tracer.buffers.tensors())
    for op in function.entry_block:
        first: dict[str, str] = {}
        with suppress(Unsupported):
            for operand, indices in zip(op.operands, subscripts(op.operation) or []):
                for index, size in zip(indices, tracer.shape(operand) if indices else []):
                    if index.name and size.name.partition(".")[0] in arguments:
                        pair = {size.name, first.setdefault(index.name, size.name)}
                        joined = {same.setdefault(name, name) for name in pair}
                        same = {name: min(joined) if old in joined else old for name, old in same.items()}
    return {name: "arg" + first.removeprefix("in") for name, first in same.items()}


def _arguments(function: Any, side: str, types: Sequence[ir.Type], names: Mapping[str, str]) -> list[Argument]:
    key, arguments, scalars = f"{side}_attrs", [], scalars_of(function)
    described = function.attributes[key] if key in function.attributes else [{}] * len(types)
    for number, (type_, entry) in enumerate(zip(types, described)):
        if not isinstance(type_, ir.RankedTensorType) or str(type_.element_type) not in _TYPES:
            raise CompileError(
                f"@{function.name.value} has a {type_}; it may take and return only scalars and ranked tensors "
                f"of {', '.join(_TYPES)}"
            )
        run_time = [
            names.get(f"in{number}.{axis}", f"arg{number}.{axis}") if side == "arg" else "?"
            for axis in range(type_.rank)
        ]
        unnamed = [name if size == DYNAMIC else size for name, size in zip(run_time, type_.shape)]
        element = _TYPES[str(type_.element_type)]
        argument = Argument(
            name=attributes.read(entry, "ck.name", f"{side}{number}"),
            dtype="uint8" if element == "int8" and "ck.unsigned" in entry else element,
            shape=attributes.read(entry, "ck.shape", unnamed),
            order=attributes.read(entry, "ck.order", list(range(type_.rank))),
            by_value=side == "arg" and f"in{number}" in scalars,
        )
        if not _describes(argument, type_.shape):
            raise CompileError(f"the ck.name, ck.shape and ck.order of {argument.name} do not describe a {type_}")
        arguments.append(argument)
    return arguments


def _describes(argument: Argument, shape: Sequence[int]) -> bool:
    lists = all(isinstance(each, list) and len(each) == len(shape) for each in (argument.shape, argument.order))
    if not (isinstance(argument.name, str) and lists and all(axis in argument.order for axis in range(len(shape)))):
        return False
    stored = (argument.shape[axis] for axis in argument.order)
    return all(isinstance(size, str) if fixed == DYNAMIC else size == fixed for size, fixed in zip(stored, shape))

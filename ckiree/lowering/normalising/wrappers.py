"""Takes off what IREE's input passes put around a function: its own op for one, buffer views and fences."""

from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import func, tensor

from ckiree.dialects.tensors import index
from ckiree.errors import CompileError
from ckiree.lowering.normalising.building import replace_op
from ckiree.lowering.reading.operations import producer, walk

_ASYNC = "$async"
_KEPT = ("sym_visibility", "arg_attrs", "res_attrs", "iree.reflection", "ck.table_multiples")
_VIEW, _FENCE = "!hal.buffer_view", "!hal.fence"


def unwrap(module: ir.Module) -> None:
    """Leaves only `func.func`s of tensors. A function with fences takes the place of the one that waits for it."""
    functions = {each.attributes["sym_name"].value: each for each in module.body if "function_type" in each.attributes}
    for name in [name for name in functions if name + _ASYNC in functions]:
        functions.pop(name).operation.erase()
    for name, function in functions.items():
        if function.operation.name == "util.func":
            function = _as_func(function, name.removesuffix(_ASYNC))
        if len(function.body.blocks) == 1 and _has_hal_types(function.type):
            _take_tensors(function)
    for op in [op for op in walk(module.operation) if op.name == "util.call"]:
        with ir.InsertionPoint(op), op.location:
            replace_op(
                op, func.CallOp([each.type for each in op.results], op.attributes["callee"], op.operands).results
            )


def _has_hal_types(signature: Any) -> bool:
    return any(str(each) in (_VIEW, _FENCE) for each in (*signature.inputs, *signature.results))


def _as_func(old: Any, name: str) -> Any:
    with ir.InsertionPoint(old), old.location:
        new = func.FuncOp(name, old.attributes["function_type"].value)
    for key in (key for key in _KEPT if key in old.attributes):
        new.attributes[key] = old.attributes[key]
    for block in list(old.regions[0].blocks):
        block.append_to(new.body)
    for end in [op for op in walk(new) if op.name == "util.return"]:
        with ir.InsertionPoint(end), end.location:
            func.ReturnOp(list(end.operands))
        end.erase()
    old.operation.erase()
    return new


def _take_tensors(function: Any) -> None:
    block, name = function.entry_block, function.name.value
    for op in [each.operation for each in block]:
        if op.name == "hal.tensor.alias":
            raise CompileError(f"@{name} changes an argument in place, which an artifact cannot; return the new values")
        if op.name == "hal.tensor.barrier":
            replace_op(op, list(op.operands)[: len(op.results)])
        elif op.name == "hal.tensor.export":
            replace_op(op, [op.operands[0]])
        elif op.name == "hal.tensor.import" and producer(op.operands[0]) is None:
            op.operands[0].set_type(op.result.type)
            replace_op(op, [op.operands[0]])
    for op in [each.operation for each in block if each.operation.name == "hal.buffer_view.dim"]:
        if str(op.operands[0].type) != _VIEW:
            with ir.InsertionPoint(op):
                replace_op(op, [tensor.dim(op.operands[0], index(op.attributes["index"].value))])
    fences = [number for number, each in enumerate(block.arguments) if str(each.type) == _FENCE]
    for number in reversed(fences):
        for user in [use.owner.operation for use in block.arguments[number].uses]:
            if user.name != "hal.fence.signal":
                raise CompileError(
                    f"@{name} gives a fence to {user.name}; only those of IREE's importers are taken off"
                )
            user.erase()
        block.erase_argument(number)
    if "arg_attrs" in function.attributes:
        kept = [each for number, each in enumerate(function.attributes["arg_attrs"]) if number not in fences]
        function.attributes["arg_attrs"] = ir.ArrayAttr.get(kept)
    types = [[each.type for each in values] for values in (block.arguments, list(block)[-1].operands)]
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(*types))

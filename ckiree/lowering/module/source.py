"""Checks a module's `ck.tile` attributes, and gives its public functions the form that a caller expects."""

from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg, tensor

from ckiree.dialects import attributes
from ckiree.dialects.dtypes import BY_MLIR, I64
from ckiree.dialects.tensors import DYNAMIC, index, tensor_type
from ckiree.dialects.tile import ReduceTile, Tile
from ckiree.errors import CompileError, TileError
from ckiree.lowering.normalising import functions_of, normalised
from ckiree.lowering.reading.operations import (
    RESHAPES,
    destination_number,
    is_pure,
    is_structured,
    may_be_root,
    producer,
    walk,
    window_of,
)


def prepared(text: str, tile: Tile | ReduceTile | None) -> tuple[ir.Module, list[Any]]:
    """The module and the functions that a caller can call, from the default one."""
    module = normalised(text)
    entries = _entries(functions_of(module))
    for op in list(walk(module.operation)):
        if "ck.tile" in op.attributes and (op.name == "scf.for" or not may_be_root(op)):
            raise TileError(f"this {op.name} has a ck.tile, which belongs on a contraction or a reduction")
        if tile is not None and may_be_root(op) and not window_of(op):
            op.attributes["ck.given_tile"] = attributes.to_attribute({type(tile).__name__: tile.given()})
        if op.name == "tensor.dim":
            _measure_the_destination(op)
    for entry in entries:
        _box_scalars(entry)
        _copy_repeated_results(entry)
    for op in [op for op in walk(module.operation) if op.name == "tensor.insert_slice"]:
        _concatenate(op)
    for function in functions_of(module):
        drop_unused(function)
    return module, entries


def _entries(functions: list[Any]) -> list[Any]:
    """@main or else the first public one, and the other public ones that exchange only arrays."""
    public = [each for each in functions if attributes.read(each.attributes, "sym_visibility", "public") == "public"]
    if not public:
        raise CompileError("the module needs a public function, such as a func.func @main")
    first, *others = sorted(public, key=lambda each: each.name.value != "main")
    return [first, *(each for each in others if all(map(_is_exchanged, [*each.type.inputs, *each.type.results])))]


def _is_exchanged(type_: ir.Type) -> bool:
    if isinstance(type_, ir.RankedTensorType):
        return str(type_.element_type) in BY_MLIR.keys() - {"index"}
    return str(type_) in BY_MLIR


def drop_unused(function: Any) -> None:
    for op in reversed([each.operation for each in function.entry_block]):
        if op.results and not any(True for result in op.results for _ in result.uses) and is_pure(op):
            op.erase()


def _copy_repeated_results(function: Any) -> None:
    """Each result has memory of its own, so an argument, or a tensor that is returned twice, is copied."""
    end, taken = list(function.entry_block)[-1].operation, set(function.arguments)
    for number, value in enumerate(end.operands if end.name == "func.return" else ()):
        base = value
        while (op := producer(base)) and op.name in RESHAPES:
            base = op.operands[0]
        if isinstance(value.type, ir.RankedTensorType) and (base in taken or op and op.name == "arith.constant"):
            with ir.InsertionPoint(end):
                sizes = [
                    tensor.dim(value, index(axis)) if n == DYNAMIC else n for axis, n in enumerate(value.type.shape)
                ]
                end.operands[number] = linalg.copy(value, outs=[tensor.empty(sizes, value.type.element_type)])
        taken.add(base)


def _concatenate(last: Any) -> None:
    """Static slices that are inserted side by side until they fill a tensor become one `tensor.concat`."""
    whole, op = list(last.result.type.shape), last
    parts: dict[tuple[int, ...], ir.Value] = {}
    while (
        op
        and op.name == "tensor.insert_slice"
        and len(op.operands) == 2
        and set(op.attributes["static_strides"]) == {1}
    ):
        parts.setdefault(tuple(op.attributes["static_offsets"]), op.operands[0])
        op = producer(op.operands[1])
    for axis in range(len(whole) if len(parts) > 1 and DYNAMIC not in whole else 0):
        end = 0
        for offsets, part in sorted(parts.items(), key=lambda each: each[0]):
            shape = list(part.type.shape)
            if (
                offsets[axis] != end
                or len(shape) != len(whole)
                or shape[:axis] + shape[axis + 1 :] != whole[:axis] + whole[axis + 1 :]
            ):
                break
            end += shape[axis]
        else:
            if end == whole[axis]:
                with ir.InsertionPoint(last), last.location:
                    last.result.replace_all_uses_with(
                        tensor.concat(last.result.type, axis, [parts[at] for at in sorted(parts)])
                    )
                return


def _measure_the_destination(dim: Any) -> None:
    """A result that is needed for its size could not be fused away, and its destination has the same size."""
    while (op := producer(dim.operands[0])) and (is_structured(op) or _updated_in_place(op, dim.operands[0])):
        dim.operands[0] = op.operands[destination_number(dim.operands[0])]


def _updated_in_place(loop: Any, result: ir.Value) -> bool:
    if loop.name != "scf.for":
        return False
    body = loop.regions[0].blocks[0]
    update = producer(list(body)[-1].operands[result.result_number])
    carried = body.arguments[1 + result.result_number]
    return update is not None and update.name == "tensor.insert_slice" and update.operands[1] == carried


def _box_scalars(function: Any) -> None:
    """Scalar arguments and results become tensors without axes, since kernels and callers exchange only buffers."""
    block = function.entry_block
    for argument in block.arguments:
        if dtype := BY_MLIR.get(str(scalar_type := argument.type)):
            uses = [(use.owner, use.operand_number) for use in argument.uses]
            argument.set_type(tensor_type([], dtype))
            with ir.InsertionPoint.at_block_begin(block):
                value = tensor.extract(argument, [])
                value = value if value.type == scalar_type else arith.index_cast(scalar_type, value)
            for user, number in uses:
                user.operands[number] = value
    ends = [op for op in walk(function) if op.name == "func.return"]
    for end in ends:
        for number, value in enumerate(end.operands):
            if dtype := BY_MLIR.get(str(value.type)):
                with ir.InsertionPoint(end):
                    if isinstance(value.type, ir.IndexType):
                        value = arith.index_cast(ir.Type.parse(I64.mlir), value)
                    end.operands[number] = tensor.from_elements(tensor_type([], dtype), [value])
    results = [value.type for value in ends[0].operands] if ends else function.type.results
    signature = ir.FunctionType.get([argument.type for argument in block.arguments], results)
    function.attributes["function_type"] = ir.TypeAttr.get(signature)

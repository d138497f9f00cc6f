"""Parses a user's module, checks its `ck.tile` attributes, and puts it in the form that the readers expect."""

import re
from collections.abc import Iterator
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, tensor

from ckiree.dialects import attributes
from ckiree.dialects.dtypes import BY_MLIR, I64
from ckiree.dialects.tensors import tensor_type
from ckiree.dialects.tile import ReduceTile, Tile
from ckiree.errors import CompileError, TileError
from ckiree.lowering.reading import may_be_root
from ckiree.lowering.reading.operations import destination_number, is_structured, producer


def parse(source: str) -> ir.Module:
    try:
        return ir.Module.parse(source)
    except ir.MLIRError as error:
        raise invalid("the module is not valid MLIR", error) from None


def invalid(summary: str, error: ir.MLIRError) -> CompileError:
    """The first of MLIR's diagnostics, in one line."""
    first = error.error_diagnostics[0]
    line = re.search(r":(\d+):\d+", str(first.location))
    return CompileError(f"{summary}{f' at line {line[1]}' if line else ''}: {' '.join(first.message.split())[:300]}")


def walk(op: Any) -> Iterator[Any]:
    yield op.operation
    for region in op.regions:
        for block in region:
            for inner in block:
                yield from walk(inner)


def entry_function(functions: list[Any]) -> Any:
    public = {
        each.name.value: each for each in functions if attributes.read(each.attributes, "sym_visibility") != "private"
    }
    if "main" not in public and len(public) != 1:
        raise CompileError(f"the module needs a func.func @main, or just one public function; it has {len(public)}")
    return public.get("main") or next(iter(public.values()))


def prepare(module: ir.Module, entry: Any, tile: Tile | ReduceTile | None) -> None:
    for op in list(walk(module.operation)):
        if "ck.tile" in op.attributes and (op.name == "scf.for" or not may_be_root(op)):
            raise TileError(f"this {op.name} has a ck.tile, which belongs on a contraction or a reduction")
        if tile is not None and may_be_root(op):
            op.attributes["ck.given_tile"] = attributes.to_attribute({type(tile).__name__: tile.given()})
        if op.name == "tensor.dim":
            _measure_the_destination(op)
    _box_scalars(entry)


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

"""Lets a function take numbers of 4 bits, which no array library has, as the bytes that hold them."""

from typing import Any

from iree.compiler import ir

from ckiree.dialects import attributes, tensors
from ckiree.dialects.dtypes import BY_MLIR, I8
from ckiree.errors import CompileError


def take_bytes(function: Any) -> None:
    """Such an argument becomes uint8, with a last axis half as long."""
    block = function.entry_block
    for number, argument in enumerate(block.arguments):
        dtype = isinstance(argument.type, ir.RankedTensorType) and BY_MLIR.get(str(argument.type.element_type))
        if not dtype or not dtype.is_packed:
            continue
        shape, uses = argument.type.shape, [(use.owner, use.operand_number) for use in argument.uses]
        if not shape or shape[-1] < 0 or shape[-1] % 2:
            raise CompileError(f"@{function.name.value} takes a {argument.type}; its last size must be static and even")
        argument.set_type(ir.RankedTensorType.get([*shape[:-1], shape[-1] // 2], ir.Type.parse(I8.mlir)))
        with ir.InsertionPoint.at_block_begin(block), function.location:
            numbers = tensors.unpacked(tensors.named(argument, list(map(str, range(len(shape))))), dtype)
        for user, position in uses:
            user.operands[position] = numbers.ir
        described = list(attributes.raw(function.attributes, "arg_attrs", None) or [{}] * len(block.arguments))
        entries = [{each.name: each.attr for each in entry} for entry in described]
        entries[number]["ck.unsigned"] = attributes.to_attribute(1)
        function.attributes["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(each) for each in entries])
        types = [each.type for each in block.arguments]
        function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(types, function.type.results))

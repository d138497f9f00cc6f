"""Finishes a function in the torch dialect: its weights, which were imported as arguments, and its names."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from iree.compiler import ir

from ckiree.dialects.attributes import to_attribute
from ckiree.lowering.model import Model, as_bytes, weight_name

Shape = Sequence[int | str]  # Equal names are equal sizes.


def bound(
    module: ir.Module, function: Any, weights: Mapping[int, np.ndarray], inputs: Mapping[str, Shape], outputs: list[str]
) -> Model:
    """`weights` go by the arguments' numbers, and `inputs` describes the other arguments."""
    block, kept = function.regions[0].blocks[0], dict[str, np.ndarray]()
    with ir.InsertionPoint.at_block_begin(block):
        for number, array in sorted(weights.items(), reverse=True):
            argument, name = block.arguments[number], weight_name(len(kept))
            kept[name] = as_bytes(array)
            value = ir.Attribute.parse(f"dense_resource<{name}> : {builtin_type(argument.type)}")
            literal = ir.Operation.create("torch.vtensor.literal", [argument.type], attributes={"value": value})
            argument.replace_all_uses_with(literal.result)
            block.erase_argument(number)
    results = function.attributes["function_type"].value.results
    signature = ir.FunctionType.get([argument.type for argument in block.arguments], results)
    function.attributes["function_type"] = ir.TypeAttr.get(signature)
    function.attributes["sym_name"] = to_attribute("main")
    # An input of that name would hold the old values of the first output.
    described = [{"ck.name": "out_" if name == "out" else name, "ck.shape": shape} for name, shape in inputs.items()]
    function.attributes["arg_attrs"] = to_attribute(described)
    function.attributes["res_attrs"] = to_attribute([{"ck.name": name} for name in outputs])
    return Model.of(module.operation.get_asm(enable_debug_info=True), known=kept)


def builtin_type(vtensor: ir.Type) -> str:
    """The type of a literal's elements."""
    sizes, _, element = str(vtensor).partition("<[")[2].removesuffix(">").partition("],")
    return f"tensor<{'x'.join([*filter(None, sizes.split(',')), element])}>"

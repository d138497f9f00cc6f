"""Gives each weight the form of a plain constant, and puts the small ones in the module."""

import math
from typing import Any

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith

from ckiree.errors import ArgumentError, CompileError
from ckiree.lowering.model import LEAST_WEIGHT_BYTES, missing_parameter
from ckiree.lowering.reading.operations import walk
from ckiree.lowering.reading.weights import bytes_of, is_resource

_HOLDERS = ("value", "initial_value", "torch.onnx.value")


def settle_weights(module: ir.Module, text: str) -> None:
    if "dense_resource" not in text and ".parameter.named" not in text:
        return
    for op in list(walk(module.operation)):
        for name in (name for name in _HOLDERS if name in op.attributes):
            if is_resource(attribute := op.attributes[name]):
                _settle(op, name, attribute)
            elif type(attribute) is ir.Attribute and (key := missing_parameter(str(attribute))):
                raise ArgumentError(
                    f"the module needs the parameter {key!r}; give its archive as weights=, or with --weights FILE.irpa"
                )


def _settle(op: Any, name: str, attribute: Any) -> None:
    type_ = attribute.type
    if (data := bytes_of(attribute)) is None:
        raise CompileError(f"the module's constant of {type_} has no data; print the module without eliding any")
    bits = getattr(type_.element_type, "width", 0)
    if (bits == 1 or bits % 8 == 0) and bits and len(data) != (size := math.prod(type_.shape) * max(bits // 8, 1)):
        raise CompileError(f"a weight of {type_} needs {size} bytes, and its data has {len(data)}")
    if bits == 1:
        op.attributes[name] = ir.DenseElementsAttr.get(np.ascontiguousarray(data != 0), shape=type_.shape)
    elif len(data) < LEAST_WEIGHT_BYTES and bits % 8 == 0:
        elements = f'"0x{data.tobytes().hex()}"' if len(data) else ""
        op.attributes[name] = ir.Attribute.parse(f"dense<{elements}> : {type_}")
    elif name == "torch.onnx.value":  # Its conversion would want the data.
        with ir.InsertionPoint(op), op.location:
            literal = ir.Operation.create("torch.vtensor.literal", [op.result.type], attributes={"value": attribute})
        op.result.replace_all_uses_with(literal.result)
        op.erase()


def inline_globals(module: ir.Module) -> None:
    """A global that keeps its first value is a constant."""
    ops = list(walk(module.operation))
    changed = {op.attributes["global"].value for op in ops if op.name in ("util.global.store", "util.global.address")}
    values = {
        op.attributes["sym_name"].value: op.attributes["initial_value"]
        for op in ops
        if op.name == "util.global" and "initial_value" in op.attributes
    }
    for op in ops:
        if op.name == "util.global.load" and op.attributes["global"].value not in changed:
            _replace(op, values.get(op.attributes["global"].value))
        elif op.name == "flow.tensor.constant":
            _replace(op, op.attributes["value"])


def _replace(op: Any, value: Any) -> None:
    is_plain = is_resource(value) or isinstance(value, ir.DenseElementsAttr | ir.FloatAttr | ir.IntegerAttr)
    if is_plain and value.type == op.result.type:
        with ir.InsertionPoint(op), op.location:
            op.result.replace_all_uses_with(arith.constant(op.result.type, value))
        op.erase()

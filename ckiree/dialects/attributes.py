"""Python data as MLIR attributes. IREE's wheel cannot register a dialect, so `ck.*` attributes are built-in ones."""

from typing import Any

from iree.compiler import ir

from ckiree.errors import ArgumentError


def to_attribute(data: Any) -> ir.Attribute:
    if isinstance(data, dict):
        return ir.DictAttr.get({name: to_attribute(value) for name, value in data.items()})
    if isinstance(data, list | tuple):
        return ir.ArrayAttr.get([to_attribute(item) for item in data])
    if isinstance(data, str):
        return ir.StringAttr.get(data)
    return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), data)


def from_attribute(attribute: ir.Attribute) -> Any:
    if isinstance(attribute, ir.DictAttr):
        return {entry.name: from_attribute(entry.attr) for entry in attribute}
    if isinstance(attribute, ir.ArrayAttr):
        return [from_attribute(item) for item in attribute]
    if isinstance(attribute, ir.DenseI64ArrayAttr | ir.DenseI32ArrayAttr):
        return list(attribute)
    if isinstance(attribute, ir.StringAttr):
        return attribute.value_bytes.decode(errors="replace")
    if isinstance(attribute, ir.IntegerAttr | ir.BoolAttr):
        return attribute.value
    raise ArgumentError(f"the attribute {attribute} must be made of integers, strings, arrays and dictionaries")


def read(attributes: Any, name: str, default: Any = None) -> Any:
    """The data of one of an op's or a dictionary's attributes."""
    return from_attribute(attributes[name]) if name in attributes else default


def raw(attributes: Any, name: str, default: Any) -> Any:
    """One of an op's attributes as it is."""
    return attributes[name] if name in attributes else default  # noqa: SIM401


def new_context() -> ir.Context:
    context = ir.Context()
    context.enable_multithreading(False)  # With threads, verifying invalid IR can hang Python.
    return context

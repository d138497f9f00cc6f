"""The elements of a module's constants, whether they stand in the module or beside it."""

import contextlib
import math
import re
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import ml_dtypes  # noqa: F401  It gives NumPy the names of bf16 and fp8.
import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith

from ckiree.dialects.dtypes import BOOL, DType
from ckiree.dialects.tensors import tensor_type
from ckiree.lowering.model import Weights, as_bytes, weight_in, weight_name
from ckiree.lowering.reading.operations import dtype_of, is_storable, producer

# Like MLIR's context, it is entered once, since MLIR hands out no resource's data.
_WEIGHTS: ContextVar[dict[str, np.ndarray]] = ContextVar("weights")


@contextlib.contextmanager
def holding(weights: Weights) -> Iterator[dict[str, np.ndarray]]:
    """Gives the weights, to which new ones are added."""
    token = _WEIGHTS.set(dict(weights))
    try:
        yield _WEIGHTS.get()
    finally:
        _WEIGHTS.reset(token)


def is_resource(attribute: ir.Attribute | None) -> bool:
    return type(attribute) is ir.Attribute and str(attribute).startswith("dense_resource<")


def is_data(op: Any) -> bool:
    """Whether it is a constant that has to be read from memory."""
    value = op.attributes["value"] if op is not None and op.name == "arith.constant" else None
    is_dense = isinstance(value, ir.DenseElementsAttr) and not value.is_splat
    return (is_dense or is_resource(value)) and is_storable(op.result)


def bytes_of(attribute: ir.Attribute) -> np.ndarray | None:
    """A weight's."""
    return _WEIGHTS.get().get(weight_in(str(attribute)) or "")


def elements_of(constant: ir.Value) -> np.ndarray:
    """In row-major order."""
    attribute, dtype = producer(constant).attributes["value"], dtype_of(constant)
    if is_resource(attribute):
        return _WEIGHTS.get()[weight_in(str(attribute)) or ""].view(dtype.name)
    if dtype.storage == dtype.mlir and dtype != BOOL:
        return np.array(attribute).reshape(-1)
    # MLIR hands out no buffer for bf16 or fp8, but prints any long constant in hexadecimal.
    if digits := dtype != BOOL and re.match(r'dense<"0x(\w+)"', str(attribute)):
        return np.frombuffer(bytes.fromhex(digits[1]), dtype.name)
    if dtype == BOOL:
        return np.fromiter(attribute, bool, math.prod(constant.type.shape))
    elements = re.findall(r"[^\s,\[\]]+", str(attribute).removeprefix("dense<").partition(">")[0])
    return np.array([ir.Attribute.parse(f"{each} : {dtype.mlir}").value for each in elements]).astype(dtype.name)


def new_weight(elements: np.ndarray, dtype: DType) -> ir.Value:
    """A constant with one axis, at the current insertion point."""
    weights, type_ = _WEIGHTS.get(), tensor_type([elements.size], dtype)
    weights[name := weight_name(len(weights))] = as_bytes(elements)
    return arith.constant(type_, ir.Attribute.parse(f"dense_resource<{name}> : {type_}"))


def share_memory(constant: ir.Value, data: bytes) -> None:
    """Frees a weight's memory, since `data` starts with the same bytes."""
    attribute = producer(constant).attributes["value"]
    if is_resource(attribute) and (name := weight_in(str(attribute))):
        _WEIGHTS.get()[name] = np.frombuffer(data, np.uint8, len(_WEIGHTS.get()[name]))

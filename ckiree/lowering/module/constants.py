"""The bytes of a constant, tagged so that a launcher can find them in the compiled file."""

import hashlib
import re

import numpy as np
from iree.compiler import ir

from ckiree.dialects.dtypes import BOOL, DType
from ckiree.lowering.reading.operations import dtype_of, producer
from ckiree.runtime.manifest import TAG_BYTES


def tagged_bytes(constant: ir.Value) -> bytes:
    """Its elements as a kernel reads them, and then a digest of those."""
    attribute, dtype = producer(constant).attributes["value"], dtype_of(constant)
    # MLIR hands out no buffer for bf16 or fp8, but prints any long constant in hexadecimal.
    digits = dtype != BOOL and re.match(r'dense<"0x(\w+)"', str(attribute))
    data = bytes.fromhex(digits[1]) if digits else _short(attribute, dtype)
    return data + hashlib.sha256(data).digest()[:TAG_BYTES]


def _short(attribute: ir.DenseElementsAttr, dtype: DType) -> bytes:
    if dtype.storage == dtype.mlir and dtype != BOOL:
        return np.array(attribute).tobytes()
    elements = re.findall(r"[^\s,\[\]]+", str(attribute).removeprefix("dense<").partition(">")[0])
    numbers = [ir.Attribute.parse(each if dtype == BOOL else f"{each} : {dtype.mlir}").value for each in elements]
    return np.array(numbers).astype(dtype.name).tobytes()

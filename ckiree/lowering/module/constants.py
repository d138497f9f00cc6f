"""The bytes of a constant, tagged so that a launcher can find them, and their way into the compiled file."""

import hashlib
import subprocess
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from iree.compiler import ir
from iree.compiler.tools.binaries import find_tool

from ckiree.dialects.dtypes import I8
from ckiree.dialects.simd import LINE_BYTES
from ckiree.errors import CompileError, first_line
from ckiree.lowering.model import LEAST_WEIGHT_BYTES, Weights, as_bytes, resources, weight_in
from ckiree.lowering.reading.operations import walk
from ckiree.lowering.reading.weights import elements_of, is_resource, new_weight, share_memory
from ckiree.runtime.manifest import TAG_BYTES


def tagged_bytes(constant: ir.Value) -> bytes:
    """Its elements as a kernel reads them, and a digest of those. Zeros between keep the next constant aligned."""
    elements = as_bytes(elements_of(constant)).data
    padding = bytes(-(len(elements) + TAG_BYTES) % LINE_BYTES)
    data = b"".join([elements, padding, hashlib.sha256(elements).digest()[:TAG_BYTES]])
    share_memory(constant, data)
    return data


def stand_ins(constants: Mapping[str, bytes]) -> dict[str, bytes]:
    """A large one's tag stands for it while the host's code is built, so that MLIR holds no copy."""
    return {name: data[-TAG_BYTES:] if len(data) >= LEAST_WEIGHT_BYTES else data for name, data in constants.items()}


def replace_stand_ins(functions: Iterable[Any], constants: Mapping[str, bytes]) -> None:
    by_tag, made = {data[-TAG_BYTES:]: data for data in constants.values()}, dict[bytes, Any]()
    for op in [each.operation for function in functions for each in function.entry_block]:
        if op.name == "arith.constant" and str(op.result.type) == f"tensor<{TAG_BYTES}xi8>":
            tag = np.array(op.attributes["value"]).tobytes()
            with ir.InsertionPoint(op):
                made[tag] = made[tag].clone() if tag in made else new_weight(np.frombuffer(by_tag[tag], "b"), I8).owner
            op.result.replace_all_uses_with(made[tag].result)
            op.erase()


def weights_for_iree(module: ir.Module) -> set[str]:
    """Those that IREE's own ops use, and so its compiler may read."""
    found = set()
    for op in (op for each in module.body if not each.operation.name.startswith("hal.") for op in walk(each)):
        for value in (op.attributes[key] for key in ("value", "initial_value") if key in op.attributes):
            if is_resource(value) and (
                not op.results or any(use.owner.name != "flow.dispatch" for use in op.result.uses)
            ):
                found.add(weight_in(str(value)) or "")
    return found


def serialised(vm_module: bytes, weights: Weights) -> bytes:
    """The vmfb of a module that is compiled but for its weights. Only this last step needs them all."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            text, vmfb = Path(folder, "module.mlir"), Path(folder, "module.vmfb")
            with text.open("wb") as file:
                file.write(vm_module)
                file.writelines(resources(vm_module.decode(errors="replace"), weights))
            command = [find_tool("iree-compile"), text, "--compile-mode=vm", "--mlir-print-op-on-diagnostic=false"]
            subprocess.run([*command, "-o", vmfb], capture_output=True, text=True, errors="replace", check=True)
            return vmfb.read_bytes()
    except subprocess.CalledProcessError as error:
        raise CompileError(f"IREE cannot write the weights: {first_line(RuntimeError(error.stderr))}") from error
    except OSError as error:
        raise CompileError(f"cannot write the weights to {tempfile.gettempdir()}: {error.strerror}") from error

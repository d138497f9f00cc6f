"""From a framework's dialect to linalg, by IREE's input passes. They run in another process, since some can crash."""

import re
import subprocess
from collections.abc import Iterator
from typing import Any

from iree.compiler import ir
from iree.compiler.tools.binaries import find_tool

from ckiree.dialects import attributes
from ckiree.dialects.tensors import DYNAMIC
from ckiree.errors import CompileError
from ckiree.lowering.normalising.parsing import parse

_FOREIGN = re.compile(r'!torch\.|[\s"](?:stablehlo|vhlo|tosa)\.[a-z]')
_FLAGS = (
    "--compile-to=input",
    "--iree-input-demote-f64-to-f32=false",
    "--iree-torch-emit-async-entry-points=false",
    "--mlir-print-debuginfo",
    "--mlir-print-ir-after-failure",
    "--mlir-print-local-scope",
)
_LEAST_SECONDS, _CHARACTERS_PER_SECOND = 120, 2000  # Some of the passes loop forever on some ops.
_OPERAND = re.compile(r"operation 'torch(\.constant|\.prim|\.vtensor|_c)\.")
_LEFT_OVER = re.compile(r"""[ "]torch\.(aten|prims|torchvision|operator(?! "onnx\.Constant"))\b.*""")
_SIDES = {"arg_attrs": "inputs", "res_attrs": "results"}


def is_foreign(text: str) -> bool:
    return bool(_FOREIGN.search(re.sub(r"//.*", "", text)))


def converted(module: ir.Module) -> ir.Module:
    """The passes drop what is said of arguments and results, so that is carried across."""
    described = {(function.attributes["sym_name"].value, key): each for function, key, each in _described(module)}
    text = module.operation.get_asm(enable_debug_info=True)
    command, seconds = [find_tool("iree-compile"), "-", *_FLAGS], _LEAST_SECONDS + len(text) // _CHARACTERS_PER_SECOND
    try:
        done = subprocess.run(command, input=text.encode(), capture_output=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        raise CompileError(f"IREE cannot import the model: its passes have not ended after {seconds} s") from None
    if done.returncode:
        log = done.stderr.decode(errors="replace")
        raise CompileError(f"IREE cannot import {_cause(log, done.returncode)}") from RuntimeError(log)
    module = parse(done.stdout)
    for function, key, _ in _described(module):
        types = getattr(function.attributes["function_type"].value, _SIDES[key])
        if len(entries := described.get((function.attributes["sym_name"].value, key), [])) == len(types):
            function.attributes[key] = attributes.to_attribute(list(map(_fitted, entries, types)))
    return module


def _described(module: ir.Module) -> Iterator[tuple[Any, str, list[dict[str, Any]]]]:
    for function in (each for each in module.body if "function_type" in each.attributes):
        for key, side in _SIDES.items():
            types = getattr(function.attributes["function_type"].value, side)
            given = function.attributes[key] if key in function.attributes else [{}] * len(types)
            entries = [
                {name: attributes.read(entry, name) for name in ("ck.name", "ck.shape") if name in entry}
                | ({"ck.unsigned": 1} if re.search(r"[,x<]ui8>$", str(type_)) else {})
                for entry, type_ in zip(given, types)
            ]
            yield function, key, entries


def _fitted(entry: dict[str, Any], type_: ir.Type) -> dict[str, Any]:
    """The passes may have learnt a size."""
    if "ck.shape" in entry and isinstance(type_, ir.RankedTensorType) and len(entry["ck.shape"]) == type_.rank:
        return entry | {
            "ck.shape": [old if new == DYNAMIC else new for old, new in zip(entry["ck.shape"], type_.shape)]
        }
    return entry


def _cause(log: str, status: int) -> str:
    """The op that the first error is about, where it is, and what is wrong."""
    errors, _, dump = log.partition("// -----// IR Dump")
    found = re.search(r"^(.*?)error: (.*(?:\n.*){0,12})", errors, re.MULTILINE)
    if not found:
        return f"the model: its compiler ended with status {status}"
    reason = re.split(r': (?:%\S+ =|"\w+\.)', re.sub(r"^loc\(.*?\): ", "", found[2].partition("\n")[0]))[0]
    reason = "it has no lowering for this op, or for these operands" if "failed to legalize" in reason else reason
    about = found[0]
    if _OPERAND.search(about.partition("\n")[0]):  # It is left over because its user is.
        left = _LEFT_OVER.search(dump)
        about = left[0] if left else about
    op = re.search(r'name = "([\w.]+)"', about) or re.search(r"""['" ]((?:torch|stablehlo|tosa)\.[\w.]+)""", about)
    node, line = re.search(r'loc\("([^"]+)"\)', about), re.search(r'([^\s/"]*)"?:([1-9]\d*):\d+', about)
    if node and node[1].startswith("onnx."):  # Our own label, which outlasts the op's decomposition.
        return f"{node[1]}: {reason[:300]}"
    place = f" {node[1]!r}" if node else f" at line {line[2]}" + f" of {line[1]}" * ("." in line[1]) if line else ""
    return f"{op[1].removeprefix('torch.') if op else 'the model'}{place}: {reason[:300]}"

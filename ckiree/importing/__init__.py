"""From a user's file, or a framework's object, to a `Model`. Each importer is loaded only when it is needed."""

import io
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ckiree.errors import ArgumentError, CompileError, DTypeError
from ckiree.importing.archives import parameters_in
from ckiree.lowering.model import Model
from ckiree.runtime.files import read_large

SUFFIXES = (".mlir", ".mlirbc", ".onnx", ".pt2")
_BYTECODE = b"ML\xefR"

Archives = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def model_of(source: Any, weights: Archives | None = None, sizes: Mapping[str, int] | None = None) -> Model:
    """`weights` serve an MLIR module's parameters, and `sizes` fix some of an ONNX model's named sizes."""
    kind = _kind_of(source)
    if weights is not None and kind not in ("text", ".mlir", ".mlirbc"):
        raise ArgumentError("weights are for the parameters of an MLIR module; this model holds its own")
    if sizes and kind != ".onnx":
        raise ArgumentError("sizes are for the named sizes of an ONNX model")
    if kind == "model":
        return source
    try:
        if kind == ".onnx":
            from ckiree.importing.onnx_models import model_of_onnx

            return model_of_onnx(source, sizes or {})
        if kind == ".pt2":
            from ckiree.importing.programs import model_of_program

            return model_of_program(source)
        return Model.of(source if kind == "text" else _text_in(source), parameters_in(weights or ()))
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package in ("onnx", "torch"):
            raise CompileError(f"this needs {package}: in ckiree's checkout, run pip install '.[{package}]'") from error
        raise CompileError(f"compiling needs the iree-base-compiler package: {error}") from error


def _kind_of(source: Any) -> str:
    """A file's suffix also stands for the object that the file holds."""
    if isinstance(source, str) and ("\n" in source or not source.lower().endswith(SUFFIXES)):
        return "text"
    if isinstance(source, str | os.PathLike):
        if (suffix := Path(source).suffix.lower()) not in SUFFIXES:
            raise ArgumentError(f"{source} must end in one of {', '.join(SUFFIXES)}")
        return suffix
    kinds = {"Model": "model" if isinstance(source, Model) else "", "ModelProto": ".onnx", "ExportedProgram": ".pt2"}
    if not (kind := kinds.get(type(source).__name__)):
        advice = "; give it to torch.export.export first" if hasattr(source, "forward") else ""
        raise DTypeError(
            f"problem is a {type(source).__name__}; it must be a GroupedGemm, Conv, Reduce or MLIR text, "
            f"a model's path, an ONNX model or an ExportedProgram{advice}"
        )
    return kind


def _text_in(path: str | os.PathLike[str]) -> str:
    data = read_large(path)
    if data.startswith(_BYTECODE):
        from ckiree.dialects.attributes import new_context
        from ckiree.lowering.normalising.parsing import parse

        with new_context():
            parse(data).operation.print(file=(text := io.StringIO()), enable_debug_info=True)
        return text.getvalue()
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ArgumentError(f"{path} is not UTF-8 text") from error

"""A program of `torch.export`, as an FX graph whose parameters and buffers are constants."""

import contextlib
import io
import os
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind

from ckiree.errors import CompileError, first_line
from ckiree.importing.decompositions import decompositions
from ckiree.importing.graphs import model_of_graph
from ckiree.lowering.model import Model
from ckiree.runtime.files import read_large


def model_of_program(source: Any) -> Model:
    """`source` is an ExportedProgram, which is left as it is, or the path of a saved one."""
    with warnings.catch_warnings():  # PyTorch warns of its own deprecated calls.
        warnings.simplefilter("ignore")
        program = _loaded(source) if isinstance(source, str | os.PathLike) else source
        try:
            with _reshaping(program.graph_module):
                program = program.run_decompositions(decompositions())
        except Exception as error:  # Tracing runs any operator's own code.
            raise CompileError(f"PyTorch cannot decompose the program: {first_line(error)}") from error
    signature, state = program.graph_signature, {**program.state_dict, **program.constants}
    for output in signature.output_specs:
        if output.kind != OutputKind.USER_OUTPUT:
            raise CompileError(
                f"the program changes {output.target or 'something outside it'} in place, which an artifact cannot; "
                "export the model after model.eval(), and return new values"
            )
    constants: dict[str, Any] = {}
    for each in signature.input_specs:
        if each.kind != InputKind.USER_INPUT:
            constants[each.arg.name] = state.get(each.target)
            if not isinstance(constants[each.arg.name], torch.Tensor) or constants[each.arg.name].is_meta:
                raise CompileError(f"the program's {each.target or each.arg.name} is no tensor with values")
    return model_of_graph(program.graph_module, constants)


@contextlib.contextmanager
def _reshaping(module: torch.fx.GraphModule) -> Iterator[None]:
    """An operator's decomposition may give its result other strides, with which a later view is impossible."""
    views = module.graph.find_nodes(op="call_function", target=torch.ops.aten.view.default)

    def retarget(target: Any) -> None:
        for node in views:
            node.target = target
        module.recompile()

    retarget(torch.ops.aten.reshape.default)
    try:
        yield
    finally:
        retarget(torch.ops.aten.view.default)


def _loaded(path: str | os.PathLike[str]) -> Any:
    file = io.BytesIO(read_large(path))
    if not zipfile.is_zipfile(file):
        raise CompileError(f"{path} is not a file of torch.export.save")
    try:
        file.seek(0)
        return torch.export.load(file)
    except Exception as error:  # A damaged archive fails in many ways.
        raise CompileError(f"PyTorch cannot load {path}: {first_line(error)}") from error

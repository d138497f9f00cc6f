"""An ONNX model, through IREE's importer. Its weights pass as inputs, so that no step of ONNX's has to copy them."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx.version_converter
from iree.compiler import ir
from iree.compiler.extras import onnx_importer

from ckiree.dialects.attributes import new_context
from ckiree.errors import ArgumentError, CompileError, first_line
from ckiree.importing.binding import bound
from ckiree.importing.onnx_graphs import IREES_OPSET, Graph
from ckiree.importing.onnx_rewrites import rewrite
from ckiree.limits import LARGEST_SIZE
from ckiree.lowering.model import LEAST_WEIGHT_BYTES, Model
from ckiree.runtime.files import read_large

_LEAST_OPSET = 17  # IREE lacks the older forms of many ops.
# ONNX defines these by other ops. IREE lacks them, or knows only an older meaning.
_EXPANDED = {"AffineGrid", "Attention", "HammingWindow", "MeanVarianceNormalization", "RotaryEmbedding", "Softsign"}
_MOST_NESTED = 2  # Such a definition may use another.
_PACKED = ("INT4", "UINT4", "INT2", "UINT2", "FLOAT4E2M1", "STRING")  # NumPy holds these in another form.


def model_of_onnx(source: Any, sizes: Mapping[str, int]) -> Model:
    """`source` is a path or a ModelProto, which is left as it is."""
    model, weights = _without_weights(*_loaded(source))
    _fix_sizes(model.graph, sizes)
    model = _with_types(model)
    Graph(model, rewrite).rebuild(model.graph)
    constants = {each.name for each in model.graph.initializer}
    arguments = [each for each in model.graph.input if each.name not in constants]
    inputs = {each.name: _shape(each) for each in arguments if each.name not in weights}
    with new_context() as context, ir.Location.unknown():
        info = onnx_importer.ModelInfo(model, config=onnx_importer.Config(function_expansion_allowlists_by_domain={}))
        module = info.create_module(context)
        _import(info, module)
        numbered = {number: weights[each.name] for number, each in enumerate(arguments) if each.name in weights}
        return bound(module, module.body.operations[0], numbered, inputs, [each.name for each in model.graph.output])


def _loaded(source: Any) -> tuple[Any, str]:
    """The model, and the folder of any external data."""
    if not isinstance(source, str | os.PathLike):
        return source, ""
    data = read_large(source)
    try:
        return onnx.load_model_from_string(data), os.path.dirname(os.path.abspath(source))
    except Exception as error:  # Protobuf's classes of error differ among its implementations.
        raise CompileError(f"{source} is not an ONNX model: {first_line(error)}") from error


def _without_weights(whole: Any, folder: str) -> tuple[Any, dict[str, np.ndarray]]:
    """A copy, in which the large constants are inputs, and their values."""
    if not whole.graph.output:
        raise CompileError("the ONNX model has no graph with outputs")
    graph = onnx.GraphProto(name="main", output=whole.graph.output, value_info=whole.graph.value_info)
    constants, weights = {each.name: each for each in whole.graph.initializer}, {}
    for node in whole.graph.node:
        if node.op_type == "Constant" and [each.name for each in node.attribute] == ["value"]:
            constants[node.output[0]] = node.attribute[0].t
        else:
            graph.node.append(node)
    graph.input.extend(each for each in whole.graph.input if each.name not in constants)
    try:
        for name, tensor in constants.items():
            array = onnx.numpy_helper.to_array(_copy_if_external(tensor), folder)
            if array.nbytes < LEAST_WEIGHT_BYTES or onnx.TensorProto.DataType.Name(tensor.data_type) in _PACKED:
                graph.initializer.append(onnx.numpy_helper.from_array(array, name))
            else:
                graph.input.append(onnx.helper.make_tensor_value_info(name, tensor.data_type, tensor.dims))
                weights[name] = array
        model = onnx.ModelProto(
            ir_version=max(whole.ir_version, 4), opset_import=whole.opset_import, functions=whole.functions, graph=graph
        )
        onnx.load_external_data_for_model(model, folder)  # That of subgraphs.
    except (onnx.checker.ValidationError, OSError, ValueError, TypeError, KeyError) as error:
        raise CompileError(f"the ONNX model's weights cannot be read: {first_line(error)}") from error
    return model, weights


def _copy_if_external(tensor: Any) -> Any:
    """Reading external data stores it in the tensor, which would then last as long as the model."""
    if tensor.data_location != onnx.TensorProto.EXTERNAL:
        return tensor
    (copy := onnx.TensorProto()).CopyFrom(tensor)
    return copy


def _fix_sizes(graph: Any, sizes: Mapping[str, int]) -> None:
    named = {axis.dim_param for each in graph.input for axis in each.type.tensor_type.shape.dim} - {""}
    for name, size in sizes.items():
        if name not in named:
            raise ArgumentError(f"the model has no size {name!r}; its inputs have {', '.join(sorted(named)) or 'none'}")
        if not isinstance(size, int) or not 0 < size <= LARGEST_SIZE:
            raise ArgumentError(f"the size {name} is {size!r}; it must be an integer from 1 to {LARGEST_SIZE}")
    for each in (*graph.input, *graph.value_info, *graph.output):
        for axis in each.type.tensor_type.shape.dim:
            if axis.dim_param in sizes:
                axis.dim_value = sizes[axis.dim_param]
            elif axis.dim_value < 0 or axis.dim_param and not _is_name(axis.dim_param):  # -1 is also any size.
                axis.Clear()


def _with_types(model: Any) -> Any:
    try:
        model = onnx.inliner.inline_local_functions(model) if model.functions else model
        if any(each.domain in ("", "ai.onnx") and each.version < _LEAST_OPSET for each in model.opset_import):
            with contextlib.suppress(RuntimeError, onnx.version_converter.ConvertError):  # IREE may know the old form.
                model = onnx.version_converter.convert_version(model, _LEAST_OPSET)
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
        for _ in range(_MOST_NESTED):
            if expanded := [("", kind) for kind in _kinds_in(model.graph) if _is_expanded(kind)]:
                constants = model.graph.initializer  # The inliner does not look there for types.
                model.graph.value_info.extend(
                    onnx.helper.make_tensor_value_info(each.name, each.data_type, each.dims) for each in constants
                )
                model = onnx.inliner.inline_selected_functions(model, expanded, inline_schema_functions=True)
                model = onnx.shape_inference.infer_shapes(model, data_prop=True)
        return model
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError, ValueError) as error:
        raise CompileError(f"the ONNX model is not valid: {first_line(error)}") from error


def _kinds_in(graph: Any) -> set[str]:
    bodies = (each.g for node in graph.node for each in node.attribute if each.HasField("g"))
    return {node.op_type for node in graph.node}.union(*map(_kinds_in, bodies))


def _is_expanded(kind: str) -> bool:
    return kind in _EXPANDED or onnx.defs.has(kind) and not onnx.defs.has(kind, IREES_OPSET)


def _shape(value: Any) -> list[int | str]:
    if not value.type.tensor_type.HasField("shape"):
        raise CompileError(f"the ONNX model's input {value.name!r} must be a tensor with a known number of axes")
    axes = enumerate(value.type.tensor_type.shape.dim)
    return [axis.dim_value if axis.HasField("dim_value") else _size_name(value, n, axis) for n, axis in axes]


def _size_name(value: Any, number: int, axis: Any) -> str:
    return axis.dim_param if _is_name(axis.dim_param) else f"{value.name}.{number}"


def _is_name(text: str) -> bool:
    """Exporters give names such as "?" and "None" to sizes that have nothing to do with one another."""
    return text.isidentifier() and text not in ("None", "dynamic")


def _import(info: Any, module: ir.Module) -> None:
    graph, node = info.main_graph, None

    class Importer(onnx_importer.NodeImporter):
        """Remembers the node, for an error's sake."""

        __slots__ = ()

        def import_node(self, current: Any) -> None:
            nonlocal node
            node = current
            super().import_node(current)

    try:
        importer = onnx_importer.NodeImporter.define_function(graph, module.operation)
        importer.__class__ = Importer
        importer.import_all()
    except Exception as error:  # The importer has no one class of error.
        where = node.name if node else "the ONNX model's signature"
        raise CompileError(f"IREE cannot import {where}: {first_line(error)}") from error

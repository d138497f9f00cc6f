"""Any functional FX graph of ATen operators, through IREE's importer."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from iree.compiler import ir
from iree.compiler.extras.fx_importer import FxImporter, GraphNodeImporter

from ckiree.dialects.attributes import new_context
from ckiree.errors import CompileError, first_line
from ckiree.importing.binding import bound
from ckiree.importing.unsigned import widen_bytes
from ckiree.lowering.model import Model

_CHECKS = ("aten._assert_tensor_metadata.default", "aten.sym_constrain_range_for_size.default")


def model_of_graph(module: torch.fx.GraphModule, constants: Mapping[str, torch.Tensor] | None = None) -> Model:
    """The graph must have been traced with `decompositions()`, and is left as it is.

    Placeholders that `constants` names become weights, which share the tensors' memory. The function takes the other
    tensors and symbolic numbers, and returns the outputs that are tensors or symbolic numbers, in their order.
    """
    graph, constants = _plain_copy(module), dict(constants or {})
    for node in list(graph.find_nodes(op="get_attr")):
        if isinstance(value := _attribute(module, node.target), torch.Tensor):
            constants[_as_placeholder(graph, node, value).name] = value
    widen_bytes(graph)
    arguments = list(graph.find_nodes(op="placeholder"))
    weights = {number: _array(constants[node.name]) for number, node in enumerate(arguments) if node.name in constants}
    inputs = {node.name: _shape(node) for node in arguments if node.name not in constants}
    outputs = [f"res{number}" for number in range(len(graph.output_node().args[0]))]
    with new_context() as context, ir.Location.unknown():
        imported = _imported(torch.fx.GraphModule(module, graph), context)
        function = next(each for each in imported.body if each.attributes["sym_name"].value == "main")
        return bound(imported, function, weights, inputs, outputs)


def _plain_copy(module: torch.fx.GraphModule) -> torch.fx.Graph:
    """Without what is no work: checks of the tracer's, and inputs and outputs whose values tracing has fixed."""
    graph = torch.fx.Graph()
    outputs = graph.graph_copy(module.graph, {})
    outputs = outputs if isinstance(outputs, list | tuple) else [outputs]
    graph.output(tuple(each for each in outputs if isinstance(each, torch.fx.Node)))
    for node in list(graph.nodes):
        node.meta = copy.copy(node.meta)
        if "val" in node.meta:  # The importer would believe this instead.
            node.meta.pop("tensor_meta", None)
        is_fixed = node.op == "placeholder" and isinstance(node.meta.get("val"), int | float | str | None)
        if not node.users and (is_fixed or str(node.target) in _CHECKS):
            graph.erase_node(node)
    return graph


def _attribute(module: torch.nn.Module, path: str) -> Any:
    owner, _, name = path.rpartition(".")
    return getattr(module.get_submodule(owner), name)


def _as_placeholder(graph: torch.fx.Graph, node: torch.fx.Node, value: torch.Tensor) -> torch.fx.Node:
    with graph.inserting_before(next(iter(graph.nodes))):
        placeholder = graph.placeholder(f"{node.name}_constant")
    placeholder.meta = {"val": value} | node.meta
    node.replace_all_uses_with(placeholder)
    graph.erase_node(node)
    return placeholder


def _array(tensor: torch.Tensor) -> np.ndarray:
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy()


def _shape(node: torch.fx.Node) -> list[int | str]:
    sizes = map(str, getattr(node.meta.get("val"), "shape", ()))  # Taking a symbol's value would add a guard.
    return [int(size) if size.isdigit() else size for size in sizes]


def _imported(module: torch.fx.GraphModule, context: ir.Context) -> ir.Module:
    current = None

    class Importer(GraphNodeImporter):
        """Remembers the node, for an error's sake."""

        def import_nodes(self, nodes: Any, **options: Any) -> None:
            def remembered() -> Any:
                nonlocal current
                for node in nodes:
                    current = node
                    yield node

            super().import_nodes(remembered(), **options)

    importer = FxImporter(context=context, graph_node_importer_cls=Importer)
    try:
        importer.import_graph_module(module)
    except Exception as error:  # The importer has no one class of error.
        raise CompileError(
            f"IREE cannot import {current.target if current else 'the graph'}: {first_line(error)}"
        ) from error
    return importer.module

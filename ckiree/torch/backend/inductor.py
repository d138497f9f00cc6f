"""Runs Inductor with our passes, and keeps Dynamo on a frame's static graph."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ckiree.runtime.torch_internals import compile_id, example_size, inductor, is_marked_dynamic, tree_map_only

Pass = Callable[[Graph], None]

_static_shapes: dict[int, dict[str, tuple[int, ...]]] = {}  # Of the first graph of each of Dynamo's frames.


def compile_with(
    module: Any,
    examples: Sequence[Any],
    mode: Any,
    options: Any,
    passes: Mapping[str, Sequence[Any]],
    change_table: Any,
) -> Callable[..., Any]:
    """Our `passes` run after any of the user's. Inductor caches no graph that a plain function has changed."""
    private = inductor()
    settings, config = private.wrapper(mode, options, None).config, private.config
    for name, ours in passes.items():
        earlier = settings.get(name, getattr(config, name)) or []
        settings[name] = _in_turn([*earlier, *ours] if isinstance(earlier, list | tuple) else [earlier, *ours])
    with config.patch(settings):
        table = change_table(private.decompositions())
    return private.compile_fx(module, examples, config_patches=settings, decompositions=table)


def _in_turn(passes: Sequence[Pass]) -> Pass:
    def run(graph: Graph) -> None:
        for each in passes:
            each(graph)

    return run


def spare_static_graph(module: Any, examples: Sequence[Any]) -> None:
    """Guards a graph of run-time sizes against the sizes of its frame's static one, which is faster.

    Dynamo tries the latest graph first, so one short batch would take all later ones from the static graph.
    """
    identity, nodes = compile_id(), module.graph.find_nodes(op="placeholder")
    if not identity or any(map(is_marked_dynamic, examples)):
        return
    values = {node.name: node.meta.get("example_value") for node in nodes}
    shapes = {name: tuple(value.shape) for name, value in values.items() if isinstance(value, Tensor)}
    if all(type(size) is int for shape in shapes.values() for size in shape):
        _static_shapes.setdefault(identity.frame_id, shapes)
        return
    known = _static_shapes.get(identity.frame_id, {})
    pairs = [pair for name, shape in shapes.items() for pair in zip(shape, known.get(name, ()))]
    pairs = [(new, old) for new, old in pairs if type(new) is not int and example_size(new) is not None]
    if any(example_size(new) != old for new, old in pairs):
        bool(functools.reduce(operator.or_, (new != old for new, old in pairs)))  # Asking makes it a guard.


def fake_mode() -> Any:
    """That of the graph that Inductor is compiling."""
    return inductor().state.fake_mode


def call(graph: Graph, target: Any, *arguments: Any) -> Node:
    """A new node, with its value."""
    node = graph.call_function(target, arguments)
    with fake_mode():
        node.meta["val"] = target(*tree_map_only(Node, lambda each: each.meta["val"], arguments))
    return node


def reset() -> None:
    _static_shapes.clear()
    inductor().reset_cuda_graphs()


def is_static(tensor: Any) -> bool:
    """Whether it is a tensor with no symbolic size."""
    return isinstance(tensor, Tensor) and all(type(each) is int for each in (*tensor.shape, *tensor.stride()))


def has_static_inputs(node: Node) -> bool:
    return all(is_static(each.meta["val"]) for each in node.all_input_nodes)


def is_zero(node: Node) -> bool:
    return node.target is torch.ops.aten.full.default and node.args[1] == 0

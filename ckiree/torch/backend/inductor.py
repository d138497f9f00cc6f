"""The private names of Inductor's and Dynamo's that the backend uses. Only the backend pays for importing them."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._guards import CompileContext
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx
from torch._inductor.cudagraph_trees import reset_cudagraph_trees
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.virtualized import V

from ckiree.runtime.torch_internals import example_size

add_to_each, copy_each = torch._foreach_add_, torch._foreach_copy_

Pass = Callable[[torch.fx.Graph], None]

_static_shapes: dict[int, dict[str, tuple[int, ...]]] = {}  # Of the first graph of each of Dynamo's frames.


def compile_with(
    module: Any, examples: Sequence[Any], mode: Any, options: Any, passes: Mapping[str, Pass], change_table: Any
) -> Callable[..., Any]:
    """Our `passes` run after any of the user's. Inductor caches no graph that a plain function has changed."""
    settings = torch._TorchCompileInductorWrapper(mode, options, None).config
    for name, ours in passes.items():
        earlier = settings.get(name, getattr(config, name)) or []
        settings[name] = _in_turn([*earlier, ours] if isinstance(earlier, list | tuple) else [earlier, ours])
    with config.patch(settings):
        table = change_table(select_decomp_table())
    return compile_fx(module, examples, config_patches=settings, decompositions=table)


def _in_turn(passes: Sequence[Pass]) -> Pass:
    def run(graph: torch.fx.Graph) -> None:
        for each in passes:
            each(graph)

    return run


def spare_static_graph(module: Any, examples: Sequence[Any]) -> None:
    """Guards a graph of run-time sizes against the sizes of its frame's static one, which is faster.

    Dynamo tries the latest graph first, so one short batch would take all later ones from the static graph.
    """
    identity, nodes = CompileContext.current_compile_id(), module.graph.find_nodes(op="placeholder")
    if not identity or any(getattr(each, "_dynamo_dynamic_range", None) for each in examples):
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


def schema_of(operator: Any) -> str:
    return str(operator._schema)


def writes_in_place(node: torch.fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def fake_mode() -> Any:
    """That of the graph that Inductor is compiling."""
    return V.fake_mode


def reset() -> None:
    _static_shapes.clear()
    reset_cudagraph_trees()


def is_static(tensor: Any) -> bool:
    """Whether it is a tensor with no symbolic size."""
    return isinstance(tensor, Tensor) and all(type(each) is int for each in (*tensor.shape, *tensor.stride()))

"""`torch.compile(model, backend="ckiree")`. docs/torch-compile.md explains it.

Inductor traces, differentiates and partitions the model as ever. Before it lowers a graph, we take the convolutions and
the work around them: `translation` gives arrays, `storage` picks those to store, `units` groups them, `linalg` writes
each group's module, and `rewriting` puts runs of those into the graph as `regions`.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from ckiree.torch.backend import inductor
from ckiree.torch.backend.decompositions import decompositions
from ckiree.torch.backend.linears import convolve_linears
from ckiree.torch.backend.margins import absorb_margins
from ckiree.torch.backend.rewriting import take_over
from ckiree.torch.backend.saving import choose_saved


def compile_graph(
    module: GraphModule, examples: Sequence[Any], *, mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """`mode` and `options` are Inductor's."""
    inductor.spare_static_graph(module, examples)
    convolve_linears(module)
    passes = {"joint_custom_pre_pass": [absorb_margins, choose_saved], "post_grad_custom_pre_pass": [take_over]}
    return inductor.compile_with(module, examples, mode, options, passes, decompositions)


compile_graph.reset = inductor.reset  # type: ignore[attr-defined]  # `torch.compiler.reset` calls it.

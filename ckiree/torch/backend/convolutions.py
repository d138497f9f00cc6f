"""Finds the convolutions of a graph that are ours, and runs those that join no region as `enable` does."""

import contextlib
import operator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ckiree.errors import CkireeError
from ckiree.ops.problem import Problem
from ckiree.runtime.torch_internals import schema_of, tree_map_only
from ckiree.torch import conv_plans, lookahead, reports
from ckiree.torch.backend.inductor import call, fake_mode
from ckiree.torch.conv_problems import GRADIENTS, OUTPUT, Layer, memory_order
from ckiree.torch.operators import library
from ckiree.torch.routing import route

aten = torch.ops.aten
FORWARD, BACKWARD = aten.convolution.default, aten.convolution_backward.default


def _twin(original: Any, prefix: str, run: Any, run_fake: Any) -> Any:
    """An operator with the same arguments and results, whose operands Inductor lays out as we say."""
    schema = schema_of(original).replace("aten::", prefix)
    name = library.define(schema, tags=(torch.Tag.needs_exact_strides,))
    library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ckiree::{name}", run_fake, lib=library)
    return getattr(torch.ops.ckiree, name).default


def _with_margins(x: Tensor, padding: list[int], sign: int = 1) -> Tensor:
    rank = len(padding) // 2
    return aten.constant_pad_nd(x, [sign * side for axis in reversed(range(rank)) for side in padding[axis::rank]])


def _uneven_forward(run: Any, x: Tensor, w: Tensor, bias: Any, stride: Any, padding: Any, *rest: Any) -> Tensor:
    return run(_with_margins(x, padding), w, bias, stride, [0], *rest)


def _uneven_backward(
    run: Any, dy: Tensor, x: Tensor, w: Tensor, sizes: Any, stride: Any, padding: Any, *rest: Any
) -> Any:
    dx, *others = run(dy, _with_margins(x, padding), w, sizes, stride, [0], *rest)
    return None if dx is None else _with_margins(dx, padding, -1), *others


_RUNS: dict[Any, Any] = {
    FORWARD: (conv_plans.forward, _uneven_forward),
    BACKWARD: (conv_plans.backward, _uneven_backward),
}
_TWINS = {each: _twin(each, "laid_out_", run, each) for each, (run, _) in _RUNS.items()}
# Their padding has all that comes before the axes, and then all that comes after. Outside a region, they pad a copy.
UNEVEN = {each: _twin(each, "uneven_", partial(pad, run), partial(pad, each)) for each, (run, pad) in _RUNS.items()}
FORWARDS, BACKWARDS = ((each, UNEVEN[each]) for each in (FORWARD, BACKWARD))
_CONVERTED = {torch.ops.ckiree.convolution.default: FORWARD, torch.ops.ckiree.convolution_backward.default: BACKWARD}


class Routed(NamedTuple):
    layer: Layer  # At the sizes that it is traced with.
    problems: dict[str, Problem | str]  # For each result that is wanted, or else why it is left.

    @property
    def is_all_ours(self) -> bool:
        return not any(isinstance(each, str) for each in self.problems.values())

    def without_skipped_pixels(self) -> Layer | None:
        """A strided 1 x 1 layer, on just the pixels that it reads. The input's gradient is zero at the others."""
        layer, window = self.layer, self.layer.window
        if layer.output_size or set(layer.w[2:]) != {1} or max(window.stride) == 1 or any(window.before + window.after):
            return None
        return replace(layer, x=(*layer.x[:2], *layer.y[2:]), window=window._replace(stride=(1,) * len(window.stride)))


def routed_convolutions(graph: Graph) -> dict[Node, Routed]:
    """Those of which we compute something. Their biases become nodes of their own, which may join any kernel."""
    found = {}
    for node in [each for each in graph.nodes if each.target in (*FORWARDS, *BACKWARDS, *_CONVERTED)]:
        node.target = _CONVERTED.get(node.target, node.target)
        if (routes := routed(node)) and not all(isinstance(each, str) for each in routes.problems.values()):
            found[node] = routes
            (_add_bias_after if node.target in FORWARDS else _sum_bias_apart)(node)
        elif routes:
            reports.record_routes(routes.layer, routes.problems)
    return found


def routed(node: Node) -> Routed | None:
    arguments = tree_map_only(Node, lambda each: each.meta["val"], list(node.args))
    if node.target in FORWARDS:
        x, w, _, *window = arguments
        wanted = [OUTPUT]
    else:
        _, x, w, _, *window, needs = arguments
        wanted = [name for name, is_needed in zip(GRADIENTS[:2], needs) if is_needed]
    margins, rank = dict[str, Any](), w.dim() - 2
    if node.target in UNEVEN.values():
        margins = {"before": tuple(window[1][:rank]), "after": tuple(window[1][rank:])}
        window[1] = [max(window[1])]
    if x.device.type not in ("cpu", "cuda") or not (layer := lookahead.traced_layer(x, w, None, *window)):
        return None
    layer = replace(layer, window=layer.window._replace(channels_last=True, **margins))
    with contextlib.suppress(CkireeError):
        return Routed(layer, route(layer, wanted))
    return None


def _add_bias_after(node: Node) -> None:
    graph, bias = node.graph, node.args[2]
    if bias is None:
        return
    users = list(node.users)
    node.update_arg(2, None)
    with graph.inserting_before(node.next):
        for _ in node.meta["val"].shape[2:]:
            bias = call(graph, aten.unsqueeze.default, bias, -1)
        biased = call(graph, aten.add.Tensor, node, bias)
    for user in users:
        user.replace_input_with(node, biased)


def _sum_bias_apart(node: Node) -> None:
    graph, dy, needs = node.graph, node.args[0], node.args[-1]
    for user in [each for each in node.users if each.target is operator.getitem and each.args[1] == 2 and needs[2]]:
        with graph.inserting_before(node):
            total = call(graph, aten.sum.dim_IntList, dy, [0, *range(2, dy.meta["val"].dim())])
        user.replace_all_uses_with(total)
        graph.erase_node(user)
    node.update_arg(len(node.args) - 1, [*needs[:2], False])
    node.meta["val"] = (*node.meta["val"][:2], None)


def serve_alone(node: Node, routed: Routed) -> None:
    """Images are turned channels last, as Inductor turns those of PyTorch's own operator."""
    if node.target not in _TWINS:
        return
    lookahead.start(routed.layer, routed.problems)
    values = tree_map_only(Node, lambda each: each.meta["val"], list(node.args))
    with fake_mode():
        values = tree_map_only(Tensor, _channels_last, values)
        node.target = _TWINS[node.target]
        node.meta |= {"val": node.target(*values), "eager_input_vals": (tuple(values), {})}
    for user in node.users if node.target is _TWINS[BACKWARD] else ():
        user.meta["val"] = node.meta["val"][user.args[1]]


def _channels_last(tensor: Tensor) -> Tensor:
    order = memory_order(tensor.dim(), tensor.dim() > 3)
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device)

"""Says what the backward pass computes again and what it saves, before PyTorch parts the two passes."""

import math
from collections.abc import Callable, Iterator

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from ckiree.dialects import wgmma
from ckiree.dialects.values import round_up
from ckiree.lowering.schedules.pointwise.plans import MOST_GRADIENT_SUMS
from ckiree.lowering.targets import find_target
from ckiree.torch.backend import pointwise
from ckiree.torch.backend.convolutions import BACKWARDS, FORWARDS, routed
from ckiree.torch.backend.inductor import is_static
from ckiree.torch.conv_problems import Layer

aten = torch.ops.aten
_COPIES = (torch.ops.prims.convert_element_type.default, aten.clone.default)
_ALIASES = (aten.alias.default, aten.detach.default)
_AFFINE = {"convert_element_type", "clone", "add", "sub", "mul"}
_ELEMENTWISE = {*_AFFINE, *pointwise.CHEAP, *pointwise.COSTLY}
_ACTIVATING = {*_ELEMENTWISE, *pointwise.COMPARISONS, *pointwise.LOGIC, "where", "permute", "alias", "detach"}
_MOST_DEPTHWISE_PRODUCTS = 25  # For each element of the input.
_MOST_RECOMPUTED_TAPS = 4


def choose_saved(graph: Graph) -> None:
    for test in graph.find_nodes(op="call_function", target=aten.le.Scalar):
        _recompute_mask(test)
    for node in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        _save_scale_and_shift(node)
    for node in [each for each in graph.nodes if each.target in FORWARDS]:
        _recompute_operand(node)
        _recompute_result(node)
    for node in graph.find_nodes(op="call_function", target=aten.max_pool2d_with_indices_backward.default):
        _recompute(node.args[1], None)  # It takes only the shape of its input.


def _recompute_mask(test: Node) -> None:
    """A ReLU's gradient tests its output. After a normalisation, whose input is read there anyway, it tests that."""
    *aliases, output = _through_aliases(test.args[0])
    if output.target is aten.relu.default and test.args[1] == 0 and _chain(output.args[0], _AFFINE):
        test.update_arg(0, output.args[0])
        for alias in (each for each in aliases if not each.users):
            test.graph.erase_node(alias)


def _save_scale_and_shift(total: Node) -> None:
    """Each kernel of the backward pass would compute them again, from twice as many buffers."""
    product, shift = total.args[:2]
    if getattr(product, "target", None) is not aten.mul.Tensor or total.meta.get("partitioner_tag") == "is_backward":
        return
    x, scale = product.args
    if all(getattr(each, "target", None) is aten.view.default for each in (scale, shift)) and _is_normalised(x):
        for each in (scale, shift):
            each.args[0].meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)


def _recompute_operand(convolution: Node) -> None:
    """If both passes can normalise and activate it on its way in, it is never stored."""
    operand = convolution.args[0]
    is_alone = [each.target in BACKWARDS for each in operand.users if each is not convolution] == [True]
    found = routed(convolution) if is_alone and is_static(operand.meta["val"]) else None
    if found and found.is_all_ours and _has_time(found.layer):
        _recompute(operand, convolution)


def _recompute_result(convolution: Node) -> None:
    """If only its activation's gradient needs it, and the kernel for its own gradients has time to find it again."""
    x, w = convolution.args[:2]
    gradients = [each for each in x.users if each.target in BACKWARDS and each.args[1:3] == (x, w)]
    if len(gradients) != 1 or not is_static(x.meta["val"]) or "recompute" in x.meta:
        return
    found = routed(gradients[0])
    if not found or not found.is_all_ours or len(found.problems) < 2 or not _is_short(found.layer):
        return
    after = _reached(convolution, lambda node: [each for each in node.users if _name(each) in _ACTIVATING])
    chain = after & _reached(gradients[0].args[0], lambda node: node.all_input_nodes * (_name(node) in _ACTIVATING))
    # Whatever else the backward pass computed from the result would take a kernel more.
    uses = {user for node in after for user in node.users if node in chain or user in after}
    to_bias = [each for each in gradients[0].args[0].users if each.target is aten.sum.dim_IntList]
    if not any(each.meta.get("partitioner_tag") == "is_backward" for each in uses - {*chain, *gradients, *to_bias}):
        for node in chain:
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)


def _is_short(layer: Layer) -> bool:
    """Whether it is depthwise, with one axis and few taps, on a GPU."""
    window = layer.window
    is_depthwise = layer.w[:2] == (window.groups, 1) and window.stride == window.dilation == (1,)
    is_on_gpu = not find_target(layer.space.target()).is_cpu
    return is_depthwise and is_on_gpu and layer.w[2] <= _MOST_RECOMPUTED_TAPS and not layer.output_size


def _reached(start: Node, neighbours: Callable[[Node], list[Node]]) -> set[Node]:
    found, pending = set[Node](), [start]
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += neighbours(node)
    return found


def _name(node: Node) -> str:
    return getattr(getattr(node.target, "overloadpacket", None), "__name__", "")


def _recompute(activation: Node, convolution: Node | None) -> None:
    """Unless another convolution saves it anyway."""
    chain = _chain(activation, _ELEMENTWISE)
    if not any(user.target in FORWARDS and user is not convolution for each in chain for user in each.users):
        for node in chain:
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)


def _has_time(layer: Layer) -> bool:
    """Whether its kernels wait for memory. The planner still decides, but would write the operand out in each pass."""
    target, (k, c, *taps), strides = find_target(layer.space.target()), layer.w, layer.window.stride
    if target.is_cpu or layer.output_size:
        return False
    if layer.window.groups == 1:
        is_pointwise = set(taps) == set(strides) == {1} and k % 8 == c % 8 == 0 and layer.dtype.itemsize == 2
        sums = min(round_up(k, wgmma.ROWS) * c, round_up(c, wgmma.ROWS) * k)
        return is_pointwise and target.has_wgmma and sums <= MOST_GRADIENT_SUMS
    return c == 1 and k // layer.window.groups * math.prod(taps) <= _MOST_DEPTHWISE_PRODUCTS * math.prod(strides)


def _through_aliases(node: Node) -> Iterator[Node]:
    yield node
    if node.target in _ALIASES:
        yield from _through_aliases(node.args[0])


def _chain(last: Node, names: set[str]) -> list[Node]:
    """The operators with these names that make it of one normalised tensor of its size. None if there are more."""
    chain, sources, pending = dict[Node, None](), set[Node](), [last]
    while pending:
        if (node := pending.pop()) in chain:
            continue
        operands = [each for each in node.all_input_nodes if _sizes(each) == _sizes(node)]
        if operands and _name(node) in names:
            chain[node] = None
            pending += operands
        else:
            sources.add(node)
    return list(chain) if len(sources) == 1 and _is_normalised(*sources) else []


def _sizes(node: Node) -> str:
    """Comparing symbols themselves would add guards."""
    return str(getattr(node.meta.get("val"), "shape", None))


def _is_normalised(node: Node) -> bool:
    return any(
        user.target is aten.var_mean.correction or user.target in _COPIES and _is_normalised(user)
        for user in node.users
    )

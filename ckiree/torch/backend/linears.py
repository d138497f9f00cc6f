"""Turns a linear layer on an image into the 1 x 1 convolution that it is, so that the work around it can join it."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn import functional

from ckiree.torch.backend.inductor import is_static
from ckiree.torch.conv_problems import GRADIENTS, OUTPUT, Layer
from ckiree.torch.routing import route

_WHOLE_VECTOR = 8  # Channels. Others would be copied.


def convolve_linears(module: GraphModule) -> None:
    """In Dynamo's graph, where an image still has its axes."""
    for node in module.graph.find_nodes(op="call_function", target=functional.linear):
        if not node.kwargs and _is_ours(node):
            node.target, node.kwargs = _as_convolution, {"dtype": node.meta["example_value"].dtype}
    module.recompile()


def _is_ours(linear: Node) -> bool:
    """In float32, products and convolutions follow different settings of precision."""
    nodes = [linear, *(each for each in linear.args if each is not None)]
    tensors: list[Any] = [getattr(each, "meta", {}).get("example_value") for each in nodes]
    y, x, w, *bias = tensors
    if not all(is_static(each) and _is_plain(each) for each in tensors) or (x.dim(), w.dim()) != (4, 2):
        return False
    if y.dtype.itemsize != 2 or any(size % _WHOLE_VECTOR for size in w.shape) or any(each.dim() != 1 for each in bias):
        return False
    window = (1, 0, 1, False, 0, 1)
    layer = Layer.of_aten(x.movedim(-1, 1).shape, (*w.shape, 1, 1), y.dtype, y.device, False, True, *window)
    return not any(isinstance(each, str) for each in route(layer, [OUTPUT, *GRADIENTS[:2]]).values())


def _is_plain(example: Any) -> bool:
    """A subclass may give a linear layer a meaning of its own."""
    return not hasattr(example, "__tensor_flatten__") and example.device.type in ("cpu", "cuda")


def _as_convolution(x: Tensor, w: Tensor, bias: Tensor | None = None, *, dtype: torch.dtype) -> Tensor:
    image, filters = x.to(dtype).contiguous().movedim(-1, 1), w.to(dtype).unsqueeze(-1).unsqueeze(-1)
    return functional.conv2d(image, filters, None if bias is None else bias.to(dtype)).movedim(1, -1).contiguous()

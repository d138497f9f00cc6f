"""Convolution modules on our kernels, and `convert`, which puts them into a model."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ckiree.background import queue
from ckiree.runtime.torch_internals import tree_map_only
from ckiree.torch.conv import convolve
from ckiree.torch.conv_kernels import compile_ahead
from ckiree.torch.conv_operators import conv_fwd
from ckiree.torch.operators import FLOATS, PLAIN_TYPES


def _can_serve(weight: Tensor) -> bool:
    return weight.dtype in FLOATS and (weight.is_cuda or weight.is_cpu or weight.is_meta)


def _convolve(x: Tensor, *arguments: Any) -> Tensor:
    """The gradients' kernels compile while the rest of the forward pass runs."""
    if not torch.compiler.is_compiling() and type(x) is Tensor and not x.is_meta:
        compile_ahead(x, *arguments)
    return conv_fwd(x, *arguments)


def _rehearse(x: Tensor, w: Tensor, bias: Tensor | None, *window: Any) -> Tensor:
    """Starts on the kernels, and has PyTorch compute the result."""
    compile_ahead(x, w, bias, *window)
    stride, before, after, dilation, groups, _ = window
    if before != after:
        x = nn.functional.pad(x, [side for low, high in zip(before[::-1], after[::-1]) for side in (0, high - low)])
    return getattr(nn.functional, f"conv{len(stride)}d")(x, w, bias, stride, before, dilation, groups)


class _OnOurKernels:
    _operator: Any = staticmethod(_convolve)

    def _conv_forward(self: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not _can_serve(weight):  # The module may have been moved or cast since it was converted.
            return super()._conv_forward(input, weight, bias)  # type: ignore[misc]
        padding = self.padding
        if self.padding_mode != "zeros":
            input, padding = nn.functional.pad(input, self._reversed_padding_repeated_twice, self.padding_mode), 0
        window = self.stride, padding, self.dilation, self.groups
        return convolve(len(self.kernel_size), input, weight, bias, *window, self._operator)


class Conv1d(_OnOurKernels, nn.Conv1d):
    """`torch.nn.Conv1d` on our kernels."""


class Conv2d(_OnOurKernels, nn.Conv2d):
    """`torch.nn.Conv2d` on our kernels."""


class Conv3d(_OnOurKernels, nn.Conv3d):
    """`torch.nn.Conv3d` on our kernels."""


_REPLACEMENTS = {nn.Conv1d: Conv1d, nn.Conv2d: Conv2d, nn.Conv3d: Conv3d}


def convert(model: nn.Module, *example_inputs: Any, **example_keywords: Any) -> nn.Module:
    """Moves the model's convolutions onto our kernels, in place, and returns it.

    Only a module's class changes, so its parameters, its hooks and every reference to it stay as they are.
    With the inputs of one call, all the kernels that it and its backward pass need are compiled now, in parallel.
    """
    for module in model.modules():
        replacement = _REPLACEMENTS.get(type(module))
        if replacement and type(module.weight) in PLAIN_TYPES and module.weight.numel() and _can_serve(module.weight):
            module.__class__ = replacement
    if example_inputs or example_keywords:
        inputs, keywords = tree_map_only(Tensor, Tensor.clone, (example_inputs, example_keywords))
        with _rehearsal(model):
            model(*inputs, **keywords)
        queue.wait()
    return model


@contextlib.contextmanager
def _rehearsal(model: nn.Module) -> Iterator[None]:
    """A call inside finds the shapes. It changes no statistic and no random state."""
    layers = [module for module in model.modules() if isinstance(module, _OnOurKernels)]
    buffers = [
        (module, name, buffer)
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if not nn.parameter.is_lazy(buffer)
    ]
    gpus = {each.device.index for each in model.parameters() if each.is_cuda}
    try:
        for layer in layers:
            layer._operator = _rehearse
        for module, name, buffer in buffers:
            setattr(module, name, buffer.clone())
        with torch.random.fork_rng(gpus):
            yield
    finally:
        for layer in layers:
            vars(layer).pop("_operator", None)
        for module, name, buffer in buffers:
            setattr(module, name, buffer)

"""Convolution modules on our kernels, and `convert`, which puts them into a model."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.utils import _pytree

from ckiree.background import queue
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


def _rehearse(*arguments: Any) -> Tensor:
    compile_ahead(*arguments)
    return conv_fwd(*arguments)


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


def convert(model: nn.Module, *example_inputs: Any) -> nn.Module:
    """Moves the model's convolutions onto our kernels, in place, and returns it.

    Only a module's class changes, so its parameters, its hooks and every reference to it stay as they are.
    With the inputs of one call, all the kernels that it and its backward pass need are compiled now, in parallel.
    """
    for module in model.modules():
        replacement = _REPLACEMENTS.get(type(module))
        if replacement and type(module.weight) in PLAIN_TYPES and module.weight.numel() and _can_serve(module.weight):
            module.__class__ = replacement
    if example_inputs:
        _compile_all(model, example_inputs)
    return model


def _compile_all(model: nn.Module, inputs: tuple[Any, ...]) -> None:
    """Finds the shapes on a copy and on tensors without data, so that no statistic or random state changes."""
    twin = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
    for module in twin.modules():
        if isinstance(module, _OnOurKernels):
            module._operator = _rehearse
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        twin(*_pytree.tree_map_only(Tensor, mode.from_tensor, inputs))
    queue.wait()

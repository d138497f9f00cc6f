"""Convolution modules on our kernels, and `convert`, which puts them into a model."""

from typing import Any

from torch import Tensor, nn

from ckiree.torch.conv import convolve
from ckiree.torch.operators import FLOATS, PLAIN_TYPES


def _can_serve(weight: Tensor) -> bool:
    return weight.dtype in FLOATS and (weight.is_cuda or weight.is_cpu or weight.is_meta)


class _OnOurKernels:
    def _conv_forward(self: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not _can_serve(weight):  # The module may have been moved or cast since it was converted.
            return super()._conv_forward(input, weight, bias)  # type: ignore[misc]
        padding = self.padding
        if self.padding_mode != "zeros":
            input, padding = nn.functional.pad(input, self._reversed_padding_repeated_twice, self.padding_mode), 0
        return convolve(len(self.kernel_size), input, weight, bias, self.stride, padding, self.dilation, self.groups)


class Conv1d(_OnOurKernels, nn.Conv1d):
    """`torch.nn.Conv1d` on our kernels."""


class Conv2d(_OnOurKernels, nn.Conv2d):
    """`torch.nn.Conv2d` on our kernels."""


class Conv3d(_OnOurKernels, nn.Conv3d):
    """`torch.nn.Conv3d` on our kernels."""


_REPLACEMENTS = {nn.Conv1d: Conv1d, nn.Conv2d: Conv2d, nn.Conv3d: Conv3d}


def convert(model: nn.Module) -> nn.Module:
    """Moves the model's convolutions onto our kernels, in place, and returns it.

    Only a module's class changes, so its parameters, its hooks and every reference to it stay as they are.
    """
    for module in model.modules():
        replacement = _REPLACEMENTS.get(type(module))
        if replacement and type(module.weight) in PLAIN_TYPES and module.weight.numel() and _can_serve(module.weight):
            module.__class__ = replacement
    return model

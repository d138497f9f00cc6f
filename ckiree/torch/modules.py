"""The classes of a converted model's modules. Each is a subclass of the one that it replaces."""

import copyreg
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from ckiree.runtime.torch_internals import is_compiling_for_others
from ckiree.torch import override
from ckiree.torch.converted import Redirection, convolution, convolve, steps_aside


def _on_our_kernels(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def _conv_forward(self: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if steps_aside(input, weight, bias):
            return stock(self, input, weight, bias)
        padding = self.padding
        if self.padding_mode != "zeros":
            input, padding = nn.functional.pad(input, self._reversed_padding_repeated_twice, self.padding_mode), (0,)
        if type(padding) is type(self.stride) is type(self.dilation) is tuple:
            return convolution(input, weight, bias, self.stride, padding, self.dilation, False, (0,), self.groups)
        return convolve(input, weight, bias, self.stride, padding, self.dilation, self.groups)

    return _conv_forward


def _redirected(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def forward(*arguments: Any, **keywords: Any) -> Any:
        if override.is_enabled or is_compiling() and is_compiling_for_others():
            return stock(*arguments, **keywords)
        with Redirection():
            return stock(*arguments, **keywords)

    return forward


class Conv1d(nn.Conv1d):
    """`torch.nn.Conv1d`, converted."""

    _conv_forward = _on_our_kernels(nn.Conv1d._conv_forward)


class Conv2d(nn.Conv2d):
    """`torch.nn.Conv2d`, converted."""

    _conv_forward = _on_our_kernels(nn.Conv2d._conv_forward)


class Conv3d(nn.Conv3d):
    """`torch.nn.Conv3d`, converted."""

    _conv_forward = _on_our_kernels(nn.Conv3d._conv_forward)


class ConvTranspose1d(nn.ConvTranspose1d):
    """`torch.nn.ConvTranspose1d`, converted."""

    forward = _redirected(nn.ConvTranspose1d.forward)


class ConvTranspose2d(nn.ConvTranspose2d):
    """`torch.nn.ConvTranspose2d`, converted."""

    forward = _redirected(nn.ConvTranspose2d.forward)


class ConvTranspose3d(nn.ConvTranspose3d):
    """`torch.nn.ConvTranspose3d`, converted."""

    forward = _redirected(nn.ConvTranspose3d.forward)


_OURS = (Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d)
LAYERS: dict[Any, Any] = {each.__base__: each for each in _OURS}


@functools.cache
def converted_class(stock: Any, redirects: bool) -> type:
    """With `redirects`, the functional calls in its `forward` are converted too."""
    redirects = redirects and not getattr(stock, "_ckiree_redirects", False)
    layers = [ours for base, ours in LAYERS.items() if issubclass(stock, base) and not issubclass(stock, ours)]
    if not redirects and (not layers or stock in LAYERS):
        return LAYERS.get(stock, stock)

    def __reduce_ex__(self: Any, protocol: int) -> Any:
        """The class has no name that pickle could find, so a copy makes it again."""
        make, arguments, *state = stock.__reduce_ex__(self, max(protocol, 2))
        is_usual = make is copyreg.__newobj__ and arguments == (converted,)  # type: ignore[attr-defined]
        return (_new, (stock, redirects), *state) if is_usual else (make, arguments, *state)

    members = {"__module__": stock.__module__, "__qualname__": stock.__qualname__, "__reduce_ex__": __reduce_ex__}
    if redirects:
        members |= {"forward": _redirected(stock.forward), "_ckiree_redirects": True}
    # Our layer comes between a subclass and PyTorch's layer, where `super()` finds it.
    converted = type(stock)(stock.__name__, tuple(layers) if stock in LAYERS else (stock, *layers), members)
    return converted


def _new(stock: type, redirects: bool) -> nn.Module:
    return object.__new__(converted_class(stock, redirects))

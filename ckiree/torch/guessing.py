"""Guesses an eager model's later convolutions from its modules, so that they need not compile one after another.

No code of the model runs. Modules are taken to run in their order, each on the latest tensor that has its channels.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from ckiree.errors import CkireeError
from ckiree.runtime.torch_internals import running_modules
from ckiree.torch.conv_problems import Layer, per_axis

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_POOLS = (nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d, nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d)
_ADAPTIVE_POOLS = (nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d, nn.AdaptiveAvgPool3d)

Sides = tuple[int, ...]


def later_layers(running: Layer) -> Iterator[Layer]:
    """Those of the outermost module that is being called."""
    if not (callers := running_modules()):
        return
    modules = list(callers[-1].modules())
    alike = [each for each in modules if isinstance(each, _CONVOLUTIONS) and _weight_shape(each) == running.w]
    if not alike:
        return
    first = callers[0] if callers[0] in alike else alike[0]
    latest, rank = running.y[2:], len(running.x) - 2
    by_channels = {running.x[1]: running.x[2:], running.y[1]: latest}
    channels = running.y[1]
    for module in modules[modules.index(first) + 1 :]:
        with contextlib.suppress(CkireeError):
            if isinstance(module, _POOLS + _ADAPTIVE_POOLS):
                latest = by_channels[channels] = _pooled(module, latest)
            elif isinstance(module, _CONVOLUTIONS) and len(module.kernel_size) == rank:
                layer = _layer(module, by_channels.get(module.in_channels, latest), running)
                channels, latest = layer.y[1], layer.y[2:]
                by_channels[channels] = latest
                yield layer


def _weight_shape(module: Any) -> tuple[int, ...]:
    """Reading the weight itself could run a parametrisation."""
    first, second = (module.out_channels, module.in_channels)[:: -1 if module.transposed else 1]
    return first, second // module.groups, *module.kernel_size


def _pooled(module: Any, sides: Sides) -> Sides:
    if isinstance(module, _ADAPTIVE_POOLS):
        return tuple(size or side for size, side in zip(per_axis(module.output_size, "size", len(sides)), sides))
    return tuple(-(-side // step) for side, step in zip(sides, per_axis(module.stride, "stride", len(sides))))


def _layer(module: Any, sides: Sides, running: Layer) -> Layer:
    padding = module.padding
    if isinstance(padding, str):
        padding = [
            (taps - 1) * gap // 2 * (padding == "same") for taps, gap in zip(module.kernel_size, module.dilation)
        ]
    if module.padding_mode != "zeros":
        sides, padding = tuple(side + 2 * each for side, each in zip(sides, padding)), 0
    return Layer.of_aten(
        (running.x[0], module.in_channels, *sides), _weight_shape(module), running.dtype, running.device,
        module.bias is not None, running.window.channels_last,
        module.stride, padding, module.dilation, module.transposed, module.output_padding, module.groups,
    )  # fmt: skip

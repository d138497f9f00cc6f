"""Convolutions with the signatures of `torch.nn.functional`."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from ckiree.errors import ArgumentError
from ckiree.runtime.torch_internals import convolves_channels_last, is_watched, looks_channels_last
from ckiree.torch.conv_operators import conv_fwd
from ckiree.torch.operators import PLAIN_TYPES, computed_type

Sizes = int | Sequence[int]

_MOST_FORMATS = 4096
_formats: dict[Any, bool] = {}


def conv1d(
    input: Tensor, weight: Tensor, bias: Tensor | None = None,
    stride: Sizes = 1, padding: Sizes | str = 0, dilation: Sizes = 1, groups: int = 1,
) -> Tensor:  # fmt: skip
    """The convolution of `input` [N, C, W] or [C, W] with `weight` [K, C / groups, X]."""
    return convolve(1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: Tensor, weight: Tensor, bias: Tensor | None = None,
    stride: Sizes = 1, padding: Sizes | str = 0, dilation: Sizes = 1, groups: int = 1,
) -> Tensor:  # fmt: skip
    """The convolution of `input` [N, C, H, W] or [C, H, W] with `weight` [K, C / groups, Y, X]."""
    return convolve(2, input, weight, bias, stride, padding, dilation, groups)


def conv3d(
    input: Tensor, weight: Tensor, bias: Tensor | None = None,
    stride: Sizes = 1, padding: Sizes | str = 0, dilation: Sizes = 1, groups: int = 1,
) -> Tensor:  # fmt: skip
    """The convolution of `input` [N, C, D, H, W] or [C, D, H, W] with `weight` [K, C / groups, Z, Y, X]."""
    return convolve(3, input, weight, bias, stride, padding, dilation, groups)


def convolve(
    rank: int, x: Tensor, w: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, groups: int,
    operator: Callable[..., Tensor] = conv_fwd,
) -> Tensor:  # fmt: skip
    images, weights = x.shape, w.shape
    if len(images) != rank + 2 or len(weights) != rank + 2:
        if len(images) == rank + 1 and len(weights) == rank + 2:
            return convolve(rank, x.unsqueeze(0), w, bias, stride, padding, dilation, groups, operator).squeeze(0)
        raise ArgumentError(
            f"input has shape {tuple(x.shape)} and weight {tuple(w.shape)}; "
            f"conv{rank}d needs {rank + 1} or {rank + 2} axes, and {rank + 2}"
        )
    if bias is not None and bias.dim() != 1:
        raise ArgumentError(f"bias has shape {tuple(bias.shape)}; it must have one axis")
    stride, dilation = _per_axis(stride, "stride", rank), _per_axis(dilation, "dilation", rank)
    if isinstance(padding, str):
        before, after = _named_padding(padding, w.shape[2:], stride, dilation)
    else:
        before = after = _per_axis(padding, "padding", rank)
    channels_last = _is_channels_last(x, w, stride, before, dilation, groups)
    return operator(x, w, bias, stride, before, after, dilation, groups, channels_last)


def _is_channels_last(x: Tensor, w: Tensor, *window: Any) -> bool:
    """The format of PyTorch's own result, on which a model's later view() calls may rely."""
    if is_compiling() or type(x) not in PLAIN_TYPES or x.is_meta or is_watched():  # Its backend cannot be asked.
        return looks_channels_last(x) or looks_channels_last(w)
    key = (x.shape, x.stride(), w.shape, w.stride(), computed_type(w), x.is_cuda, window)
    if (known := _formats.get(key)) is None:
        if len(_formats) >= _MOST_FORMATS:
            _formats.clear()
        try:
            operands = (each.detach().to(computed_type(each)) for each in (x, w))
            known = _formats[key] = convolves_channels_last(*operands, *window)
        except (RuntimeError, TypeError):  # The operator will say what is wrong with the arguments.
            return False
    return known


def _per_axis(value: Any, name: str, rank: int) -> tuple[int, ...]:
    if not isinstance(value, (tuple, list)):
        return (value,) * rank
    if len(value) == rank:
        return tuple(value)
    if len(value) != 1:
        raise ArgumentError(f"{name}={value!r} must be a number, or have an entry for each of {rank} spatial axes")
    return tuple(value) * rank


def _named_padding(
    name: str, filter_size: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if name not in ("same", "valid"):
        raise ArgumentError(f"padding={name!r} must be 'same', 'valid' or numbers")
    if name == "same" and any(step != 1 for step in stride):
        raise ArgumentError(f"padding='same' needs a stride of 1, not {stride}")
    totals = [(taps - 1) * gap if name == "same" else 0 for taps, gap in zip(filter_size, dilation)]
    return tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)

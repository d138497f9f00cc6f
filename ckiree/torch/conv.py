"""Convolutions with the signatures of `torch.nn.functional`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional

from ckiree.errors import ArgumentError
from ckiree.runtime.torch_internals import convolves_channels_last, is_watched, looks_channels_last
from ckiree.torch.conv_operators import conv_fwd, conv_transpose
from ckiree.torch.conv_problems import per_axis, transposed_geometry
from ckiree.torch.operators import PLAIN_TYPES, computed_type

Sizes = int | Sequence[int]

_MOST_FORMATS = 4096
_formats: dict[Any, bool] = {}


def conv1d(
    input: Tensor, weight: Tensor, bias: Tensor | None = None,
    stride: Sizes = 1, padding: Sizes | str = 0, dilation: Sizes = 1, groups: int = 1,
) -> Tensor:  # fmt: skip
    """The convolution of `input` [N, C, W] or [C, W] with `weight` [K, C / groups, X]."""
    return _convolve(1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: Tensor, weight: Tensor, bias: Tensor | None = None,
    stride: Sizes = 1, padding: Sizes | str = 0, dilation: Sizes = 1, groups: int = 1,
) -> Tensor:  # fmt: skip
    """The convolution of `input` [N, C, H, W] or [C, H, W] with `weight` [K, C / groups, Y, X]."""
    return _convolve(2, input, weight, bias, stride, padding, dilation, groups)


def conv3d(
    input: Tensor, weight: Tensor, bias: Tensor | None = None,
    stride: Sizes = 1, padding: Sizes | str = 0, dilation: Sizes = 1, groups: int = 1,
) -> Tensor:  # fmt: skip
    """The convolution of `input` [N, C, D, H, W] or [C, D, H, W] with `weight` [K, C / groups, Z, Y, X]."""
    return _convolve(3, input, weight, bias, stride, padding, dilation, groups)


def conv_transpose1d(
    input: Tensor, weight: Tensor, bias: Tensor | None = None,
    stride: Sizes = 1, padding: Sizes = 0, output_padding: Sizes = 0, groups: int = 1, dilation: Sizes = 1,
) -> Tensor:  # fmt: skip
    """The transposed convolution of `input` [N, C, W] or [C, W] with `weight` [C, K / groups, X]."""
    return _transpose(1, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose2d(
    input: Tensor, weight: Tensor, bias: Tensor | None = None,
    stride: Sizes = 1, padding: Sizes = 0, output_padding: Sizes = 0, groups: int = 1, dilation: Sizes = 1,
) -> Tensor:  # fmt: skip
    """The transposed convolution of `input` [N, C, H, W] or [C, H, W] with `weight` [C, K / groups, Y, X]."""
    return _transpose(2, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose3d(
    input: Tensor, weight: Tensor, bias: Tensor | None = None,
    stride: Sizes = 1, padding: Sizes = 0, output_padding: Sizes = 0, groups: int = 1, dilation: Sizes = 1,
) -> Tensor:  # fmt: skip
    """The transposed convolution of `input` [N, C, D, H, W] or [C, D, H, W] with `weight` [C, K / groups, Z, Y, X]."""
    return _transpose(3, input, weight, bias, stride, padding, output_padding, groups, dilation)


def _convolve(
    rank: int, x: Tensor, w: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, groups: int
) -> Tensor:
    if _lacks_batch(rank, x, w, bias):
        return _convolve(rank, x.unsqueeze(0), w, bias, stride, padding, dilation, groups).squeeze(0)
    stride, dilation = per_axis(stride, "stride", rank), per_axis(dilation, "dilation", rank)
    if isinstance(padding, str):
        before, after = named_padding(padding, w.shape[2:], stride, dilation)
    else:
        before = after = per_axis(padding, "padding", rank)
    channels_last = _is_channels_last(x, w, stride, before, dilation, False, (0,), groups)
    return conv_fwd(x, w, bias, stride, before, after, dilation, groups, channels_last)


def _transpose(
    rank: int, x: Tensor, w: Tensor, bias: Tensor | None, stride: Any, padding: Any, extra: Any, groups: int,
    dilation: Any,
) -> Tensor:  # fmt: skip
    if _lacks_batch(rank, x, w, bias):
        return _transpose(rank, x.unsqueeze(0), w, bias, stride, padding, extra, groups, dilation).squeeze(0)
    stride, dilation = per_axis(stride, "stride", rank), per_axis(dilation, "dilation", rank)
    padding, extra = per_axis(padding, "padding", rank), per_axis(extra, "output_padding", rank)
    if any(not 0 <= each < max(step, gap) for each, step, gap in zip(extra, stride, dilation)):
        raise ArgumentError(f"output_padding={extra} must be from 0 to below stride={stride} or dilation={dilation}")
    channels_last = _is_channels_last(x, w, stride, padding, dilation, True, extra, groups)
    # Past these, the output has whole strides that no input reaches, as the input of no convolution has.
    reached = [min(each, side + step - 1) for each, side, step in zip(extra, padding, stride)]
    size, after = transposed_geometry(x.shape[2:], w.shape[2:], stride, padding, reached, dilation)
    if any(each < 1 for each in size):
        raise ArgumentError(f"padding={padding} leaves no output of an input of {tuple(x.shape)}")
    window = stride, padding, after, dilation, groups, channels_last
    if tuple(reached) == extra:
        return conv_transpose(x, w, bias, size, *window)
    y = pad_ends(conv_transpose(x, w, None, size, *window), reached, extra)
    return y if bias is None else y + bias.to(y.dtype).view(-1, *[1] * rank)


def pad_ends(x: Tensor, have: Sequence[int], want: Sequence[int]) -> Tensor:
    """Adds the zeros that are missing at the end of each spatial axis."""
    return functional.pad(x, [side for low, high in zip(have[::-1], want[::-1]) for side in (0, high - low)])


def _lacks_batch(rank: int, x: Tensor, w: Tensor, bias: Tensor | None) -> bool:
    axes = x.dim()
    if w.dim() != rank + 2 or not rank < axes <= rank + 2:
        raise ArgumentError(
            f"input has shape {tuple(x.shape)} and weight {tuple(w.shape)}; "
            f"a {rank}-D convolution needs {rank + 1} or {rank + 2} axes, and {rank + 2}"
        )
    if bias is not None and bias.dim() != 1:
        raise ArgumentError(f"bias has shape {tuple(bias.shape)}; it must have one axis")
    return axes == rank + 1


def _is_channels_last(x: Tensor, w: Tensor, *window: Any) -> bool:
    """The format of PyTorch's own result, on which a model's later view() calls may rely."""
    if is_compiling() or type(x) not in PLAIN_TYPES or x.is_meta or is_watched():  # Its backend cannot be asked.
        return looks_channels_last(x) or looks_channels_last(w)
    key = (x.shape, x.stride(), w.shape, w.stride(), computed_type(w), x.is_cuda, window)
    if (known := _formats.get(key)) is None:
        if len(_formats) >= _MOST_FORMATS:
            _formats.clear()
        try:
            x, w = (each.detach().to(computed_type(each)) for each in (x, w))
            known = _formats[key] = convolves_channels_last(x, w, None, *window)
        except (RuntimeError, TypeError):  # The operator will say what is wrong with the arguments.
            return False
    return known


def named_padding(
    name: str, filter_size: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if name not in ("same", "valid"):
        raise ArgumentError(f"padding={name!r} must be 'same', 'valid' or numbers")
    if name == "same" and any(step != 1 for step in stride):
        raise ArgumentError(f"padding='same' needs a stride of 1, not {stride}")
    totals = [(taps - 1) * gap if name == "same" else 0 for taps, gap in zip(filter_size, dilation)]
    return tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)

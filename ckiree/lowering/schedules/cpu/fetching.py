"""Fetches a convolution's images ahead of their use.

A kernel takes a run of pixels once for each vector of channels, in jumps that the hardware does not follow. So in each
such turn, it asks for a share of a later run, in the order of memory.
"""

import math
from collections.abc import Sequence

from ckiree.dialects import simd
from ckiree.dialects.dtypes import I8
from ckiree.dialects.values import Int, ceil_div
from ckiree.lowering.kernel.scope import Scope
from ckiree.lowering.schedules.cpu.conv import CpuConvKernel, grid
from ckiree.lowering.schedules.cpu.lanes import is_contiguous
from ckiree.lowering.spec.expressions import Load
from ckiree.lowering.spec.strides import distance

_MOST_LINES = 32  # At once. More would wait for one another.


def fetch_share(
    scope: Scope, kernel: CpuConvKernel, tensor: str, first: Sequence[Int], steps: Sequence[int], turn: Int, turns: int
) -> None:
    """Of the pixels of "x" or "y" that so many steps are the first to touch, from the `first` on each axis."""
    axes, (load, pixel_bytes) = kernel.view.axes, _source(kernel, tensor)
    if tensor == "x":
        starts = [at * axis.pace + axis.lowest + max(axis.span(1) - axis.pace, 0) for at, axis in zip(first, axes)]
    else:
        starts = [at * axis.phases for at, axis in zip(first, axes)]
    *rows, run = (count * (axis.pace if tensor == "x" else axis.phases) for count, axis in zip(steps, axes))
    share = ceil_div(run * pixel_bytes, turns)
    if not load or share * math.prod(rows) > _MOST_LINES * simd.LINE_BYTES:
        return
    for row in grid(rows):
        names = (f"{'i' if tensor == 'x' else 'o'}{number}" for number in range(len(axes)))
        pixel = {name: start + shift for name, start, shift in zip(names, starts, [*row, 0])}
        start = scope.bind(**pixel, g=0, c=0, k=0).pointer(load).cast(I8) + turn * share
        for line in range(0, share, simd.LINE_BYTES):
            simd.prefetch(start + line)


def _source(kernel: CpuConvKernel, tensor: str) -> tuple[Load | None, int]:
    """The load and the bytes of a pixel, if the image is large and each block takes all the channels of its pixels."""
    view, (letter, channel) = kernel.view.typical, ("i", "c") if tensor == "x" else ("o", "k")
    load, channels = view.tensors[tensor].main_load, view.bundles * view.side_by_side * getattr(view, channel)
    if not load or load.dtype.is_packed or load.offset.find(Load) or not is_contiguous(load, channel):
        return None, 0
    pixels = math.prod(axis.input if tensor == "x" else axis.output for axis in view.axes)
    stride = distance(load, f"{letter}{len(view.axes) - 1}")
    is_whole = kernel.counts["g"] == kernel.counts[channel] == 1 and stride <= channels
    is_large = pixels * channels * load.dtype.bytes > view.multiplier.target.cache_bytes
    return (load, int(stride) * load.dtype.bytes) if is_whole and is_large else (None, 0)

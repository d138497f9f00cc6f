"""Fetches the next register tile's pixels, where images are read in place and nothing is copied.

A kernel takes a run of pixels once for each vector of channels, in jumps that the hardware does not follow. So in each
such turn, it asks for a share of the next run, in the order of memory.
"""

import math

from ckiree.dialects import simd
from ckiree.dialects.dtypes import I8
from ckiree.dialects.values import Int, ceil_div
from ckiree.lowering.kernel.scope import Scope
from ckiree.lowering.schedules.cpu.conv import CpuConvKernel, grid
from ckiree.lowering.schedules.cpu.fetching import MOST_AT_ONCE
from ckiree.lowering.schedules.cpu.moves import Index


def fetch_next_tile(scope: Scope, kernel: CpuConvKernel, corner: Index, bundle: Int) -> None:
    """A bundle's share of the results, and of the pixels that the tile after `corner` is the first to read."""
    axes, steps = kernel.view.axes, kernel.schedule.pixels
    first = [corner[name] for name in kernel.pixel_names]
    first[-1] += steps[-1]
    for tensor, letter in (("x", "i"), ("y", "o")):
        names = [f"{letter}{number}" for number in range(len(axes))]
        if not (runs := kernel.fetched.get(tensor)) or names[-1] not in runs.inner:
            continue
        if tensor == "x":
            starts = [at * axis.pace + axis.lowest + max(axis.span(1) - axis.pace, 0) for at, axis in zip(first, axes)]
        else:
            starts = [at * axis.phases for at, axis in zip(first, axes)]
        *rows, run = (count * (axis.pace if tensor == "x" else axis.phases) for count, axis in zip(steps, axes))
        share = ceil_div(run * runs.inner[names[-1]] * runs.load.dtype.bytes, kernel.schedule.bundles)
        for row in grid(rows) if share * math.prod(rows) <= MOST_AT_ONCE * simd.LINE_BYTES else ():
            pixel = {name: start + shift for name, start, shift in zip(names, starts, [*row, 0])}
            start = scope.bind(**pixel, g=0, c=0, k=0).pointer(runs.load).cast(I8) + bundle * share
            for line in range(0, share, simd.LINE_BYTES):
                simd.prefetch(start + line)

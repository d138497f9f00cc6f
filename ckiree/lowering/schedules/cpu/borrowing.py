"""Lets a register tile read an image where it is, if its pixels are already runs of words.

A copy to scratch does not overlap with the arithmetic, and is repeated for each halo and each task's columns. Instead,
each pixel that may be padding gets an address of its own, which is then that of some zeros.
"""

import math
from collections.abc import Iterable
from functools import reduce
from operator import and_

from ckiree.dialects.memory import GENERIC, Pointer
from ckiree.dialects.values import select, within
from ckiree.lowering.kernel.scope import Scope
from ckiree.lowering.schedules.cpu.lanes import is_contiguous
from ckiree.lowering.schedules.cpu.moves import Index
from ckiree.lowering.schedules.cpu.spreading import can_permute
from ckiree.lowering.schedules.cpu.views import Ranges, Shifts, View
from ckiree.lowering.spec.expressions import Load
from ckiree.lowering.spec.strides import distance

PAGE_BYTES = 4096  # Addresses so far apart share a set of the first cache.
_MOST_IN_A_SET = 12


def is_words(view: View, tensor: str, pixels: int) -> bool:
    """Whether the channels of "x" or "y" are runs of words, and the first cache can hold so many of its pixels."""
    image, multiplier, (channel, letter) = view.tensors[tensor], view.multiplier, "ci" if tensor == "x" else "ko"
    load = image.content
    if view.in_place or image.conditions or not isinstance(load, Load) or load.dtype != multiplier.element:
        return False
    stride = int(distance(load, f"{letter}{len(view.axes) - 1}")) * load.dtype.bytes
    is_crowded = pixels * math.gcd(stride, PAGE_BYTES) > _MOST_IN_A_SET * PAGE_BYTES
    return is_contiguous(load, channel) and not load.offset.find(Load) and not is_crowded


def can_borrow(view: View, pixels: int) -> bool:
    """Whether a register tile that reads so many pixels of x at a time can leave them in memory."""
    is_whole = view.c % view.multiplier.per_word == 0 and (view.side_by_side == 1 or can_permute(view))
    return is_whole and is_words(view, "x", pixels)


def pixel_starts(
    view: View, scope: Scope, corner: Index, ranges: Ranges, pixels: Iterable[Shifts], zeros: Pointer
) -> dict[Shifts, Pointer]:
    """The first words of pixels at static distances from a corner."""
    scope, starts = scope.bind(**corner), {}
    for shifts in dict.fromkeys(pixels):
        start = scope.pointer(view.tensors["x"].shifted(shifts).content)
        checks = [within(corner[name] + dict(shifts)[name], size) for name, size in view.unsure(shifts, ranges).items()]
        if checks:
            start = Pointer.at(select(reduce(and_, checks), start.address, zeros.address), GENERIC)
        starts[shifts] = start.cast(view.multiplier.word)
    return starts

"""Pixels laid out in one line, so that a filter tap is a fixed offset and the image is loaded once for all taps.

A position counts through the batch, the outer spatial axes, the strips of a wide image, and the last one or two axes.
Those have a few positions more than outputs, which hold the padding or the neighbouring strip's pixels.

If the width is a run-time size, so are the strips and their pitch. Taps and planes are then planned for the widest.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from ckiree.dialects import wgmma
from ckiree.dialects.memory import VECTOR_BYTES
from ckiree.dialects.values import (
    Bool,
    Int,
    Value,
    ceil_div,
    maximum,
    minimum,
    unravel,
    within,
)
from ckiree.limits import MOST_RUN_TIME_PIXELS
from ckiree.lowering.spec.expressions import Extent
from ckiree.lowering.spec.sizes import extent, is_below, typical
from ckiree.lowering.spec.specs import Convolution

_STRIP_WIDTHS = (30, 62)
_RUN_TIME_WIDTHS = (14, *_STRIP_WIDTHS, 126)


@dataclass(frozen=True)
class HaloAxis:
    """Along one axis, output o reads the source at o * stride + offset, for each of the offsets."""

    outputs: Extent
    sources: Extent
    stride: int
    offsets: tuple[int, ...]

    @property
    def first_shift(self) -> int:
        return min(self.offsets) // self.stride

    @property
    def reach(self) -> int:
        return max(self.offsets) // self.stride - self.first_shift

    def split(self, offset: int) -> tuple[int, int]:
        """A tap as the start of the strided line that it reads, and its distance along that line."""
        distance = offset // self.stride - self.first_shift
        return offset - distance * self.stride, distance

    @cached_property
    def shared_padding(self) -> int:
        """How many positions hold only zeros at both ends, so that one row's end can be the next one's start."""
        starts, length = {self.split(offset)[0] for offset in self.offsets}, self.outputs + self.reach

        def is_padding(position: Extent) -> bool:
            places = (position * self.stride + start for start in starts)
            return all(is_below(place, 0) or is_below(self.sources - 1, place) for place in places)

        shared = itertools.takewhile(lambda n: is_padding(n) and is_padding(length - 1 - n), range(self.reach))
        return len(list(shared))


def forward_windows(conv: Convolution) -> tuple[HaloAxis, ...]:
    return tuple(
        HaloAxis(
            axis.output, axis.input, axis.stride, tuple(f * axis.dilation - axis.padding for f in range(axis.filter))
        )
        for axis in conv.axes
    )


class Pixel(NamedTuple):
    batch: Int
    coordinates: list[Int]
    exists: Bool


@dataclass(frozen=True, kw_only=True)
class Positions:
    batch: Extent
    windows: tuple[HaloAxis, ...]
    sliding: int  # The last so many axes have their taps as offsets. Each tap of the others needs a copy of its own.
    strips: Extent = 1
    widest: int = 0  # The most that a pitch of run-time size can be.

    @staticmethod
    def choices(conv: Convolution, windows: tuple[HaloAxis, ...]) -> list["Positions"]:
        found, last = [Positions(batch=conv.batch, windows=windows, sliding=1)], windows[-1]
        if len(windows) > 1 and windows[-2].reach:
            # Narrow strips keep the rows above and below a tile, which it loads too, short.
            if isinstance(last.outputs, int):
                strips = {1} | {ceil_div(last.outputs, width) for width in _STRIP_WIDTHS}
                found += [replace(found[0], sliding=2, strips=count) for count in sorted(strips)]
            else:
                found += [found[0]._in_strips(width) for width in _RUN_TIME_WIDTHS if width > last.reach]
        if conv.most_pixels > MOST_RUN_TIME_PIXELS:
            return []
        return [each for each in found if typical(each.count) < 2**31 - 2**16]

    def _in_strips(self, width: int) -> "Positions":
        """As few strips as fit. One alone is a little wider, since its ends share their padding."""
        last = self.windows[-1]
        widest = width + max(last.reach - 1, 0)
        is_too_wide = minimum(maximum(last.outputs + last.reach - last.shared_padding - widest, 0), 1)
        strips = maximum(is_too_wide * ceil_div(last.outputs, widest - last.reach), 1)
        return replace(self, sliding=2, strips=strips, widest=widest)

    @property
    def record(self) -> dict[str, int]:
        """A schedule's fields. Its "strips" are their number, or if that varies, the most positions across one."""
        return {"sliding_axes": self.sliding, "strips": self.widest or typical(self.strips)}

    @property
    def outer(self) -> int:
        return len(self.windows) - self.sliding

    @cached_property
    def strip_width(self) -> Extent:
        return ceil_div(self.windows[-1].outputs, self.strips)

    @cached_property
    def pitches(self) -> list[Extent]:
        """Positions along each sliding axis."""
        pitches = [window.outputs + window.reach - window.shared_padding for window in self.windows[self.outer :]]
        last = self.windows[-1]
        return [*pitches[:-1], self.strip_width + last.reach - last.shared_padding * maximum(2 - self.strips, 0)]

    @cached_property
    def sizes(self) -> list[Extent]:
        return [self.batch, *(window.outputs for window in self.windows[: self.outer]), self.strips, *self.pitches]

    @cached_property
    def count(self) -> Extent:
        return math.prod(self.sizes)

    @property
    def varies(self) -> bool:
        return not isinstance(self.count, int)

    def tap(self, offsets: Sequence[int]) -> tuple[tuple[int, ...], int]:
        """For the offsets of all axes: the start of the plane that the tap reads, and how far ahead in it."""
        starts, ahead = list(offsets[: self.outer]), 0
        for window, offset in zip(self.windows[self.outer :], offsets[self.outer :]):
            start, distance = window.split(offset)
            starts.append(start)
            ahead = ahead * (self.widest or typical(self.pitches[-1])) + distance
        return tuple(starts), ahead

    def actual(self, ahead: int) -> Extent:
        """A distance that was planned for the widest pitch."""
        return extent(ahead // self.widest * self.pitches[-1] + ahead % self.widest) if self.widest else ahead

    def moved(self, pixels: wgmma.Matrix, ahead: int) -> wgmma.Matrix:
        """Each row of taps has one run-time start, so that all else stays a constant."""
        rows, columns = divmod(ahead, self.widest) if self.widest else (0, ahead)
        start = pixels.start + (self.pitches[-1] * (rows * pixels.row_bytes // VECTOR_BYTES) if rows else 0)
        return replace(pixels, start=start).moved(columns * pixels.row_bytes)

    def _coordinates(self, position: Value) -> tuple[Pixel, Int]:
        batch, *rest = unravel(position, self.sizes)
        strip, column = rest.pop(self.outer), rest[-1]
        return Pixel(batch, [*rest[:-1], strip * self.strip_width + column], within(position, self.count)), column

    def output(self, position: Value) -> Pixel:
        pixel, column = self._coordinates(position)
        exists = pixel.exists & (self.strips == 1 or column < self.strip_width)
        for window, coordinate in list(zip(self.windows, pixel.coordinates))[self.outer :]:
            exists &= coordinate < window.outputs
        return pixel._replace(exists=exists)

    def source(self, position: Value, starts: Sequence[Int]) -> Pixel:
        """What a plane holds at a position."""
        pixel, _ = self._coordinates(position)
        coordinates = [o * window.stride + start for o, window, start in zip(pixel.coordinates, self.windows, starts)]
        exists = pixel.exists
        for window, coordinate in zip(self.windows, coordinates):
            exists &= within(coordinate, window.sources)
        return Pixel(pixel.batch, coordinates, exists)

"""Pixels laid out in one line, so that a filter tap is a fixed offset and the image is loaded once for all taps.

A position counts through the batch, the outer spatial axes, the strips of a wide image, and the last one or two axes.
Those have a few positions more than outputs, which hold the padding or the neighbouring strip's pixels.

If the width is a run-time size, so are the strips and their pitch. Taps and planes are then planned for the widest.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

from ckiree.dialects import nvvm, wgmma
from ckiree.dialects.control import when
from ckiree.dialects.dtypes import I32, I64
from ckiree.dialects.memory import VECTOR_BYTES, Pointer
from ckiree.dialects.values import (
    Bool,
    Int,
    Value,
    ceil_div,
    maximum,
    minimum,
    round_up,
    select,
    unravel,
    value_of,
    within,
)
from ckiree.limits import MOST_RUN_TIME_PIXELS
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.streams import Stores
from ckiree.lowering.kernel.strips import WARPS
from ckiree.lowering.spec.expressions import Extent, Load
from ckiree.lowering.spec.sizes import divides, extent, is_below, typical
from ckiree.lowering.spec.specs import Convolution
from ckiree.lowering.spec.strides import strides_of

VECTOR = VECTOR_BYTES // 2  # Channels in one copy.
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


class Sets(NamedTuple):
    """A block's channels: a `number` of sets of `width`, each of `merged` whole groups or part of a wide one."""

    number: int
    width: int
    merged: int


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


@dataclass(frozen=True, kw_only=True)
class HaloImage:
    """A 16-bit tensor whose pixels start on whole vectors and hold each group's channels side by side."""

    load: Load
    spatial: str  # The letter of its coordinates' names.
    channel: str
    groups: int
    width: int  # Channels in a group.
    merged_unit: int  # Runs of so many groups start on whole vectors.
    adjacent: bool  # Whether each group follows the last one with no gap.

    @staticmethod
    def of(conv: Convolution, tensor: str) -> "HaloImage | None":
        load, sizes = conv.inputs[tensor], conv.sizes(tensor)
        if not isinstance(load, Load) or load.dtype.bits != 16 or not load.dtype.is_float:
            return None
        spatial, channel = ("i", "c") if tensor == "x" else ("o", "k")
        if not (linear := strides_of(load.offset, sizes)):
            return None
        first, strides = linear
        width, group_stride = sizes[channel], strides.pop("g", None)
        adjacent = group_stride in (width, None)
        whole = (width * conv.groups if adjacent else width) % VECTOR == 0
        starts = [
            first,
            *([] if adjacent else [group_stride]),
            *(s for name, s in strides.items() if name != channel),
        ]
        last = extent(sum((size - 1) * strides.get(name, 0) for name, size in sizes.items()))
        if not isinstance(last, int):
            if not conv.fills(tensor, load):
                return None
            last = conv.most_elements(tensor) - 1
        if (
            strides.get(channel, 1) != 1
            or not whole
            or any(s is None or typical(s) < 0 or not divides(VECTOR, s) for s in starts)
            or last >= 2**31 * VECTOR
        ):
            return None
        unit = VECTOR // math.gcd(width, VECTOR) if adjacent and conv.groups > 1 else 1
        return HaloImage(
            load=load,
            spatial=spatial,
            channel=channel,
            groups=conv.groups,
            width=width,
            merged_unit=unit,
            adjacent=adjacent,
        )

    def can_merge(self, groups: int) -> bool:
        """Whether the channels of so many groups can be copied as one run of whole vectors."""
        return groups % self.merged_unit == 0 and (groups == 1 or self.adjacent or self.width % VECTOR == 0)

    def merges(self, other_width: int) -> list[int]:
        """How many groups one set may hold, when the other image has so many channels in each."""
        counts = (
            1,
            *(n for n in (2, 4, 8, 16, 32) if n * max(self.width, other_width) <= 64 and n < 2 * self.groups + 8),
        )
        return [count for count in counts if self.can_merge(count)]

    def channels(self, block: Block, plane: "Plane", sets: "Sets", group: Int, first: Int = 0) -> tuple[Pointer, Bool]:
        """The channels of the first pixel that this thread copies, and whether they exist."""
        number, channel = unravel(plane.first_channel(block), (0, sets.width))
        member, channel = unravel(channel, (0, self.width)) if sets.merged > 1 else (0, first + channel)
        group += number * sets.merged + member
        wanted = (number < sets.number) & (member < sets.merged) & (group < self.groups) & (channel < self.width)
        at = self.load.rewrite(dict.fromkeys(self.load.indices - {"g", self.channel}, 0))
        return block.scope.bind(g=group, **{self.channel: channel}).pointer(at), wanted

    def vectors_to(self, pixel: Pixel) -> Value:
        """How many vectors a pixel lies after the first, or -1 if it does not exist."""
        names = ["n", *(f"{self.spatial}{axis}" for axis in range(len(pixel.coordinates)))]
        strides = [extent(self.load.offset.stride(name) // VECTOR) for name in names]
        strides = [each % 2**31 if isinstance(each, int) else each for each in strides]
        offset = sum(coordinate * stride for coordinate, stride in zip([pixel.batch, *pixel.coordinates], strides))
        return select(pixel.exists, value_of(offset, I32), -1)


@dataclass(frozen=True, kw_only=True)
class Plane:
    """Consecutive positions in shared memory: a row for each, in `slabs` of `width` channels."""

    positions: int
    slabs: int
    width: int

    @property
    def row_bytes(self) -> int:
        return 2 * self.width

    @property
    def rows(self) -> int:
        return round_up(self.positions, 8 * WARPS)

    @property
    def slab_bytes(self) -> int:
        # One more row puts the narrow slabs of a position in different banks.
        return (self.rows + (self.row_bytes < 128 and self.slabs > 1)) * self.row_bytes

    @property
    def bytes(self) -> int:
        return round_up(self.slabs * self.slab_bytes, 1024)

    @property
    def vectors(self) -> int:
        """In one position."""
        return self.slabs * self.width // VECTOR

    @property
    def lanes(self) -> int:
        """The lanes that copy one position."""
        return 1 << (self.vectors - 1).bit_length()

    def first_channel(self, block: Block) -> Int:
        """Which of a position's channels this thread copies."""
        return block.lane % self.lanes * VECTOR

    def copy(
        self, block: Block, warps: int, to: Pointer, source: Pointer, wanted: Bool, pixel_at: Callable[[Value], Value],
        used: Int,
    ) -> Stores:  # fmt: skip
        """So many warps start to fill the plane from each thread's `source` channels, or with zeros unless `wanted`.

        Each lane works out one row's pixel with `pixel_at`, and passes it to the lanes that copy that row. Only the
        `used` positions are loaded.
        """
        lanes, per_warp, stores = block.target.lanes, ceil_div(self.rows, warps), Stores()
        per_copy, is_even = lanes // self.lanes, self.rows % warps == 0
        first_row, my_row, channel = block.warp % warps * per_warp, block.lane // self.lanes, self.first_channel(block)
        column = channel // self.width * self.slab_bytes + channel % self.width * 2
        period = max(8, per_copy)  # The swizzle repeats every eight rows.
        places = [
            to + wgmma.swizzle((first_row + my_row + row) * self.row_bytes + column, self.row_bytes)
            for row in range(0, period, per_copy)
        ]
        has_slab = self.lanes == self.vectors or channel < self.vectors * VECTOR
        own_rows = per_warp if is_even else minimum(per_warp, self.rows - first_row)
        for batch in range(0, per_warp, lanes):
            row = first_row + batch + block.lane
            pixels = value_of(pixel_at(row))
            if used != self.rows:
                pixels = select(row < used, pixels, -1)
            for row in range(batch, min(batch + lanes, per_warp), per_copy):
                pixel = block.from_lane(pixels, my_row + (row - batch))
                place = places[row % period // per_copy] + row // period * period * self.row_bytes
                is_due = has_slab & (is_even and row + per_copy <= per_warp or my_row < own_rows - row)
                stores += _copy_vector(block, place, source + pixel.resize(I64) * VECTOR, is_due, wanted & (pixel >= 0))
        return stores


def _copy_vector(block: Block, to: Pointer, source: Pointer, is_due: Bool, exists: Bool) -> Stores:
    if not block.target.is_cuda:
        return [partial(to.cast(source.dtype).store, source.load_if(is_due & exists, VECTOR), where=is_due)]
    with when(is_due):
        nvvm.copy_async(to, source, VECTOR_BYTES, valid=exists)
    return []

"""Pixels laid out in one line, so that a filter tap is a fixed offset and the image is loaded once for all taps.

A position counts through the batch, the outer spatial axes, the strips of a wide image, and the last one or two axes.
Those have a few positions more than outputs, which hold the padding or the neighbouring strip's pixels.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ckiree.dialects import nvvm, wgmma
from ckiree.dialects.control import when
from ckiree.dialects.dtypes import I32, I64
from ckiree.dialects.memory import VECTOR_BYTES, Pointer
from ckiree.dialects.values import Bool, Int, Value, ceil_div, round_up, select, unravel, value_of, within
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.spec.expressions import Load
from ckiree.lowering.spec.specs import Convolution
from ckiree.lowering.spec.strides import static_strides

VECTOR = VECTOR_BYTES // 2  # Channels in one copy.
_WARPS = wgmma.THREADS // 32
_STRIP_WIDTHS = (30, 62)


@dataclass(frozen=True)
class HaloAxis:
    """Along one axis, output o reads the source at o * stride + offset, for each of the offsets."""

    outputs: int
    sources: int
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

    @property
    def shared_padding(self) -> int:
        """How many positions hold only zeros at both ends, so that one row's end can be the next one's start."""
        starts, length = {self.split(offset)[0] for offset in self.offsets}, self.outputs + self.reach

        def is_padding(position: int) -> bool:
            return not any(0 <= position * self.stride + start < self.sources for start in starts)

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
    batch: int
    windows: tuple[HaloAxis, ...]
    sliding: int  # The last so many axes have their taps as offsets. Each tap of the others needs a copy of its own.
    strips: int

    @staticmethod
    def choices(batch: int, windows: tuple[HaloAxis, ...]) -> list["Positions"]:
        found = [Positions(batch=batch, windows=windows, sliding=1, strips=1)]
        if len(windows) > 1 and windows[-2].reach:
            # Narrow strips keep the rows above and below a tile, which it loads too, short.
            strips = {1} | {ceil_div(windows[-1].outputs, width) for width in _STRIP_WIDTHS}
            found += [Positions(batch=batch, windows=windows, sliding=2, strips=count) for count in sorted(strips)]
        return [each for each in found if each.count < 2**31 - 2**16]

    @property
    def outer(self) -> int:
        return len(self.windows) - self.sliding

    @property
    def strip_width(self) -> int:
        return ceil_div(self.windows[-1].outputs, self.strips)

    @cached_property
    def pitches(self) -> list[int]:
        """Positions along each sliding axis."""
        pitches = [window.outputs + window.reach - window.shared_padding for window in self.windows[self.outer :]]
        return pitches if self.strips == 1 else [*pitches[:-1], self.strip_width + self.windows[-1].reach]

    @cached_property
    def sizes(self) -> list[int]:
        return [self.batch, *(window.outputs for window in self.windows[: self.outer]), self.strips, *self.pitches]

    @property
    def count(self) -> int:
        return math.prod(self.sizes)

    def tap(self, offsets: Sequence[int]) -> tuple[tuple[int, ...], int]:
        """For the offsets of all axes: the start of the plane that the tap reads, and how far ahead in it."""
        starts, ahead = list(offsets[: self.outer]), 0
        for window, pitch, offset in zip(self.windows[self.outer :], self.pitches, offsets[self.outer :]):
            start, distance = window.split(offset)
            starts.append(start)
            ahead = ahead * pitch + distance
        return tuple(starts), ahead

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
        if not (linear := static_strides(load.offset, sizes)):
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
        last = sum((size - 1) * (strides.get(name) or 0) for name, size in sizes.items()) // VECTOR
        if (
            strides.get(channel, 1) != 1
            or not whole
            or any(s is None or s < 0 or s % VECTOR for s in starts)
            or last >= 2**31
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
        at = self.load.rewrite(dict.fromkeys(self.load.names - {"g", self.channel}, 0))
        return block.scope.bind(g=group, **{self.channel: channel}).pointer(at), wanted

    def vectors_to(self, pixel: Pixel) -> Value:
        """How many vectors a pixel lies after the first, or -1 if it does not exist."""
        names = ["n", *(f"{self.spatial}{axis}" for axis in range(len(pixel.coordinates)))]
        strides = ((self.load.offset.stride(name).static or 0) // VECTOR % 2**31 for name in names)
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
        return round_up(self.positions, 8 * _WARPS)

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
        self, block: Block, to: Pointer, source: Pointer, wanted: Bool, pixel_at: Callable[[Value], Value]
    ) -> None:
        """A warpgroup starts to fill the plane from each thread's `source` channels, or with zeros unless `wanted`.

        Each lane works out one row's pixel with `pixel_at`, and passes it to the lanes that copy that row.
        """
        per_warp, per_copy = self.rows // _WARPS, 32 // self.lanes
        first_row, my_row, channel = block.warp % _WARPS * per_warp, block.lane // self.lanes, self.first_channel(block)
        column = channel // self.width * self.slab_bytes + channel % self.width * 2
        period = max(8, per_copy)  # The swizzle repeats every eight rows.
        places = [
            to + wgmma.swizzle((first_row + my_row + row) * self.row_bytes + column, self.row_bytes)
            for row in range(0, period, per_copy)
        ]
        has_slab = self.lanes == self.vectors or channel < self.vectors * VECTOR
        for batch in range(0, per_warp, 32):
            row = first_row + batch + block.lane
            pixels = value_of(pixel_at(row))
            if self.rows > self.positions:
                pixels = select(row < self.positions, pixels, -1)
            for row in range(batch, min(batch + 32, per_warp), per_copy):
                pixel = block.from_lane(pixels, my_row + (row - batch))
                place = places[row % period // per_copy] + row // period * period * self.row_bytes
                with when(has_slab & (row + per_copy <= per_warp or my_row < per_warp - row)):
                    nvvm.copy_async(
                        place, source + pixel.resize(I64) * VECTOR, VECTOR_BYTES, valid=wanted & (pixel >= 0)
                    )

"""A banded schedule, and the shapes that follow from it.

A tile has some rows of the whole batch by some columns, and each warp takes one channel of it. Columns come in *runs*
of 8. A run of results is the sum of a few runs of the source, each times an 8 x 8 part of a filter row's band.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from ckiree.dialects.dtypes import DType
from ckiree.dialects.values import ceil_div, round_up
from ckiree.lowering.spec.epilogues import Epilogue
from ckiree.lowering.spec.expressions import Expr, Extent, Load, Poly
from ckiree.lowering.spec.specs import Convolution
from ckiree.lowering.spec.strides import contiguous_axis, main_load

RUN, ROWS, LANES = 8, 16, 32  # The rows are those of one instruction.
_SKEW_BYTES = 32  # Puts the planes of a pixel's second vector in other banks.
Tree = TypeVar("Tree", Expr, Epilogue)


@dataclass(frozen=True, kw_only=True)
class Banded:
    """`shares` blocks take turns on the tiles of the same channels."""

    channels: int
    rows: int
    columns: int
    filter_rows: int  # In one block. Only the weights' gradient has blocks for others.
    reads_ahead: bool  # Whether the next tile waits in registers meanwhile.
    shares: int = 1


class Access(NamedTuple):
    """An image is read or written in vectors of `lanes`, `along` "g" or "column"."""

    along: str
    lanes: int


@dataclass(frozen=True)
class Planes:
    """A tile of each channel in shared memory. Rows are an odd number of runs apart, and so in different banks."""

    channels: int
    rows: int
    columns: int
    dtype: DType

    @property
    def pitch(self) -> int:
        return self.columns // RUN // 2 * 2 * RUN + RUN

    def start(self, channel: Any) -> Any:
        return channel * self.rows * self.pitch + channel // RUN * (_SKEW_BYTES // self.dtype.bytes)

    @property
    def bytes(self) -> int:
        return self.start(self.channels) * self.dtype.bytes


@dataclass(frozen=True)
class Bands:
    """The source is the image that the filter slides over: dy in backward-data, else x. The other one is held."""

    conv: Convolution
    schedule: Banded

    @property
    def is_flipped(self) -> bool:
        return self.conv.direction == "x"

    @property
    def images(self) -> tuple[str, str]:
        """The source and the held one."""
        return ("y", "x") if self.is_flipped else ("x", "y")

    @property
    def dtype(self) -> DType:
        return self.conv.inputs[self.images[0]].dtype

    @cached_property
    def taps(self) -> list[int]:
        """This and the next are along the rows and the columns. In 1-D, the rows are the batch."""
        return [1, *(axis.filter for axis in self.conv.axes)][-2:]

    @cached_property
    def before(self) -> list[int]:
        return [0, *(axis.filter - 1 - axis.padding if self.is_flipped else axis.padding for axis in self.conv.axes)][
            -2:
        ]

    @property
    def height(self) -> Extent:
        return self.conv.axes[0].output if len(self.conv.axes) > 1 else 1

    @cached_property
    def all_rows(self) -> Extent:
        return self.conv.batch * self.height

    def width(self, image: str) -> Extent:
        return self.conv.axes[-1].input if image == "x" else self.conv.axes[-1].output

    def in_planes(self, tree: Tree, image: str) -> Tree:
        """In terms of "g", "row" and "column"."""
        *rows, (column, _), _, (channel, _) = self.conv.sizes(image).items()
        return tree.rewrite({column: Poly.of("column"), channel: 0}).flattened("row", dict(rows))

    @cached_property
    def accesses(self) -> dict[str, Access]:
        found = {}
        for image in self.images:
            load = main_load(self.conv.inputs.get(image, self.conv.epilogue.place), self.conv.sizes(image))
            assert isinstance(load, Load)
            extents = {"g": Poly.of(self.conv.groups), "column": Poly.of(self.width(image))}
            planes = self.in_planes(load, image)
            assert isinstance(planes, Load)
            found[image] = Access(*contiguous_axis(planes.offset, extents, RUN))
        return found

    @cached_property
    def _is_one_tile_wide(self) -> bool:
        return all(isinstance(each, int) and each <= self.schedule.columns for each in map(self.width, self.images))

    @cached_property
    def left(self) -> int:
        """The columns of the source's planes before the tile's own. Those that are always padding are left out."""
        along, lanes = self.accesses[self.images[0]]
        return 0 if self._is_one_tile_wide else round_up(self.before[1], lanes if along == "column" else 1)

    @property
    def shift(self) -> int:
        """Column c of a tile meets tap t in the source's column c + t + shift."""
        return self.left - self.before[1]

    @cached_property
    def distances(self) -> range:
        """From a held run to those of the source that it meets."""
        first, last, runs = (
            self.shift // RUN,
            ceil_div(self.shift + self.taps[1] - 1, RUN),
            self.schedule.columns // RUN,
        )
        return range(max(first, 1 - runs), min(last + 1, runs)) if self._is_one_tile_wide else range(first, last + 1)

    @cached_property
    def source_runs(self) -> int:
        return round_up(self.schedule.columns // RUN + (0 if self._is_one_tile_wide else self.distances[-1]), 2)

    @cached_property
    def meetings(self) -> list[tuple[int, int]]:
        """Each instruction's run of held columns, and the first of its two runs of the source."""
        found = []
        for held in range(self.schedule.columns // RUN):
            first, end = max(held + self.distances[0], 0), min(held + self.distances.stop, self.source_runs)
            # Runs are loaded in pairs. To keep to those spares moving registers, but takes more sums of w.
            first -= first % 2 * ((end - first) % 2) * (self.conv.direction != "w")
            found += [(held, source) for source in range(first, end, 2)]
        return found

    @cached_property
    def pairs(self) -> list[int]:
        """The distances to the first runs of instructions."""
        return sorted({source - held for held, source in self.meetings})

    @cached_property
    def source_planes(self) -> Planes:
        schedule = self.schedule
        return Planes(schedule.channels, schedule.rows + schedule.filter_rows - 1, self.source_runs * RUN, self.dtype)

    @cached_property
    def held_planes(self) -> Planes:
        """Of dy, or of the sums."""
        dtype = self.dtype if self.conv.direction == "w" else self.conv.sum_type
        return Planes(self.schedule.channels, self.schedule.rows, self.schedule.columns, dtype)

    def planes(self, image: str) -> Planes:
        return self.source_planes if image == self.images[0] else self.held_planes

    @property
    def threads(self) -> int:
        return self.schedule.channels * LANES

    def vectors(self, image: str) -> int:
        """In a tile."""
        planes = self.planes(image)
        return planes.channels * planes.rows * planes.columns // self.accesses[image].lanes

    @property
    def filter_pitch(self) -> int:
        """A filter row in shared memory, with the zeros on both sides of its band."""
        return (len(self.distances) + 1) * RUN

    @property
    def band_sums(self) -> int:
        """One channel's sums for one row of the weights' gradient, before their diagonals are added up."""
        return len(self.pairs) * ROWS * RUN

    @cached_property
    def layout(self) -> tuple[int, int, int]:
        """In bytes: where the source's planes start, after a row of zeros, and the other operand; and the end."""
        schedule, source = self.schedule, self.source_planes
        first = source.pitch * self.dtype.bytes
        if self.conv.direction == "w":
            sums = schedule.channels * schedule.filter_rows * self.band_sums * self.conv.sum_type.bytes
            return first, first + source.bytes, max(first + source.bytes + self.held_planes.bytes, sums)
        second = first + max(source.bytes, self.held_planes.bytes)
        return first, second, second + schedule.channels * self.taps[0] * self.filter_pitch * self.dtype.bytes

    @cached_property
    def tiles(self) -> list[Extent]:
        sides = zip((self.all_rows, self.width(self.images[1])), (self.schedule.rows, self.schedule.columns))
        return [ceil_div(*each) for each in sides]

    @property
    def grid(self) -> list[int]:
        """Blocks with the same tiles run together, so that they share those in L2."""
        schedule = self.schedule
        return [
            schedule.shares,
            ceil_div(self.taps[0], schedule.filter_rows),
            ceil_div(self.conv.groups, schedule.channels),
        ]

    @property
    def blocks(self) -> int:
        return math.prod(self.grid)

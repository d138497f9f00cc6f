"""The direct schedule, and the division of work that follows from it."""

import math
from dataclasses import dataclass
from functools import cached_property

from ckiree.dialects.memory import VECTOR_BYTES
from ckiree.dialects.values import Int, ceil_div, maximum, round_up, unravel
from ckiree.lowering.schedules.direct.axes import ThreadAxis, window
from ckiree.lowering.spec.axes import Axis
from ckiree.lowering.spec.expressions import Extent, Load
from ckiree.lowering.spec.specs import Convolution


@dataclass(frozen=True, kw_only=True)
class Direct:
    """Each thread keeps a few channels' filters in registers and walks along one axis. Axis 0 is the batch."""

    walk: int
    tile: tuple[int, ...]  # A thread's indices of y along each axis; along the walk, those of one step.
    taps: tuple[int, ...]  # Unrolled along each axis.
    channels: int  # Of the held image, in one thread: a part of a group, or whole groups.
    threads: int = 128
    groups: int = 1  # In one block. Its other threads take other tiles.
    segments: int = 1  # The pieces into which a walk of typical size is cut.
    partials: int = 1  # In backward-weight, the blocks that share a filter.
    read_ahead: bool = False  # Whether a step's loads start in the step before, at a cost in registers.
    prefetch: int = 0  # How many steps before their loads L2 is asked for the operands.


def axes_of(conv: Convolution) -> tuple[Axis, ...]:
    return Axis(input=conv.batch, output=conv.batch, filter=1), *conv.axes


def images_of(conv: Convolution) -> tuple[str, str]:
    """The source and the held image."""
    return ("y", "x") if conv.direction == "x" else ("x", "y")


def group_width(conv: Convolution, image: str) -> int:
    return conv.c if image == "x" else conv.k


class Division:
    """How a schedule divides a convolution among blocks, threads and steps."""

    def __init__(self, conv: Convolution, schedule: Direct, segments: Extent | None = None) -> None:
        self.conv, self.schedule, self.segments = conv, schedule, segments or schedule.segments
        self.source, self.held = images_of(conv)
        self.source_width, self.held_width = group_width(conv, self.source), group_width(conv, self.held)
        self.sums_weights = conv.direction == "w"
        self.sums_both = conv.weights_gradient is not None
        self.windows = [
            window(axis, periods, taps, self.held == "x", number == schedule.walk)
            for number, (axis, periods, taps) in enumerate(zip(axes_of(conv), schedule.tile, schedule.taps))
        ]
        self.walk: ThreadAxis = self.windows[schedule.walk]
        self.parts = math.prod(each.parts for each in self.windows)
        self.parts_in_step = 1 if self.sums_weights else self.parts  # Sums of w have a block for each part.
        self.thread_weights = math.prod(schedule.taps) * self.source_width * schedule.channels
        self.source_channels = ceil_div(schedule.channels, self.held_width) * self.source_width
        self.group_blocks = ceil_div(conv.groups, schedule.groups)
        self.columns = self.group_blocks * self.parts // self.parts_in_step  # Blocks that work on the same tiles.
        self.lanes = schedule.groups * self.held_width // schedule.channels  # A block's threads on one tile.
        # A sum of y or x must see all its source rows, so segments overlap. Sums of w are added up afterwards.
        self.overlap = 0 if self.sums_weights else self.walk.lead

    def channels(self, image: str) -> int:
        """Of one thread."""
        return self.source_channels if image == self.source else self.schedule.channels

    def factor_offsets(self, window: ThreadAxis) -> tuple[int, ...]:
        """Of the weights' gradient's factor, in a step. It has a halo if the forward sums are taken again from it."""
        return window.fresh if window.walks else window.reached if self.conv.recomputed_y else window.owned

    def part(self, number: Int) -> list[Int]:
        """Which part of the filter that is along each axis."""
        counts = [each.parts for each in self.windows]
        return [index if count > 1 else 0 for index, count in zip(unravel(number, counts), counts)]

    @property
    def tiles_per_block(self) -> int:
        return self.schedule.threads // self.lanes

    def segments_near(self, wanted: Int) -> Int:
        """The most segments, up to `wanted`, of which none is empty."""
        steps = maximum(1, self.walk.steps.length - self.overlap)
        return ceil_div(steps, ceil_div(steps, wanted))

    @cached_property
    def segment_steps(self) -> Int:
        return ceil_div(self.walk.steps.length + self.overlap * (self.segments - 1), self.segments)

    @cached_property
    def counts(self) -> list[Int]:
        """The tiles, or segments, in each phase of each axis."""
        return [self.segments if each.walks else each.tiles for each in self.windows]

    @cached_property
    def tiles(self) -> Int:
        return math.prod(count * each.phases for count, each in zip(self.counts, self.windows))

    @cached_property
    def inner_axis(self) -> int:
        """The axis along which a block's tiles are neighbours."""
        divided = [axis for axis, count in enumerate(self.counts) if count * self.windows[axis].phases > 1]
        return divided[-1] if divided else self.schedule.walk

    @property
    def blocks(self) -> Int:
        if self.sums_weights:
            return self.columns * self.schedule.partials
        return self.columns * ceil_div(self.tiles, self.tiles_per_block)

    @property
    def filter_sizes(self) -> dict[str, int]:
        """The extents of a block's weights, or of its sums of them, in shared memory."""
        sizes = self.conv.sizes("w") | {"g": self.schedule.groups}
        if self.sums_weights:
            sizes |= {f"f{axis}": taps for axis, taps in enumerate(self.schedule.taps[1:])}
        return sizes

    @property
    def partials(self) -> int:
        """The blocks that each leave a share of the weights' gradient."""
        return self.blocks // self.group_blocks if self.sums_both else self.schedule.partials

    @property
    def scratch_bytes(self) -> int:
        partials = self.partials
        return partials * self.conv.elements("w") * self.conv.sum_type.bytes if partials > 1 else 0

    @property
    def epilogue_loads(self) -> tuple[list[Load], list[Load]]:
        """What an image's epilogue reads for each pixel, and for each channel alone, as far as it is read ahead."""
        conv, epilogue = self.conv, self.conv.epilogue
        if self.sums_weights or conv.most_pixels or not (epilogue.totals or epilogue.images):
            return [], []
        for_channels = [load for load in epilogue.loads if load.names <= {"g", "k", "c"}]
        return [load for load in epilogue.loads if load not in for_channels], for_channels

    @property
    def shared_bytes(self) -> int:
        each = sum(total.value.dtype.bytes for total in self.conv.totals)
        return self.weight_bytes + each * self.schedule.threads * self.schedule.channels

    @property
    def weight_bytes(self) -> int:
        copies = ceil_div(self.schedule.threads, self.lanes) if self.sums_weights or self.sums_both else 1
        size = copies * math.prod(self.filter_sizes.values()) * self.conv.sum_type.bytes
        return round_up(size, VECTOR_BYTES) if self.conv.totals else size

"""Forward and backward-data as one thing: a source image, swept by taps at fixed offsets, that gives another image.

Backward-data is a sweep for each phase of the strides, with only the taps that reach it, so no zeros are multiplied.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ckiree.dialects.memory import Pointer
from ckiree.dialects.values import Bool, Int, Value, ceil_div, select
from ckiree.lowering.kernel import store
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.engines import common_type
from ckiree.lowering.schedules.halo.layout import VECTOR, HaloAxis, HaloImage, Plane, Positions, forward_windows
from ckiree.lowering.spec.expressions import flatten, vector_width
from ckiree.lowering.spec.specs import Convolution, Output

_MOST_PHASES = 8
_MOST_TAPS = 128  # Each has instructions of its own; more would compile slowly.

Starts = tuple[int, ...]  # The source coordinates at which a plane starts.


class Tap(NamedTuple):
    number: int  # In the filter.
    ahead: int  # In its plane.


class Phase(NamedTuple):
    """The results at `start` plus whole `steps`, and their taps by the plane that they read."""

    start: tuple[int, ...]
    steps: tuple[int, ...]
    taps: dict[Starts, list[Tap]]


@dataclass(frozen=True)
class Sweep:
    conv: Convolution
    source: HaloImage
    positions: Positions
    phases: list[Phase]

    @staticmethod
    def choices(conv: Convolution) -> Iterator["Sweep"]:
        forward, strides = conv.direction == "y", tuple(axis.stride for axis in conv.axes)
        source = HaloImage.of(conv, "x" if forward else "y")
        if not source or common_type(source.load.dtype, conv.inputs["w"].dtype, conv.sum_type) != source.load.dtype:
            return
        steps = (1,) * len(strides) if forward else strides
        if math.prod(steps) > _MOST_PHASES or conv.taps > _MOST_TAPS or (conv.options.split_k or 1) > 1:
            return
        windows, phase_of = (forward_windows(conv), None) if forward else _backward_windows(conv)
        for positions in Positions.choices(conv.batch, windows):
            phases = {start: Phase(start, steps, {}) for start in itertools.product(*map(range, steps))}
            for number, tap in enumerate(itertools.product(*(range(axis.filter) for axis in conv.axes))):
                starts, ahead = positions.tap([window.offsets[f] for window, f in zip(windows, tap)])
                phase = tuple(phase_of[axis][f] if phase_of else 0 for axis, f in enumerate(tap))
                phases[phase].taps.setdefault(starts, []).append(Tap(number, ahead))
            yield Sweep(conv, source, positions, list(phases.values()))

    @property
    def forward(self) -> bool:
        return self.conv.direction == "y"

    @property
    def out_channels(self) -> int:
        return self.conv.k if self.forward else self.conv.c

    @cached_property
    def reaches(self) -> dict[Starts, int]:
        """For each plane, how many positions it needs past those of the results."""
        reaches: dict[Starts, int] = {}
        for starts, taps in (each for phase in self.phases for each in phase.taps.items()):
            reaches[starts] = max(reaches.get(starts, 0), *(tap.ahead for tap in taps))
        return reaches

    @cached_property
    def output(self) -> Output:
        """With the groups and their channels as one name, "channel"."""
        sizes = {"g": self.conv.groups, "k" if self.forward else "c": self.out_channels}
        return self.conv.output.rewrite(flatten("channel", sizes, self.conv.output))

    def store_lanes(self, groups: int = 1) -> int:
        """For blocks whose channels start and end with a run of so many groups."""
        return vector_width(self.output.place.offset, "channel", self.out_channels * groups, VECTOR)

    def copy(
        self, block: Block, plane: Plane, to: Pointer, channels: tuple[Pointer, Bool], first: Value, starts: Starts
    ) -> None:
        plane.copy(block, to, *channels, lambda row: self.source.vectors_to(self.positions.source(first + row, starts)))

    def write(
        self,
        block: Block,
        phase: Phase,
        first: Value,
        channels: tuple[Int, Int],
        lanes: int,
        sums: list[Value],
        staging: Pointer,
    ) -> None:
        """Stores the 64 positions from `first`, for a range of the result's channels."""
        sizes = {name: size for name, size in self.conv.sizes(self.conv.direction).items() if name[0] in "io"}

        def locate(row: Value) -> store.Row:
            pixel = self.positions.output(first + row)
            exists, names = pixel.exists, {"n": pixel.batch}
            for (name, size), position, start, step in zip(sizes.items(), pixel.coordinates, phase.start, phase.steps):
                names[name] = position * step + start
                exists &= size % step == 0 or names[name] < size
            scope = block.scope.bind(**{name: select(exists, value, 0) for name, value in names.items()})
            return store.Row(scope, exists, channels[0])

        rows = store.Rows(locate=locate, along="channel", end=channels[1], lanes=lanes)
        store.store_sums(block, [self.output], [sums], rows, staging)

    def write_clocks(self, columns: int, lanes: int) -> float:
        """Of a warpgroup, for 64 positions in all phases."""
        slowness = 1.5 if store.is_staged([self.output], lanes) else 4 if lanes > 1 else 12
        return len(self.phases) * (150 + columns * self.output.place.dtype.bytes * slowness)

    @property
    def moved_bytes(self) -> int:
        results = self.conv.elements(self.conv.direction) * self.output.place.dtype.bytes
        return results + self.conv.elements("x" if self.forward else "y") * self.source.load.dtype.bytes


def _backward_windows(conv: Convolution) -> tuple[tuple[HaloAxis, ...], list[list[int]]]:
    """Tap f joins input j * stride + p to output j - q, where (q, p) = divmod(f * dilation - padding, stride).

    Returns the windows, and each tap's p along each axis.
    """
    taps = [[divmod(f * axis.dilation - axis.padding, axis.stride) for f in range(axis.filter)] for axis in conv.axes]
    windows = (
        HaloAxis(ceil_div(axis.input, axis.stride), axis.output, 1, tuple(-q for q, _ in each))
        for axis, each in zip(conv.axes, taps)
    )
    return tuple(windows), [[p for _, p in each] for each in taps]

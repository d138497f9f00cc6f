"""Forward and backward-data as one thing: a source image, swept by taps at fixed offsets, that gives another image.

Backward-data is a sweep for each phase of the strides, with only the taps that reach it, so no zeros are multiplied.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from ckiree.dialects import nvvm, wgmma
from ckiree.dialects.control import fold, when
from ckiree.dialects.dtypes import F32, common_type
from ckiree.dialects.memory import Pointer
from ckiree.dialects.values import Int, Value, ceil_div, select, within
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.epilogue import registers
from ckiree.lowering.kernel.epilogue.fragments import Destination, Row
from ckiree.lowering.kernel.strips import Strips
from ckiree.lowering.rewrites.tf32 import nudged
from ckiree.lowering.schedules.halo.images import ROW_BYTES, Channels, HaloImage
from ckiree.lowering.schedules.halo.layout import HaloAxis, Positions, forward_windows
from ckiree.lowering.schedules.halo.planes import Plane, PlaneFilling
from ckiree.lowering.spec.axes import Axis
from ckiree.lowering.spec.epilogues import Epilogue
from ckiree.lowering.spec.sizes import divides
from ckiree.lowering.spec.specs import Convolution
from ckiree.lowering.targets import Target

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
    def choices(conv: Convolution, target: Target) -> Iterator["Sweep"]:
        forward, strides = conv.direction == "y", tuple(axis.stride for axis in conv.axes)
        source = _source(conv, target)
        if not source or common_type(source.dtype, conv.inputs["w"].dtype, conv.sum_type) != source.dtype:
            return
        steps = (1,) * len(strides) if forward else strides
        if math.prod(steps) > _MOST_PHASES or conv.taps > _MOST_TAPS or (conv.options.split_k or 1) > 1:
            return
        windows = forward_windows(conv) if forward else tuple(map(_backward_axis, conv.axes))
        for positions in Positions.choices(conv, windows):
            phases = {start: Phase(start, steps, {}) for start in itertools.product(*map(range, steps))}
            for number, tap in enumerate(itertools.product(*(range(axis.filter) for axis in conv.axes))):
                starts, ahead = positions.tap([window.offsets[f] for window, f in zip(windows, tap)])
                phase = tuple(0 if forward else axis.phase_of(f) for axis, f in zip(conv.axes, tap))
                phases[phase].taps.setdefault(starts, []).append(Tap(number, ahead))
            yield Sweep(conv, source, positions, list(phases.values()))

    @property
    def forward(self) -> bool:
        return self.conv.direction == "y"

    @property
    def k_major(self) -> bool:
        """Whether the weights lie along the summed channels in shared memory. wgmma can transpose only 16 bits."""
        return self.forward or self.source.dtype.bits > 16

    @property
    def weight_names(self) -> tuple[str, str]:
        """Of the weights' rows in shared memory, and of the channels along those."""
        return ("c", "k") if self.k_major and not self.forward else ("k", "c")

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
    def epilogue(self) -> Epilogue:
        """With the groups and their channels as one name, "channel"."""
        sizes = {"g": self.conv.groups, "k" if self.forward else "c": self.out_channels}
        return self.conv.epilogue.flattened("channel", sizes)

    def store_lanes(self, groups: int = 1) -> int:
        """For blocks whose channels start and end with a run of so many groups."""
        return registers.store_lanes(self.epilogue.stores[0], "channel", self.out_channels * groups)

    def lines(self, positions: Int) -> Int:
        """The strips that are written for so many positions."""
        return positions // wgmma.ROWS * len(self.phases)

    def filling(
        self, block: Block, warps: int, plane: Plane, to: Pointer, channels: Channels, first: Value, starts: Starts,
        results: int,
    ) -> PlaneFilling:  # fmt: skip
        """Of the plane for so many results from `first`."""
        return PlaneFilling(
            block=block,
            warps=warps,
            plane=plane,
            to=to,
            channels=channels,
            pixel_at=lambda row: self.source.vectors_to(self.positions.source(first + row, starts)),
            used=results + self.positions.actual(plane.positions - results),
        )

    def prefetch(self, block: Block, phase: Phase, first: Value, channels: tuple[Int, Int], columns: int) -> None:
        """Asks L2 for what the `write` of one strip reads of other images. Two threads share a row's lines."""
        if not (block.target.has_wgmma and self.epilogue.images):
            return
        thread = nvvm.opaque(block.thread % wgmma.THREADS)
        row = self._destination(block, phase, first, channels, 1).locate(thread // 2)
        for load in self.epilogue.images:
            line = ROW_BYTES // load.dtype.bytes
            for column in (thread % 2 * line + each for each in range(0, columns, 2 * line)):
                with when(row.exists & (column < columns) & within(row.first + column, channels[1])):
                    nvvm.prefetch(row.scope.bind(channel=row.first + column).pointer(load))

    def write(
        self, block: Block, strips: Strips, phase: Phase, first: Value, channels: tuple[Int, Int], groups: int,
        stack: list[list[Value]], staging: Pointer,
    ) -> None:  # fmt: skip
        """Stores the registers of each strip from position `first`. `groups` is as in `store_lanes`."""

        def write(first: Value, sums: list[Value]) -> None:
            destination = self._destination(block, phase, first, channels, groups)
            registers.finish_strip(block, self.epilogue, strips.fragment(block, sums), destination, staging)

        if len(stack) == 1:
            return write(first, stack[0])

        @fold(0, len(stack), stack)
        def _(number: Value, left: list[list[Value]]) -> list[list[Value]]:
            """The strips share their code. Registers have no addresses, so the others move up."""
            write(first + number * wgmma.ROWS, left[0])
            return [*left[1:], left[-1]]

    def _destination(
        self, block: Block, phase: Phase, first: Value, channels: tuple[Int, Int], groups: int
    ) -> Destination:
        sizes = {name: size for name, size in self.conv.sizes(self.conv.direction).items() if name[0] in "io"}

        def locate(row: Value) -> Row:
            pixel = self.positions.output(first + row)
            exists, names = pixel.exists, {"n": pixel.batch}
            for (name, size), position, start, step in zip(sizes.items(), pixel.coordinates, phase.start, phase.steps):
                names[name] = position * step + start
                exists &= divides(step, size) or names[name] < size
            scope = block.scope.bind(**{name: select(exists, value, 0) for name, value in names.items()})
            return Row(scope, exists, channels[0])

        line = self.lines(first) + self.phases.index(phase)
        return Destination(
            locate=locate, along="channel", end=channels[1], multiple=self.out_channels * groups, lines=(line, 0)
        )

    @property
    def moved_bytes(self) -> int:
        results = self.conv.typical.elements(self.conv.direction) * self.epilogue.moved_bytes
        return results + self.conv.typical.elements(self.conv.image) * self.source.element_bytes


def _source(conv: Convolution, target: Target) -> HaloImage | None:
    """Of 16 bits, or on Hopper of TF32."""
    is_f32 = all(each.dtype == F32 for each in conv.inputs.values())
    if not (is_f32 and conv.options.may_round_to_tf32 and target.has_wgmma):
        return HaloImage.of(conv, conv.image)
    if not conv.options.tf32:
        conv = replace(conv, inputs=conv.inputs | {conv.image: nudged(conv.inputs[conv.image])})
    return HaloImage.of(conv, conv.image, F32.bits)


def _backward_axis(axis: Axis) -> HaloAxis:
    """Its outputs are the steps of a phase, and its sources the convolution's outputs."""
    offsets = (axis.distance(axis.phase_of(tap), tap) // axis.stride for tap in range(axis.filter))
    return HaloAxis(ceil_div(axis.input, axis.stride), axis.output, 1, tuple(offsets))

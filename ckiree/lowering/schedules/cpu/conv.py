"""What the CPU's two convolution kernels share: a task's blocks, their panels, and the copy of the image."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from ckiree.dialects.control import fold, loop, when
from ckiree.dialects.dtypes import I64
from ckiree.dialects.memory import Pointer
from ckiree.dialects.values import Bool, Int, Value, ceil_div, round_up, unravel, value_of
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.scope import Scope
from ckiree.lowering.kernel.tile_walk import share
from ckiree.lowering.schedules.cpu.fetching import Fetch, Fetcher, Runs
from ckiree.lowering.schedules.cpu.moves import Index, Region, ScratchPanel, clear, clipped, pack
from ckiree.lowering.schedules.cpu.products import Sums
from ckiree.lowering.schedules.cpu.spreading import spread, word_of
from ckiree.lowering.schedules.cpu.views import Ranges, Shifts, View
from ckiree.lowering.spec.expressions import Poly, in_range


@dataclass(frozen=True, kw_only=True)
class CpuConv:
    """Each tuple has an entry for the batch and for each spatial axis, after pointwise axes have been merged."""

    # One step of the innermost loop multiplies these. Sums are pixels x vectors, or taps x channels x vectors.
    pixels: tuple[int, ...]
    taps: tuple[int, ...]
    channels: int
    vectors: int
    # What scratch holds at once.
    box: tuple[int, ...] = ()
    bundles: int = 0
    columns: int = 0
    depth: int = 0
    shares: int = 1  # The tasks that divide the boxes of the same channels.


@dataclass(frozen=True)
class CpuConvKernel(ABC):
    view: View
    schedule: CpuConv

    @cached_property
    def sizes(self) -> dict[str, int]:
        """Of the blocks."""
        schedule = self.schedule
        return dict(zip(self.view.sizes, (*schedule.box, schedule.bundles, schedule.columns, schedule.depth)))

    @cached_property
    def counts(self) -> dict[str, Int]:
        return {name: ceil_div(total, self.sizes[name]) for name, total in self.view.sizes.items()}

    @cached_property
    def pixel_names(self) -> list[str]:
        return [f"o{number}" for number in range(len(self.view.axes))]

    @property
    def slab_names(self) -> str:
        """The channels that a task keeps to."""
        return "gk" if self.view.result == "y" else "gkc"

    @property
    def slabs(self) -> int:
        return math.prod(self.counts[name] for name in self.slab_names)

    @property
    def boxes(self) -> Int:
        return math.prod(self.counts[name] for name in self.pixel_names)

    @property
    def strip(self) -> int:
        return self.schedule.vectors * self.view.multiplier.lanes

    @cached_property
    def image_panel(self) -> ScratchPanel:
        """It has the padding's zeros, and room for the register tiles that overhang."""
        view, schedule = self.view, self.schedule
        image = {"g": 0 if view.in_place else schedule.bundles}
        for number, (axis, steps, taps) in enumerate(zip(view.axes, schedule.box, schedule.taps)):
            surplus = (-axis.filter % taps) * axis.dilation * (view.result == "w")
            image[f"i{number}"] = view.words(f"i{number}", axis.span(steps) + surplus)
        channels = self._depth_words if view.side_by_side == 1 else view.words("c", view.c * view.side_by_side)
        return ScratchPanel((dict.fromkeys(image, 1) if self.borrows else image) | {"c": channels}, view.multiplier)

    @property
    def borrows(self) -> bool:
        """Whether tiles read x's words in memory. Its panel is then one pixel of zeros."""
        return False

    @property
    def _depth_words(self) -> int:
        return round_up(self.view.words("c", self.schedule.depth), self.schedule.channels)

    @cached_property
    def panels(self) -> tuple[ScratchPanel, ...]:
        """Of x, w and y."""
        view, schedule, multiplier, depth = self.view, self.schedule, self.view.multiplier, self._depth_words
        results = {"g": schedule.bundles}
        for name, axis, steps in zip(self.pixel_names, view.axes, schedule.box):
            results[name] = view.words(name, steps * axis.phases) * self.keeps_results
        weights = ScratchPanel(
            {"g": schedule.bundles, "f": view.taps, "c": depth, "k": schedule.columns}, multiplier, self.strip
        )
        if view.as_dots:
            weights = ScratchPanel({"g": schedule.bundles, "f": view.taps, "k": view.k, "c": depth}, multiplier)
        return self.image_panel, weights, ScratchPanel(results | {"k": schedule.columns}, multiplier, self.strip)

    @property
    def keeps_results(self) -> bool:
        """Whether y passes through scratch."""
        return True

    @property
    def scratch_bytes(self) -> int:
        return sum(panel.bytes for panel in self.panels)

    @abstractmethod
    def emit(self, block: Block) -> None:
        """The code of one task."""

    def enter(self, block: Block, image: Pointer) -> tuple[dict[str, Int], Int]:
        """Gives the origin of the task's channels, and its share. Padding that is the same in all boxes is zeroed."""
        whole = (axis for name, axis in zip(self.pixel_names, self.view.axes) if self.counts[name] == 1)
        if self.borrows or not self.view.in_place and any(axis.overhangs for axis in whole):
            clear(self.panels[0], image)
        part, slab = unravel(block.index, (0, self.slabs))
        return self._origin(slab, self.slab_names), part

    def each_block(self, block: Block, slab: Index, part: Int) -> Iterator[tuple[Index, Fetch]]:
        """Builds the loop over a task's blocks. It gives the origin of each, and what fetches a little of the next."""
        names = [name for name in self.sizes if name not in slab]
        first, count = share(self.boxes, self.schedule.shares, part)
        steps = math.prod(self.counts[name] for name in names if name not in self.pixel_names)
        first, end = first * steps, (first + count) * steps
        if not self.fetched or self.view.streams:
            for number in loop(first, end):
                yield {**slab, **self._origin(number, names)}, lambda: None
            return
        for number in loop(first, end + 1):  # The first turn only fetches, and the last only multiplies.
            coming = {**slab, **self._origin(number, names)}
            blocks = [
                (runs, self.region(block.scope, tensor, coming), (number < end) & self.touches(tensor, coming))
                for tensor, runs in self.fetched.items()
            ]
            fetcher = Fetcher.of(blocks, self.steps, block.shared + self.scratch_bytes)
            with when(number > first):
                yield {**slab, **self._origin(number - 1, names)}, fetcher.step
            fetcher.finish()

    @property
    def steps(self) -> float:
        """Of the innermost loop, in a typical block."""
        return 1

    def touches(self, tensor: str, origin: Index) -> Bool:
        """Whether a block reads or writes its part of one of the `moving` tensors."""
        return True

    @property
    def moving(self) -> str:
        """The tensors of which each block has a part of its own."""
        return "xy"

    @cached_property
    def fetched(self) -> dict[str, Runs]:
        """The tensors that are too large to be in the cache already."""
        view, sizes = self.view.typical, self.typical_sizes
        found = {name: Runs.of(view.large_load(name), view.touched(name, sizes), self.steps) for name in self.moving}
        return {tensor: runs for tensor, runs in found.items() if runs}

    @cached_property
    def typical_sizes(self) -> dict[str, int]:
        return {name: min(self.sizes[name], total) for name, total in self.view.typical.sizes.items()}

    def _origin(self, number: Int, names: Sequence[str]) -> dict[str, Int]:
        _, *places = unravel(number, [0, *(self.counts[name] for name in names)])
        return {name: place * self.sizes[name] for name, place in zip(names, places)}

    def extents(self, origin: Index) -> dict[str, Int]:
        return {name: clipped(self.sizes[name], start, self.view.sizes[name]) for name, start in origin.items()}

    def region(self, scope: Scope, tensor: str, origin: Index) -> Region:
        """The part of a tensor that the blocks at `origin` touch."""
        view, blocks, conditions = self.view, self.extents(origin), list(self.view.tensors[tensor].conditions)
        bounds = {name: (origin[name], blocks[name]) for name in {"x": "gc", "w": "gkc", "y": "gk"}[tensor]}
        if tensor == "w":
            bounds["f"] = 0, view.taps
        elif tensor == "y":
            for name, axis in zip(self.pixel_names, view.axes):
                start = origin[name] * axis.phases
                bounds[name] = start, clipped(self.sizes[name] * axis.phases, start, axis.output)
        else:
            bounds["c"] = origin["c"], blocks["c"] * view.side_by_side
            for number, (name, axis) in enumerate(zip(self.pixel_names, view.axes)):
                start, extent = origin[name] * axis.pace + axis.lowest, axis.span(blocks[name])
                if self.counts[name] == 1:  # The padding was zeroed.
                    start, extent = max(start, 0), min(start + extent, axis.input) - max(start, 0)
                elif axis.overhangs:
                    conditions.append(in_range(Poly.of(f"i{number}"), axis.input))
                bounds[f"i{number}"] = start, extent
        starts, extents = (dict(zip(bounds, each)) for each in zip(*bounds.values()))
        return Region(scope=scope, multiplier=view.multiplier, origin=starts, extents=extents, conditions=conditions)

    def pack_image(self, scope: Scope, origin: Index, start: Pointer) -> None:
        view, panel, region = self.view, self.panels[0], self.region(scope, "x", origin)
        axes = enumerate(zip(self.pixel_names, view.axes))
        corner = {f"i{number}": max(-axis.lowest, 0) for number, (name, axis) in axes if self.counts[name] == 1}
        inside = start.cast(view.multiplier.word) + panel.offset(corner)
        pack(view.tensors["x"].content, region, panel, inside, view.summed[0], f"i{len(view.axes) - 1}")

    def flat_tap(self, taps: Sequence[Int]) -> Int:
        flat = 0
        for axis, tap in zip(self.view.axes, taps):
            flat = flat * axis.filter + tap
        return flat

    def packed_image(self, start: Pointer, corner: Index, word: Int) -> Callable[[Shifts], Value]:
        """Reads x's panel at static distances from a corner and a word. Each lane gets its own group's word."""
        view, panel = self.view, self.panels[0]
        first = start.cast(view.multiplier.word) + panel.offset(corner)

        def read(shifts: Shifts) -> Value:
            pixel = dict(shifts)
            channel = word + pixel.pop("c", 0)
            return word_of(view, first + panel.offset(pixel), channel)

        return read

    def in_place(self, scope: Scope, tensor: str, corner: Index, ranges: Ranges) -> Callable[[Shifts], Value]:
        """Reads "x" or "y" in memory at static distances from a corner, checking what may reach the padding."""
        view, channel = self.view, "c" if tensor == "x" else "k"
        region = Region(
            scope=scope,
            multiplier=view.multiplier,
            origin={**corner, channel: 0},
            extents={channel: view.side_by_side * getattr(view, channel)},
        )

        def read(shifts: Shifts) -> Value:
            factor = view.tensors[tensor]
            for name, size in view.unsure(shifts, ranges).items():
                factor = factor.given(Poly.of(name), size)
            factor = factor.shifted(shifts)
            lanes = region.lanes({}, channel, view.multiplier.lanes).where(*factor.conditions)
            words = scope.convert(lanes.read(factor.content), view.multiplier.word)
            return spread(view, words) if tensor == "x" else words

        return read


def grid(sizes: Sequence[int]) -> list[tuple[int, ...]]:
    return list(itertools.product(*map(range, sizes)))


def sweep(start: Int, stop: Int, run: int, sums: Sums, add: Callable[[Int, int, Sums], Sums]) -> Sums:
    """`add(first, count, sums)` over a range, in runs. What is left is one shorter run, or if unknown, single steps."""
    if isinstance(start, int) and isinstance(stop, int):
        rest = (stop - start) % run
        if stop - start - rest == run:
            sums = add(start, run, sums)
        elif stop - start > run:
            sums = fold(value_of(start, I64), stop - rest, sums, run)(lambda first, sums: add(first, run, sums))
        return add(stop - rest, rest, sums) if rest else sums
    start, stop = value_of(start, I64), value_of(stop, I64)
    sums = fold(start, stop - (run - 1), sums, run)(lambda first, sums: add(first, run, sums))
    if run == 1:
        return sums
    return fold(stop - (stop - start) % run, stop, sums)(lambda first, sums: add(first, 1, sums))

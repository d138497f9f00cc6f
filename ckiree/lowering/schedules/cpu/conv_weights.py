"""Backward-weight on the CPU: each pixel adds an outer product to a register tile of taps x channels x channels."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial

from ckiree.dialects.control import when
from ckiree.dialects.memory import Pointer
from ckiree.dialects.values import Bool, Int, Value, ceil_div, maximum, minimum
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.scope import Scope
from ckiree.lowering.schedules.cpu.borrowing import can_borrow, is_words, pixel_starts
from ckiree.lowering.schedules.cpu.conv import CpuConvKernel, grid, sweep
from ckiree.lowering.schedules.cpu.fetching import Fetch
from ckiree.lowering.schedules.cpu.moves import Index, allocate, clear, mend, nested, pack, unpack
from ckiree.lowering.schedules.cpu.products import Sums, Term
from ckiree.lowering.schedules.cpu.spreading import word_of
from ckiree.lowering.schedules.cpu.views import Shifts

Factor = Callable[[list[Int], int], Callable[[Shifts], Value]]  # Reads x or y near a run of pixels.

_FEW_PRODUCTS = 256  # For each element. More repay a copy, which is read faster.
_RUN = 24  # The pixels that the first cache should hold.


class WeightKernel(CpuConvKernel):
    """A task sums its boxes in order. If several share the boxes, each writes the partial sums numbered "split"."""

    @cached_property
    def borrows(self) -> bool:
        view = self.view
        return self._spares_copy(view.k) and view.c % self.schedule.channels == 0 and can_borrow(view, _RUN)

    @cached_property
    def keeps_results(self) -> bool:
        view, is_whole = self.view, self.view.sizes["k"] % self.strip == 0
        return not (view.in_place or self._spares_copy(view.c) and is_whole and is_words(view, "y", _RUN))

    def _spares_copy(self, channels: int) -> bool:
        """Of the image that meets so many of the other's. Pairs need a copy, and depthwise views have chosen."""
        return not self.view.multiplier.paired and self.view.c > 1 and channels * self.view.taps <= _FEW_PRODUCTS

    def emit(self, block: Block) -> None:
        view, schedule, (_, sums_panel, gradient_panel) = self.view, self.schedule, self.panels
        image, sums, gradient = allocate(block.shared, self.panels)
        slab, part = self.enter(block, image)
        scope, tap_names = block.scope.bind(split=part), [f"f{number}" for number in range(len(view.axes))]
        steps = dict(zip(tap_names, schedule.taps)) | {"k": self.strip, "c": schedule.channels}
        tiles = self.extents(slab) | {name: axis.filter for name, axis in zip(tap_names, view.axes)}

        clear(sums_panel, sums)
        for origin, fetch in self.each_block(block, slab, part):
            if not (view.in_place or self.borrows):
                self.pack_image(scope, origin, image)
            if self.keeps_results:
                region = self.region(scope, "y", origin)
                pack(view.tensors["y"].content, region, gradient_panel, gradient, "o0", self.pixel_names[-1])
            for at in nested(tiles, steps):
                x = partial(self._image, scope, origin, image, at)
                y = partial(self._gradient, scope, origin, gradient, at)
                self._add_to_panel(at, self._multiply(origin, at, x, y, fetch), sums)
        results, epilogue = self.region(scope, "w", slab), view.tensors["w"].content
        if epilogue.terms:
            mend(sums_panel, sums, results, epilogue.terms)
        unpack(sums_panel, sums, results, epilogue)

    @property
    def steps(self) -> float:
        view, schedule, sizes = self.view, self.schedule, self.typical_sizes
        runs = math.prod(view.words(name, sizes[name]) / run for name, run in zip(self.pixel_names, schedule.pixels))
        taps = math.prod(ceil_div(axis.filter, taps) for axis, taps in zip(view.axes, schedule.taps))
        return runs * taps * sizes["g"] * ceil_div(sizes["k"], self.strip) * ceil_div(sizes["c"], schedule.channels)

    def _places(self) -> list[tuple[tuple[int, ...], int, int]]:
        """The taps, the channel and the first column of each vector of sums."""
        schedule, columns = self.schedule, range(0, self.strip, self.view.multiplier.lanes)
        return [(taps, c, k) for taps in grid(schedule.taps) for c in range(schedule.channels) for k in columns]

    def _multiply(self, origin: Index, at: Index, x: Factor, y: Factor, fetch: Fetch) -> Sums:
        multiplier, axes = self.view.multiplier, self.view.axes
        ranges = [self._pixels_in_image(number, origin, at[f"f{number}"]) for number in range(len(axes))]

        def over_pixels(outer: list[Int], is_single: bool, sums: Sums) -> Sums:
            def add(pixel: Int, count: int, sums: Sums, is_single: bool = is_single) -> Sums:
                if len(outer) + 1 < len(axes):
                    return over_pixels([*outer, pixel], is_single, sums)
                fetch()
                image, gradient = x([*outer, pixel], count), y([*outer, pixel], count)
                # An input that meets no gradient must be dropped, since infinity times zero is NaN.
                left = (lambda shifts: image(shifts) & 0xFFFF) if is_single else image
                return multiplier.add_products(sums, self._terms(count), left, gradient)

            number = len(outer)
            start, stop = ranges[number]
            if not (uneven := self.view.uneven) or number != uneven[0]:
                return sweep(start, stop, self.schedule.pixels[number], sums, add)
            pairs = minimum(stop, uneven[1] - origin[f"o{number}"])
            sums = sweep(start, pairs, self.schedule.pixels[number], sums, add)
            return sweep(pairs, stop, 1, sums, partial(add, is_single=True))

        return over_pixels([], False, dict.fromkeys(self._places(), multiplier.zeros()))

    def _inputs(self, at: Index, pixel: Sequence[Int]) -> dict[str, Int]:
        """Where a pixel meets the tile's first tap, counting the padding."""
        axes = enumerate(zip(self.view.axes, pixel))
        return {f"i{number}": step * axis.stride + at[f"f{number}"] * axis.dilation for number, (axis, step) in axes}

    def _gradient(
        self, scope: Scope, origin: Index, start: Pointer, at: Index, pixel: list[Int], _: int
    ) -> Callable[[Shifts], Value]:
        view, panel, lanes = self.view, self.panels[2], self.view.multiplier.lanes
        corner = {"g": at["g"], "k": at["k"], **dict(zip(self.pixel_names, pixel))}
        if self.keeps_results:
            first = start.cast(view.multiplier.word) + panel.offset(corner)
            return lambda shifts: (first + panel.offset(dict(shifts))).load(lanes)
        corner = {name: origin[name] + step for name, step in corner.items()}
        if view.in_place:
            return self.in_place(scope, "y", corner, {})
        scope = scope.bind(**corner)
        return lambda shifts: scope.pointer(view.tensors["y"].shifted(shifts).content).load(lanes, aligned=1)

    def _image(
        self, scope: Scope, origin: Index, start: Pointer, at: Index, pixel: list[Int], count: int
    ) -> Callable[[Shifts], Value]:
        view = self.view
        if not (view.in_place or self.borrows):
            return self.packed_image(start, {"g": at["g"], **self._inputs(at, pixel)}, at["c"])
        corner, ranges = self._inputs(at, [origin[name] + step for name, step in zip(self.pixel_names, pixel)]), {}
        for name, axis, taps, pixels in zip(corner, view.axes, self.schedule.taps, self.schedule.pixels):
            corner[name] -= axis.padding
            if taps > 1 or pixels > 1:  # Otherwise the loop leaves the padding out.
                last_tap = (axis.filter - 1) // taps * taps
                last = (axis.output - min(pixels, count)) * axis.stride + last_tap * axis.dilation
                ranges[name] = -axis.padding, last - axis.padding
        corner["g"] = origin["g"] + at["g"]
        if view.in_place:
            return self.in_place(scope, "x", corner, ranges)
        near = (shifts[:-1] for _, shifts, _ in self._terms(count))
        starts = pixel_starts(view, scope.bind(c=origin["c"]), corner, ranges, near, start)
        return lambda shifts: word_of(view, starts[shifts[:-1]], at["c"] + shifts[-1][1])

    def _pixels_in_image(self, number: int, origin: Index, tap: Int) -> tuple[Int, Int]:
        """The box's pixels along an axis, but for those at which a single tap meets padding."""
        axis, name = self.view.axes[number], f"o{number}"
        extent = self.view.words(name, self.extents({name: origin[name]})[name])
        if not axis.overhangs or self.schedule.taps[number] > 1 or self.schedule.pixels[number] > 1:
            return 0, extent
        first = origin[name] * axis.stride + tap * axis.dilation - axis.padding
        before, until = (ceil_div(maximum(edge - first, 0), axis.stride) for edge in (0, axis.input))
        stop = minimum(until, extent)
        return minimum(before, stop), stop

    def _terms(self, pixels: int) -> list[Term]:
        """Along the last axis, so that only the gradients under one window are in registers at a time."""
        axes, last, terms = self.view.axes, len(self.view.axes) - 1, []
        for pixel, (taps, channel, column) in itertools.product(range(pixels), self._places()):
            shifts = {f"i{number}": tap * axis.dilation for number, (axis, tap) in enumerate(zip(axes, taps))}
            shifts[f"i{last}"] += pixel * axes[last].stride
            left = (*reversed(shifts.items()), ("c", channel))
            terms.append(((taps, channel, column), left, ((f"o{last}", pixel), ("k", column))))
        return sorted(terms, key=lambda term: term[1])

    def _add_to_panel(self, at: Index, sums: Sums, start: Pointer) -> None:
        multiplier, panel = self.view.multiplier, self.panels[1]
        first_tap = self.flat_tap([at[f"f{number}"] for number in range(len(self.view.axes))])
        start = start.cast(multiplier.sum_type) + panel.offset({name: at[name] for name in "gkc"} | {"f": first_tap})
        for (taps, channel, column), total in sums.items():
            exists: Bool = True
            for number, (axis, tap, run) in enumerate(zip(self.view.axes, taps, self.schedule.taps)):
                if tap > (axis.filter - 1) % run:
                    exists = exists & (at[f"f{number}"] + tap < axis.filter)
            with when(exists):
                place = start + panel.offset({"f": self.flat_tap(taps), "c": channel, "k": column})
                place.store(place.load(multiplier.lanes) + total)

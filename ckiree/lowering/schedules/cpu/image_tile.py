"""The multiply-adds of one register tile of pixels x output channels, over taps and a block's channels."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from operator import and_

from ckiree.dialects import simd
from ckiree.dialects.control import branch
from ckiree.dialects.memory import Pointer
from ckiree.dialects.values import Bool, Int, Value, within
from ckiree.lowering.kernel.scope import Scope
from ckiree.lowering.schedules.cpu.borrowing import pixel_starts
from ckiree.lowering.schedules.cpu.conv import CpuConvKernel, grid, sweep
from ckiree.lowering.schedules.cpu.fetching import Fetch
from ckiree.lowering.schedules.cpu.moves import Index
from ckiree.lowering.schedules.cpu.products import Sums, Term
from ckiree.lowering.schedules.cpu.row_ends import LEAST_HALVED, spared
from ckiree.lowering.schedules.cpu.spreading import word_of
from ckiree.lowering.schedules.cpu.strips import strip_starts
from ckiree.lowering.schedules.cpu.views import Ranges, Shifts
from ckiree.lowering.spec.sizes import is_below

Runs = list[tuple[Int, int]]  # For each axis, the first of a step's taps and their number.

_SHORT_SUM = 32  # In words.


def has_long_sums(kernel: CpuConvKernel) -> bool:
    return kernel.view.words("c", kernel.schedule.depth) > _SHORT_SUM


@dataclass(frozen=True)
class ImageTile:
    """The register tile `at` a place in the blocks that start at `origin`."""

    kernel: CpuConvKernel
    scope: Scope
    origin: Index
    at: Index
    phases: Index
    image: Pointer
    weights: Pointer
    fetch: Fetch
    is_shortened: Bool = False
    is_whole: bool = False  # Whether all its pixels are known to exist.
    absent: int = 0  # The last steps of its rows, which are known not to.

    @cached_property
    def pixels(self) -> list[tuple[int, ...]]:
        """How far each lies from the first, in the result."""
        schedule = self.kernel.schedule
        distances = [
            [step * axis.phases + phase for step in range(steps) for phase in range(axis.phases_at_once(taps))]
            for axis, steps, taps in zip(self.kernel.view.axes, schedule.pixels, schedule.taps)
        ]
        return list(itertools.product(*distances))

    @cached_property
    def _columns(self) -> range:
        """The first of each vector of sums."""
        view = self.kernel.view
        return range(view.k) if view.as_dots else range(0, self.kernel.strip, view.multiplier.lanes)

    def multiply(self, depth: Int) -> Sums:
        """The sums of the block's channels, by pixel and first column."""
        view = self.kernel.view
        axes = zip(self.kernel.pixel_names, view.axes, self.kernel.schedule.pixels)
        # A run-time side may cut a tile at any pixel, so each pixel of such a tile has a check. A long sum hides that.
        is_short = view.in_place or self.kernel.borrows and not has_long_sums(self.kernel)
        fits = [
            self.origin[name] + self.at[name] + pixels <= axis.steps
            for name, axis, pixels in axes
            if is_short and pixels > 1 and not isinstance(axis.steps, int)
        ]
        columns = [0] if view.as_dots else self._columns
        like = dict.fromkeys(itertools.product(self.pixels, columns), view.multiplier.zeros())

        def either(condition: Bool, tile: ImageTile, otherwise: Callable[[], Sums]) -> Sums:
            return branch(condition, lambda: tile._multiply(depth), otherwise, like)

        def cut() -> Sums:
            """A row of run-time length often ends early in its last tile, which then skips its second half."""
            name, length = self.kernel.pixel_names[-1], self.kernel.schedule.pixels[-1]
            if view.in_place or isinstance(view.axes[-1].steps, int) or length < LEAST_HALVED:
                return self._multiply(depth)
            left = view.axes[-1].steps - self.origin[name] - self.at[name]
            half = replace(self, absent=length // 2)
            short = replace(self, absent=spared(length))
            longer = partial(either, self.is_shortened, short, lambda: self._multiply(depth))
            return either(left <= length - length // 2, half, longer)

        return either(reduce(and_, fits), replace(self, is_whole=True), cut) if fits else cut()

    def _multiply(self, depth: Int) -> Sums:
        view = self.kernel.view

        def over_taps(runs: Runs, sums: Sums) -> Sums:
            number = len(runs)
            if number == len(view.axes):
                return self._over_channels(runs, view.words("c", depth), sums)

            def add(tap: Int, count: int, sums: Sums) -> Sums:
                needed = count > 1 or self._reads_image(number, tap)
                return branch(needed, lambda: over_taps([*runs, (tap, count)], sums), lambda: sums, sums)

            return sweep(0, view.axes[number].filter, self.kernel.schedule.taps[number], sums, add)

        sums = over_taps([], dict.fromkeys(itertools.product(self.pixels, self._columns), view.multiplier.zeros()))
        if view.as_dots:
            return {(pixel, 0): simd.sums_of([sums[pixel, k] for k in self._columns]) for pixel in self.pixels}
        return sums

    def _first_input(self, number: int, tap: Int) -> Int:
        """Where the tile's first pixel meets a tap."""
        axis, name = self.kernel.view.axes[number], f"o{number}"
        return (self.origin[name] + self.at[name]) * axis.pace + axis.lowest + axis.place(self.phases[name], tap)

    def _reads_image(self, number: int, tap: Int) -> Bool:
        """Whether a tap belongs to the tile's phase, and meets more than padding."""
        axis, pixels = self.kernel.view.axes[number], self.kernel.schedule.pixels[number]
        meets, reach = axis.meets(self.phases[f"o{number}"], tap), (pixels - 1) * axis.pace
        return meets & within(self._first_input(number, tap) + reach, axis.input + reach) if axis.overhangs else meets

    def _over_channels(self, runs: Runs, words: Int, sums: Sums) -> Sums:
        kernel, multiplier = self.kernel, self.kernel.view.multiplier
        weights, terms = self._weights(kernel.flat_tap([tap for tap, _ in runs])), self._terms(runs)
        image = self._image(runs, terms)

        def add(word: Int, _: int, sums: Sums) -> Sums:
            self.fetch()
            return multiplier.add_products(sums, terms, image(word), lambda at: weights(at[0], at[1], word))

        if kernel.view.as_dots:
            return sweep(0, words // multiplier.lanes, 1, sums, lambda n, _, sums: add(n * multiplier.lanes, 1, sums))
        return sweep(0, words, 1, sums, add)

    def _weights(self, tap: Int) -> Callable[[int, int, Int], Value]:
        """Reads the vector so many taps and columns on, at a word of the block's channels."""
        view, panel, lanes = self.kernel.view, self.kernel.panels[1], self.kernel.view.multiplier.lanes
        if not view.has_packed_weights:
            start = self.weights.cast(view.multiplier.word) + panel.offset(
                {"g": self.at["g"], "f": tap, "k": self.at["k"]}
            )
            return lambda f, k, c: (start + panel.offset({"c": c}) + panel.offset({"f": f, "k": k})).load(lanes)
        scope = self.scope.bind(g=self.origin["g"] + self.at["g"], f=tap, c=self.origin["c"])
        columns = [self.origin["k"] + self.at["k"] + k for k in self._columns]
        starts = strip_starts(scope, view.tensors["w"].content, "k", columns, view.k, lanes)
        return lambda f, k, c: (starts[k // lanes] + c * lanes + f * view.c * lanes).load(lanes, aligned=1)

    def _image(self, runs: Runs, terms: list[Term]) -> Callable[[Int], Callable[[Shifts], Value]]:
        """For a word of the block's channels, what reads the pixels."""
        kernel, view = self.kernel, self.kernel.view
        if view.in_place:
            return lambda _: kernel.in_place(self.scope, "x", *self._window(runs))
        if not kernel.borrows:
            return lambda word: self._packed_image(runs, word)
        corner, ranges = self._window(runs)
        pixels = (shifts for _, shifts, _ in terms)
        starts = pixel_starts(view, self.scope.bind(c=self.origin["c"]), corner, ranges, pixels, self.image)
        return lambda word: lambda shifts: word_of(view, starts[shifts], word)

    def _packed_image(self, runs: Runs, word: Int) -> Callable[[Shifts], Value]:
        corner = {"g": self.at["g"]}
        for number, (axis, (tap, _)) in enumerate(zip(self.kernel.view.axes, runs)):
            corner[f"i{number}"] = self.at[f"o{number}"] * axis.pace + axis.place(self.phases[f"o{number}"], tap)
        return self.kernel.packed_image(self.image, corner, word)

    def _window(self, runs: Runs) -> tuple[Index, Ranges]:
        """Where a step's pixels start in memory, and where those of any such step may."""
        corner, ranges = {"g": self.origin["g"] + self.at["g"]}, {}
        for number, (axis, (tap, count)) in enumerate(zip(self.kernel.view.axes, runs)):
            corner[f"i{number}"], pixels = self._first_input(number, tap), self.kernel.schedule.pixels[number]
            if count > 1 or pixels > 1:  # Otherwise the tap was skipped if it meets padding.
                taps = [tap] if isinstance(tap, int) else range(axis.filter - count + 1)
                phases = range(axis.phases // axis.phases_at_once(count))
                places = [axis.lowest + axis.place(phase, tap) for phase in phases for tap in taps]
                last = (axis.steps - 1) // pixels * pixels
                last = axis.steps - pixels if self.is_whole and not isinstance(last, int) else last
                ranges[f"i{number}"] = min(places), max(places) + last * axis.pace
        return corner, ranges

    def _terms(self, runs: Runs) -> list[Term]:
        """In the image's order, so that each of its words is done with before the next is loaded."""
        terms = []
        firsts = [self._first_input(number, tap) for number, (tap, _) in enumerate(runs)]
        end = (self.kernel.schedule.pixels[-1] - self.absent) * self.kernel.view.axes[-1].phases
        pixels = [pixel for pixel in self.pixels if pixel[-1] < end]
        for taps, pixel in itertools.product(grid([count for _, count in runs]), pixels):
            shifts = []
            for number, (axis, tap) in enumerate(zip(self.kernel.view.axes, taps)):
                step, phase = divmod(pixel[number], axis.phases)
                shift = step * axis.pace + axis.place(phase, tap) - axis.place(0, 0)
                place = firsts[number] + shift if isinstance(firsts[number], int) else None
                is_padding = place is not None and (place < 0 or is_below(axis.input - 1, place))
                if is_padding or runs[number][1] > 1 and not axis.meets(phase, tap):
                    break
                shifts.append((f"i{number}", shift))
            else:
                terms += [((pixel, k), tuple(shifts), (self.kernel.flat_tap(taps), k)) for k in self._columns]
        return sorted(terms, key=lambda term: term[1])

"""Forward and backward-data on the CPU: a register tile of pixels x output channels, summed over taps and channels."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import and_

from ckiree.dialects import simd
from ckiree.dialects.control import branch, when
from ckiree.dialects.memory import Pointer
from ckiree.dialects.values import Bool, Int, Value, ceil_div, within
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.epilogue.mending import mended
from ckiree.lowering.kernel.scope import Scope
from ckiree.lowering.schedules.cpu.conv import CpuConvKernel, Shifts, grid, sweep
from ckiree.lowering.schedules.cpu.fetching import Fetch
from ckiree.lowering.schedules.cpu.lanes import Lanes, Write, is_contiguous, write_all
from ckiree.lowering.schedules.cpu.moves import Index, Region, allocate, nested, pack, unpack
from ckiree.lowering.schedules.cpu.next_tile import fetch_next_tile
from ckiree.lowering.schedules.cpu.products import Sums, Term
from ckiree.lowering.schedules.cpu.strips import strip_starts
from ckiree.lowering.spec.epilogues import Terms
from ckiree.lowering.spec.sizes import extent, is_below

Runs = list[tuple[Int, int]]  # For each axis, the first of a step's taps and their number.

LEAST_HALVED = 6  # Half of a shorter tile would wait for its own sums.


class ImageKernel(CpuConvKernel):
    @cached_property
    def writes_tiles(self) -> bool:
        """Whether sums go from registers to the output. Otherwise they are transposed on their way from scratch."""
        place = self.view.tensors["y"].content.place
        return is_contiguous(place, "k") or not any(is_contiguous(place, name) for name in [*self.pixel_names, "g"])

    @property
    def keeps_results(self) -> bool:
        return self.counts["c"] > 1 or not self.writes_tiles

    def emit(self, block: Block) -> None:
        view, schedule, scope, (_, weight_panel, sums_panel) = self.view, self.schedule, block.scope, self.panels
        image, weights, sums = allocate(block.shared, self.panels)
        slab, part = self.enter(block, image)
        turns = [axis.phases // axis.phases_at_once(taps) for axis, taps in zip(view.axes, schedule.taps)]

        def pack_weights(origin: Index) -> None:
            if not view.has_packed_weights:
                pack(view.tensors["w"].content, self.region(scope, "w", origin), weight_panel, weights, "c", "c")

        if is_one_step := self.counts["c"] == 1:
            pack_weights(slab | {"c": 0})
        for origin, fetch in self.each_block(block, slab, part):
            if not is_one_step:
                pack_weights(origin)
            extents, results = self.extents(origin), self.region(scope, "y", origin)
            for at in self._each_tile(scope, origin, image):
                for phases in nested(dict(zip(self.pixel_names, turns)), {}):
                    tile = _Tile(self, scope, origin, at, phases, image, weights, sums, fetch)
                    tile.finish(tile.multiply(extents["c"]), results)
            if not self.writes_tiles:
                with when(self.is_last_step(origin)):
                    unpack(sums_panel, sums, results, view.tensors["y"].content)

    def _each_tile(self, scope: Scope, origin: Index, image: Pointer) -> Iterator[Index]:
        """Builds the loops over a block's register tiles, and readies the image for them."""
        extents, steps = self.extents(origin), dict(zip(self.pixel_names, self.schedule.pixels)) | {"k": self.strip}
        if self.view.in_place:
            for at in nested({name: extents[name] for name in [*self.pixel_names, "g", "k"]}, steps):
                fetch_next_tile(scope, self, {name: origin[name] + at[name] for name in at}, at["g"])
                yield at
            return
        self.pack_image(scope, origin, image)
        yield from nested({name: extents[name] for name in ["g", *steps]}, steps)

    @property
    def steps(self) -> float:
        view, schedule, sizes = self.view, self.schedule, self.typical_sizes
        tiles = math.prod(ceil_div(sizes[name], pixels) for name, pixels in zip(self.pixel_names, schedule.pixels))
        runs = math.prod(ceil_div(axis.filter, taps) for axis, taps in zip(view.axes, schedule.taps))
        words = view.words("c", sizes["c"]) / (view.multiplier.lanes if view.as_dots else 1)
        return tiles * sizes["g"] * ceil_div(sizes["k"], self.strip) * runs * words

    @property
    def moving(self) -> str:
        return "xwy" if self.counts["c"] > 1 and not self.view.has_packed_weights else "xy"

    def touches(self, tensor: str, origin: Index) -> Bool:
        return tensor != "y" or self.is_last_step(origin)

    def is_last_step(self, origin: Index) -> Bool:
        return origin["c"] + self.schedule.depth >= self.view.c


@dataclass(frozen=True)
class _Tile:
    """The register tile `at` a place in the blocks that start at `origin`."""

    kernel: ImageKernel
    scope: Scope
    origin: Index
    at: Index
    phases: Index
    image: Pointer
    weights: Pointer
    sums: Pointer
    fetch: Fetch
    is_whole: bool = False  # Whether all its pixels are known to exist.
    absent: int = 0  # The last steps of its rows, which are known not to.

    @cached_property
    def _pixels(self) -> list[tuple[int, ...]]:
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
        # A run-time side may cut a tile at any pixel, so each read of such a tile has a check.
        fits = [
            self.origin[name] + self.at[name] + pixels <= axis.steps
            for name, axis, pixels in axes
            if view.in_place and pixels > 1 and not isinstance(axis.steps, int)
        ]
        columns = [0] if view.as_dots else self._columns
        like = dict.fromkeys(itertools.product(self._pixels, columns), view.multiplier.zeros())

        def either(condition: Bool, tile: _Tile) -> Sums:
            return branch(condition, lambda: tile._multiply(depth), lambda: self._multiply(depth), like)

        if fits:
            return either(reduce(and_, fits), replace(self, is_whole=True))
        # A row of run-time length often ends early in its last tile, which then skips its second half.
        name, length = self.kernel.pixel_names[-1], self.kernel.schedule.pixels[-1]
        if isinstance(view.axes[-1].steps, int) or length < LEAST_HALVED:
            return self._multiply(depth)
        left = view.axes[-1].steps - self.origin[name] - self.at[name]
        return either(left <= length - length // 2, replace(self, absent=length // 2))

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

        sums = over_taps([], dict.fromkeys(itertools.product(self._pixels, self._columns), view.multiplier.zeros()))
        if view.as_dots:
            return {(pixel, 0): simd.sums_of([sums[pixel, k] for k in self._columns]) for pixel in self._pixels}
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

        def add(word: Int, _: int, sums: Sums) -> Sums:
            self.fetch()
            image = self._image_in_place(runs) if kernel.view.in_place else self._packed_image(runs, word)
            return multiplier.add_products(sums, terms, image, lambda at: weights(at[0], at[1], word))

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

    def _packed_image(self, runs: Runs, word: Int) -> Callable[[Shifts], Value]:
        corner = {"g": self.at["g"]}
        for number, (axis, (tap, _)) in enumerate(zip(self.kernel.view.axes, runs)):
            corner[f"i{number}"] = self.at[f"o{number}"] * axis.pace + axis.place(self.phases[f"o{number}"], tap)
        start = self.image.cast(self.kernel.view.multiplier.word) + self.kernel.panels[0].offset(corner)
        return self.kernel.packed_image(start, {"c": word})

    def _image_in_place(self, runs: Runs) -> Callable[[Shifts], Value]:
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
        return self.kernel.in_place(self.scope, "x", corner, ranges)

    def _terms(self, runs: Runs) -> list[Term]:
        """In the image's order, so that each of its words is done with before the next is loaded."""
        terms = []
        firsts = [self._first_input(number, tap) for number, (tap, _) in enumerate(runs)]
        end = (self.kernel.schedule.pixels[-1] - self.absent) * self.kernel.view.axes[-1].phases
        pixels = [pixel for pixel in self._pixels if pixel[-1] < end]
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

    def finish(self, sums: Sums, results: Region) -> None:
        """Adds the sums of earlier channels, and keeps the total for the later ones, or writes it."""
        kernel, multiplier, panel = self.kernel, self.kernel.view.multiplier, self.kernel.panels[2]
        axes = dict(zip(kernel.pixel_names, kernel.view.axes))
        corner = {**self.at, **{name: self.at[name] * axis.phases + self.phases[name] for name, axis in axes.items()}}
        start = self.sums.cast(multiplier.sum_type) + panel.offset(corner)

        def kept(pixel: tuple[int, ...], column: int) -> Pointer:
            return start + panel.offset(dict(zip(axes, pixel), k=column))

        def add_kept() -> Sums:
            return {place: total + kept(*place).load(multiplier.lanes) for place, total in sums.items()}

        def keep() -> None:
            for place, total in totals.items():
                kept(*place).store(total)

        def located(pixel: tuple[int, ...], column: int) -> Write:
            tensor = stores.shifted(zip(axes, pixel))
            region, at = replace(results, conditions=tensor.conditions), corner | {"k": corner["k"] + column}
            lanes = region.lanes(at, "k", multiplier.lanes)
            exist = lanes.exist & self._exists(corner, pixel, column, results)
            return Write(replace(lanes, exist=exist), tensor.content.stores, [totals[pixel, column]])

        def write() -> None:
            simd.settle(list(totals.values()))
            write_all([located(*place) for place in totals])

        result = kernel.view.tensors["y"]
        stores = replace(result, content=replace(result.content, terms=None))
        totals = branch(self.origin["c"] > 0, add_kept, lambda: sums, sums)
        if terms := result.content.terms:
            totals = branch(
                kernel.is_last_step(self.origin),
                lambda: self._mended(terms, totals, corner, results),
                lambda: totals,
                totals,
            )
        branch(kernel.writes_tiles and kernel.is_last_step(self.origin), write, keep)

    def _mended(self, terms: Terms, sums: Sums, corner: Index, results: Region) -> Sums:
        def locate(offsets: Sequence[Int]) -> Lanes:
            at = {**corner, **{name: corner[name] + each for name, each in zip([*names, "k"], offsets)}}
            lanes = results.lanes(at, "k", self.kernel.view.multiplier.lanes, self.kernel.strip)
            return replace(lanes, exist=reduce(and_, (at[name] < results.extents[name] for name in names), lanes.exist))

        names = self.kernel.pixel_names
        found = mended(self.scope, terms, {(*pixel, k): each for (pixel, k), each in sums.items()}, locate)
        return {(pixel, k): found[*pixel, k] for pixel, k in sums}

    def _exists(self, corner: Index, pixel: tuple[int, ...], column: int, results: Region) -> Bool:
        """Only the pixels and the vectors that a last tile may lack are checked."""
        always = column <= (self.kernel.view.sizes["k"] - 1) % self.kernel.strip
        exists: Bool = always or corner["k"] + column < results.extents["k"]
        for number, (axis, steps) in enumerate(zip(self.kernel.view.axes, self.kernel.schedule.pixels)):
            last = extent((axis.output - 1) % (steps * axis.phases))
            if not is_below(pixel[number] // axis.phases * axis.phases + axis.phases - 2, last):
                exists = exists & (corner[f"o{number}"] + pixel[number] < results.extents[f"o{number}"])
        return exists

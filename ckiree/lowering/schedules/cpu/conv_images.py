"""Forward and backward-data on the CPU: a register tile of pixels x output channels, summed over taps and channels."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from operator import and_

from ckiree.dialects import simd
from ckiree.dialects.control import branch, when
from ckiree.dialects.dtypes import I64
from ckiree.dialects.memory import Pointer
from ckiree.dialects.values import Bool, Int, ceil_div, minimum, select, value_of
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.epilogue.mending import mended
from ckiree.lowering.kernel.scope import Scope
from ckiree.lowering.schedules.cpu.borrowing import can_borrow
from ckiree.lowering.schedules.cpu.conv import CpuConvKernel
from ckiree.lowering.schedules.cpu.image_tile import ImageTile, has_long_sums
from ckiree.lowering.schedules.cpu.lanes import Lanes, Write, is_contiguous, write_all
from ckiree.lowering.schedules.cpu.moves import Index, Region, allocate, nested, pack, unpack
from ckiree.lowering.schedules.cpu.next_tile import fetch_next_tile
from ckiree.lowering.schedules.cpu.products import Sums
from ckiree.lowering.schedules.cpu.row_ends import LEAST_HALVED, shortened, spared
from ckiree.lowering.schedules.cpu.view_axis import ViewAxis
from ckiree.lowering.spec.epilogues import Terms
from ckiree.lowering.spec.sizes import extent, is_below


class ImageKernel(CpuConvKernel):
    @cached_property
    def writes_tiles(self) -> bool:
        """Whether sums go from registers to the output. Otherwise they are transposed on their way from scratch."""
        place = self.view.tensors["y"].content.place
        return is_contiguous(place, "k") or not any(is_contiguous(place, name) for name in [*self.pixel_names, "g"])

    @cached_property
    def borrows(self) -> bool:
        inputs = map(ViewAxis.inputs, self.view.axes, self.schedule.pixels, self.schedule.taps)
        return can_borrow(self.view, math.prod(inputs))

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
            for nominal in self._each_tile(scope, origin, image):
                at, is_shortened, written = self._fitted(origin, nominal, results)
                for phases in nested(dict(zip(self.pixel_names, turns)), {}):
                    tile = _Tile(self, scope, origin, at, phases, image, weights, fetch, is_shortened, sums=sums)
                    tile.finish(tile.multiply(extents["c"]), written)
            if not self.writes_tiles:
                with when(self.is_last_step(origin)):
                    unpack(sums_panel, sums, results, view.tensors["y"].content)

    def _fitted(self, origin: Index, at: Index, results: Region) -> tuple[Index, Bool, Region]:
        """A tile's place, whether it is shortened, and the results up to its end. It may start before its box."""
        axis, name, length = self.view.axes[-1], self.pixel_names[-1], self.schedule.pixels[-1]
        is_free = self.borrows and not self.keeps_results and not isinstance(axis.steps, int)
        if not (is_free and has_long_sums(self) and length >= LEAST_HALVED):
            return at, False, results
        earlier, is_shortened = shortened(value_of(axis.steps, I64), length, origin[name] + at[name])
        start = at[name] - earlier
        end = (start + select(is_shortened, length - spared(length), length)) * axis.phases
        extents = {**results.extents, name: minimum(results.extents[name], end)}
        return {**at, name: start}, is_shortened, replace(results, extents=extents)

    def _each_tile(self, scope: Scope, origin: Index, image: Pointer) -> Iterator[Index]:
        """Builds the loops over a block's register tiles, and readies the image for them."""
        extents, steps = self.extents(origin), dict(zip(self.pixel_names, self.schedule.pixels)) | {"k": self.strip}
        if self.view.in_place:
            for at in nested({name: extents[name] for name in [*self.pixel_names, "g", "k"]}, steps):
                fetch_next_tile(scope, self, {name: origin[name] + at[name] for name in at}, at["g"])
                yield at
            return
        if not self.borrows:
            self.pack_image(scope, origin, image)
        names = [*self.pixel_names, "g", "k"] if self.borrows else ["g", *steps]
        yield from nested({name: extents[name] for name in names}, steps)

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
class _Tile(ImageTile):
    """With the way of its sums to the result."""

    kernel: ImageKernel
    sums: Pointer = field(kw_only=True)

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

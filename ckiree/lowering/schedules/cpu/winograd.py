"""A forward convolution on the CPU by Winograd's method, with weights that were transformed at compile time.

A tile of outputs is a few sums of products of transformed pixels and weights. Each of those is a matrix product.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from ckiree.dialects import simd
from ckiree.dialects.control import fold, loop
from ckiree.dialects.dtypes import I8, I64
from ckiree.dialects.memory import Pointer
from ckiree.dialects.values import Int, Value, ceil_div, maximum, minimum, round_up, value_of
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.scope import Scope
from ckiree.lowering.schedules.cpu.conv import CpuConv, CpuConvKernel, grid
from ckiree.lowering.schedules.cpu.moves import Index, ScratchPanel, allocate, clipped, mend, nested, unpack
from ckiree.lowering.schedules.cpu.products import Sums
from ckiree.lowering.schedules.cpu.transforms import Transform, transformed, transforms_of
from ckiree.lowering.schedules.cpu.views import View
from ckiree.lowering.spec.expressions import Load

_IMAGE, _SPECTRA, _PRODUCTS, _RESULTS = range(4)  # The panels.
_LEAST_BYTES_AHEAD = 2048


@dataclass(frozen=True, kw_only=True)
class CpuWinograd(CpuConv):
    """`pixels` is a tile of outputs, and the register tile has so many `rows` of those.

    The image is copied `depth` channels at a time, and results are written `written` columns at a time.
    """

    rows: int
    written: int

    @property
    def tiles(self) -> int:
        """In a box."""
        return math.prod(self.box) // math.prod(self.pixels)


@dataclass(frozen=True)
class WinogradKernel(CpuConvKernel):
    """Its `view` has whole tiles, so that all the pixels that a tile reads are defined."""

    schedule: CpuWinograd
    exact: View
    weights: Load  # Indexed by g, "strip", "product", c and a column in the strip.

    @staticmethod
    def of(view: View, schedule: CpuWinograd, weights: Load) -> "WinogradKernel":
        axes = (replace(axis, output=round_up(axis.output, size)) for axis, size in zip(view.axes, schedule.pixels))
        return WinogradKernel(replace(view, axes=tuple(axes)), schedule, view, weights)

    @cached_property
    def transforms(self) -> list[Transform]:
        return transforms_of(self.schedule.pixels, self.view.axes)

    @cached_property
    def products(self) -> list[tuple[int, ...]]:
        return grid([each.products for each in self.transforms])

    @cached_property
    def panels(self) -> tuple[ScratchPanel, ...]:
        """Of x, of its transform, of one strip's products, and of y."""
        schedule, multiplier = self.schedule, self.view.multiplier
        outer = {"product": len(self.products), "tile": max(schedule.tiles, schedule.rows)}
        return (
            self.image_panel,
            ScratchPanel({"g": schedule.bundles, **outer, "c": self.view.c}, multiplier),
            ScratchPanel({**outer, "k": self.strip}, multiplier),
            ScratchPanel(
                {**dict(zip(self.pixel_names, schedule.box)), "g": schedule.bundles, "k": schedule.written}, multiplier
            ),
        )

    @property
    def moving(self) -> str:
        return ""

    def emit(self, block: Block) -> None:
        schedule, scope = self.schedule, block.scope
        image, spectra, products, results = allocate(block.shared, self.panels)
        slab, part = self.enter(block, image)
        for origin, _ in self.each_block(block, slab | {"c": 0}, part):
            extents = self.extents(origin)
            for at in nested({"c": self.view.c}, {"c": schedule.depth}):
                self.pack_image(scope, {**origin, **at}, image)
                self._transform_image(extents, at["c"], image, spectra)
            for first in nested({"k": extents["k"]}, {"k": schedule.written}):
                column, columns = origin["k"] + first["k"], clipped(schedule.written, first["k"], extents["k"])
                for at in nested({"g": extents["g"], "k": columns}, {"k": self.strip}):
                    strip = scope.bind(g=origin["g"] + at["g"], strip=(column + at["k"]) // self.strip)
                    self._multiply(strip, extents, self._at(_SPECTRA, spectra, g=at["g"]), products)
                    self._transform_back(extents, products, self._at(_RESULTS, results, **at))
                self._write(scope, origin, column, columns, results)

    def _write(self, scope: Scope, origin: Index, column: Int, columns: Int, results: Pointer) -> None:
        box, epilogue = replace(self, view=self.exact).region(scope, "y", origin), self.view.tensors["y"].content
        region = replace(box, origin={**box.origin, "k": column}, extents={**box.extents, "k": columns})
        # A pixel that is not finite spoils a whole tile. An infinite one explains no NaN, so every term is looked at.
        mend(self.panels[_RESULTS], results, region, replace(epilogue.terms, image=None))
        unpack(self.panels[_RESULTS], results, region, epilogue)

    def _at(self, panel: int, start: Pointer, **at: Int) -> Pointer:
        return start.cast(self.view.multiplier.sum_type) + self.panels[panel].offset(at)

    def _tile_counts(self, extents: Index) -> dict[str, Int]:
        return {name: extents[name] // size for name, size in zip(self.pixel_names, self.schedule.pixels)}

    def _each_tile(self, extents: Index) -> Iterator[tuple[Int, list[Int]]]:
        """Builds the loops over a box's tiles, and gives the number and the first output of each."""
        counts = self._tile_counts(extents)
        for at in nested(counts, {}):
            number = 0
            for name, count in counts.items():
                number = number * count + at[name]
            yield number, [at[name] * size for name, size in zip(counts, self.schedule.pixels)]

    def _transform_image(self, extents: Index, first: Int, image: Pointer, spectra: Pointer) -> None:
        lanes, names = self.view.multiplier.lanes, [f"i{number}" for number in range(len(self.view.axes))]
        matrices = [each.inputs for each in self.transforms]
        for tile, outputs in self._each_tile(extents):
            corner = {name: output * axis.stride for name, output, axis in zip(names, outputs, self.view.axes)}
            for at in nested({"g": extents["g"], "c": clipped(self.schedule.depth, first, self.view.c)}, {"c": lanes}):
                source = self._at(_IMAGE, image, **corner, **at)
                target = self._at(_SPECTRA, spectra, g=at["g"], tile=tile, c=first + at["c"])
                places = grid([each.shape[1] for each in matrices])
                pixels = {each: self._at(_IMAGE, source, **dict(zip(names, each))).load(lanes) for each in places}
                for place, value in transformed(pixels, matrices).items():
                    self._at(_SPECTRA, target, product=self.products.index(place)).store(value)

    def _multiply(self, scope: Scope, extents: Index, spectra: Pointer, products: Pointer) -> None:
        """All the products of one strip. Their weights lie in one run of memory, which is fetched ahead."""
        rows, multiplier, lanes = self.schedule.rows, self.view.multiplier, self.view.multiplier.lanes
        tiles, depth = math.prod(self._tile_counts(extents).values()), self.view.c
        terms = [((i, k), i, k) for i in range(rows) for k in range(0, self.strip, lanes)]
        row_bytes = self.strip * multiplier.word.bytes
        step_bytes = ceil_div(row_bytes, ceil_div(self.schedule.tiles, rows))
        for product in loop(0, len(self.products)):
            weights = scope.bind(product=product).pointer(self.weights)
            for turn in loop(0, ceil_div(tiles, rows)):
                first = minimum(turn * rows, maximum(tiles - rows, 0))
                pixels = self._at(_SPECTRA, spectra, product=product, tile=first)
                coming = weights.cast(I8) + (max(depth * row_bytes, _LEAST_BYTES_AHEAD) + turn * (depth * step_bytes))

                @fold(value_of(0, I64), depth, {place: multiplier.zeros() for place, _, _ in terms})
                def sums(c: Value, sums: Sums) -> Sums:
                    for line in range(0, step_bytes, simd.LINE_BYTES):
                        simd.prefetch(coming + c * step_bytes + line)
                    return multiplier.add_products(
                        sums,
                        terms,
                        lambda i: self._at(_SPECTRA, pixels + c, tile=i).load(),
                        lambda k: (weights + c * self.strip + k).load(lanes, aligned=1),
                    )

                kept = self._at(_PRODUCTS, products, product=product, tile=first)
                for (i, k), total in sums.items():
                    self._at(_PRODUCTS, kept, tile=i, k=k).store(total)

    def _transform_back(self, extents: Index, products: Pointer, results: Pointer) -> None:
        lanes = self.view.multiplier.lanes
        for tile, outputs in self._each_tile(extents):
            for at in nested({"k": self.strip}, {"k": lanes}):
                source = self._at(_PRODUCTS, products, tile=tile, **at)
                target = self._at(_RESULTS, results, **dict(zip(self.pixel_names, outputs)), **at)
                sums = {
                    each: self._at(_PRODUCTS, source, product=n).load(lanes) for n, each in enumerate(self.products)
                }
                for place, value in transformed(sums, [each.results for each in self.transforms]).items():
                    self._at(_RESULTS, target, **dict(zip(self.pixel_names, place))).store(value)

"""Positions of an image in shared memory, and how threads fill them.

A computed image is transformed by the thread that copied each vector. CUDA's copies bypass the registers, so there it
is transformed in place once it has landed, and its further tensors wait in layers behind the first. Padding stays zero.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from ckiree.dialects import nvvm
from ckiree.dialects.control import loop, when
from ckiree.dialects.dtypes import I32, I64
from ckiree.dialects.memory import VECTOR_BYTES, Pointer
from ckiree.dialects.values import Bool, Int, Value, ceil_div, minimum, round_up, select, value_of
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.streams import Stores
from ckiree.lowering.kernel.strips import WARPS, Strips
from ckiree.lowering.kernel.swizzles import Swizzle
from ckiree.lowering.schedules.halo.images import Channels, HaloImage

_VECTORS_AT_ONCE = 4  # That a thread transforms, so that their latencies overlap.


@dataclass(frozen=True, kw_only=True)
class Plane:
    """Consecutive positions: a row for each, in `slabs` of `width` channels."""

    image: HaloImage
    strips: Strips
    positions: int
    slabs: int
    width: int
    transposed: bool = False  # Whether positions are the depth of its products.

    @property
    def row_bytes(self) -> int:
        return self.width * self.image.dtype.bytes

    @property
    def swizzle(self) -> Swizzle:
        return self.strips.swizzle(self.row_bytes, transposed=self.transposed)

    @property
    def rows(self) -> int:
        return round_up(self.positions, 8 * WARPS)

    @property
    def slab_bytes(self) -> int:
        """A few more rows put narrow slabs in different banks, for the positions that eight lanes copy."""
        is_narrow = self.row_bytes < 128 and self.slabs > 1
        return (self.rows + is_narrow * ceil_div(8, self.lanes)) * self.row_bytes

    @cached_property
    def layer_bytes(self) -> int:
        return round_up(self.slabs * self.slab_bytes, self.strips.alignment)

    @property
    def bytes(self) -> int:
        return self.layer_bytes * (len(self.image.tensors) if self.strips.target.is_cuda else 1)

    @property
    def vectors(self) -> int:
        """In one position."""
        return self.slabs * self.width // self.image.vector

    @property
    def lanes(self) -> int:
        """The lanes that copy one position."""
        return 1 << (self.vectors - 1).bit_length()

    def first_channel(self, block: Block) -> Int:
        """Which of a position's channels this thread copies."""
        return block.lane % self.lanes * self.image.vector


def transform_registers(*images: HaloImage) -> int:
    """About those that a thread needs to transform one image after another."""
    vectors = _VECTORS_AT_ONCE * VECTOR_BYTES // 4
    return max((each.parameter_registers + len(each.tensors) * vectors for each in images if each.transform), default=0)


@dataclass(frozen=True, kw_only=True)
class PlaneFilling:
    """So many `warps` fill a plane with their threads' channels, or with zeros where those or a pixel do not exist.

    Each lane works out one row's pixel with `pixel_at`, and passes it to the lanes that copy that row.
    """

    block: Block
    warps: int
    plane: Plane
    to: Pointer
    channels: Channels
    pixel_at: Callable[[Value], Value]
    used: Int  # Later positions are not loaded.

    def start(self) -> Stores:
        block, plane, stores = self.block, self.plane, Stores()
        lanes, per_warp, per_copy = block.target.lanes, self._per_warp, self._per_copy
        first_row, my_row, column = self._corner()
        period = max(plane.swizzle.period_bytes // plane.row_bytes, per_copy)
        places = [self._place(first_row + my_row + row, column) for row in range(0, period, per_copy)]
        has_slab, own_rows = self._has_slab(), self._own_rows(first_row)
        parameters = [] if block.target.is_cuda else self._parameters()
        for batch in range(0, per_warp, lanes):
            pixels = self._pixels(first_row + batch + block.lane)
            for row in range(batch, min(batch + lanes, per_warp), per_copy):
                pixel = block.from_lane(pixels, my_row + (row - batch))
                place = places[row % period // per_copy] + row // period * period * plane.row_bytes
                is_due = has_slab & (self._is_even and row + per_copy <= per_warp or my_row < own_rows - row)
                sources = [each + pixel.resize(I64) * plane.image.vector for each in self.channels.sources]
                exists = self.channels.exist & (pixel >= 0)
                if block.target.is_cuda:
                    with when(is_due):
                        for layer, source in enumerate(sources):
                            nvvm.copy_async(place + layer * plane.layer_bytes, source, VECTOR_BYTES, valid=exists)
                else:
                    loaded = [source.load_if(is_due & exists, plane.image.vector) for source in sources]
                    stores.append(partial(self._store, place, loaded, parameters, is_due, exists))
        return stores

    def finish(self) -> None:
        """On CUDA, after this thread's copies have landed."""
        block, plane, image = self.block, self.plane, self.plane.image
        if not image.transform:
            return
        (first_row, my_row, column), parameters, lanes = self._corner(), self._parameters(), block.target.lanes
        own_rows, at_once = self._own_rows(first_row), min(_VECTORS_AT_ONCE * self._per_copy, lanes)
        is_whole = self._is_even and self._per_warp % at_once == 0
        for batch in loop(0, own_rows, lanes):
            pixels = self._pixels(first_row + batch + block.lane)
            for first in loop(0, minimum(own_rows - batch, lanes), at_once):
                pending = []
                for row in (first + my_row + offset for offset in range(0, at_once, self._per_copy)):
                    place = self._place(first_row + batch + row, column)
                    is_due = self._has_slab() & (is_whole or batch + row < own_rows)
                    exists = self.channels.exist & (block.from_lane(pixels, row) >= 0)
                    layers = (place + layer * plane.layer_bytes for layer in range(len(image.tensors)))
                    loaded = [each.cast(I32).load_if(is_due, VECTOR_BYTES // 4) for each in layers]
                    pending.append(partial(self._store, place, loaded, parameters, is_due, exists))
                for store in pending:
                    store()

    def _store(self, place: Pointer, loaded: Sequence[Value], parameters: list[Value], due: Bool, exists: Bool) -> None:
        image, vector = self.plane.image, loaded[0]
        if image.transform:
            elements = [self.plane.strips.opaque(each).bitcast(load.dtype) for each, load in zip(loaded, image.tensors)]
            given = [*elements, *parameters]
            vector = self.block.scope.evaluate(image.transform.values[0], lanes=image.vector, sums=given)
            vector = self.plane.strips.opaque(select(exists, vector.bitcast(I32), 0))
        self.plane.swizzle.store(place, vector, due)

    def _parameters(self) -> list[Value]:
        """They are read again for each plane, so that they take no registers in between."""
        if not (transform := self.plane.image.transform):
            return []
        channel = self.plane.strips.opaque(value_of(select(self.channels.exist, self.channels.first, 0)))
        scope = self.block.scope.bind(channel=channel)
        return [scope.evaluate(each, along="channel", lanes=self.plane.image.vector) for each in transform.fixed]

    @property
    def _per_warp(self) -> int:
        return ceil_div(self.plane.rows, self.warps)

    @property
    def _per_copy(self) -> int:
        """The rows of one instruction."""
        return self.block.target.lanes // self.plane.lanes

    @property
    def _is_even(self) -> bool:
        return self.plane.rows % self.warps == 0

    def _corner(self) -> tuple[Int, Int, Int]:
        """The warp's first row, and the thread's row and byte within one instruction."""
        block, plane = self.block, self.plane
        first_row, my_row = block.warp % self.warps * self._per_warp, block.lane // plane.lanes
        slab, channel = plane.first_channel(block) // plane.width, plane.first_channel(block) % plane.width
        return first_row, my_row, slab * plane.slab_bytes + channel * plane.image.dtype.bytes

    def _has_slab(self) -> Bool:
        plane = self.plane
        return plane.lanes == plane.vectors or plane.first_channel(self.block) < plane.vectors * plane.image.vector

    def _own_rows(self, first_row: Int) -> Int:
        return self._per_warp if self._is_even else minimum(self._per_warp, self.plane.rows - first_row)

    def _place(self, row: Int, column: Int) -> Pointer:
        return self.to + self.plane.swizzle(row * self.plane.row_bytes + column)

    def _pixels(self, row: Value) -> Value:
        pixels = value_of(self.pixel_at(row))
        return pixels if self.used == self.plane.rows else select(row < self.used, pixels, -1)

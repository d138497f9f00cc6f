"""The kinds of operand that TMA loads. Boxes are cut off at a group's own edges, so neighbours never leak in."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from ckiree.dialects import tma
from ckiree.dialects.memory import VECTOR_BYTES
from ckiree.dialects.values import Bool, Int, maximum, minimum, on_device, select, unravel
from ckiree.limits import LARGEST_SIZE
from ckiree.lowering.kernel.scope import Scope
from ckiree.lowering.spec.expressions import Load, Poly
from ckiree.lowering.spec.images import Planes, Windows
from ckiree.lowering.spec.specs import Gemm, Operand
from ckiree.lowering.spec.strides import step

ROW_BYTES, _LEAST_ROW_BYTES = 128, 32
_GROUP_NAMES = {"g", "start", "count"}


def _are_whole_vectors(load: Load, *distances: Poly) -> bool:
    """And none is negative."""
    aligned = all(each.multiple() * load.dtype.bytes % VECTOR_BYTES == 0 for each in distances)
    return aligned and all(scale > 0 for each in distances for _, scale in each.terms)


@dataclass(frozen=True, kw_only=True)
class Boxes:
    """`height` rows of 128 bytes at a time, from a matrix of `rows` rows of `length` elements."""

    origin: Load
    stride: Poly
    length: Poly
    rows: Poly
    height: int
    groups: Poly
    limit: Poly | None  # Of all ragged groups together.

    @staticmethod
    def of(gemm: Gemm, load: Load, inner: str, outer: str, extents: dict[str, Poly], height: int) -> Boxes | None:
        """None unless `load` is a plain matrix, contiguous along `inner`, with rows aligned to 16 bytes."""
        if not (linear := load.offset.linear_in((inner, outer))):
            return None
        origin, stride, is_matrix = linear[0], linear[1][outer], linear[1][inner].static == 1
        is_usable = is_matrix and stride.terms and _are_whole_vectors(load, origin, stride)
        if not is_usable or any(size.static == 0 for size in extents.values()):
            return None
        return Boxes(
            origin=replace(load, offset=origin),
            stride=stride,
            length=extents[inner],
            rows=extents[outer],
            height=height,
            groups=gemm.groups,
            limit=gemm.ragged.limit if gemm.ragged else None,
        )

    @property
    def width(self) -> int:
        return ROW_BYTES // self.origin.dtype.bytes

    @property
    def _first(self) -> Poly:
        return self.origin.offset.rewrite(dict.fromkeys(_GROUP_NAMES, 0))

    @property
    def is_ragged(self) -> bool:
        return self.rows.name == "count" and self.origin.offset == self._first + self.stride * Poly.of("start")

    @property
    def serves_all_groups(self) -> bool:
        """Whether one descriptor does. Otherwise each group needs its own."""
        group_stride = self.origin.offset.stride("g")
        regular = self.origin.offset == self._first + group_stride * Poly.of("g")
        fixed = [self.stride, self.length, *([] if self.is_ragged else [self.rows, group_stride])]
        return (self.is_ragged or regular) and not any(each.names & _GROUP_NAMES for each in fixed)

    def tensor_map(self, scope: Scope) -> tma.TensorMap:
        stride, length = scope.evaluate(self.stride), maximum(scope.size(self.length), 1)
        box = [self.width, self.height, 1]
        if not self.serves_all_groups:
            sizes = [length, scope.size(self.rows), 1]
            return tma.TensorMap(base=scope.pointer(self.origin), sizes=sizes, strides=[stride, stride], box=box)
        base = scope.pointer(replace(self.origin, offset=self._first))
        if self.is_ragged and self.limit:
            # Two axes with one stride: the second moves the box, so that the first can end where the group does.
            sizes = [length, self.height, scope.size(self.limit) + 1]
            return tma.TensorMap(base=base + stride * -self.height, sizes=sizes, strides=[stride, stride], box=box)
        group_stride = self.origin.offset.stride("g")
        groups = maximum(scope.size(self.groups), 1) if group_stride.terms else 1
        sizes = [length, maximum(scope.size(self.rows), 1), groups]
        strides = [stride, scope.evaluate(group_stride) if group_stride.terms else stride]
        return tma.TensorMap(base=base, sizes=sizes, strides=strides, box=box)

    def corner(self, scope: Scope, along: Int, row: Int) -> tma.Corner:
        """Of the box that starts at a row of the group, which must exist."""
        if not self.serves_all_groups:
            return tma.Corner([along, row, 0])
        if self.is_ragged:
            height = minimum(scope.names["count"] - row, self.height)
            # A box wholly outside the tensor may read its base, which lies before the array. No result needs one.
            last = (scope.size(self.length) - 1) // self.width * self.width
            return tma.Corner([minimum(along, last), self.height - height, scope.names["start"] + row + height])
        return tma.Corner([along, row, scope.names["g"] if self.origin.offset.stride("g").terms else 0])


@dataclass(frozen=True, kw_only=True)
class TableBoxes:
    """Boxes of an operand that is no one matrix, but whose every box lies in one: weights that are read tap by tap."""

    load: Load
    rows: int
    length: int
    height: int
    along: str
    serves_all_groups = True

    @staticmethod
    def of(gemm: Gemm, operand: Operand, along: str) -> TableBoxes | None:
        """For b, contiguous `along` n or k. No step may be partial, as nothing cuts a box off at the end of k."""
        if not (load := operand.plain) or not operand.table or load.wide:
            return None
        (rows, length), depth = operand.table, ROW_BYTES // load.dtype.bytes
        first = load.offset.rewrite({"n": 0}).multiple({"k": depth})
        strides = step(load.offset, "k", depth), load.offset.stride("n").static
        is_regular = strides == ((1, length) if along == "k" else (length, 1)) and gemm.k.multiple() % depth == 0
        is_aligned = math.gcd(first, length) * load.dtype.bytes % VECTOR_BYTES == 0
        boxes = TableBoxes(load=load, rows=rows, length=length, height=depth, along=along)
        return boxes if is_regular and is_aligned else None

    def tensor_map(self, scope: Scope) -> tma.TensorMap:
        base, box = scope.buffer(self.load.buffer, self.load.dtype), [ROW_BYTES // self.load.dtype.bytes, self.height]
        return tma.TensorMap(base=base, sizes=[self.length, self.rows], strides=[self.length], box=box)

    def corner(self, scope: Scope, along: Int, row: Int) -> tma.Corner:
        k, column, lower = (along, 0, row) if self.along == "k" else (row, along, 0)
        offset = scope.bind(n=0, k=k).size(self.load.offset)
        return tma.Corner([offset % self.length + column, offset // self.length + lower])


@dataclass(frozen=True, kw_only=True)
class WindowBoxes:
    """A run of channels at one tap, for `height` windows. TMA itself walks from row to row and image to image."""

    windows: Windows
    height: int

    @staticmethod
    def of(operand: Operand, along: str, height: int) -> WindowBoxes | None:
        if not isinstance(operand, Windows) or operand.patch.name != along or not 1 <= len(operand.sweeps) <= 3:
            return None
        origin, sweeps, farthest = operand.origin, operand.sweeps, 1 << tma.CORNER_BITS // len(operand.sweeps) - 1
        strides = [operand.image_stride, *(each.stride for each in sweeps)]
        is_aligned = _are_whole_vectors(origin, origin.offset, operand.first_channel, *strides)
        fits = all(each.reach < farthest and each.step <= tma.MOST_STEP and each.size.terms for each in sweeps)
        is_whole = operand.channels and operand.channels * origin.dtype.bytes % _LEAST_ROW_BYTES == 0
        is_usable = is_aligned and fits and is_whole and not origin.indices and operand.all_channels <= LARGEST_SIZE
        return WindowBoxes(windows=operand, height=height) if is_usable else None

    @property
    def width(self) -> int:
        return math.gcd(ROW_BYTES // self.windows.origin.dtype.bytes, self.windows.channels)

    @property
    def serves_all_groups(self) -> bool:
        """The phases of a strided backward-data each walk differently."""
        return not any(each.indices for each in self.windows.sweeps)

    def tensor_map(self, scope: Scope) -> tma.TensorMap:
        windows, sweeps = self.windows, self.windows.sweeps[::-1]
        walks = [
            tma.Walk(
                lower=on_device(scope.size(each.lowest)),
                upper=on_device(scope.size(each.lowest + (each.windows - 1) * each.step - (each.size - 1))),
                step=each.step,
            )
            for each in sweeps
        ]
        sizes = [maximum(scope.size(size), 1) for size in (*(each.size for each in sweeps), windows.images)]
        return tma.TensorMap(
            base=scope.pointer(windows.origin),
            sizes=[windows.all_channels, *sizes],
            strides=[scope.evaluate(stride) for stride in (*(each.stride for each in sweeps), windows.image_stride)],
            box=[self.width, self.height],
            walks=walks,
        )

    def corner(self, scope: Scope, patch: Int, pixel: Int) -> tma.Corner:
        """TMA refuses places that no window has. So surplus pixels repeat, and surplus taps are past the last image."""
        windows, sweeps = self.windows, self.windows.sweeps
        counts, taps = [each.windows for each in sweeps], [each.taps for each in sweeps]
        length = math.prod(taps, start=Poly.of(windows.channels))
        is_inside: Bool = True
        if windows.patch.name != "k" or length.multiple() * windows.origin.dtype.bytes % ROW_BYTES:
            is_inside, patch = patch < scope.size(length), minimum(patch, scope.size(length - self.width))
        if windows.pixel.name != "k":
            pixel = minimum(pixel, scope.size(math.prod(counts, start=windows.images) - 1))
        image, *places = unravel(pixel, [0, *map(scope.size, counts)])
        *at_taps, channel = unravel(patch, [*map(scope.size, taps), windows.channels])
        starts = [on_device(scope.size(each.lowest)) + at * each.step for each, at in zip(sweeps, places)]
        offsets = [
            on_device(scope.size(each.first - each.lowest)) + at * each.tap_step for each, at in zip(sweeps, at_taps)
        ]
        image = select(is_inside, image, on_device(scope.size(windows.images)))
        return tma.Corner([scope.size(windows.first_channel) + channel, *starts[::-1], image], offsets[::-1])


@dataclass(frozen=True, kw_only=True)
class PlaneBoxes:
    """128 bytes of one image's pixels, for `height` of its `channels`."""

    planes: Planes
    channels: Poly
    height: int
    serves_all_groups = True

    @staticmethod
    def of(planes: Planes, channels: Poly, height: int) -> PlaneBoxes | None:
        is_aligned = _are_whole_vectors(planes.origin, planes.origin.offset, planes.channel_stride, planes.image_stride)
        is_usable = is_aligned and channels.terms and not planes.origin.indices
        return PlaneBoxes(planes=planes, channels=channels, height=height) if is_usable else None

    def tensor_map(self, scope: Scope) -> tma.TensorMap:
        planes = self.planes
        return tma.TensorMap(
            base=scope.pointer(planes.origin),
            sizes=[maximum(scope.size(each), 1) for each in (planes.pixels, self.channels, planes.images)],
            strides=[scope.evaluate(planes.channel_stride), scope.evaluate(planes.image_stride)],
            box=[ROW_BYTES // planes.origin.dtype.bytes, self.height, 1],
        )

    def corner(self, scope: Scope, depth: Int, channel: Int) -> tma.Corner:
        image, pixel = unravel(depth, [0, scope.size(self.planes.padded)])
        return tma.Corner([pixel, channel, image])


AnyBoxes = Boxes | TableBoxes | WindowBoxes | PlaneBoxes


def row_bytes(boxes: AnyBoxes | None) -> int:
    return boxes.width * boxes.windows.origin.dtype.bytes if isinstance(boxes, WindowBoxes) else ROW_BYTES

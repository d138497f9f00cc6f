"""Rules for Hopper's tensor memory accelerator, in its tile and im2col modes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import numpy as np

from ckiree.tools.emulators.errors import EmulationError
from ckiree.tools.emulators.mlir.accesses import prefetch
from ckiree.tools.emulators.mlir.barriers import memory_barrier
from ckiree.tools.emulators.mlir.lanes import Mask, Value
from ckiree.tools.emulators.mlir.meetings import MemoryBarrier
from ckiree.tools.emulators.mlir.memory import RANK_SHIFT, Region, check_alignment, chunk, in_block, poison
from ckiree.tools.emulators.mlir.operation import Op, Rules
from ckiree.tools.emulators.mlir.threads import Strand

UNIT_BYTES = 16  # What a swizzle moves as a whole.
_DESCRIPTOR_BYTES, _DESCRIPTOR_ALIGNMENT, _SHARED_ALIGNMENT = 128, 64, 128
# Only the mode, the corners and the pixels lie where the hardware has them. The type and the swizzle are in bytes.
_FIELDS = np.dtype(
    [("global_address", "u8"), ("mode", "u4"), ("rank", "u4"), ("global_stride", "u8", 4)]
    + [(name, "u4") for name in ("elemtype", "swizzle_mode", "corners", "pixels")]
    + [(name, "u4", 5) for name in ("global_dim", "box_dim", "element_stride")]
)
_CORNER_BITS, _MOST_STEP = 16, 8
_OFFSETS: dict[str, int] = {name: field[1] for name, field in (_FIELDS.fields or {}).items()}


def swizzled(addresses: np.ndarray, row_bytes: int) -> np.ndarray:
    """Address bits 7 and up choose how the units of a row are permuted."""
    return addresses ^ (addresses >> 7) % (row_bytes // UNIT_BYTES) * UNIT_BYTES


@dataclass(frozen=True, kw_only=True)
class _Tensor:
    """Axes run from the innermost, and strides are in bytes."""

    base: int
    sizes: list[int]
    strides: list[int]
    box: list[int]
    swizzle_bytes: int
    walks: list[range]  # In im2col mode, the places along each spatial axis.

    def empty_box(self) -> np.ndarray:
        return np.zeros(self.box[::-1], f"u{self.strides[0]}")

    def shared_units(self, address: int) -> np.ndarray:
        check_alignment(address, _SHARED_ALIGNMENT, "the shared address")
        return _units(address, math.prod(self.box) * self.strides[0], self.swizzle_bytes)

    def overlap(self, strand: Strand, corner: Sequence[int]) -> tuple[Region, np.ndarray, tuple[slice, ...]] | None:
        """The part of a box that is inside the tensor: its region, a view of it there, and its slices of the box."""
        if len(corner) != len(self.box):
            raise EmulationError(f"{len(corner)} coordinates are given for a tensor of {len(self.box)} axes")
        check_alignment(corner[0] * self.strides[0], UNIT_BYTES, "the byte offset along the innermost axis")
        starts = [max(at, 0) for at in corner]
        counts = [min(at + box, size) - start for at, box, size, start in zip(corner, self.box, self.sizes, starts)]
        if min(counts) <= 0:
            return None
        first = (self.base + sum(start * stride for start, stride in zip(starts, self.strides))) % (1 << 64)
        span = sum((count - 1) * stride for count, stride in zip(counts, self.strides)) + self.strides[0]
        region = strand.memory.nearest(first)
        region.check(first - region.base, span)
        view = np.ndarray(counts[::-1], f"u{self.strides[0]}", region.data, first - region.base, self.strides[::-1])
        slices = [slice(start - at, start - at + count) for start, at, count in zip(starts, corner, counts)]
        return region, view, tuple(reversed(slices))

    def tile(self, strand: Strand, corner: Sequence[int]) -> np.ndarray:
        box = self.empty_box()
        if overlap := self.overlap(strand, corner):
            box[overlap[2]] = overlap[1]
        else:  # The hardware may then read the tensor's base.
            region = strand.memory.nearest(self.base)
            region.check(self.base - region.base, 1)
        return box

    def pixels(self, strand: Strand, corner: Sequence[int], offsets: Sequence[int]) -> np.ndarray:
        """Those that follow the corner's on the walks, each moved by the offsets."""
        (channel, *places, image), (width, count) = corner, self.box
        is_on_the_way = len(places) == len(self.walks) and all(at in walk for at, walk in zip(places, self.walks))
        if not is_on_the_way or not all(0 <= each < 1 << _CORNER_BITS // len(offsets) for each in offsets):
            raise EmulationError(f"the corner {corner} with the offsets {offsets} is outside the walks {self.walks}")
        if not 0 <= channel <= self.sizes[0] - width:
            raise EmulationError("a box that walks outside the channels is not modelled")
        position, at = np.arange(count), []
        for place, walk, offset in zip(places, self.walks, offsets):
            position, index = np.divmod(position + walk.index(place), len(walk))
            at.append(walk.start + index * walk.step + offset)
        at.append(position + image)
        inside = np.all([(each >= 0) & (each < size) for each, size in zip(at, self.sizes[1:])], axis=0)
        whole = replace(self, box=self.sizes).overlap(strand, [0] * len(corner))
        assert whole
        box = self.empty_box()
        box[inside] = whole[1][(*(each[inside] for each in reversed(at)), slice(channel, channel + width))]
        return box


@lru_cache(maxsize=256)
def _units(address: int, size: int, swizzle_bytes: int) -> np.ndarray:
    return swizzled(np.arange(address, address + size, UNIT_BYTES), swizzle_bytes)


@lru_cache(maxsize=256)
def _decode(descriptor: bytes) -> _Tensor:
    fields = np.frombuffer(descriptor, _FIELDS, 1)[0]
    axes, element_bytes = int(fields["rank"]) + 1, int(fields["elemtype"])
    if axes > 5 or element_bytes not in (1, 2, 4, 8):
        raise EmulationError("the tensor map has not been written")
    sizes, box, steps = (fields[name][:axes].tolist() for name in ("global_dim", "box_dim", "element_stride"))
    walks = _walks(int(fields["corners"]), sizes[1:-1], steps[1:-1]) if fields["mode"] else []
    if walks:
        box, steps = [box[0], int(fields["pixels"]) + 1], [steps[0], steps[-1]]
    base, strides = int(fields["global_address"]), fields["global_stride"][: axes - 1]
    swizzle_bytes, row_bytes = int(fields["swizzle_mode"]), box[0] * element_bytes
    check_alignment(np.uint64(base), UNIT_BYTES, "the tensor's base")
    check_alignment(strides, UNIT_BYTES, "the tensor's stride")
    check_alignment(row_bytes, UNIT_BYTES, "the size of the box's row")
    if min(sizes + box) < 1 or max(box) > 256 or (strides >> 40).any():
        raise EmulationError(f"a tensor map cannot have the sizes {sizes}, strides {strides.tolist()} and box {box}")
    if set(steps) != {1} or swizzle_bytes not in (0, row_bytes):
        raise EmulationError(f"element strides {steps} with {row_bytes}-byte rows and this swizzle are not modelled")
    strides = [element_bytes, *strides.tolist()]
    swizzle_bytes = swizzle_bytes or UNIT_BYTES
    return _Tensor(base=base, sizes=sizes, strides=strides, box=box, swizzle_bytes=swizzle_bytes, walks=walks)


def _walks(corners: int, sizes: list[int], steps: list[int]) -> list[range]:
    bits = _CORNER_BITS // len(sizes)

    def corner(shift: int) -> int:
        return ((corners >> shift) + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)

    if not all(1 <= step <= _MOST_STEP for step in steps):
        raise EmulationError(f"a tensor map cannot walk in the steps {steps}")
    return [
        range(corner(axis * bits), size + corner(_CORNER_BITS + axis * bits), step)
        for axis, (size, step) in enumerate(zip(sizes, steps))
    ]


def _tensor(strand: Strand, address: int) -> _Tensor:
    return _decode(strand.memory.read(np.array([address]), _DESCRIPTOR_BYTES, _DESCRIPTOR_ALIGNMENT).tobytes())


def _set_field(strand: Strand, mask: Mask, pointer: Value, values: Value, offset: int, type_: np.dtype) -> None:
    for address, value in strand.tally(mask, pointer, values):
        check_alignment(address, _DESCRIPTOR_BYTES)
        strand.memory.write(np.array([address + offset]), np.array([value], type_).view(chunk(type_.itemsize)), 1)


def _replace(op: Op) -> str:
    field, case = op.keyword("field"), op.keyword("new_value_attr")
    op.require(field in _OFFSETS, f"the field {field}")
    number = int("".join(filter(str.isdigit, case)) or 0)  # "u16" counts bits, and "b128" bytes.
    value = op.arguments[1] if op.arguments[1:] else np.uint32(number // 8 if field == "elemtype" else number)
    type_ = _FIELDS[field].base
    offset = _OFFSETS[field] + op.get("ord", 0) * type_.itemsize
    return op.act(_set_field, op.arguments[0], value, offset, type_)


def _publish(strand: Strand, mask: Mask, *operands: Value) -> None:
    strand.require_whole_warps(mask)
    for to, source in strand.tally(mask, *operands):
        descriptor = strand.memory.read(np.array([source]), _DESCRIPTOR_BYTES, _DESCRIPTOR_BYTES)
        strand.memory.write(np.array([to]), descriptor, _DESCRIPTOR_BYTES)


def _inline_ptx(op: Op) -> str:
    if op.get("ptxCode").startswith(("prefetch.", "cp.async.bulk.prefetch.")):
        return prefetch(op)
    op.require(op.get("ptxCode").startswith("tensormap.cp_fenceproxy"), f"the PTX {op.get('ptxCode')!r}")
    return op.act(_publish, *op.arguments)


def _rounded_to_tf32(box: np.ndarray) -> np.ndarray:
    bits = box.view(np.uint32)
    return np.where(np.isnan(box.view(np.float32)), bits, bits + 0x1000 >> 13 << 13).view(box.dtype)


def _land(strand: Strand, units: np.ndarray, box: np.ndarray, barrier: MemoryBarrier) -> None:
    strand.memory.write(units, box.ravel().view(chunk(UNIT_BYTES)), UNIT_BYTES)
    barrier.expect(-box.nbytes)


def _load(strand: Strand, mask: Mask, *operands: Value) -> None:
    for to, descriptor, signal, blocks, *place in strand.each(mask, *operands):
        tensor = _tensor(strand, descriptor)
        corner, offsets = place[: len(tensor.sizes)], place[len(tensor.sizes) :]
        if len(offsets) != len(tensor.walks):
            raise EmulationError(f"{len(place)} coordinates and offsets are given for a tensor of {tensor.sizes}")
        box = tensor.pixels(strand, corner, offsets) if offsets else tensor.tile(strand, corner)
        box = _rounded_to_tf32(box) if tensor.strides[0] == 4 else box  # The only type of that size in use.
        for rank in [rank for rank in range(blocks.bit_length()) if blocks >> rank & 1] or [to >> RANK_SHIFT]:
            units = tensor.shared_units(int(in_block(to, rank)))
            strand.memory.write(units, poison(UNIT_BYTES), UNIT_BYTES)
            barrier = memory_barrier(strand, int(in_block(signal, rank)) if blocks else signal)
            barrier.deferred.append(partial(_land, strand, units, box, barrier))


def _load_box(op: Op) -> str:
    to, descriptor, coordinates, barrier, offsets, multicast, _, predicate = op.segments()
    blocks = multicast[0] if multicast else np.uint16(0)
    is_known = op.keyword("mode", "tile") == ("im2col" if offsets else "tile") and not predicate
    op.require(is_known, "a predicate, or a mode other than tile and im2col,")
    corner = [op.call(np.int32, coordinate) for coordinate in coordinates]
    return op.act(_load, *to, *descriptor, *barrier, blocks, *corner, *offsets)


RULES: Rules = {
    "nvvm.tensormap.replace": _replace,
    "nvvm.inline_ptx": _inline_ptx,
    "nvvm.cp.async.bulk.tensor.shared.cluster.global": _load_box,
}

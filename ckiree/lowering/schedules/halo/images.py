"""The images that halo tiles can load: tensors, and functions of tensors that are computed on the way in."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from ckiree.dialects import wgmma
from ckiree.dialects.dtypes import I32, DType
from ckiree.dialects.memory import VECTOR_BYTES, Pointer
from ckiree.dialects.values import Bool, Int, Value, select, unravel, value_of
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.schedules.halo.layout import Pixel
from ckiree.lowering.spec.expressions import Load
from ckiree.lowering.spec.parts import Parts
from ckiree.lowering.spec.sizes import divides, extent, typical
from ckiree.lowering.spec.specs import Convolution
from ckiree.lowering.spec.strides import strides_of

ROW_BYTES = 128
_MOST_TENSORS = 3


class Sets(NamedTuple):
    """A block's channels: a `number` of sets of `width`, each of `merged` whole groups or part of a wide one."""

    number: int
    width: int
    merged: int


class Channels(NamedTuple):
    """The vector that a thread copies from every pixel."""

    image: "HaloImage"
    sources: list[Pointer]  # In the first pixel of each tensor.
    first: Int  # Counted through all groups.
    exist: Bool


@dataclass(frozen=True, kw_only=True)
class HaloImage:
    """Tensors with equal strides, whose pixels start on whole vectors and keep each group together."""

    dtype: DType
    tensors: tuple[Load, ...]
    # Its streams are the tensors, and what is fixed has the name "channel", which counts through all groups.
    transform: Parts | None  # Without one, the image is its only tensor.
    spatial: str  # The letter of its coordinates' names.
    channel: str
    groups: int
    width: int  # Channels in a group.
    adjacent: bool  # Whether each group follows the last one with no gap.

    @staticmethod
    def of(conv: Convolution, name: str, bits: int = 16) -> "HaloImage | None":
        value, (spatial, channel) = conv.inputs[name], ("i", "c") if name == "x" else ("o", "k")
        width, transform = conv.sizes(name)[channel], None
        if isinstance(value, Load):
            tensors: tuple[Load, ...] = (value,)
        elif parts := Parts.of([value], value.indices - {"g", channel}):
            fixed = tuple(each.flattened("channel", {"g": conv.groups, channel: width}) for each in parts.fixed)
            tensors, transform = parts.streams, replace(parts, fixed=fixed)
        else:
            return None
        layouts = [_strides(conv, name, channel, load) for load in tensors]
        if not 0 < len(tensors) <= _MOST_TENSORS or layouts[0] is None or any(each != layouts[0] for each in layouts):
            return None
        if not all(each.dtype.bits == bits and each.dtype.is_float for each in (value, *tensors)):
            return None
        return HaloImage(
            dtype=value.dtype,
            tensors=tensors,
            transform=transform,
            spatial=spatial,
            channel=channel,
            groups=conv.groups,
            width=width,
            adjacent=layouts[0].get("g", width) == width,
        )

    @property
    def vector(self) -> int:
        """Channels in one copy."""
        return VECTOR_BYTES // self.dtype.bytes

    @property
    def line(self) -> int:
        """Channels in the widest row of shared memory."""
        return ROW_BYTES // self.dtype.bytes

    @property
    def step(self) -> int:
        """The depth of one instruction."""
        return wgmma.DEPTH_BYTES // self.dtype.bytes

    @property
    def element_bytes(self) -> int:
        """Of all that is read for one element."""
        return sum(each.dtype.bytes for each in self.tensors)

    @cached_property
    def parameter_registers(self) -> int:
        parameters = self.transform.fixed if self.transform else ()
        return sum(max(each.dtype.bytes, 4) // 4 * (self.vector if each.indices else 1) for each in parameters)

    def can_merge(self, groups: int) -> bool:
        """Whether the channels of so many groups can be copied as one run of whole vectors."""
        return self.width % self.vector == 0 or self.adjacent and groups * self.width % self.vector == 0

    def merges(self, other_width: int) -> list[int]:
        """How many groups one set may hold, when the other image has so many channels in each."""
        counts = (
            1,
            *(n for n in (2, 4, 8, 16, 32) if n * max(self.width, other_width) <= 64 and n < 2 * self.groups + 8),
        )
        return [count for count in counts if self.can_merge(count)]

    def channels(self, block: Block, own: Int, sets: Sets, group: Int, first: Int = 0) -> Channels:
        """`own` is the thread's first channel among those of the sets, which start at a group and a channel of it."""
        number, channel = unravel(own, (0, sets.width))
        member, channel = unravel(channel, (0, self.width)) if sets.merged > 1 else (0, first + channel)
        group += number * sets.merged + member
        exist = (number < sets.number) & (member < sets.merged) & (group < self.groups) & (channel < self.width)
        scope = block.scope.bind(g=group, **{self.channel: channel})
        starts = (each.rewrite(dict.fromkeys(each.indices - {"g", self.channel}, 0)) for each in self.tensors)
        return Channels(self, list(map(scope.pointer, starts)), group * self.width + channel, exist)

    def vectors_to(self, pixel: Pixel) -> Value:
        """How many vectors a pixel lies after the first, or -1 if it does not exist."""
        names = ["n", *(f"{self.spatial}{axis}" for axis in range(len(pixel.coordinates)))]
        strides = [extent(self.tensors[0].offset.stride(name) // self.vector) for name in names]
        strides = [each % 2**31 if isinstance(each, int) else each for each in strides]
        offset = sum(coordinate * stride for coordinate, stride in zip([pixel.batch, *pixel.coordinates], strides))
        return select(pixel.exists, value_of(offset, I32), -1)


def _strides(conv: Convolution, name: str, channel: str, load: Load) -> dict[str, Any] | None:
    """A tensor's, if it can be copied in whole vectors whose numbers fit in 31 bits."""
    sizes, vector = conv.sizes(name), VECTOR_BYTES * 8 // load.dtype.bits
    if not (linear := strides_of(load.offset, sizes)):
        return None
    (first, strides), width = linear, sizes[channel]
    adjacent = strides.get("g", width) == width
    starts = [
        first,
        *(stride for axis, stride in strides.items() if axis != channel and not (axis == "g" and adjacent)),
    ]
    last = extent(sum((size - 1) * strides.get(axis, 0) for axis, size in sizes.items() if axis != "g"))
    if not isinstance(last, int):
        if not conv.fills(name, load):
            return None
        last = conv.most_elements(name) - 1
    is_whole = (width * conv.groups if adjacent else width) % vector == 0
    is_aligned = all(typical(each) >= 0 and divides(vector, each) for each in starts)
    return strides if strides.get(channel, 1) == 1 and is_whole and is_aligned and last < 2**31 * vector else None

"""What a schedule's accesses of x or y cost, given where the elements are."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

from ckiree.dialects.memory import VECTOR_BYTES
from ckiree.lowering.schedules.costs import fused_instructions
from ckiree.lowering.spec.expressions import Apply, Load
from ckiree.lowering.spec.parts import Parts
from ckiree.lowering.spec.specs import Convolution
from ckiree.lowering.spec.strides import distance, main_load, vector_width

SECTOR_BYTES = 32
_LINE_BYTES = 128


def computed_parts(conv: Convolution, image: str) -> Parts | None:
    """Of an operand that is computed from other images. A thread that reads one keeps to one image of the batch."""
    if not isinstance(value := conv.inputs.get(image), Apply) or not conv.axes:
        return None
    recomputed = conv.recomputed_y if image == "y" else None
    parts = Parts.of([recomputed or value], list(conv.sizes(image))[1:-2], sums=int(bool(recomputed)))
    return parts if parts and parts.streams else None


def longest_run(conv: Convolution, image: str) -> int:
    """The most pixels of a row that one access takes."""
    parts, (row, size) = computed_parts(conv, image), list(conv.sizes(image).items())[-3]
    return min(
        vector_width(each.offset, row, size, VECTOR_BYTES // each.dtype.bytes) if isinstance(each, Load) else 1
        for each in (parts.streams if parts else [conv.inputs.get(image, conv.epilogue.place)])
    )


@dataclass(frozen=True)
class Storage:
    """How an image lies in memory. Strides are in bytes."""

    element_bytes: int
    width: int  # Channels in a group.
    channel_stride: int
    group_stride: int
    pixel_strides: tuple[int, ...]
    instructions: float  # To convert an element, and for the elementwise ops that are fused with it.
    run: int  # The most pixels of a row in one access.
    streams: int = 1  # The images that it is computed from,
    fixed_bytes: int = 0  # and what a thread keeps of all else, for each channel.
    differs_by_batch: bool = False  # Whether that depends on the place in the batch.

    @staticmethod
    def of(conv: Convolution, image: str) -> "Storage":
        sizes, value = conv.sizes(image), conv.inputs.get(image, conv.epilogue.stores[0].value)
        value = image == "y" and conv.recomputed_y or value
        load = main_load(value, sizes) if image in conv.inputs else conv.epilogue.place
        size = load.dtype.bytes if load else conv.sum_type.bytes
        *pixels, group, channel = (int(min(distance(load, name), 2**40)) * size for name in sizes)
        narrow = (size < conv.sum_type.bytes) * (1 if image in conv.inputs else 0.5)  # Results are rounded in pairs.
        width, instructions = list(sizes.values())[-1], fused_instructions(value) + narrow
        plain = Storage(size, width, channel, group, tuple(pixels), instructions, longest_run(conv, image))
        if not (parts := computed_parts(conv, image)):
            return plain
        roundings = 2 if value is conv.recomputed_y else 1
        return replace(
            plain,
            instructions=fused_instructions(parts.values[0]) + narrow * (len(parts.streams) + 1.5 * roundings),
            streams=len(parts.streams),
            fixed_bytes=parts.fixed_bytes,
            differs_by_batch=any("n" in each.names for each in parts.fixed),
        )

    def address(self, channel: int) -> int:
        return channel // self.width * self.group_stride + channel % self.width * self.channel_stride

    def adjacent(self, channels: int) -> bool:
        return self.address(channels - 1) == (channels - 1) * self.element_bytes

    @property
    def planar(self) -> bool:
        """Whether the channels come first."""
        return min(self.pixel_strides) < self.address(1)

    def requests(self, channels: int) -> int:
        """The instructions with which a thread accesses its channels of one pixel."""
        size = channels * self.element_bytes
        return size // math.gcd(size, VECTOR_BYTES) if self.adjacent(channels) else channels

    def line_use(self, groups: int) -> float:
        """What share a block with these groups uses of the lines that it touches."""
        channels = next(each for each in (groups * self.width, self.width, 1) if self.adjacent(each))
        run, pixel = channels * self.element_bytes, min(self.pixel_strides)
        return 1.0 if run >= pixel else run / (run + _LINE_BYTES - math.gcd(run, pixel, _LINE_BYTES))


@lru_cache(maxsize=4096)
def warp_sectors(storage: Storage, channels: int, lanes: int, sharing: int, tile_stride: int, warp: int) -> int:
    """Of a warp's requests for a pixel, where `lanes` threads make up a tile and `sharing` have the same channels."""
    starts = (lane // lanes * tile_stride + storage.address(lane % lanes // sharing * channels) for lane in range(warp))
    return storage.requests(channels) * len({start // SECTOR_BYTES for start in starts})

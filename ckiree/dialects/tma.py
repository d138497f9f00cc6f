"""Hopper's tensor memory accelerator: descriptors written on the device, and box copies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from iree.compiler import ir
from iree.compiler.dialects import nvvm

from ckiree.dialects.control import when
from ckiree.dialects.dtypes import I16, I32, I64
from ckiree.dialects.memory import GENERIC, Pointer
from ckiree.dialects.nvvm import CLUSTER_SHARED, i32, in_space, sync_warp
from ckiree.dialects.values import Int, Value, constant, select, value_of

DESCRIPTOR_BYTES = 128
_ELEMENT_TYPES = {1: "u8", 2: "u16", 4: "tf32"}  # The last rounds f32 to nearest, which wgmma would not.
_PUBLISH = (
    "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned [{$r0}], [{$r1}], 128;"
)
# PTX has no way to write these of a descriptor's 32-bit words. A test compares them with those that the driver writes.
MODE_WORD, CORNERS_WORD, PIXELS_WORD = 2, 14, 15
CORNER_BITS = 16  # The spatial axes share them equally, for each corner and for a box's offsets.
MOST_STEP = 8


@dataclass(frozen=True, kw_only=True)
class Walk:
    """Along a spatial axis, a box's pixels go in steps from `lower` to the last position plus `upper`."""

    lower: Int
    upper: Int
    step: int


@dataclass(frozen=True, kw_only=True)
class TensorMap:
    """Axes run from the innermost, whose stride of one is left out. A box's rows are swizzled.

    With `walks`, the axes are channels, the spatial ones and images, and a box is so many channels of so many pixels.
    """

    base: Pointer
    sizes: Sequence[Int]
    strides: Sequence[Int]
    box: Sequence[int]
    walks: Sequence[Walk] = ()


class Corner(NamedTuple):
    """Where a box starts. One that walks reads each pixel at `offsets` from the walk's place."""

    coordinates: Sequence[Int]
    offsets: Sequence[Int] = ()


def words_of_walks(walks: Sequence[Walk], pixels: int) -> dict[int, Int]:
    bits = CORNER_BITS // len(walks)
    corners = sum(
        (corner & (1 << bits) - 1) << half * CORNER_BITS + axis * bits
        for axis, walk in enumerate(walks)
        for half, corner in enumerate((walk.lower, walk.upper))
    )
    return {MODE_WORD: 1, CORNERS_WORD: corners, PIXELS_WORD: pixels - 1}


def write_descriptor(tensor: TensorMap, to: Pointer, scratch: Pointer, lane: Value) -> None:
    """A whole warp writes the descriptor to global memory, by way of 128 aligned bytes of shared `scratch`."""
    field, element_bytes = nvvm.TensormapField, tensor.base.dtype.bytes
    word, steps = constant(0, I32), [1, *(walk.step for walk in tensor.walks)]
    for place, number in words_of_walks(tensor.walks, tensor.box[1]).items() if tensor.walks else ():
        word = select(lane.eq(place), value_of(number, I64).resize(I32), word)
    (scratch.cast(I32) + lane).store(word)
    sync_warp()
    with when(lane.eq(0)):
        nvvm.tensormap_replace(field.GLOBAL_ADDRESS, scratch.ir, new_value=tensor.base.address.ir)
        nvvm.tensormap_replace(field.RANK, scratch.ir, new_value=i32(len(tensor.sizes) - 1))
        for name, text in (
            (field.ELEMTYPE, f"#nvvm.tensormap_elemtype<{_ELEMENT_TYPES[element_bytes]}>"),
            (field.SWIZZLE_MODE, f"#nvvm.tensormap_swizzle_mode<b{tensor.box[0] * element_bytes}>"),
        ):
            nvvm.tensormap_replace(name, scratch.ir, new_value_attr=ir.Attribute.parse(text))
        for name, numbers in (
            (field.GLOBAL_DIM, tensor.sizes),
            (field.BOX_DIM, tensor.box[:1] if tensor.walks else tensor.box),
            (field.ELEMENT_STRIDE, steps + [1] * (len(tensor.sizes) - len(steps))),
        ):
            for axis, number in enumerate(numbers):
                nvvm.tensormap_replace(name, scratch.ir, new_value=i32(number), ord=axis)
        for axis, stride in enumerate(tensor.strides):
            stride_bytes = value_of(stride, I64) * element_bytes
            nvvm.tensormap_replace(field.GLOBAL_STRIDE, scratch.ir, new_value=stride_bytes.ir, ord=axis)
    sync_warp()
    nvvm.inline_ptx([], [to.address.ir, scratch.address.ir], [], _PUBLISH, memory_clobber=True)


def acquire_descriptors(*descriptors: Pointer) -> None:
    """A thread that loads by way of newly written descriptors does this first."""
    for each in descriptors:
        nvvm.fence_proxy_acquire(nvvm.MemScopeKind.GPU, in_space(each, GENERIC), i32(DESCRIPTOR_BYTES))
    # ptxas lets a load overtake the fence, and use the cached descriptor of an earlier kernel. These two make it wait.
    nvvm.cp_async_bulk_commit_group()
    nvvm.cp_async_bulk_wait_group(0, read=True)


def load_box(to: Pointer, descriptor: Pointer, at: Corner, barrier: Pointer, *, blocks: int = 1) -> None:
    """Starts a copy to so many `blocks` of the cluster, whose bytes count at the `barrier` of each.

    Elements outside the tensor arrive as zeros.
    """
    offsets = [value_of(each, I32).resize(I16).ir for each in at.offsets]
    mask = constant((1 << blocks) - 1, I16).ir if blocks > 1 else None
    nvvm.cp_async_bulk_tensor_shared_cluster_global(
        in_space(to, CLUSTER_SHARED),
        in_space(descriptor, GENERIC),
        list(map(i32, at.coordinates)),
        barrier.ir,
        offsets,
        multicast_mask=mask,
        mode=nvvm.TMALoadMode.IM2COL if offsets else None,
    )

"""Hopper's tensor memory accelerator: descriptors written on the device, and box copies."""

from collections.abc import Sequence
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import nvvm

from ckiree.dialects.control import when
from ckiree.dialects.dtypes import I16, I32, I64
from ckiree.dialects.memory import GENERIC, Pointer
from ckiree.dialects.nvvm import CLUSTER_SHARED, i32, in_space, sync_warp
from ckiree.dialects.values import Int, Value, constant, value_of

DESCRIPTOR_BYTES = 128
_ELEMENT_TYPES = {1: "u8", 2: "u16", 4: "tf32"}  # The last rounds f32 to nearest, which wgmma would not.
_PUBLISH = (
    "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned [{$r0}], [{$r1}], 128;"
)


@dataclass(frozen=True, kw_only=True)
class TensorMap:
    """Axes run from the innermost, whose stride of one is left out. A box's rows are 128 bytes, swizzled."""

    base: Pointer
    sizes: Sequence[Int]
    strides: Sequence[Int]
    box: Sequence[int]


def write_descriptor(tensor: TensorMap, to: Pointer, scratch: Pointer, lane: Value) -> None:
    """A whole warp writes the descriptor to global memory, by way of 128 aligned bytes of shared `scratch`."""
    field, element_bytes = nvvm.TensormapField, tensor.base.dtype.bytes
    (scratch.cast(I32) + lane).store(constant(0, I32))
    sync_warp()
    with when(lane.eq(0)):
        nvvm.tensormap_replace(field.GLOBAL_ADDRESS, scratch.ir, new_value=tensor.base.address.ir)
        nvvm.tensormap_replace(field.RANK, scratch.ir, new_value=i32(len(tensor.sizes) - 1))
        for name, text in (
            (field.ELEMTYPE, f"#nvvm.tensormap_elemtype<{_ELEMENT_TYPES[element_bytes]}>"),
            (field.SWIZZLE_MODE, f"#nvvm.tensormap_swizzle_mode<{list(nvvm.TensormapSwizzleMode)[3]}>"),
        ):
            nvvm.tensormap_replace(name, scratch.ir, new_value_attr=ir.Attribute.parse(text))
        for axis, (size, box) in enumerate(zip(tensor.sizes, tensor.box)):
            for name, number in ((field.GLOBAL_DIM, size), (field.BOX_DIM, box), (field.ELEMENT_STRIDE, 1)):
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


def load_box(
    to: Pointer, descriptor: Pointer, coordinates: Sequence[Int], barrier: Pointer, *, blocks: int = 1
) -> None:
    """Starts a copy to so many `blocks` of the cluster, whose bytes count at the `barrier` of each.

    Elements outside the tensor arrive as zeros.
    """
    at = [i32(coordinate) for coordinate in coordinates]
    mask = constant((1 << blocks) - 1, I16).ir if blocks > 1 else None
    nvvm.cp_async_bulk_tensor_shared_cluster_global(
        in_space(to, CLUSTER_SHARED), in_space(descriptor, GENERIC), at, barrier.ir, [], multicast_mask=mask
    )

"""Launches a module's PTX on PyTorch's current stream, which IREE's CUDA driver cannot use."""

import contextlib
import ctypes
import functools
import itertools
import math
import struct
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from cuda.bindings import driver

from ckiree.errors import DeviceError
from ckiree.runtime.launcher import Launcher, Start
from ckiree.runtime.manifest import LaunchList
from ckiree.runtime.spaces import Array, Gpu, Space

_SUCCESS = driver.CUresult.CUDA_SUCCESS
_SCRATCH_ALIGNMENT = 256  # As much as cuMemAlloc gives, and more than TMA descriptors need.
# Each thread keeps this much scratch for each GPU's default stream, whose work no graph can capture and run elsewhere.
_KEPT_BYTES = 1 << 20
_kept: Any = threading.local()


def checked(returned: tuple[Any, ...], action: str) -> Any:
    """The value that a driver call returned after its status, if it has one."""
    if returned[0] != _SUCCESS:
        raise DeviceError(f"CUDA cannot {action}: {returned[0].name}")
    return returned[-1]


def _device(index: int) -> Any:
    checked(driver.cuInit(0), "start")
    return checked(driver.cuDeviceGet(index), f"find GPU {index}")


def compute_capability(index: int) -> int:
    names = (f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{part}" for part in ("MAJOR", "MINOR"))
    major, minor = (
        checked(driver.cuDeviceGetAttribute(getattr(driver.CUdevice_attribute, name), _device(index)), "query the GPU")
        for name in names
    )
    return 10 * major + minor


@functools.cache
def _primary_context(index: int) -> Any:
    return checked(driver.cuDevicePrimaryCtxRetain(_device(index)), f"open GPU {index}")


@contextlib.contextmanager
def current(index: int) -> Iterator[None]:
    """Enters the context that PyTorch and IREE use on a GPU. A new thread has none."""
    checked(driver.cuCtxPushCurrent(_primary_context(index)), f"use GPU {index}")
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


def is_capturing(stream: int) -> bool:
    # The default stream cannot be captured, and asking about it needs a current context.
    none = driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE
    return bool(stream) and checked(driver.cuStreamIsCapturing(stream), "query the stream") != none


@functools.cache
def load_function(index: int, ptx: bytes, name: str, shared_bytes: int = 0) -> Any:
    """The driver's compilation of a kernel. It stays loaded, since a captured graph may launch it at any time."""
    with current(index):
        action = f"load {name} on this sm_{compute_capability(index)} GPU"
        module = checked(driver.cuModuleLoadData(ptx + b"\0"), action)
        function = checked(driver.cuModuleGetFunction(module, name.encode()), action)
        attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(
            driver.cuFuncSetAttribute(function, attribute, shared_bytes), f"{action} with {shared_bytes} shared bytes"
        )
    return function


def find_ptx(binary: bytes, name: str) -> bytes:
    """The text of the executable that holds a kernel. A vmfb stores it as a NUL-terminated string."""
    entry = binary.index(f".entry {name}(".encode())
    return binary[binary.rindex(b".version ", 0, entry) : binary.index(b"\0", entry)]


class LoadedLaunch(NamedTuple):
    function: Any
    blocks: int
    threads: int
    shared_bytes: int


def starter(
    index: int, stream: int, grids: Sequence[LoadedLaunch], formats: Sequence[str], fixed: Sequence[int] = ()
) -> Start:
    """Launches kernels whose parameters have these `struct` formats, each a multiple of 8 bytes, and then are `fixed`.

    It serves one thread: the driver reads the parameters without the GIL.
    """
    formats = [*formats, *"Q" * len(fixed)]  # A 32-bit size is the first half of its little-endian 8 bytes.
    places = list(itertools.accumulate((struct.calcsize(each) for each in formats), initial=0))
    values = (ctypes.c_uint64 * (places.pop() // 8))()
    values[len(values) - len(fixed) :] = list(fixed)
    pointers = (ctypes.c_void_p * len(places))(*(ctypes.addressof(values) + place for place in places))
    pack = struct.Struct("<" + "".join(formats[: len(formats) - len(fixed)])).pack_into
    launches, launch = [(_configuration(grid, stream), grid.function) for grid in grids], driver.cuLaunchKernelEx

    def start(given: list[Any]) -> None:
        pack(values, 0, *given)
        parameters = ctypes.addressof(pointers)
        for configuration, function in launches:
            if launch(configuration, function, parameters, 0)[0]:
                with current(index):  # This thread has no context yet, or that of another GPU.
                    checked(launch(configuration, function, parameters, 0), "launch a kernel")

    return start


def _configuration(grid: LoadedLaunch, stream: int) -> Any:
    made = driver.CUlaunchConfig()
    made.gridDimX, made.gridDimY, made.gridDimZ = grid.blocks, 1, 1
    made.blockDimX, made.blockDimY, made.blockDimZ = grid.threads, 1, 1
    made.sharedMemBytes, made.hStream = grid.shared_bytes, driver.CUstream(stream)
    return made


class CudaLauncher(Launcher):
    """Runs a module's dispatches without waiting for them. Scratch memory comes from PyTorch's allocator."""

    def __init__(self, binary: bytes, direct: LaunchList, buffers: int) -> None:
        self._binary, self._direct, self._buffers = binary, direct, buffers

    @functools.cached_property
    def _ptx(self) -> list[bytes]:
        """Looked up late: IREE drops the dispatches of a result with no elements, and those never run."""
        return [find_ptx(self._binary, launch.name) for launch in self._direct.launches]

    def load(self, index: int) -> list[LoadedLaunch]:
        grids = [
            LoadedLaunch(
                load_function(index, ptx, each.name, each.shared_bytes), each.blocks, each.threads, each.shared_bytes
            )
            for ptx, each in zip(self._ptx, self._direct.launches)
        ]
        return [grid for grid in grids if grid.blocks]

    def bind_addresses(self, space: Space, sizes: dict[str, int]) -> Start:
        assert isinstance(space, Gpu)
        stream_now, grids, by_stream = space.stream, self.load(space.index), threading.local()

        def start(addresses: list[int]) -> None:
            stream = stream_now()
            known: Any = by_stream.__dict__
            if stream not in known:
                known[stream] = self._on_stream(space, stream, grids, sizes)
            known[stream](addresses)

        return start

    def _on_stream(self, space: Gpu, stream: int, grids: list[LoadedLaunch], sizes: dict[str, int]) -> Start:
        constants = [min(sizes[name], 2**31 - 1) for name in self._direct.sizes]
        units = (math.ceil(max(size, 1) / _SCRATCH_ALIGNMENT) for size in self._direct.scratch_bytes(sizes))
        *offsets, total = itertools.accumulate((count * _SCRATCH_ALIGNMENT for count in units), initial=0)
        if not offsets or not stream and total <= _KEPT_BYTES:
            kept = [_kept_scratch(space).data_ptr() + offset for offset in offsets]
            return starter(space.index, stream, grids, "Q" * self._buffers, kept + constants)
        start = starter(space.index, stream, grids, "Q" * (self._buffers + len(offsets)), constants)
        allocate = space.allocator([total], "uint8")

        def start_with_scratch(addresses: list[int]) -> None:
            scratch = allocate()  # The allocator gives this out again only to later work on this stream.
            base = scratch.data_ptr()
            for offset in offsets:
                addresses.append(base + offset)
            start(addresses)

        return start_with_scratch


def _kept_scratch(space: Gpu) -> Array:
    if not hasattr(_kept, str(space)):
        setattr(_kept, str(space), space.allocator([_KEPT_BYTES], "uint8")())
    return getattr(_kept, str(space))

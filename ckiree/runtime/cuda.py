"""Launches a module's PTX on PyTorch's current stream, which IREE's CUDA driver cannot use."""

import contextlib
import ctypes
import functools
import math
import struct
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from cuda.bindings import driver

from ckiree.errors import DeviceError
from ckiree.runtime.launcher import Launcher, Start
from ckiree.runtime.manifest import Direct
from ckiree.runtime.spaces import Gpu, Space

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


class Parameters:
    """Launches kernels on one GPU that take parameters of these `struct` formats, each a multiple of 8 bytes."""

    def __init__(self, index: int, formats: Sequence[str]) -> None:
        self._index, self._lock = index, threading.Lock()
        self._format = struct.Struct("<" + "".join(formats))
        self._values = (ctypes.c_uint64 * (self._format.size // 8))()
        starts = (struct.calcsize("<" + "".join(formats[:number])) for number in range(len(formats)))
        self._pointers = (ctypes.c_void_p * len(formats))(*(ctypes.addressof(self._values) + at for at in starts))
        self._address = ctypes.addressof(self._pointers)

    def launch(self, launches: Sequence[tuple[Any, ...]], stream: int, values: Sequence[Any]) -> None:
        """Each launch is a function, its grid and block sizes, and its shared bytes."""
        with self._lock:  # The driver reads the values without the GIL.
            self._format.pack_into(self._values, 0, *values)
            for launch in launches:
                if driver.cuLaunchKernel(*launch, stream, self._address, 0)[0]:
                    with current(self._index):  # This thread has no context yet, or that of another GPU.
                        checked(driver.cuLaunchKernel(*launch, stream, self._address, 0), "launch a kernel")


class CudaLauncher(Launcher):
    """Runs a module's dispatches without waiting for them. Scratch memory comes from PyTorch's allocator."""

    def __init__(self, binary: bytes, direct: Direct, buffers: int) -> None:
        self._binary, self._direct = binary, direct
        # A 32-bit size is the first half of its little-endian 8 bytes.
        self._formats = ["Q"] * (buffers + len(direct.scratch) + len(direct.sizes))

    @functools.cached_property
    def _ptx(self) -> list[bytes]:
        """Looked up late: IREE drops the dispatches of a result with no elements, and those never run."""
        return [find_ptx(self._binary, launch.name) for launch in self._direct.launches]

    def load(self, index: int) -> list[tuple[Any, ...]]:
        launches = []
        for ptx, each in zip(self._ptx, self._direct.launches):
            function = load_function(index, ptx, each.name, each.shared_bytes)
            launches.append((function, each.blocks, 1, 1, each.threads, 1, 1, each.shared_bytes))
        return [launch for launch in launches if launch[1]]

    def bind_addresses(self, space: Space, sizes: dict[str, int]) -> Start:
        assert isinstance(space, Gpu)
        launches, launch = self.load(space.index), Parameters(space.index, self._formats).launch
        constants = [min(sizes[name], 2**31 - 1) for name in self._direct.sizes]
        offsets, total = [], 0
        for size in self._direct.scratch_bytes(sizes):
            offsets.append(total)
            total += math.ceil(max(size, 1) / _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        allocate_scratch, stream_now, index = space.allocator([total], "uint8"), space.stream, space.index
        keep_scratch = space.allocator([_KEPT_BYTES], "uint8") if total <= _KEPT_BYTES else None

        def start(addresses: list[int]) -> None:
            stream = stream_now()
            if offsets:
                if stream or not keep_scratch:
                    scratch = allocate_scratch()  # It goes again only to later work on the same stream.
                elif (scratch := _kept.__dict__.get(index)) is None:
                    scratch = _kept.__dict__[index] = keep_scratch()
                base = scratch.data_ptr()
                for offset in offsets:
                    addresses.append(base + offset)
            launch(launches, stream, addresses + constants)

        return start

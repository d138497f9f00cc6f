"""The calls of CUDA's driver. IREE's own CUDA device cannot launch on PyTorch's stream."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from cuda.bindings import driver

from ckiree.errors import DeviceError
from ckiree.runtime.manifest import Launch

_SUCCESS = driver.CUresult.CUDA_SUCCESS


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


def driver_version() -> tuple[int, int]:
    number = checked(driver.cuDriverGetVersion(), "tell its version")
    return number // 1000, number % 1000 // 10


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


def load(index: int, binary: bytes, launch: Launch) -> Any:
    return load_function(index, find_ptx(binary, launch.name), launch.name, launch.shared_bytes)


def launcher(index: int, stream: int, function: Any, launch: Launch, parameters: int) -> Callable[[], None]:
    """`parameters` is the address of a pointer to each."""
    shape, start = driver.CUlaunchConfig(), driver.cuLaunchKernelEx
    shape.gridDimX, shape.gridDimY, shape.gridDimZ = launch.blocks, 1, 1
    shape.blockDimX, shape.blockDimY, shape.blockDimZ = launch.threads, 1, 1
    shape.sharedMemBytes, shape.hStream = launch.shared_bytes, driver.CUstream(stream)

    def run() -> None:
        if start(shape, function, parameters, 0)[0]:
            with current(index):  # This thread has no context yet, or that of another GPU.
                checked(start(shape, function, parameters, 0), "launch a kernel")

    return run

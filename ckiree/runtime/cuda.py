"""The calls of CUDA's driver. IREE's own CUDA device cannot launch on PyTorch's stream."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from cuda.bindings import driver

from ckiree.errors import DeviceError
from ckiree.runtime.manifest import Launch

_SUCCESS = driver.CUresult.CUDA_SUCCESS
_LEAST_OVERLAPPED = 12  # Launches in a list. With fewer, there is little to gain.
_HOPPER_OR_LATER = re.compile(rb"\.target sm_(9|1\d)\d")
_WAIT = b"""
\t{
\t.reg .s64 now;
\t.reg .pred never;
\tgriddepcontrol.wait;
\tmov.u64 now, %clock64;
\tsetp.eq.s64 never, now, -1;
\t@never trap;
\t}"""
_waiting: set[Any] = set()  # The functions that may start before their predecessors end.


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


def waiting(ptx: bytes) -> bytes:
    """A kernel that first waits for the one before it on the stream, so that its launch need not.

    The wait goes in here, since compilers move read-only loads above it. None passes a trap on a later clock.
    """
    return re.sub(rb"(\.entry [^{]*\{)", rb"\1" + _WAIT, ptx, count=1)


def load(index: int, binary: bytes, launches: Sequence[Launch]) -> list[Any]:
    """A function for each launch that has blocks. The driver compiles several at once."""

    def one(launch: Launch) -> Any:
        ptx = find_ptx(binary, launch.name)
        overlaps = len(launches) >= _LEAST_OVERLAPPED and _HOPPER_OR_LATER.search(ptx)
        function = load_function(index, waiting(ptx) if overlaps else ptx, launch.name, launch.shared_bytes)
        if overlaps:
            _waiting.add(function)
        return function

    kinds = {each.name: each for each in launches if each.blocks}
    with ThreadPoolExecutor() as pool:
        functions = dict(zip(kinds, (pool.map if len(kinds) >= _LEAST_OVERLAPPED else map)(one, kinds.values())))
    return [functions.get(each.name) for each in launches]


def starts_early(function: Any) -> bool:
    return function in _waiting


def launcher(index: int, stream: int, function: Any, launch: Launch, parameters: int) -> Callable[[], None]:
    """`parameters` is the address of a pointer to each."""
    shape, start = driver.CUlaunchConfig(), driver.cuLaunchKernelEx
    shape.gridDimX, shape.gridDimY, shape.gridDimZ = launch.blocks, 1, 1
    shape.blockDimX, shape.blockDimY, shape.blockDimZ = launch.threads, 1, 1
    shape.sharedMemBytes, shape.hStream = launch.shared_bytes, driver.CUstream(stream)
    if starts_early(function):
        early = driver.CUlaunchAttribute()
        early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        shape.attrs, shape.numAttrs = [early], 1

    def run() -> None:
        if start(shape, function, parameters, 0)[0]:
            with current(index):  # This thread has no context yet, or that of another GPU.
                checked(start(shape, function, parameters, 0), "launch a kernel")

    return run

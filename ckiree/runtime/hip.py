"""The HIP runtime that PyTorch uses: its own calls, and IREE's driver on it."""

import contextlib
import ctypes
import functools
import importlib
import importlib.util
import os
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import iree.runtime as rt

from ckiree.errors import DeviceError
from ckiree.runtime.manifest import Launch


class Stream(NamedTuple):
    gpu: int
    handle: int  # 0 for the default stream.


def driver() -> Any:
    """IREE makes its driver once, and reads the path then. A second runtime would not know PyTorch's memory."""
    if "IREE_HIP_DYLIB_PATH" not in os.environ and (library := _pytorchs_runtime()):
        os.environ["IREE_HIP_DYLIB_PATH"] = f"file:{library}"
    rt.flags.parse_flags("--hip_async_caching=false")  # It would keep every scratch buffer until the process ends.
    return rt.get_driver("hip")


def _pytorchs_runtime() -> Path | None:
    """Its wheel either carries the library or depends on the ROCm SDK's wheels. Other builds use the system's."""
    torch = importlib.util.find_spec("torch")
    if torch and torch.origin and (library := Path(torch.origin).parent / "lib" / "libamdhip64.so").exists():
        return library
    if importlib.util.find_spec("rocm_sdk"):
        return Path(importlib.import_module("rocm_sdk").find_libraries("amdhip64")[0]).absolute()
    return None


def _device_id(index: int) -> int:
    return int(driver().query_available_devices()[index]["device_id"])


def _detail(index: int, pattern: str) -> str:
    return re.findall(pattern, driver().dump_device_info(_device_id(index)))[0]


def architecture(index: int) -> str:
    # The library's path comes first in the details, and may name a family of chips too.
    return _detail(index, r"gpu-arch-name: (gfx[0-9a-f]+)")


def compute_units() -> list[int]:
    """Those of each GPU. On RDNA, HIP counts pairs of them."""
    return [
        int(_detail(index, r"gpu-compute-unit-count: (\d+)")) * (2 if architecture(index).startswith("gfx1") else 1)
        for index in range(len(driver().query_available_devices()))
    ]


def device_on(stream: Stream) -> Any:
    """A new device of IREE's that launches on the stream, after the work that is already there."""
    return driver().create_device(_device_id(stream.gpu), {"hip_external_stream": str(stream.handle)})


@functools.cache
def _runtime() -> Any:
    return ctypes.CDLL(str(_pytorchs_runtime() or "libamdhip64.so"))


def _check(status: int, action: str) -> None:
    if status:
        raise DeviceError(f"HIP cannot {action}: error {status}")


@contextlib.contextmanager
def current(index: int) -> Iterator[None]:
    before = ctypes.c_int()
    _check(_runtime().hipGetDevice(ctypes.pointer(before)), "start")
    _check(_runtime().hipSetDevice(index), f"use GPU {index}")
    try:
        yield
    finally:
        _runtime().hipSetDevice(before.value)


def find_code(binary: bytes, name: str) -> bytes:
    """The code object that holds a kernel. It is an ELF file, which ends with its table of sections."""
    for found in re.finditer(b"\x7fELF\x02\x01\x01\x40", binary):
        table, entry_bytes, entries = struct.unpack_from("<Q10xHH", binary, found.start() + 0x28)
        if f"\0{name}.kd\0".encode() in (code := binary[found.start() : found.start() + table + entry_bytes * entries]):
            return code
    raise DeviceError(f"the artifact has no code for {name}")


@functools.cache
def _module(index: int, code: bytes) -> ctypes.c_void_p:
    """It stays loaded, since a captured graph may launch it at any time."""
    module = ctypes.c_void_p()
    with current(index):
        _check(_runtime().hipModuleLoadData(ctypes.pointer(module), code), f"load a kernel on GPU {index}")
    return module


def load(index: int, binary: bytes, launches: Sequence[Launch]) -> list[Any]:
    """A function for each launch that has blocks."""
    return [each.blocks and _function(index, binary, each) for each in launches]


def _function(index: int, binary: bytes, launch: Launch) -> Any:
    function, module = ctypes.c_void_p(), _module(index, find_code(binary, launch.name))
    with current(index):
        _check(
            _runtime().hipModuleGetFunction(ctypes.pointer(function), module, launch.name.encode()),
            f"find {launch.name}",
        )
    return function


def launcher(index: int, stream: int, function: Any, launch: Launch, parameters: int) -> Callable[[], None]:
    """`parameters` is the address of a pointer to each. The code object itself states its LDS."""
    arguments = (
        function,
        launch.blocks,
        1,
        1,
        launch.threads,
        1,
        1,
        0,
        ctypes.c_void_p(stream),
        ctypes.c_void_p(parameters),
        None,
    )

    def run() -> None:
        with current(index):
            _check(_runtime().hipModuleLaunchKernel(*arguments), "launch a kernel")

    return run

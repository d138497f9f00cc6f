"""IREE's HIP driver, on the HIP runtime and the streams that PyTorch uses."""

import importlib
import importlib.util
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import iree.runtime as rt

from ckiree.errors import DeviceError
from ckiree.runtime.spaces import Gpu, Space


class Stream(NamedTuple):
    gpu: int
    handle: int  # 0 for the default stream.


def driver() -> Any:
    """IREE makes its driver once, and reads the path then. A second runtime would not know PyTorch's memory."""
    if "IREE_HIP_DYLIB_PATH" not in os.environ and (library := _pytorchs_runtime()):
        os.environ["IREE_HIP_DYLIB_PATH"] = f"file:{library}"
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


def architecture(index: int) -> str:
    # The library's path comes first in the details, and may name a family of chips too.
    return re.findall(r"gpu-arch-name: (gfx[0-9a-f]+)", driver().dump_device_info(_device_id(index)))[0]


def device_on(stream: Stream) -> Any:
    """A new device of IREE's that launches on the stream, after the work that is already there."""
    return driver().create_device(_device_id(stream.gpu), {"hip_external_stream": str(stream.handle)})


def current_stream(space: Space) -> Stream | None:
    """PyTorch's stream, if the space is an AMD GPU. That must be the current one."""
    if not isinstance(space, Gpu) or space.driver != "hip":
        return None
    if space.torch.cuda.is_current_stream_capturing():  # IREE would wait for a kernel that is only being recorded.
        raise DeviceError("a graph cannot capture ckiree's kernels on ROCm; call them outside the capture")
    return Stream(space.index, space.stream())

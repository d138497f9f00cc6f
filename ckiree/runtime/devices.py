"""What hardware this machine has."""

import contextlib
import ctypes
import functools
import os
import platform
import sys
import zlib
from collections.abc import Callable, Iterable

from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found, unused-ignore]

from ckiree.errors import DeviceError, first_line
from ckiree.runtime.cores import cpu_cores as cpu_cores
from ckiree.runtime.cores import starting_workers as starting_workers

GPU_KINDS = {"cuda": "cuda", "hip": "rocm"}  # By IREE's name for the driver.
# PTX also runs on every later GPU, but for sm_90a's.
_PORTABLE_CUDA_TARGETS = (121, 120, 103, 100, 89, 86, 80)
# Before 12.5, a tensor map's stride counts units of 16 bytes. The others are the first to know their PTX.
LEAST_CUDA_DRIVERS = {
    "sm_80": (12, 0), "sm_86": (12, 0), "sm_89": (12, 4), "sm_90a": (12, 5),
    "sm_100": (12, 8), "sm_103": (12, 9), "sm_120": (12, 8), "sm_121": (12, 9),
}  # fmt: skip
_NO_GPU = (ImportError, OSError, RuntimeError, LookupError)


def at_fork(**hooks: Callable[[], object]) -> None:
    if sys.platform != "win32":  # It has no fork.
        os.register_at_fork(**hooks)


def cpu_features() -> list[str]:
    return sorted(name for name, present in __cpu_features__.items() if present)


def host_bytes() -> int:
    if sys.platform == "win32":
        kibibytes = ctypes.c_uint64()
        ctypes.windll.kernel32.GetPhysicallyInstalledSystemMemory(ctypes.pointer(kibibytes))
        return kibibytes.value << 10
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def missing_cpu_features(needed: Iterable[str]) -> list[str]:
    # NumPy's versions name different groups of features, so an unknown name proves nothing.
    return [name for name in needed if not __cpu_features__.get(name, True)]


@functools.cache
def architecture(kind: str, index: int = 0) -> str:
    """The target name of a "cuda" or "rocm" GPU."""
    try:
        return _cuda_architecture(index) if kind == "cuda" else _rocm_architecture(index)
    except _NO_GPU as error:
        raise DeviceError(f"no usable {kind} GPU: {first_line(error)}") from error


@functools.cache
def processors(kind: str, target: str) -> int | None:
    """The SMs or CUs of the first GPU here that has this target name, if any has."""
    with contextlib.suppress(*_NO_GPU):
        for index, count in enumerate(_cuda_processors() if kind == "cuda" else _rocm_processors()):
            with contextlib.suppress(DeviceError):  # It is too old to have a target.
                if architecture(kind, index) == target:
                    return count
    return None


def named_gpu(kind: str) -> str:
    """The target for "rocm", or for "cuda", which means an AMD GPU where there is no other, as it does in PyTorch."""
    return best if kind == "cuda" and (best := best_target()) != "cpu" else architecture(kind)


def best_target() -> str:
    """The target of the GPU that is present, or else "cpu"."""
    for kind in GPU_KINDS.values():
        try:
            return architecture(kind)
        except DeviceError:
            continue
    return "cpu"


@functools.cache
def model(driver: str) -> str:
    """Names the CPU, or the first GPU of one of IREE's drivers, alike on all machines that have the same."""
    if driver in GPU_KINDS:
        from iree.runtime import get_driver

        architecture(GPU_KINDS[driver])  # Finds the HIP runtime, or says plainly that there is no such GPU.
        return get_driver(driver).query_available_devices()[0]["name"]
    features = zlib.crc32(" ".join(cpu_features()).encode())
    return f"{platform.machine()}, {os.cpu_count()} cores, features {features:08x}"


def require_cuda_driver(target: str, index: int) -> None:
    architecture("cuda", index)  # Says plainly when there is no such GPU.
    from ckiree.runtime import cuda

    if (version := cuda.driver_version()) < LEAST_CUDA_DRIVERS[target]:
        has, needs = ("{}.{}".format(*each) for each in (version, LEAST_CUDA_DRIVERS[target]))
        raise DeviceError(
            f"{target} kernels need an NVIDIA driver for CUDA {needs} or later, and this one is for {has}"
        )


def _cuda_architecture(index: int) -> str:
    from ckiree.runtime import cuda

    capability = cuda.compute_capability(index)
    if capability == 90:
        return "sm_90a"
    for target in _PORTABLE_CUDA_TARGETS:
        if capability >= target:
            return f"sm_{target}"
    raise DeviceError(f"it is sm_{capability}, and the oldest target is sm_80")


def _rocm_architecture(index: int) -> str:
    from ckiree.runtime import hip

    return hip.architecture(index)


def _cuda_processors() -> list[int]:
    from ckiree.runtime.cuda import checked, driver

    checked(driver.cuInit(0), "start")
    attribute = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
    indices = range(checked(driver.cuDeviceGetCount(), "count the GPUs"))
    gpus = (checked(driver.cuDeviceGet(index), f"find GPU {index}") for index in indices)
    return [checked(driver.cuDeviceGetAttribute(attribute, gpu), "query the GPU") for gpu in gpus]


def _rocm_processors() -> list[int]:
    from ckiree.runtime import hip

    return hip.compute_units()

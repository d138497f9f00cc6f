"""One record of hardware facts for each target."""

import contextlib
import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from ckiree.errors import ArgumentError
from ckiree.limits import CPU_SCRATCH_BYTES, MOST_BUFFERS
from ckiree.runtime import devices


@dataclass(frozen=True, kw_only=True)
class Target:
    name: str
    driver: str  # IREE's name: "local-task", "cuda" or "hip".
    lanes: int  # Threads in a warp or wave.
    processors: int  # SMs or CUs. Only speed depends on it.
    shared_bytes: int  # For one block.
    clock_ghz: float
    memory_gb_per_s: float
    matrix_flops_per_clock: int  # f16, on one processor.
    matrix_unit: str = ""  # The best of "wgmma", "mma.sync", "mfma" and "wmma".
    matrix_generation: str = ""  # On AMD, which set of such instructions.
    has_tma: bool = False  # With mbarrier, and registers that warpgroups can trade.
    has_clusters: bool = False
    direct_load_bytes: int = 0  # The most that a lane can load straight to LDS.
    ptx: int = 0
    most_buffers: int = MOST_BUFFERS  # Of a kernel.
    vector_bytes: int = 16
    vector_registers: int = 0  # This and all below are a CPU's.
    machine: str = ""  # "x86_64" or "aarch64".
    cpu_features: tuple[str, ...] = ()  # What its code may use, by NumPy's names.
    has_bf16_dot: bool = False
    cache_bytes: int = 0  # Of one core's second level.
    cores: int = 0  # Only speed depends on it.

    @property
    def is_cpu(self) -> bool:
        return self.driver == "local-task"

    @property
    def is_cuda(self) -> bool:
        return self.driver == "cuda"

    @property
    def has_wgmma(self) -> bool:
        return self.matrix_unit == "wgmma"

    @property
    def widens_fp8(self) -> bool:
        """Whether it has NVIDIA's instruction for that, which came with sm_89."""
        return self.is_cuda and self.name not in ("sm_80", "sm_86")

    @property
    def bytes_per_clock(self) -> float:
        """One processor's share of the memory bandwidth."""
        return self.memory_gb_per_s / self.clock_ghz / self.processors


def cpu_with(features: Collection[str], cores: int, cache_bytes: int, name: str = "cpu") -> Target:
    """The CPU that has these features, by NumPy's names."""
    avx512 = "AVX512F" in features
    return Target(
        name=name, driver="local-task", lanes=1, processors=64, shared_bytes=CPU_SCRATCH_BYTES, clock_ghz=3.0,
        memory_gb_per_s=50, matrix_flops_per_clock=64, vector_bytes=64 if avx512 else 32 if "AVX2" in features else 16,
        vector_registers=32 if avx512 or "ASIMD" in features else 16, has_bf16_dot="AVX512BF16" in features,
        cores=min(cores, 64), cache_bytes=min(cache_bytes, CPU_SCRATCH_BYTES),
        machine="aarch64" if "ASIMD" in features else "x86_64", cpu_features=tuple(sorted(features)),
    )  # fmt: skip


def _second_cache_bytes() -> int:
    with contextlib.suppress(OSError, ValueError):
        return int(Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().removesuffix("K\n")) << 10
    return _LEAST_CACHE_BYTES


PROCESSORS_VARIABLE, _MOST_PROCESSORS = "CKIREE_PROCESSORS", 1024
_LEAST_CACHE_BYTES = 128 << 10
_CPU = cpu_with(devices.cpu_features(), os.cpu_count() or 1, _second_cache_bytes())
_X86_V3 = [
    *("SSE", "SSE2", "SSE3", "SSSE3", "SSE41", "SSE42", "POPCNT", "CX16", "LAHF"),
    *("AVX", "AVX2", "BMI", "BMI2", "F16C", "FMA3", "LZCNT", "MOVBE"),
]
_X86_V4 = [*_X86_V3, "AVX512F", "AVX512BW", "AVX512CD", "AVX512DQ", "AVX512VL"]
_OTHER_CORES = 16  # Planning for too many costs less than planning for too few.
_A100 = Target(
    name="sm_80", driver="cuda", lanes=32, processors=108, shared_bytes=166912, clock_ghz=1.41, memory_gb_per_s=1800,
    matrix_flops_per_clock=2048, matrix_unit="mma.sync", ptx=76,
)  # fmt: skip
_A10 = replace(
    _A100, name="sm_86", processors=72, shared_bytes=101376, memory_gb_per_s=550, matrix_flops_per_clock=1024
)
_B200 = replace(
    _A100, name="sm_100", processors=148, shared_bytes=232448, clock_ghz=1.9, memory_gb_per_s=7000, has_clusters=True,
    ptx=87,
)  # fmt: skip
_MI250 = Target(
    name="gfx90a", driver="hip", lanes=64, processors=104, shared_bytes=65536, clock_ghz=1.7, memory_gb_per_s=1400,
    matrix_flops_per_clock=1024, matrix_unit="mfma", matrix_generation="cdna2", direct_load_bytes=4,
)  # fmt: skip
_MI300 = replace(
    _MI250, name="gfx942", processors=304, clock_ghz=2.1, memory_gb_per_s=4300, matrix_flops_per_clock=2048,
    matrix_generation="cdna3",
)  # fmt: skip
_RDNA3 = Target(
    name="gfx1100", driver="hip", lanes=32, processors=96, shared_bytes=65536, clock_ghz=2.5, memory_gb_per_s=850,
    matrix_flops_per_clock=512, matrix_unit="wmma", matrix_generation="rdna3",
)  # fmt: skip
_RDNA4 = replace(
    _RDNA3, name="gfx1201", processors=64, memory_gb_per_s=580, matrix_flops_per_clock=1024, matrix_generation="rdna4"
)

# Each has the counts of its usual product. `find_target` fits it to the device that is present.
TARGETS = {
    target.name: target
    for target in (
        _CPU,
        cpu_with(_X86_V3, _OTHER_CORES, 256 << 10, "x86-64-v3"),
        cpu_with(_X86_V4, _OTHER_CORES, 1 << 20, "x86-64-v4"),
        cpu_with(["NEON", "ASIMD"], _OTHER_CORES, 512 << 10, "aarch64"),
        _A100,
        _A10,
        replace(_A10, name="sm_89", processors=128, clock_ghz=2.5, memory_gb_per_s=850, ptx=84),
        replace(
            _A100, name="sm_90a", processors=132, shared_bytes=232448, clock_ghz=1.8, memory_gb_per_s=3000,
            matrix_flops_per_clock=4096, matrix_unit="wgmma", has_tma=True, has_clusters=True, ptx=85,
        ),
        _B200,
        replace(_B200, name="sm_103", ptx=88),
        replace(_A10, name="sm_120", processors=170, clock_ghz=2.4, memory_gb_per_s=1600, ptx=87),
        replace(_A10, name="sm_121", processors=48, clock_ghz=2.4, memory_gb_per_s=240, ptx=88),
        replace(_MI250, name="gfx908", processors=120, clock_ghz=1.5, memory_gb_per_s=1050, matrix_generation="cdna1",
                direct_load_bytes=0),
        _MI250,
        _MI300,
        replace(_MI300, name="gfx950", processors=256, shared_bytes=163840, memory_gb_per_s=6500,
                matrix_flops_per_clock=4096, matrix_generation="cdna4", direct_load_bytes=16),
        _RDNA3,
        replace(_RDNA3, name="gfx1101", processors=60, memory_gb_per_s=550),
        replace(_RDNA3, name="gfx1151", processors=40, clock_ghz=2.9, memory_gb_per_s=220),
        replace(_RDNA4, name="gfx1200", processors=32, clock_ghz=3.0, memory_gb_per_s=290),
        _RDNA4,
    )
}  # fmt: skip
PRODUCTS = {
    "arm64": "aarch64",
    "a100": "sm_80", "a10": "sm_86", "rtx3090": "sm_86", "l4": "sm_89", "l40s": "sm_89", "rtx4090": "sm_89",
    "sm_90": "sm_90a", "h100": "sm_90a", "h200": "sm_90a", "gh200": "sm_90a", "b200": "sm_100", "b300": "sm_103",
    "rtx5090": "sm_120", "gb10": "sm_121", "mi100": "gfx908", "mi210": "gfx90a", "mi250": "gfx90a",
    "mi300a": "gfx942", "mi300x": "gfx942", "mi325x": "gfx942", "mi350x": "gfx950", "mi355x": "gfx950",
    "rx7900xtx": "gfx1100", "rx7800xt": "gfx1101", "8060s": "gfx1151", "rx9060xt": "gfx1200", "rx9070xt": "gfx1201",
}  # fmt: skip


def find_target(name: str) -> Target:
    """The target for an architecture, a product, or "cuda" or "rocm" for the GPU that is present."""
    key = str(name).lower()
    if key in ("cuda", "rocm"):
        key = devices.named_gpu(key)
    key = PRODUCTS.get(key, key)
    if key not in TARGETS:
        raise ArgumentError(f"unknown target {name!r}; use {', '.join(TARGETS)}, cuda, rocm, or a product such as h100")
    return _fitted(TARGETS[key])


def _given_processors() -> int:
    text = os.environ.get(PROCESSORS_VARIABLE) or ""
    if text and not (text.isdecimal() and 1 <= int(text) <= _MOST_PROCESSORS):
        raise ArgumentError(f"{PROCESSORS_VARIABLE} is {text!r}; it must be a number from 1 to {_MOST_PROCESSORS}")
    return int(text or 0)


def _fitted(target: Target) -> Target:
    """With the cores, SMs or CUs that this process has, if it has such a device."""
    if target is _CPU:
        return replace(target, cores=devices.cpu_cores(), processors=max(target.processors, devices.cpu_cores()))
    if target.is_cpu or not (
        count := _given_processors() or devices.processors(devices.GPU_KINDS[target.driver], target.name)
    ):
        return target
    if target.has_clusters:  # They take SMs in pairs.
        count = max(2, count // 2 * 2)
    # A smaller product, or a slice of one, has less bandwidth too.
    return replace(target, processors=count, memory_gb_per_s=target.memory_gb_per_s * (count / target.processors))

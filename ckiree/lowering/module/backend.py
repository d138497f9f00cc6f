"""Runs IREE's compiler on a lowered module."""

import re
import subprocess
import tempfile
from pathlib import Path

from iree.compiler import ir
from iree.compiler.tools.binaries import find_tool

from ckiree.errors import CompileError
from ckiree.lowering.module.special_values import keeping_subnormals
from ckiree.lowering.targets import Target

_COMMON_FLAGS = (
    "--iree-input-demote-f64-to-f32=false",
    # NumPy aligns to 16 bytes; code built for IREE's default of 64 can crash on its arrays.
    "--iree-stream-resource-min-offset-alignment=16",
    "--mlir-print-op-on-diagnostic=false",
)
_ASSEMBLY_SUFFIXES = {"local-task": ".s", "cuda": ".ptx", "hip": ".rocmasm"}


def cuda_device_attribute(target: Target) -> ir.Attribute:
    """IREE's table of targets lacks Hopper, so CUDA modules spell their target out."""
    return ir.Attribute.parse(f"""[#hal.device.target<"cuda", [#hal.executable.target<"cuda", "cuda-nvptx-fb", {{
        iree_codegen.target_info = #iree_gpu.target<arch = "{target.name}", features = "+ptx{target.ptx}", wgp = <
            compute = fp64|fp32|fp16|int64|int32|int16|int8, storage = b64|b32|b16|b8, subgroup = shuffle|arithmetic,
            dot = dp4xi8toi32, mma = [<NV_MMA_SYNC_F32_16x8x16_F16>, <NV_MMA_SYNC_F32_16x8x16_BF16>],
            subgroup_size_choices = [32], max_workgroup_sizes = [1024, 1024, 64], max_thread_count_per_workgroup = 1024,
            max_workgroup_memory_bytes = {target.shared_bytes}, max_workgroup_counts = [2147483647, 65535, 65535]>>
    }}>]> : !hal.device]""")


def _cpu_flags(target: Target) -> list[str]:
    if target.name == "cpu":
        return ["--iree-llvmcpu-target-cpu=host"]
    return [
        f"--iree-llvmcpu-target-triple={target.machine}-unknown-unknown-eabi-elf",
        f"--iree-llvmcpu-target-cpu={'generic' if target.name == target.machine else target.name}",
    ]


def _flags(target: Target) -> list[str]:
    if target.is_cpu:
        return [
            "--iree-hal-target-device=local",
            "--iree-hal-local-target-device-backends=llvm-cpu",
            *_cpu_flags(target),
        ]
    if target.is_cuda:
        # Linking would give every kernel the largest one's shared memory.
        return ["--iree-hal-link-executables=false"]
    return [
        "--iree-hal-target-device=hip",
        f"--iree-rocm-target={target.name}",
        "--iree-llvmgpu-enable-small-float-emulation",
    ]


def compile_vmfb(lowered: str | bytes, target: Target, *flags: str) -> bytes:
    """Compiles a module that is given as text or as bytecode."""
    module = lowered.encode() if isinstance(lowered, str) else lowered
    if not target.is_cpu:
        return _compile(module, target, *flags)
    checks = [each for each in flags if each.startswith("--verify")]
    half_done = _compile(module, target, "--compile-to=executable-targets", "--emit-mlir-bytecode", *checks)
    return _compile(keeping_subnormals(half_done, target), target, "--compile-from=executable-targets", *flags)


def _compile(module: bytes, target: Target, *flags: str) -> bytes:
    command = [find_tool("iree-compile"), "-", *_COMMON_FLAGS, *_flags(target), *flags]
    done = subprocess.run(command, input=module, capture_output=True)
    if done.returncode:
        log = done.stderr.decode(errors="replace")
        cause = re.search(r"error: (.{1,300})", log, re.IGNORECASE)
        # Some causes end by quoting the op.
        reason = re.split(r": (?:%\w+ =|\"\w+\.)", cause[1])[0] if cause else f"exit status {done.returncode}"
        raise CompileError(f"IREE cannot compile the module for {target.name}: {reason}") from RuntimeError(log)
    return done.stdout


def assembly(lowered: str | bytes, target: Target) -> list[str]:
    """The assembly text of each executable."""
    with tempfile.TemporaryDirectory() as folder:
        dumps = (f"--iree-hal-dump-executable-{kind}-to={folder}" for kind in ("intermediates", "binaries"))
        compile_vmfb(lowered, target, *dumps)
        return [path.read_text() for path in sorted(Path(folder).glob(f"*{_ASSEMBLY_SUFFIXES[target.driver]}"))]

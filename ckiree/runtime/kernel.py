"""A compiled kernel: calling, saving and loading it."""

import functools
import os
import weakref
from typing import Any

from ckiree.errors import ArgumentError, DeviceError
from ckiree.runtime import devices
from ckiree.runtime.arguments import Arguments
from ckiree.runtime.caller import Caller
from ckiree.runtime.calls import Call, DenseCall
from ckiree.runtime.cpu import CpuLauncher
from ckiree.runtime.description import describe
from ckiree.runtime.files import read_artifact, write_atomically
from ckiree.runtime.gpu import GpuLauncher
from ckiree.runtime.launcher import Executor, Launcher
from ckiree.runtime.lists import ListCall
from ckiree.runtime.manifest import Manifest
from ckiree.runtime.spaces import HOST, Space
from ckiree.runtime.vm import VmExecutor, read_manifests


class Kernel:
    """Call it with the problem's inputs, in order or by name, and optionally `out=`.

    A list of launches runs on PyTorch's current stream if its tensors are on a GPU. All else runs through IREE's
    runtime, unless an `executor` replaces both.
    """

    def __init__(self, manifest: Manifest, binary: bytes = b"", executor: Executor | None = None) -> None:
        self.manifest, self.binary, self._executor = manifest, binary, executor
        problem = manifest.problem or {}
        self.takes_lists = problem.get("kind") == "grouped_gemm" and "offsets" not in problem
        hidden = ("out", "table") if self.takes_lists else ("out",)
        self.input_names = [argument.name for argument in manifest.inputs if argument.name not in hidden]
        self.reads_out = bool(problem["beta"]) if problem else len(self.input_names) < len(manifest.inputs)
        self._others: dict[str, Kernel] = {}
        self._vm = VmExecutor(binary, manifest)
        this: Any = weakref.proxy(self)  # So that a kernel's memory is freed as soon as it is dropped.
        declared = {argument.name: argument.dtype for argument in manifest.inputs}
        self._run = Caller(lambda _: this, self.input_names, listed=self.takes_lists, declared=declared).run

    @staticmethod
    def from_bytes(binary: bytes, source: str = "the artifact") -> "Kernel":
        kernel, *others = (Kernel(manifest, binary) for manifest in read_manifests(binary, source))
        if kernel.manifest.target == "cpu":  # One that was built for another machine may be saved and described here.
            kernel._require_cpu_features(source)
        kernel._others = {each.manifest.function: each for each in others}
        return kernel

    @property
    def functions(self) -> dict[str, "Kernel"]:
        """A kernel for each public function of a module, by name. This one is the first."""
        return {self.manifest.function: self, **self._others}

    def _require_cpu_features(self, source: str) -> None:
        if missing := devices.missing_cpu_features(self.manifest.cpu_features):
            raise DeviceError(f"{source} needs {', '.join(missing)}, which this CPU lacks; compile it on this machine")

    def __call__(self, *inputs: Any, out: Any = None, **named: Any) -> Any:
        if named or len(inputs) != len(self.input_names):
            inputs = self._in_order(inputs, named)
        return self._run((*inputs, out))

    def _in_order(self, inputs: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        names = self.input_names
        if len(inputs) + len(named) != len(names) or named.keys() != set(names[len(inputs) :]):
            given = f"{len(inputs)} arrays" + "".join(f" and {name}" for name in named)
            raise ArgumentError(f"this kernel takes {', '.join(names)}, but was given {given}")
        return (*inputs, *(named[name] for name in names[len(inputs) :]))

    def prepare(self, arguments: Arguments) -> Call:
        """Checks the arguments, and returns a function that runs the kernel on any with the same key."""
        manifest, space = self.manifest, arguments.space()
        if space is not HOST and space.driver != manifest.driver:
            raise ArgumentError(f"the arrays are on {space}, and the kernel's target is {manifest.target}")
        if self.reads_out and not arguments.outs:
            raise ArgumentError("beta is not 0, so out must be given, holding the values to add to")
        if manifest.driver == HOST.driver:
            self._require_cpu_features(f"this {manifest.target} kernel")
        if manifest.driver == "cuda" and self._executor in (None, self._vm):
            devices.require_cuda_driver(manifest.target, space.index)
        executor: Executor = self._executor or self._vm
        if manifest.direct and not self._executor and space.driver == manifest.driver:
            executor = self.launcher(space)
        return (ListCall if self.takes_lists else DenseCall)(manifest, executor, space, arguments)

    def launcher(self, space: Space) -> Launcher:
        """Of a list of launches, for callers that check its arrays themselves."""
        return self._cpu_launcher if space is HOST else self._gpu_launcher

    @functools.cached_property
    def _cpu_launcher(self) -> CpuLauncher:
        return CpuLauncher(self.binary, self.manifest)

    @functools.cached_property
    def _gpu_launcher(self) -> GpuLauncher:
        return GpuLauncher(self.binary, self.manifest)

    def preload(self, index: int = 0) -> None:
        """Has the CUDA driver turn the PTX into machine code now, for that GPU, instead of in the first call."""
        if self.manifest.driver == "cuda" and self.manifest.direct:
            devices.require_cuda_driver(self.manifest.target, index)
            self._gpu_launcher.load(index)

    def through_iree(self) -> "Kernel":
        """The same kernel, run by IREE's runtime on a GPU's tensors too. Each call then waits for the GPU."""
        return Kernel(self.manifest, self.binary, self._vm)

    def save(self, path: str | os.PathLike[str]) -> None:
        if not self.binary:
            raise ArgumentError("this kernel was not compiled to a .vmfb, so there is nothing to save")
        write_atomically(path, self.binary)

    def describe(self) -> str:
        """The problem, the signature, what became of each field of the tile, and the dispatches."""
        return describe(self.manifest, self.binary)

    def __repr__(self) -> str:
        return f"<Kernel({', '.join(self.input_names)}) for {self.manifest.target}>"


def load(path: str | os.PathLike[str]) -> Kernel:
    """A kernel that `Kernel.save` or `ckiree compile` wrote. It is executable code: load only what you trust."""
    return Kernel.from_bytes(read_artifact(path), os.fspath(path))

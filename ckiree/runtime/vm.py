"""Reads and runs a vmfb with IREE's runtime."""

import contextlib
import ctypes
import functools
import io
import operator
import os
import threading
import zipfile
from collections.abc import Callable
from typing import Any

import iree.runtime as rt
import numpy as np
from iree.runtime._binding import disable_leak_checker
from iree.runtime.dtypes import map_dtype_to_hal_element_type

from ckiree.errors import ArgumentError, DeviceError, first_line
from ckiree.limits import CPU_SCRATCH_BYTES
from ckiree.runtime import devices, hip
from ckiree.runtime.launcher import Run
from ckiree.runtime.manifest import REFLECTION_KEY, Argument, Manifest
from ckiree.runtime.spaces import ALIGNMENT, HOST, Array, Gpu, Space

HOST_MEMORY = int(rt.MemoryType.DEVICE_LOCAL | rt.MemoryType.HOST_VISIBLE)
HOST_USAGE = int(rt.BufferUsage.DEFAULT | rt.BufferUsage.MAPPING)
_DEVICE_MEMORY, _DEVICE_USAGE = int(rt.MemoryType.DEVICE_LOCAL), int(rt.BufferUsage.DEFAULT)
_STAGING_MEMORY = int(rt.MemoryType.HOST_LOCAL | rt.MemoryType.HOST_CACHED | rt.MemoryType.DEVICE_VISIBLE)
_STAGING_USAGE = int(rt.BufferUsage.TRANSFER_TARGET | rt.BufferUsage.MAPPING_SCOPED)
_FIRST_PROCESS = os.getpid()
CALLING_THREAD = "local-sync"

Invoker = Callable[[Callable[[], None]], object]

_instance = rt.VmInstance()
_opening = threading.Lock()
# A fork waits for the lock, which no thread of the child could release.
devices.at_fork(before=_opening.acquire, after_in_parent=_opening.release, after_in_child=_opening.release)
disable_leak_checker()  # PyTorch's dispatcher keeps kernels until the process ends, and a fork keeps its devices.


def read_manifests(binary: bytes, source: str) -> list[Manifest]:
    """One for each function, from the default one. `source` names the bytes in errors."""
    try:
        # A vmfb is also a zip file, whose checksums cover the kernels. IREE's own checks do not.
        if damaged := zipfile.ZipFile(io.BytesIO(binary)).testzip():
            raise zipfile.BadZipFile(damaged)
        module = rt.VmModule.copy_buffer(_instance, binary)
    except Exception as error:  # Damaged zip headers raise errors of many classes.
        raise ArgumentError(f"{source} is not a whole, undamaged .vmfb file of IREE 3.14") from error
    manifests = []
    for name in sorted(module.function_names, key=lambda name: name != "main"):
        if text := module.lookup_function(name).reflection.get(REFLECTION_KEY):
            try:
                manifests.append(Manifest.from_json(text))
            except ArgumentError as error:
                raise ArgumentError(f"{source}: {error}") from error
            except (KeyError, TypeError, ValueError) as error:
                raise ArgumentError(f"{source} has a manifest that cannot be read: {error}") from error
    if not manifests:
        raise ArgumentError(f"{source} was not compiled by ckiree; iree-run-module runs other .vmfb files")
    return manifests


@functools.cache
def _open_device(uri: str | hip.Stream) -> tuple[Any, Any]:
    if uri == HOST.driver:
        # By default a worker gets the size of its L2 cache, which may be less than where the kernel was compiled.
        rt.flags.parse_flags(f"--task_worker_local_memory={2 * CPU_SCRATCH_BYTES}")
    with devices.starting_workers() if uri == HOST.driver else contextlib.nullcontext():
        device = hip.device_on(uri) if isinstance(uri, hip.Stream) else rt.get_device(uri)
    devices.at_fork(after_in_child=functools.partial(_abandon, device))
    return device, rt.create_hal_module(_instance, device)


def _abandon(device: Any) -> None:
    """Keeps a fork from ever destroying an inherited device, which would wait for threads that it does not have."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(device))


@functools.cache
def element_type(dtype: str) -> int:
    return int(map_dtype_to_hal_element_type(dtype))


def _bytes_of(array: np.ndarray) -> Any:
    """A dense array's memory as a writable buffer, which IREE asks for even where it only reads."""
    return (ctypes.c_char * array.nbytes).from_address(array.ctypes.data)


class Module:
    """A module that is loaded on one device. It runs one call at a time, under its `lock`."""

    def __init__(self, binary: bytes, manifest: Manifest, uri: str | hip.Stream) -> None:
        # A fork has no worker threads, and on one core the caller would spin while it keeps its worker waiting.
        if uri == HOST.driver and (os.getpid() != _FIRST_PROCESS or devices.cpu_cores() == 1):
            uri = CALLING_THREAD
        with _opening:
            self.device, hal = _open_device(uri)
            module = rt.VmModule.copy_buffer(_instance, binary)
            self.context, self.lock = rt.VmContext(_instance, [hal, module]), threading.Lock()
        self.function = module.lookup_function(manifest.direct.into if manifest.direct else manifest.function)


class _Session(Module):
    """Takes arrays to the module's device and back."""

    def __init__(self, binary: bytes, manifest: Manifest, index: int, stream: hip.Stream | None) -> None:
        self._manifest, self._on_cpu = manifest, manifest.driver == HOST.driver
        super().__init__(binary, manifest, HOST.driver if self._on_cpu else stream or f"{manifest.driver}://{index}")

    def run(self, space: Space, inputs: list[Array], outputs: list[Array], invoker: Invoker) -> list[Array]:
        manifest, buffers = self._manifest, {}
        given = list(zip(manifest.inputs + manifest.outputs, inputs + outputs if manifest.direct else inputs))
        arguments, returned = rt.VmVariantList(len(given)), rt.VmVariantList(len(manifest.outputs))
        for number, (argument, array) in enumerate(given):
            if id(array) not in buffers:
                buffers[id(array)] = self._buffer(array, is_read=number < len(inputs))
            shape = [array.shape[axis] for axis in argument.order]
            arguments.push_ref(rt.HalBufferView(buffers[id(array)], shape, element_type(argument.dtype)))
        if isinstance(space, Gpu) and space.driver == "cuda":
            space.torch.cuda.current_stream(space.index).synchronize()  # IREE has a stream of its own.
        invoker(lambda: self.context.invoke(self.function, arguments, returned))
        if not manifest.direct:
            views = (returned.get_as_object(number, rt.HalBufferView) for number in range(len(manifest.outputs)))
            return [self._result(space, view, output) for view, output in zip(views, manifest.outputs)]
        if space is HOST and not self._on_cpu:
            for array in outputs:
                self._download(buffers[id(array)], array)
        return outputs

    def _buffer(self, array: Array, *, is_read: bool) -> Any:
        allocator = self.device.allocator
        if not array.nbytes:
            return allocator.allocate_buffer(_DEVICE_MEMORY, _DEVICE_USAGE, ALIGNMENT)
        if not isinstance(array, np.ndarray):
            import torch

            # As bytes, since IREE imports neither fp8 nor permuted tensors.
            raw = array.detach().as_strided([array.numel()], [1]).view(torch.uint8)
            return self.device.from_dlpack_capsule(torch.utils.dlpack.to_dlpack(raw)).get_buffer()
        if self._on_cpu:
            return allocator.import_host_allocation(_bytes_of(array), HOST_MEMORY, HOST_USAGE)
        if is_read:
            return allocator.allocate_buffer_copy(_DEVICE_MEMORY, _DEVICE_USAGE, self.device, _bytes_of(array))
        return allocator.allocate_buffer(_DEVICE_MEMORY, _DEVICE_USAGE, array.nbytes)

    def _copy(self, source: Any, destination: Any) -> None:
        done = self.device.create_semaphore(0)
        self.device.queue_copy(source, destination, [], [(done, 1)])
        rt.HalFence.create_at(done, 1).wait()

    def _download(self, buffer: Any, array: Array) -> None:
        if not array.nbytes:
            return
        if self._on_cpu or not isinstance(array, np.ndarray):
            self._copy(buffer, self._buffer(array, is_read=False))
            return
        staging = self.device.allocator.allocate_buffer(_STAGING_MEMORY, _STAGING_USAGE, buffer.byte_length())
        self._copy(buffer, staging)
        np.frombuffer(_bytes_of(array), np.uint8)[:] = staging.map().asarray([array.nbytes], np.dtype(np.uint8))

    def _result(self, space: Space, view: Any, output: Argument) -> Array:
        """A copy of a buffer that the module allocated, so that no result depends on IREE's objects staying alive."""
        shape = [view.shape[output.order.index(axis)] for axis in range(len(output.order))]
        result = space.allocator(shape, output.dtype, output.order)()
        self._download(view.get_buffer(), result)
        return result


class VmExecutor:
    """Runs a module and waits for it. Host arrays are copied to a GPU and back; all others are used in place.

    `invoker` is handed the call once its buffers are on the device, so that it can time that call alone.
    """

    def __init__(self, binary: bytes, manifest: Manifest, invoker: Invoker = operator.call) -> None:
        self._binary, self._manifest, self._invoker = binary, manifest, invoker
        self._sessions: dict[tuple[int, int, hip.Stream | None], _Session] = {}

    def bind(self, space: Space, sizes: dict[str, int]) -> Run:
        if kind := devices.GPU_KINDS.get(self._manifest.driver):
            devices.architecture(kind, space.index)  # Says plainly when there is no such GPU.
        return functools.partial(self._run, space)

    def _run(self, space: Space, inputs: list[Array], outputs: list[Array]) -> list[Array]:
        try:
            with self._gpu_context(space):
                session = self._session(space.index, _hip_stream(space))
                with session.lock:
                    return session.run(space, inputs, outputs, self._invoker)
        except (RuntimeError, ValueError, IndexError) as error:
            message = f"IREE cannot run this {self._manifest.target} module: {first_line(error)}"
            raise DeviceError(message) from error

    def _gpu_context(self, space: Space) -> contextlib.AbstractContextManager[None]:
        if isinstance(space, Gpu) and space.driver == "hip":
            return space.torch.cuda.device(space.index)  # IREE leaves its GPU current; this restores PyTorch's.
        if self._manifest.driver != "cuda":
            return contextlib.nullcontext()
        from ckiree.runtime import cuda

        return cuda.current(space.index)

    def _session(self, index: int, stream: hip.Stream | None) -> _Session:
        key = (os.getpid(), index, stream)
        if key not in self._sessions:
            self._sessions.setdefault(key, _Session(self._binary, self._manifest, index, stream))
        return self._sessions[key]


def _hip_stream(space: Space) -> hip.Stream | None:
    """PyTorch's stream, if the space is an AMD GPU. That must be the current one."""
    if not isinstance(space, Gpu) or space.driver != "hip":
        return None
    if space.torch.cuda.is_current_stream_capturing():  # IREE would wait for a kernel that is only being recorded.
        raise DeviceError("a graph cannot capture a module with ops that are left to IREE; call it outside the capture")
    return hip.Stream(space.index, space.stream())

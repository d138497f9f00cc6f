"""Runs a `direct` module on host memory, through IREE's runtime."""

import ctypes
import math
import os

import iree.runtime as rt
import numpy as np

from ckiree.errors import DeviceError, first_line
from ckiree.runtime.launcher import Launcher, Start
from ckiree.runtime.manifest import Manifest
from ckiree.runtime.spaces import ALIGNMENT, HOST, Space
from ckiree.runtime.vm import CALLING_THREAD, HOST_MEMORY, HOST_USAGE, Module, element_type

_FEW_BYTES = 1 << 16  # Work on so little takes less time than waking another thread.


class CpuLauncher(Launcher):
    def __init__(self, binary: bytes, manifest: Manifest) -> None:
        assert manifest.direct
        self._binary, self._manifest = binary, manifest
        self._has_one_task = all(launch.blocks in (0, 1) for launch in manifest.direct.launches)
        self._modules: dict[tuple[int, str], Module] = {}

    def _module(self, uri: str) -> Module:
        key = (os.getpid(), uri)
        return self._modules.get(key) or self._modules.setdefault(key, Module(self._binary, self._manifest, uri))

    def bind_addresses(self, space: Space, sizes: dict[str, int]) -> Start:
        views, total = [], 0
        for argument in self._manifest.inputs + self._manifest.outputs:
            shape = [int(sizes.get(str(size), size)) for size in (argument.shape[axis] for axis in argument.order)]
            size = max(ALIGNMENT, math.prod(shape) * np.dtype(argument.dtype).itemsize)
            views.append(((ctypes.c_char * size).from_address, shape, element_type(argument.dtype)))
            total += size
        uri = CALLING_THREAD if self._has_one_task or total <= _FEW_BYTES else HOST.driver

        def start(addresses: list[int]) -> None:
            try:
                module, arguments = self._module(uri), rt.VmVariantList(len(views))
                imported = module.device.allocator.import_host_allocation
                for address, (memory_at, shape, element) in zip(addresses, views):
                    buffer = imported(memory_at(address), HOST_MEMORY, HOST_USAGE)
                    arguments.push_ref(rt.HalBufferView(buffer, shape, element))
                with module.lock:
                    module.context.invoke(module.function, arguments, rt.VmVariantList(2))
            except (RuntimeError, ValueError, IndexError) as error:
                raise DeviceError(f"IREE cannot run this cpu module: {first_line(error)}") from error

        return start

"""Runs a list of launches on PyTorch's current stream, without waiting, and with scratch from its allocator."""

import ctypes
import functools
import importlib
import itertools
import math
import operator
import struct
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from ckiree.runtime.launcher import Launcher, Start
from ckiree.runtime.manifest import Launch, Manifest
from ckiree.runtime.spaces import Array, Gpu, Space

SCRATCH_ALIGNMENT = 256  # As much as cuMemAlloc gives, and more than TMA descriptors need.
# Each thread keeps this much scratch for each GPU's default stream, whose work no graph can capture and run elsewhere.
_KEPT_BYTES = 8 << 20
_LEAST_CHAINED = 4  # Launches. Fewer start sooner one by one.
_LEAST_REPEATED = 3  # The same, if their addresses stay.
_kept: Any = threading.local()

Loaded = tuple[Any, Launch, Sequence[int]]  # A function, its launch, and the numbers of the values that it takes.


class _Parameters:
    """Values that have these `struct` formats, each a multiple of 8 bytes, and then are `fixed`.

    They serve one thread: the driver reads them without the GIL.
    """

    def __init__(self, kernels: Sequence[Loaded], formats: Sequence[str], fixed: Sequence[int]) -> None:
        # A 32-bit size is the first half of its little-endian 8 bytes.
        *places, end = itertools.accumulate(map(struct.calcsize, [*formats, *"Q" * len(fixed)]), initial=0)
        values = (ctypes.c_uint64 * (end // 8))()
        values[len(values) - len(fixed) :] = list(fixed)
        self.pack = functools.partial(struct.Struct("<" + "".join(formats)).pack_into, values, 0)
        self._pointers = [
            (ctypes.c_void_p * len(numbers))(*(ctypes.addressof(values) + places[each] for each in numbers))
            for _, _, numbers in kernels
        ]
        self.kernels = [(*kernel[:2], ctypes.addressof(each)) for kernel, each in zip(kernels, self._pointers)]


def starter(
    api: Any, index: int, stream: int, kernels: Sequence[Loaded], formats: Sequence[str], fixed: Sequence[int] = ()
) -> Start:
    """Launches kernels one by one, for one thread. `api` is the module `cuda` or `hip`."""
    parameters = _Parameters(kernels, formats, fixed)
    launches = [api.launcher(index, stream, *each) for each in parameters.kernels]

    def start(given: list[Any]) -> None:
        parameters.pack(*given)
        for run in launches:
            run()

    return start


def replayer(space: Gpu, stream: int, kernels: Sequence[Loaded], count: int, fixed: Sequence[int]) -> Start:
    """As `starter`, on so many addresses. On CUDA the kernels are a graph, in which only new addresses cost time."""
    api = importlib.import_module(f"ckiree.runtime.{space.driver}")
    one_by_one = starter(api, space.index, stream, kernels, "Q" * count, fixed)
    if space.driver != "cuda" or len(kernels) < _LEAST_CHAINED:
        return one_by_one
    from ckiree.runtime.cuda_graphs import Chain

    parameters, chain, last = _Parameters(kernels, "Q" * count, fixed), None, list[int]()

    def start(addresses: list[int]) -> None:
        nonlocal chain, last
        if api.is_capturing(stream):
            return one_by_one(addresses)
        changed = []
        if addresses != last:
            parameters.pack(*addresses)
            moved = set(itertools.compress(range(count), map(operator.ne, addresses, last)))
            changed = [number for number, (_, _, numbers) in enumerate(kernels) if not moved.isdisjoint(numbers)]
        chain, last = chain or Chain(space.index, parameters.kernels), [0] * count  # In case of an interrupt.
        chain.launch(stream, changed)
        last = addresses

    return start


def _repeater(space: Gpu, stream: int, kernels: Sequence[Loaded], count: int, fixed: Sequence[int]) -> Start:
    """As `replayer`, for kernels that many callers share, each with addresses of its own."""
    api = importlib.import_module(f"ckiree.runtime.{space.driver}")
    one_by_one = starter(api, space.index, stream, kernels, "Q" * count, fixed)
    if space.driver != "cuda" or len(kernels) < _LEAST_REPEATED:
        return one_by_one
    from ckiree.runtime.cuda_graphs import Chain, for_repeats

    def chain_for(addresses: list[int]) -> Chain:
        (parameters := _Parameters(kernels, "Q" * count, fixed)).pack(*addresses)
        return Chain(space.index, parameters.kernels)  # The driver copies them.

    return for_repeats(one_by_one, chain_for, stream)


class GpuLauncher(Launcher):
    def __init__(self, binary: bytes, manifest: Manifest) -> None:
        assert manifest.direct
        self._binary, self._direct = binary, manifest.direct
        self._arrays = len(manifest.inputs) + len(manifest.outputs)
        self._api = importlib.import_module(f"ckiree.runtime.{manifest.driver}")
        self._kernels: dict[int, list[Loaded]] = {}
        self._constants: dict[int, list[Array]] = {}

    def load(self, index: int) -> list[Loaded]:
        """The values are the arrays' addresses, the scratch's, the constants', and the sizes."""
        if index not in self._kernels:
            direct = self._direct
            constants, buffers = (
                self._arrays + len(direct.scratch),
                self._arrays + len(direct.scratch) + len(direct.constants),
            )
            numbers = [*range(self._arrays), *range(constants, buffers), *range(self._arrays, constants)]
            words = itertools.count(buffers)
            self._kernels[index] = [
                (
                    function,
                    each,
                    [*(numbers[buffer] for buffer in each.buffers), *itertools.islice(words, len(each.sizes))],
                )
                for each, function in zip(direct.launches, self._api.load(index, self._binary, direct.launches))
            ]
        return self._kernels[index]

    def at_sizes(self, space: Gpu, sizes: dict[str, int]) -> tuple[list[Loaded], list[int]]:
        """The kernels that have blocks, and the values that follow the scratch's addresses."""
        kernels = [
            (function, launch.with_blocks(blocks), numbers)
            for (function, launch, numbers), blocks in zip(self.load(space.index), self._direct.blocks(sizes))
            if blocks
        ]
        words = [word & 0xFFFFFFFF for word in self._direct.words(sizes)]
        return kernels, [each.data_ptr() for each in self._uploaded(space)] + words

    def bind_addresses(self, space: Space, sizes: dict[str, int]) -> Start:
        assert isinstance(space, Gpu)
        stream_now, by_stream = space.stream, threading.local()
        (kernels, fixed), scratch = self.at_sizes(space, sizes), self._direct.scratch_bytes(sizes)

        def start(addresses: list[int]) -> None:
            stream = stream_now()
            known: Any = by_stream.__dict__
            if stream not in known:
                known[stream] = self._on_stream(space, stream, kernels, scratch, fixed)
            known[stream](addresses)

        return start

    def _uploaded(self, space: Gpu) -> list[Array]:
        if space.index not in self._constants:
            arrays = (np.frombuffer(each.data(self._binary), np.uint8) for each in self._direct.constants)
            if uploads := [space.staged(each, "uint8", (0,)) for each in arrays]:
                space.torch.cuda.current_stream(space.index).synchronize()  # Any stream may read them next.
            self._constants.setdefault(space.index, uploads)
        return self._constants[space.index]

    def _on_stream(self, space: Gpu, stream: int, kernels: list[Loaded], scratch: list[int], fixed: list[int]) -> Start:
        units = (math.ceil(max(size, 1) / SCRATCH_ALIGNMENT) for size in scratch)
        *offsets, total = itertools.accumulate((count * SCRATCH_ALIGNMENT for count in units), initial=0)
        if not offsets or not stream and total <= _KEPT_BYTES:
            kept = [_kept_scratch(space).data_ptr() + offset for offset in offsets]
            return _repeater(space, stream, kernels, self._arrays, kept + fixed)
        start = _repeater(space, stream, kernels, self._arrays + len(offsets), fixed)
        allocate = space.allocator([total], "uint8")

        def start_with_scratch(addresses: list[int]) -> None:
            scratch = allocate()  # The allocator gives this out again only to later work on this stream.
            base = scratch.data_ptr()
            for offset in offsets:
                addresses.append(base + offset)
            start(addresses)

        return start_with_scratch


def _kept_scratch(space: Gpu) -> Array:
    if not hasattr(_kept, str(space)):
        setattr(_kept, str(space), space.allocator([_KEPT_BYTES], "uint8")())
    return getattr(_kept, str(space))

"""The places where kernels find arrays: NumPy's host memory, and PyTorch's memory on a device."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes  # noqa: F401  (registers bfloat16 and fp8 with NumPy)
import numpy as np

from ckiree import interrupts
from ckiree.runtime import devices, dlpack

ALIGNMENT = 16
_LEAST_SPLIT = 8  # Views. One operator makes each in 60% of the time, but for fewer it takes too long to start.
Array = Any  # A NumPy array, or a PyTorch tensor on a GPU.


@functools.cache
def torch_internals() -> Any:
    """That module, which imports PyTorch."""
    with interrupts.deferred():
        from ckiree.runtime import torch_internals

    return torch_internals


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """In elements, for the axes in `order` from the outermost."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(1, shape[axis])
    return tuple(strides)


class Parts:
    """Dense arrays in one allocation of `size` elements. Each starts at a multiple of `step`."""

    def __init__(self, shapes: Sequence[tuple[int, ...]], order: Sequence[int], step: int) -> None:
        self.shapes, self.strides = shapes, [dense_strides(shape, order) for shape in shapes]
        padded = (-(-math.prod(shape) // step) * step for shape in shapes)
        *self.offsets, self.size = itertools.accumulate(padded, initial=0)

    @functools.cached_property
    def stack(self) -> tuple[tuple[int, int], tuple[int, ...]] | None:
        """For matrices that are the rows of one: its shape, and how many rows each has."""
        rows, widths = zip(*self.shapes)
        is_stack = (
            len(set(widths)) == 1 and set(self.strides) == {(widths[0], 1)} and sum(rows) * widths[0] == self.size
        )
        return ((sum(rows), widths[0]), rows) if is_stack else None


class Space:
    driver: str  # IREE's name for it.
    index = 0
    address: Callable[[Array], int]

    @functools.cached_property
    def anchor(self) -> Array:
        """An aligned address from which offsets reach scattered arrays."""
        return self.allocator([256], "uint8")()

    def target(self) -> str:
        raise NotImplementedError

    def allocator(self, shape: Sequence[int], dtype: str, order: Sequence[int] = (0,)) -> Callable[[], Array]:
        """A function that returns new, aligned, dense arrays."""
        raise NotImplementedError

    def view(self, buffer: Array, shape: Sequence[int], strides: Sequence[int], offset: int) -> Array:
        """Part of a whole allocation. Strides and the offset count elements."""
        raise NotImplementedError

    def views(self, buffer: Array, parts: Parts) -> list[Array]:
        return list(map(self.view, itertools.repeat(buffer), parts.shapes, parts.strides, parts.offsets))

    def copy(self, destination: Array, source: Array) -> None:
        raise NotImplementedError

    def staged(self, array: Array, dtype: str, order: Sequence[int]) -> Array:
        """A copy of `array` that a kernel can use."""
        copy = self.allocator(array.shape, dtype, order)()
        self.copy(copy, array)
        return copy


class Host(Space):
    driver = "local-task"

    def __init__(self) -> None:
        self.address = lambda array: array.ctypes.data

    def __str__(self) -> str:
        return "the CPU"

    def target(self) -> str:
        return "cpu"

    def allocator(self, shape: Sequence[int], dtype: str, order: Sequence[int] = (0,)) -> Callable[[], Array]:
        stored, inverse = [shape[axis] for axis in order], np.argsort(order).tolist()
        allocate = functools.partial(np.empty, stored, np.dtype(dtype))
        return allocate if inverse == sorted(inverse) else lambda: allocate().transpose(inverse)

    def view(self, buffer: Array, shape: Sequence[int], strides: Sequence[int], offset: int) -> Array:
        size = buffer.itemsize
        return np.ndarray(shape, buffer.dtype, buffer.view(np.uint8), offset * size, [each * size for each in strides])

    def copy(self, destination: Array, source: Array) -> None:
        destination[...] = source


class Tensors(Space):
    """It allocates as the code of `torch.compile` does, in a third of the time that the dispatcher takes."""

    def __init__(self, device: Any) -> None:
        import torch

        self.torch, self.device, self.address = torch, device, torch.Tensor.data_ptr
        self.view = torch_internals().view  # type: ignore[method-assign]

    def __str__(self) -> str:
        return str(self.device)

    def allocator(self, shape: Sequence[int], dtype: str, order: Sequence[int] = (0,)) -> Callable[[], Array]:
        empty = torch_internals().EMPTY_STRIDED[self.device.type]
        return functools.partial(empty, tuple(shape), dense_strides(shape, order), getattr(self.torch, dtype))

    def views(self, buffer: Array, parts: Parts) -> list[Array]:
        if len(parts.shapes) < _LEAST_SPLIT or not parts.stack or torch_internals().is_watched():
            return super().views(buffer, parts)
        # "Unsafe" gives each its own version and no base, as `view` does.
        shape, rows = parts.stack
        return list(self.view(buffer, shape, parts.strides[0], 0).unsafe_split_with_sizes(rows))


class Gpu(Tensors):
    def __init__(self, index: int) -> None:
        import torch

        super().__init__(torch.device("cuda", index))
        self.index, self.driver = index, "hip" if torch.version.hip else "cuda"
        self._current_gpu, stream_of = torch_internals().gpu_queries()
        self.stream = functools.partial(stream_of, index)

    def target(self) -> str:
        return devices.architecture(devices.GPU_KINDS[self.driver], self.index)

    def allocator(self, shape: Sequence[int], dtype: str, order: Sequence[int] = (0,)) -> Callable[[], Array]:
        on_current_gpu = super().allocator(shape, dtype, order)
        if self.torch.cuda.device_count() == 1:
            return on_current_gpu
        current, index = self._current_gpu, self.index

        def allocate() -> Array:
            if current() == index:
                return on_current_gpu()
            with self.torch.cuda.device(index):
                return on_current_gpu()

        return allocate

    def copy(self, destination: Array, source: Array) -> None:
        if not isinstance(source, np.ndarray):
            destination.detach().copy_(source.detach())
        elif source.ndim:
            plain = np.array(source, source.dtype.name, order="C")
            destination.copy_(self.torch.from_dlpack(dlpack.exportable(plain)), non_blocking=True)
        else:
            destination.fill_(source.item())  # Unlike a transfer, this can be captured in a graph.


HOST = Host()
gpu = functools.cache(Gpu)


def tensors_on(device: Any) -> Tensors:
    return gpu(device.index) if device.type == "cuda" else Tensors(device)


@dataclass(frozen=True)
class Layout:
    """All that is known of an array without its address and its contents."""

    space: Space
    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In elements.
    plain: bool = True  # False if the bytes are swapped, or the strides split elements.

    @staticmethod
    def of(array: Array) -> "Layout":
        if not isinstance(array, np.ndarray):
            dtype = str(array.dtype).removeprefix("torch.")
            return Layout(gpu(array.device.index), dtype, array.element_size(), tuple(array.shape), array.stride())
        size = max(1, array.itemsize)
        plain = array.dtype.isnative and not any(stride % size for stride in array.strides)
        strides = tuple(stride // size for stride in array.strides)
        return Layout(HOST, array.dtype.name, size, array.shape, strides, plain)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> int:
        """The bytes from the first element to the end of the last, if no stride is negative."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides))
        return (last + 1) * self.itemsize if self.size else 0

    def is_dense(self, order: Sequence[int]) -> bool:
        pairs = zip(self.shape, self.strides, dense_strides(self.shape, order))
        return self.plain and (not self.size or all(size == 1 or stride == dense for size, stride, dense in pairs))

    def order(self) -> tuple[int, ...]:
        """The axes from the outermost in memory. Those whose stride says nothing stay in their places."""
        telling = [axis for axis, size in enumerate(self.shape) if self.size and size > 1 and self.strides[axis]]
        by_stride = iter(sorted(telling, key=lambda axis: -abs(self.strides[axis])))
        return tuple(next(by_stride) if axis in telling else axis for axis in range(len(self.shape)))

    def leading_dimension(self, order: Sequence[int]) -> int | None:
        """The stride between a matrix's rows, or its columns if `order` is (1, 0); None if they are not contiguous."""
        outer, inner = order
        if not self.plain or self.size and self.shape[inner] > 1 and self.strides[inner] != 1:
            return None
        if not self.size or self.shape[outer] == 1:
            return self.shape[inner]
        return self.strides[outer] if self.shape[inner] <= self.strides[outer] < 2**31 else None


def overlap(first: list[tuple[int, int]], second: list[tuple[int, int]]) -> bool:
    """Whether one of the `first` (address, bytes) spans shares memory with one of the `second`."""
    ends = [0, 0]
    spans = [(start, size, side) for side, each in enumerate((first, second)) for start, size in each if size]
    for start, size, side in sorted(spans):
        if start < ends[1 - side]:
            return True
        ends[side] = max(ends[side], start + size)
    return False

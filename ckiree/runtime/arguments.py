"""A caller's arrays, of whatever library, as NumPy arrays or PyTorch GPU tensors; and results on their way back."""

import operator
import sys
from collections.abc import Iterator
from numbers import Real
from typing import Any

import numpy as np

from ckiree.errors import ArgumentError, DTypeError, first_line
from ckiree.limits import MOST_LISTED, require_at_most
from ckiree.runtime import dlpack
from ckiree.runtime.spaces import ALIGNMENT, HOST, Array, Layout, Space

_DLPACK_HOST_DEVICES = (1, 3, 11)  # Plain memory, and memory pinned by CUDA or ROCm.
# Inputs that may be Python numbers, or stay on the host when the rest is on a GPU.
_SMALL_INPUTS = ("offsets", "gather", "scale_a", "scale_b")
TENSOR_TYPES: set[type] = set()  # PyTorch's, as they are met, since it may not be imported.


class Arguments:
    """The arrays of one call. With `listed`, each input and `out` is a list with an entry for each group.

    Calls with an equal `key` differ only in their arrays' addresses and contents.
    """

    __slots__ = ("inputs", "outs", "key", "listed", "model", "misaligned", "_given_outs")

    def __init__(self, inputs: dict[str, Any], out: Any, listed: bool = False) -> None:
        self.listed = listed
        self.model: Any = next(iter(inputs.values()), None)
        key: list[Any] = [listed]
        self.inputs: dict[str, Any] = {}
        for name, value in inputs.items():
            key.append(name)
            if not listed:
                self.inputs[name] = _adopt(value, name, key)
            elif isinstance(value, list | tuple) and value:
                require_at_most(MOST_LISTED, len(value), f"the length of {name}")
                self.inputs[name] = [_adopt(each, name, key) for each in value]
            else:
                raise ArgumentError(f"without offsets, {name} must be a list with an array for each group")
        if listed:
            self.model = inputs["a"][0]
        self._given_outs = () if out is None else out if isinstance(out, list | tuple) else (out,)
        key.append("out")
        self.outs = [_adopt(each, "out", key) for each in self._given_outs]
        for array in self.outs:
            if isinstance(array, np.ndarray) and not array.flags.writeable:
                raise ArgumentError("out is read-only")
        # A list's matrices on a GPU are used in place at any address, but that takes another kernel.
        self.misaligned = listed and any(
            type(matrix) is not np.ndarray and matrix.data_ptr() % ALIGNMENT
            for matrix in self.inputs["a"] + self.inputs["b"] + self.outs
        )
        self.key = (*key, self.misaligned)

    def _named(self) -> Iterator[tuple[str, Array]]:
        for name, value in self.inputs.items():
            yield from ((name, array) for array in (value if self.listed else [value]))
        yield from (("out", array) for array in self.outs)

    def addresses(self) -> list[int]:
        return [Layout.of(array).space.address(array) for _, array in self._named()]

    def space(self) -> Space:
        """Where the arrays are, once they are known to agree on that."""
        spaces = [(name, Layout.of(array).space) for name, array in self._named()]
        first, space = spaces[0] if spaces else ("", HOST)
        for name, other in spaces:
            if other is not space and not (other is HOST and name in _SMALL_INPUTS):
                raise ArgumentError(f"{first} is on {space} and {name} is on {other}; they must be on one device")
        return space

    def deliver(self, results: list[Array]) -> Any:
        """The results as the caller expects them: `out` itself, or arrays of the first input's kind."""
        if results and type(self.model) is not type(results[0]):
            results = [_like(self.model, result) for result in results]
        results[: len(self._given_outs)] = self._given_outs
        return results if self.listed else results[0] if len(results) == 1 else tuple(results)


def _adopt(value: Any, name: str, key: list[Any]) -> Array:
    if type(value) is not np.ndarray:
        if type(value) not in TENSOR_TYPES or not value.is_cuda or _is_lazy(value):
            value = _converted(value, name)
        if type(value) is not np.ndarray:
            key += (value.shape, value.stride(), value.dtype, value.get_device())
            return value
    key += (value.shape, value.strides, value.dtype)
    return value


def _is_lazy(tensor: Any) -> bool:
    """Whether a PyTorch tensor's values are not those in its memory: a negated view, or zeros with no memory."""
    return tensor.is_neg() or tensor._is_zerotensor()


def _converted(value: Any, name: str) -> Array:
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    if name in _SMALL_INPUTS and isinstance(value, Real | list | tuple):
        return _from_numbers(value, name)
    if not hasattr(value, "__dlpack__"):
        raise DTypeError(f"{name} is a {type(value).__name__}; it must be a NumPy, PyTorch or other DLPack array")
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        if _is_lazy(value):
            if name == "out":
                raise ArgumentError("out is a negated view or a zero tensor, which cannot be written in place")
            value = value.detach().clone()
        TENSOR_TYPES.add(type(value))
        if value.is_cuda:
            return value
        value = value.detach()
    try:
        if value.__dlpack_device__()[0] in _DLPACK_HOST_DEVICES:
            return dlpack.to_numpy(value)
        import torch as gpu_library

        return gpu_library.from_dlpack(value)
    except (BufferError, ImportError, RuntimeError, ValueError) as error:
        raise DTypeError(f"{name} cannot be read through DLPack: {first_line(error)}") from error


def _from_numbers(value: Any, name: str) -> np.ndarray:
    try:
        if name.startswith("scale"):
            return np.array(value, np.float32)
        return np.array([operator.index(each) for each in value], np.int32)
    except (OverflowError, TypeError, ValueError) as error:
        raise DTypeError(f"{name} must be an array, or numbers: {first_line(error)}") from error


def _like(model: Any, result: Array) -> Any:
    """`result` as an array of `model`'s library. Without a way to import one, it stays a DLPack exporter of ours."""
    if isinstance(model, np.ndarray | np.generic):
        return result
    torch = sys.modules.get("torch")
    if torch and isinstance(model, torch.Tensor):
        library = torch if isinstance(result, np.ndarray) else None
    elif hasattr(model, "__array_namespace__"):
        library = model.__array_namespace__()
    else:
        library = sys.modules.get(type(model).__module__.partition(".")[0])
    if library is None or not hasattr(library, "from_dlpack"):
        return result
    return library.from_dlpack(dlpack.exportable(result) if isinstance(result, np.ndarray) else result)

"""A caller's arrays, of whatever library, as NumPy arrays or PyTorch GPU tensors; and results on their way back."""

import operator
import sys
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np

from ckiree.errors import ArgumentError, DTypeError, first_line
from ckiree.limits import MOST_LISTED, require_at_most
from ckiree.runtime import dlpack
from ckiree.runtime.spaces import ALIGNMENT, HOST, Array, Layout, Space, gpu, torch_internals

_DLPACK_HOST_DEVICES = (1, 3, 11)  # Plain memory, and memory pinned by CUDA or ROCm.
# Inputs that may be Python numbers, or stay on the host when the rest is on a GPU.
_SMALL_INPUTS = ("offsets", "gather", "scale_a", "scale_b")
_SCALARS = ("alpha", "beta")
TENSOR_TYPES: set[type] = set()  # PyTorch's, as they are met, since it may not be imported.


class Arguments:
    """The arrays of one call. With `listed`, each input and `out` is a list with an entry for each group.

    Calls with an equal `key` differ only in their arrays' addresses and contents. Scales that are Python numbers get
    their type from `declared`, or else are float32, or float64 beside such an operand.
    """

    __slots__ = ("inputs", "outs", "key", "listed", "model", "misaligned", "scalars", "result_shape", "_given_outs")

    def __init__(
        self, inputs: dict[str, Any], out: Any, listed: bool = False, declared: Mapping[str, str] | None = None
    ) -> None:
        self.listed = listed
        self.model: Any = next(iter(inputs.values()), None)
        key: list[Any] = [listed]
        self.inputs: dict[str, Any] = {}
        self.scalars: dict[str, float] = {}
        self.result_shape: tuple[int, ...] | None = None  # For a kernel that would take it from `out`.
        for name, value in inputs.items():
            key.append(name)
            if name in _SCALARS and isinstance(value, Real):
                key.append(self.scalars.setdefault(name, float(value)).hex())
                continue
            real = (declared or {}).get(name) or self._real_type() if name.startswith("scale") else ""
            if not listed:
                self.inputs[name] = _adopt(value, name, key, real)
            elif isinstance(value, list | tuple) and value:
                require_at_most(MOST_LISTED, len(value), f"the length of {name}")
                self.inputs[name] = [_adopt(each, name, key, real) for each in value]
            else:
                raise ArgumentError(f"without offsets, {name} must be a list with an array for each group")
        if listed:
            self.model = inputs["a"][0]
        self._given_outs = () if out is None else out if isinstance(out, list | tuple) else (out,)
        if listed and out is not None and not self._given_outs:
            raise ArgumentError("out is empty; it must be None, or a list with an array for each group")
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

    def _real_type(self) -> str:
        first = self.inputs.get("a")
        is_double = first is not None and Layout.of(first[0] if self.listed else first).dtype == "float64"
        return "float64" if is_double else "float32"

    def _named(self) -> Iterator[tuple[str, Array]]:
        for name, value in self.inputs.items():
            yield from ((name, array) for array in (value if self.listed else [value]))
        yield from (("out", array) for array in self.outs)

    def addresses(self) -> list[int]:
        return [space_of(array).address(array) for _, array in self._named()]

    def space(self) -> Space:
        """Where the arrays are, once they are known to agree on that."""
        spaces = [(name, space_of(array)) for name, array in self._named()]
        first, space = spaces[0] if spaces else ("", HOST)
        for name, other in spaces:
            if other is not space and not (other is HOST and name in _SMALL_INPUTS):
                raise ArgumentError(f"{first} is on {space} and {name} is on {other}; they must be on one device")
        return space

    def deliver(self, results: list[Array]) -> Any:
        """The results as the caller expects them: `out` itself, or arrays of the first input's kind."""
        if results and self.model is not None and type(self.model) is not type(results[0]):
            results = [_like(self.model, result) for result in results]
        results[: len(self._given_outs)] = self._given_outs
        return results if self.listed else results[0] if len(results) == 1 else tuple(results)


def space_of(array: Array) -> Space:
    return HOST if isinstance(array, np.ndarray) else gpu(array.get_device())


def has_memory(tensor: Any) -> bool:
    """Whether a PyTorch tensor's storage reaches its last element. FSDP frees the storage of tensors that it keeps."""
    last = tensor.storage_offset() + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return not tensor.numel() or (last + 1) * tensor.element_size() <= tensor.untyped_storage().nbytes()


def is_plain_and_empty(value: Any) -> bool:
    """Whether it is a tensor that has no address only because it has no elements."""
    if type(value) not in TENSOR_TYPES or not _is_plain(value):
        return False
    return not value.numel() and not torch_internals().is_zero_tensor(value)


def mark_written(out: Any) -> None:
    """Tells autograd that the tensors in `out` have changed, so that it refuses a gradient that saved them."""
    if tensors := [each for each in (out if isinstance(out, list | tuple) else (out,)) if type(each) in TENSOR_TYPES]:
        mark_tensors_written(tensors)


def mark_tensors_written(tensors: list[Any]) -> None:
    sys.modules["torch"].autograd.graph.increment_version(tensors)


def _adopt(value: Any, name: str, key: list[Any], real: str = "") -> Array:
    if type(value) is not np.ndarray:
        value = _converted(value, name, real)
        if type(value) is not np.ndarray:
            key += (value.shape, value.stride(), value.dtype, value.get_device())
            return value
    key += (value.shape, value.strides, value.dtype)
    return value


def _converted(value: Any, name: str, real: str) -> Array:
    if isinstance(value, np.ndarray | np.generic):
        if isinstance(value, np.ma.MaskedArray):
            raise DTypeError(f"{name} is a masked array, whose mask a kernel cannot follow; pass {name}.filled(value)")
        return np.asarray(value)
    if name in _SMALL_INPUTS and isinstance(value, Real | list | tuple):
        return _from_numbers(value, name, real)
    if not hasattr(value, "__dlpack__"):
        raise DTypeError(f"{name} is a {type(value).__name__}; it must be a NumPy, PyTorch or other DLPack array")
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        value = _plain_tensor(value, name)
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


def _is_plain(tensor: Any) -> bool:
    return not (torch_internals().wraps_other_tensors(tensor) or tensor.is_nested or tensor.is_meta)


def _plain_tensor(tensor: Any, name: str) -> Any:
    """A PyTorch tensor with the same values, which are those in its memory."""
    internals = torch_internals()
    if internals.is_traced():
        raise ArgumentError("PyTorch is tracing, and would record this result as a constant; call ckiree.torch instead")
    if not _is_plain(tensor):
        raise DTypeError(
            f"{name} is a {type(tensor).__name__} without dense memory of its own, as a distributed, fake, sparse or "
            "transformed tensor is; pass the plain tensor that holds its values"
        )
    TENSOR_TYPES.add(type(tensor))
    if not internals.is_zero_tensor(tensor) and not has_memory(tensor):
        raise ArgumentError(f"the storage of {name} was freed or shortened, so it has no values")
    if tensor.is_neg() or internals.is_zero_tensor(tensor):
        if name == "out":
            raise ArgumentError("out is a negated view or a zero tensor, which cannot be written in place")
        return tensor.detach().clone()
    return tensor


def _from_numbers(value: Any, name: str, real: str) -> np.ndarray:
    try:
        return np.array(value, real) if real else np.array([operator.index(each) for each in value], np.int32)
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

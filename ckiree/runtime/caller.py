"""Takes a call from the caller's arrays to a kernel, and remembers the way for later calls of the same kind."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from ckiree import interrupts
from ckiree.limits import MOST_LISTED
from ckiree.runtime.arguments import TENSOR_TYPES, Arguments, has_memory, is_plain_and_empty, mark_written
from ckiree.runtime.calls import Call, DenseCall, Shortcut
from ckiree.runtime.repeats import Repeats, packed
from ckiree.runtime.resizing import Resizer, pattern
from ckiree.runtime.spaces import ALIGNMENT, HOST, tensors_on, torch_internals

_REMEMBERED_CALLS = 1024
LOW_ADDRESS = 1 << 40  # A view of freed storage has its offset for an address, so only lower ones need a check.


class Callee(Protocol):
    def prepare(self, arguments: Arguments) -> Call: ...


class Caller:
    """`kernel_for(arguments, *options)` is asked once for each set of shapes, strides, types and options.

    If what it returns has `classes`, it is asked only once for each of those. The first option may then vary with the
    shapes. `listed` and `declared` are as in `Arguments`.
    """

    def __init__(
        self,
        kernel_for: Callable[..., Callee],
        required: Sequence[str],
        optional: Sequence[str] = (),
        *,
        listed: bool = False,
        declared: Mapping[str, str] | None = None,
    ) -> None:
        self._kernel_for, self._names, self._optional = kernel_for, (*required, *optional), optional
        self._listed, self._declared = listed, declared
        self.forget()

    def forget(self) -> None:
        self._calls: dict[Any, tuple[Call, Any]] = {}
        self._shortcuts: dict[Any, Shortcut | None] = {}
        self._resizer: Resizer | None = None
        self._repeats = Repeats(LOW_ADDRESS)

    def run(self, values: Sequence[Any], options: tuple[Any, ...] = ()) -> Any:
        """`values` holds the required arrays, then the optional ones and `out`, each of which may be None.

        A launch takes a few microseconds, so the usual call, on arrays that serve as they are, reads each only once.
        """
        key: list[Any] = [options]
        arrays, addresses, has_tensors = values, [], False
        if self._listed:
            arrays, torch = _flattened(values, key), sys.modules.get("torch")
            if torch and arrays and isinstance(arrays[0], torch.Tensor) and torch_internals().is_under_dynamo():
                return torch.compiler.disable(self.run)(values, options)  # Dynamo cannot follow the table's NumPy.
            form = _hashable(tuple(key))
            if (result := self._repeats.run(form, arrays, values)) is not None:
                return result
        try:
            for value in arrays:
                if value is None:
                    key.append(None)
                elif type(value) in TENSOR_TYPES:
                    key += (value.shape, value.stride(), value.dtype, value.device, value.is_neg())
                    address, has_tensors = value.data_ptr(), True
                    addresses.append(address if address > LOW_ADDRESS or has_memory(value) else 0)
                elif type(value) is np.ndarray:
                    key += (value.shape, value.strides, value.dtype, value.flags.writeable)
                    addresses.append(value.ctypes.data)
                else:
                    addresses.append(0)
                    break
        except RuntimeError:  # A sparse or nested tensor.
            addresses.append(0)
        result = None
        are_plain = 0 not in addresses or self._listed and _only_empty_lack(addresses, arrays)
        if are_plain and not (has_tensors and torch_internals().is_traced()):
            key.append(math.gcd(ALIGNMENT, *addresses))
            try:
                shortcut = self._shortcuts[tuple(key)]
            except (KeyError, TypeError):
                shortcut = self._find_shortcut((_hashable(options), *key[1:]), values, options, addresses)
            if shortcut and self._listed:
                as_bytes = packed(addresses, len(addresses))
                self._repeats.learn(form, arrays, as_bytes, key[-1], shortcut)
                result = shortcut(as_bytes, values)
            elif shortcut:
                result = shortcut(addresses, values)
        if result is None:
            arguments, call, _ = self._prepared(values, options)
            result = arguments.deliver(call(arguments))
        if values[-1] is not None:
            mark_written(values[-1])
        return result

    def _prepared(self, values: Sequence[Any], options: tuple[Any, ...]) -> tuple[Arguments, Call, Any]:
        named = zip(self._names, values)
        inputs = {name: value for name, value in named if value is not None or name not in self._optional}
        arguments = Arguments(inputs, values[-1], self._listed, self._declared)
        key = (arguments.key, _hashable(options))
        if (known := self._calls.get(key)) is None:
            with interrupts.deferred():
                callee = self._kernel_for(arguments, *options)
                known = _remember(self._calls, key, (callee.prepare(arguments), getattr(callee, "classes", None)))
        return arguments, known[0], known[1]

    def _find_shortcut(
        self, key: Any, values: Sequence[Any], options: tuple[Any, ...], addresses: list[int]
    ) -> Shortcut | None:
        try:
            return self._shortcuts[key]
        except KeyError:
            pass
        if self._resizer and (shortcut := self._resizer.shortcut(*_form(values, options, key[-1]), options[0])):
            return _remember(self._shortcuts, key, shortcut)
        arguments, call, classes = self._prepared(values, options)
        used = arguments.addresses()
        if len(used) != len(addresses) or any(given not in (0, own) for given, own in zip(addresses, used)):
            # Something was copied. An empty tensor's 0 does not tell, since NumPy gives it an address.
            return _remember(self._shortcuts, key, None)
        results = HOST if isinstance(arguments.model, np.ndarray | None) else tensors_on(arguments.model.device)
        if (shortcut := call.shortcut(arguments, results)) and classes and isinstance(call, DenseCall):
            (form, shapes, _), self._resizer = _form(values, options, key[-1]), self._resizer or Resizer()
            self._resizer.learn(form, shapes, options[0], classes, call, results)
        return _remember(self._shortcuts, key, shortcut)


def _form(values: Sequence[Any], options: tuple[Any, ...], alignment: int) -> tuple[Any, list[Any], list[Any]]:
    """What a call shares with those at other sizes, and its arrays' shapes and strides."""
    form, shapes, all_strides = [_hashable(options[1:]), alignment], [], []
    for value in values:
        if value is None:
            form.append(None)
            continue
        if type(value) is np.ndarray:
            strides = tuple([each / max(value.itemsize, 1) for each in value.strides])
            form.append(value.flags.writeable)
        else:
            strides = value.stride()
            form += (value.device, value.is_neg())
        shapes.append(shape := tuple(value.shape))
        all_strides.append(strides)
        form += (value.dtype, pattern(shape), *sorted(range(len(shape)), key=strides.__getitem__))
    return tuple(form), shapes, all_strides


def _flattened(values: Sequence[Any], key: list[Any]) -> tuple[Any, ...]:
    """The lists' entries. Their lengths go into the key."""
    flat: list[Any] = []
    for value in values:
        if value is None:
            key.append(None)
        elif isinstance(value, list | tuple) and len(value) <= MOST_LISTED:
            flat += value
            key.append(len(value))
        else:
            flat.append(NotImplemented)
            key.append(None)
    return tuple(flat)


def _only_empty_lack(addresses: list[int], arrays: Sequence[Any]) -> bool:
    """Whether all arrays have an address, but for those of empty groups."""
    return len(addresses) == len(arrays) and all(
        address or is_plain_and_empty(array) for address, array in zip(addresses, arrays)
    )


def _hashable(options: tuple[Any, ...]) -> Any:
    try:
        hash(options)
    except TypeError:  # An option holds a list.
        return repr(options)
    return options


def _remember(known: dict[Any, Any], key: Any, value: Any) -> Any:
    if len(known) >= _REMEMBERED_CALLS:
        known.clear()
    known[key] = value
    return value

"""Takes a call from the caller's arrays to a kernel, and remembers the way for later calls of the same kind."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ckiree.limits import MOST_LISTED
from ckiree.runtime.arguments import TENSOR_TYPES, Arguments
from ckiree.runtime.calls import Call, Shortcut
from ckiree.runtime.spaces import ALIGNMENT, HOST, tensors_on

if TYPE_CHECKING:
    from ckiree.runtime.kernel import Kernel

_REMEMBERED_CALLS = 1024


class Caller:
    """`kernel_for(arguments, *options)` is asked once for each set of shapes, strides, types and options.

    With `listed`, each value is a list with an entry for each group.
    """

    def __init__(
        self,
        kernel_for: Callable[..., "Kernel"],
        required: Sequence[str],
        optional: Sequence[str] = (),
        *,
        listed: bool = False,
    ) -> None:
        self._kernel_for, self._names, self._optional = kernel_for, (*required, *optional), optional
        self._listed = listed
        self._calls: dict[Any, Call] = {}
        self._shortcuts: dict[Any, Shortcut | None] = {}

    def run(self, values: Sequence[Any], options: tuple[Any, ...] = ()) -> Any:
        """`values` holds the required arrays, then the optional ones and `out`, each of which may be None.

        A launch takes a few microseconds, so the usual call, on arrays that serve as they are, reads each only once.
        """
        key: list[Any] = [options]
        addresses = []
        try:
            for value in _flattened(values, key) if self._listed else values:
                if value is None:
                    key.append(None)
                elif type(value) in TENSOR_TYPES:
                    key += (value.shape, value.stride(), value.dtype, value.device, value.is_neg())
                    addresses.append(value.data_ptr())
                elif type(value) is np.ndarray:
                    key += (value.shape, value.strides, value.dtype, value.flags.writeable)
                    addresses.append(value.ctypes.data)
                else:
                    addresses.append(0)
                    break
        except RuntimeError:  # A sparse or nested tensor.
            addresses.append(0)
        if 0 not in addresses:
            key.append(math.gcd(ALIGNMENT, *addresses))
            try:
                shortcut = self._shortcuts[tuple(key)]
            except (KeyError, TypeError):
                shortcut = self._find_shortcut((_hashable(options), *key[1:]), values, options, addresses)
            if shortcut and (result := shortcut(addresses, values)) is not None:
                return result
        arguments, call = self._prepared(values, options)
        return arguments.deliver(call(arguments))

    def _prepared(self, values: Sequence[Any], options: tuple[Any, ...]) -> tuple[Arguments, Call]:
        named = zip(self._names, values)
        inputs = {name: value for name, value in named if value is not None or name not in self._optional}
        arguments = Arguments(inputs, values[-1], self._listed)
        key = (arguments.key, _hashable(options))
        if (call := self._calls.get(key)) is None:
            call = _remember(self._calls, key, self._kernel_for(arguments, *options).prepare(arguments))
        return arguments, call

    def _find_shortcut(
        self, key: Any, values: Sequence[Any], options: tuple[Any, ...], addresses: list[int]
    ) -> Shortcut | None:
        try:
            return self._shortcuts[key]
        except KeyError:
            pass
        arguments, call = self._prepared(values, options)
        if arguments.addresses() != addresses:  # Something was copied.
            return _remember(self._shortcuts, key, None)
        results = HOST if isinstance(arguments.model, np.ndarray) else tensors_on(arguments.model.device)
        return _remember(self._shortcuts, key, call.shortcut(arguments, results))


def _flattened(values: Sequence[Any], key: list[Any]) -> list[Any]:
    """The lists' entries. Their lengths go into the key."""
    flat: list[Any] = []
    for value in values:
        if isinstance(value, list | tuple) and len(value) <= MOST_LISTED:
            flat += value
            key.append(len(value))
        else:
            flat.append(None if value is None else NotImplemented)
            key.append(None)
    return flat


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

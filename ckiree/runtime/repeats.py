"""Knows lists of PyTorch tensors that it has seen before. PyTorch compares them in C++, in a seventh of the time."""

import functools
import math
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ckiree.runtime.arguments import TENSOR_TYPES, mark_tensors_written
from ckiree.runtime.calls import Shortcut
from ckiree.runtime.spaces import ALIGNMENT, torch_internals

_REMEMBERED = 64


class _Known(NamedTuple):
    is_alike: Callable[..., bool]
    least_addresses: bytes
    alignment: int
    shortcut: Shortcut


class Repeats:
    """`form` stands for a call's options and its lists' lengths, and `arrays` are all their entries."""

    def __init__(self, low_address: int) -> None:
        self._low_address = low_address
        self._known: dict[Any, _Known] = {}

    def run(self, form: Any, arrays: Sequence[Any], values: Sequence[Any]) -> Any:
        """The result, or None if the call must take the long way."""
        is_plain = arrays and type(arrays[0]) in TENSOR_TYPES and not arrays[0].is_nested
        known = self._known.get((form, len(arrays), arrays[0].shape)) if is_plain else None
        if not known or not known.is_alike(*arrays) or (internals := torch_internals()).is_traced():
            return None
        addresses = packed(map(internals.Tensor.data_ptr, arrays), len(arrays))
        if _alignment(addresses, known.least_addresses) != known.alignment:
            return None
        result = known.shortcut(addresses, values)
        if result is not None and values[-1] is not None:
            mark_tensors_written(result)
        return result

    def learn(self, form: Any, arrays: Sequence[Any], addresses: bytes, alignment: int, shortcut: Shortcut) -> None:
        """Only an empty tensor may have the address 0."""
        if TENSOR_TYPES.issuperset(map(type, arrays)):
            if len(self._known) >= _REMEMBERED:
                self._known.clear()
            least = np.sign(np.frombuffer(addresses, np.int64)) * (self._low_address + 1)
            known = _Known(torch_internals().likeness(arrays), least.tobytes(), alignment, shortcut)
            self._known[form, len(arrays), arrays[0].shape] = known


def packed(addresses: Iterable[int], count: int) -> bytes:
    """As a list's shortcut takes them. Bytes remember their hash, and NumPy reads them where they are."""
    return _packer(count)(*addresses)


@functools.lru_cache(maxsize=_REMEMBERED)
def _packer(count: int) -> Callable[..., bytes]:
    return struct.Struct(f"{count}P").pack  # `struct.pack` would have the addresses copied to follow its format.


@functools.lru_cache(maxsize=32)
def _alignment(addresses: bytes, least: bytes) -> int | None:
    """What they all share, or None if one is so low that its storage may have been freed."""
    found = np.frombuffer(addresses, np.int64)
    if np.count_nonzero(found < np.frombuffer(least, np.int64)):
        return None
    return math.gcd(ALIGNMENT, np.bitwise_or.reduce(found))

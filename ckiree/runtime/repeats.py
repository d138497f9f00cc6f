"""Knows lists of PyTorch tensors that it has seen before. PyTorch compares them in C++, in a seventh of the time."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ckiree.runtime.arguments import TENSOR_TYPES
from ckiree.runtime.calls import Shortcut
from ckiree.runtime.spaces import ALIGNMENT, torch_internals

_REMEMBERED = 64


class _Known(NamedTuple):
    is_alike: Any
    address: Any
    alignment: int
    shortcut: Shortcut


class Repeats:
    """`form` stands for a call's options and its lists' lengths, and `arrays` are all their entries."""

    def __init__(self, least_address: int) -> None:
        self._least_address = least_address
        self._known: dict[Any, _Known] = {}

    def run(self, form: Any, arrays: Sequence[Any], values: Sequence[Any]) -> Any:
        """The result, or None if the call must take the long way."""
        is_plain = arrays and type(arrays[0]) in TENSOR_TYPES and not arrays[0].is_nested
        known = self._known.get((form, len(arrays), arrays[0].shape)) if is_plain else None
        if not known or not known.is_alike(*arrays) or torch_internals().is_traced():
            return None
        addresses = list(map(known.address, arrays))
        if min(addresses) <= self._least_address or math.gcd(ALIGNMENT, *addresses) != known.alignment:
            return None
        return known.shortcut(addresses, values)

    def learn(self, form: Any, arrays: Sequence[Any], alignment: int, shortcut: Shortcut) -> None:
        if TENSOR_TYPES.issuperset(map(type, arrays)):
            if len(self._known) >= _REMEMBERED:
                self._known.clear()
            internals = torch_internals()
            known = _Known(internals.likeness(arrays), internals.Tensor.data_ptr, alignment, shortcut)
            self._known[form, len(arrays), arrays[0].shape] = known

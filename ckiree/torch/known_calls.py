"""Finds the plan of a call like this one. PyTorch compares tensors faster than Python can make a key of them."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor

from ckiree.runtime.torch_internals import likeness
from ckiree.torch.precision import conv_setting

Plan = TypeVar("Plan")
_MOST_SIZES, _MOST_ALIKE = 4096, 64


class _Call(NamedTuple):
    options: Sequence[Any]
    is_alike: Callable[..., bool]
    on_gpu: bool
    setting: str | bool
    plan: Any


class KnownCalls(Generic[Plan]):
    """Calls of a convolution with at least two tensors, under PyTorch's present setting for its precision."""

    def __init__(self) -> None:
        self._by_size: dict[int, tuple[_Call, ...]] = {}
        self.clear = self._by_size.clear

    def find(self, tensors: Sequence[Tensor], options: Sequence[Any]) -> Plan | None:
        size = tensors[0].numel() * tensors[1].numel() * 4 + len(tensors)
        for known, is_alike, on_gpu, setting, plan in self._by_size.get(size, ()):
            if known == options and is_alike(*tensors) and setting == conv_setting(on_gpu):
                return plan
        return None

    def add(self, tensors: Sequence[Tensor], options: Sequence[Any], plan: Plan) -> Plan:
        size, on_gpu = tensors[0].numel() * tensors[1].numel() * 4 + len(tensors), tensors[0].is_cuda
        if len(self._by_size) >= _MOST_SIZES:
            self.clear()
        call = _Call(tuple(map(copy.copy, options)), likeness(tensors), on_gpu, conv_setting(on_gpu), plan)
        self._by_size[size] = (call, *self._by_size.get(size, ())[: _MOST_ALIKE - 1])
        return plan

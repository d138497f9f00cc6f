"""A run of units as one operator, which allocates their results and launches their kernels."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ckiree.runtime.kernel import Kernel
from ckiree.runtime.sequences import Use, sequence
from ckiree.runtime.spaces import ALIGNMENT, Space
from ckiree.runtime.torch_internals import EMPTY_STRIDED, inductor
from ckiree.torch.backend.chores import Chore
from ckiree.torch.operators import library


class Form(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def empty(self, device: torch.device) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


class Region:
    """Tensors go by slot. The first are the operator's `inputs`, and then those that it has `updated`.

    The `chores` run first. Only their results and the operator's are tensors; the other slots share one workspace.
    """

    def __init__(
        self,
        forms: Sequence[Form],
        given: int,
        chores: Sequence[tuple[Chore, list[int]]],
        kernels: Sequence[tuple[Kernel, list[int]]],
        results: Sequence[int],
        space: Space,
        device: Any,
    ) -> None:
        self.number, self.device = len(_regions), device
        self.results, self._given = [forms[slot] for slot in results], forms[:given]
        tensors = dict.fromkeys([*range(given), *results, *(slot for _, slots in chores for slot in slots)])
        places = {slot: place for place, slot in enumerate(tensors | dict.fromkeys(range(len(forms))))}
        own = [forms[slot] for slot in places][given:]
        self._fresh, temporaries = own[: len(tensors) - given], own[len(tensors) - given :]
        self._chores = [(chore, [places[slot] for slot in slots]) for chore, slots in chores]
        uses = [Use(kernel, [places[slot] for slot in slots], {}) for kernel, slots in kernels]
        self._start = sequence(space, uses, len(tensors), [form.bytes for form in temporaries])
        self._strides = [form.strides for form in self._given]
        _regions.append(self)

    def run(self, inputs: list[Tensor], updated: list[Tensor]) -> list[Tensor]:
        tensors = inputs + updated
        addresses, strides = list(map(Tensor.data_ptr, tensors)), list(map(Tensor.stride, tensors))
        if strides != self._strides or math.gcd(*addresses) % ALIGNMENT:
            if not all(map(_serves, tensors, self._given)):
                return self._run_on_copies(inputs, updated)
            self._strides = strides  # They differ on axes of size 1, as they will next time.
        # Inductor's code has made our device the current one.
        fresh = list(itertools.starmap(EMPTY_STRIDED[self.device.type], self._fresh))
        tensors += fresh
        for chore, places in self._chores:
            chore([tensors[place] for place in places])
        addresses += map(Tensor.data_ptr, fresh)
        self._start(addresses)
        return fresh[: len(self.results)]

    def _run_on_copies(self, inputs: list[Tensor], updated: list[Tensor]) -> list[Tensor]:
        copies = [
            tensor if _serves(tensor, form) else form.empty(self.device).copy_(tensor)
            for tensor, form in zip(itertools.chain(inputs, updated), self._given)
        ]
        results = self.run(copies[: len(inputs)], copies[len(inputs) :])
        for tensor, copy in zip(updated, copies[len(inputs) :]):
            tensor.copy_(copy)
        return results


def _serves(tensor: Tensor, form: Form) -> bool:
    strides = zip(form.shape, tensor.stride(), form.strides)
    return not tensor.data_ptr() % ALIGNMENT and all(size == 1 or given == own for size, given, own in strides)


_regions: list[Region] = []


@functools.cache
def region_operator(results: int) -> Any:
    """Inductor takes no list from an operator that writes to its operands, so each count of results has its own."""

    def returned(tensors: list[Tensor]) -> Any:
        return tuple(tensors) if results > 1 else tensors[0] if results else None

    def run(number: int, inputs: list[Tensor], updated: list[Tensor]) -> Any:
        return returned(_regions[number].run(inputs, updated))

    def run_fake(number: int, inputs: list[Tensor], updated: list[Tensor]) -> Any:
        return returned([form.empty(_regions[number].device) for form in _regions[number].results])

    schema = (
        f"region_{results}(int number, Tensor[] inputs, Tensor(a!)[] updated) -> ({', '.join(['Tensor'] * results)})"
    )
    name = library.define(schema, tags=(torch.Tag.needs_exact_strides,))
    library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ckiree::{name}", run_fake, lib=library)
    operator = getattr(torch.ops.ckiree, name).default
    # Of an operator that it does not know, Inductor prints every path to the graph's inputs, which can take hours.
    inductor().call_as_it_is(operator)
    return operator

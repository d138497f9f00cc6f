"""A run of units as one operator, which allocates their results and launches their kernels."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ckiree.runtime.kernel import Kernel
from ckiree.runtime.spaces import ALIGNMENT, Space
from ckiree.runtime.torch_internals import EMPTY_STRIDED
from ckiree.torch.operators import library


class Form(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def empty(self, device: torch.device) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


class Step(NamedTuple):
    kernel: (
        Kernel | Callable[[list[Tensor]], Any]
    )  # A function takes all its tensors, and does many small jobs at once.
    slots: list[int]  # Of its inputs and outputs.


class Region:
    """Tensors go by slot. The first are the operator's `inputs`, and then those that it has `updated`."""

    def __init__(
        self,
        forms: Sequence[Form],
        given: int,
        steps: Sequence[Step],
        results: Sequence[int],
        space: Space,
        device: Any,
    ) -> None:
        self.number, self.device = len(_regions), device
        self.results = [forms[slot] for slot in results]
        self._given, self._result_slots, self._slots = forms[:given], results, len(forms)
        first_uses = {slot: number for number, step in reversed(list(enumerate(steps))) for slot in step.slots}
        last_uses = {slot: number for number, step in enumerate(steps) for slot in step.slots}
        own = range(given, len(forms))
        self._steps = [
            (
                [(slot, forms[slot]) for slot in own if first_uses[slot] == number],
                step.kernel.launcher(space).bind_addresses(space, {})
                if isinstance(step.kernel, Kernel)
                else step.kernel,
                isinstance(step.kernel, Kernel),
                step.slots,
                [slot for slot in own if last_uses[slot] == number and slot not in results],
            )
            for number, step in enumerate(steps)
        ]
        self._strides = [form.strides for form in self._given]
        _regions.append(self)

    def run(self, inputs: list[Tensor], updated: list[Tensor]) -> list[Tensor]:
        tensors: list[Any] = inputs + updated
        addresses = list(map(Tensor.data_ptr, tensors))
        is_usual = list(map(Tensor.stride, tensors)) == self._strides and not math.gcd(*addresses) % ALIGNMENT
        if not is_usual and not all(map(_serves, tensors, self._given)):
            return self._run_on_copies(inputs, updated)
        spare = self._slots - len(tensors)
        tensors += [None] * spare
        addresses += [0] * spare
        empty = EMPTY_STRIDED[self.device.type]  # Inductor's code has made our device the current one.
        for fresh, start, takes_addresses, slots, spent in self._steps:
            for slot, form in fresh:
                tensors[slot] = tensor = empty(*form)
                addresses[slot] = tensor.data_ptr()
            operands = addresses if takes_addresses else tensors
            start([operands[slot] for slot in slots])
            for slot in spent:
                tensors[slot] = None
        return [tensors[slot] for slot in self._result_slots]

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
    return getattr(torch.ops.ckiree, name).default

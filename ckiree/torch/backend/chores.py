"""A model's many tiny jobs, each kind of which PyTorch does in one launch: casting weights, and counting batches."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ckiree.runtime.torch_internals import add_to_each, copy_each
from ckiree.torch.backend.arrays import Map
from ckiree.torch.backend.units import Unit

Chore = Callable[[list[Tensor]], Any]  # It takes the inputs of all its units, and then their outputs.

_LARGEST_CAST = 1 << 22  # In elements.


def gathered(units: Sequence[Unit]) -> tuple[list[Unit], dict[Unit, Chore]]:
    """The units with each kind of chore as one, which runs first."""
    kinds: dict[tuple[Any, ...], list[Unit]] = {}
    for unit in units:
        kinds.setdefault(_kind(unit), []).append(unit)
    others, chores = kinds.pop((), []), {}
    for (chore, *_), alike in kinds.items():
        chores[whole := Unit([], units[0].position, floats=True)] = chore
        for unit in alike:
            whole.arrays += unit.arrays
            whole.inputs += unit.inputs
            whole.outputs += unit.outputs
            whole.overwrites |= unit.overwrites
    return [*chores, *others], chores


def _kind(unit: Unit) -> tuple[Any, ...]:
    array = unit.arrays[0]
    if not isinstance(array, Map) or len(array.reads) != 1 or not array.node or not array.reads[0].array.is_input:
        return ()
    source = array.reads[0].array
    if array.reads[0] != source.view:
        return ()
    if unit.overwrites and array.node.target is torch.ops.aten.add.Tensor and array.node.args[1:] == (1,):
        return _count, source.dtype
    is_cast = not array.function and array.order == source.order and array.volume <= _LARGEST_CAST
    return (_cast, source.dtype, array.dtype) if is_cast and not unit.overwrites else ()


def _count(tensors: list[Tensor]) -> None:
    add_to_each(tensors[len(tensors) // 2 :], 1)


def _cast(tensors: list[Tensor]) -> None:
    copy_each(tensors[len(tensors) // 2 :], tensors[: len(tensors) // 2])

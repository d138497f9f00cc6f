"""Hands a kernel the inputs that are numbers: alpha and beta."""

import functools
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from ckiree.errors import DTypeError
from ckiree.runtime.launcher import Executor, Launcher, Run, Start
from ckiree.runtime.manifest import Argument, Manifest
from ckiree.runtime.spaces import ALIGNMENT, Space


def with_scalars(manifest: Manifest, executor: Executor, given: Mapping[str, float]) -> tuple[list[Argument], Executor]:
    """The inputs that are arrays, and an executor that takes only those."""
    arrays = [each for each in manifest.inputs if not each.by_value]
    scalars = {each.name: each.dtype for each in manifest.inputs[len(arrays) :]}
    for name in scalars.keys() ^ given.keys():
        raise DTypeError(f"{name} must be {'a number' if name in scalars else 'an array'}")
    if not scalars:
        return arrays, executor
    with np.errstate(over="ignore"):
        values = {name: np.full(ALIGNMENT, given[name], dtype)[0, ...] for name, dtype in scalars.items()}
    return arrays, (_Launching if isinstance(executor, Launcher) else _Running)(executor, len(arrays), values)


class _Running:
    def __init__(self, executor: Any, arrays: int, values: dict[str, np.ndarray]) -> None:
        self._executor, self._arrays, self._values = executor, arrays, list(values.values())
        self._words = {
            f"{name}.{number}": word
            for name, value in values.items()
            for number, (word,) in enumerate(struct.iter_unpack("<I", value.tobytes()))
        }

    def bind(self, space: Space, sizes: dict[str, int]) -> Run:
        run = self._executor.bind(space, sizes | self._words)
        return lambda inputs, outputs: run(inputs + self._values, outputs)


class _Launching(Launcher, _Running):
    def bind_addresses(self, space: Space, sizes: dict[str, int]) -> Start:
        start = self._executor.bind_addresses(space, sizes | self._words)

        def start_with_scalars(addresses: list[Any]) -> None:
            addresses[self._arrays : self._arrays] = self._addresses
            start(addresses)

        return start_with_scalars

    @functools.cached_property
    def _addresses(self) -> list[int]:
        """Only the CPU reads them."""
        return [each.ctypes.data for each in self._values]

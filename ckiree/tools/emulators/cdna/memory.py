"""Global, shared and private memory, with every access checked against its bounds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ckiree.dialects.memory import VECTOR_BYTES
from ckiree.tools.emulators.errors import EmulationError

POISON = 0xFF  # NaN in most float types, which exposes a read of what was never written.
_SPACING_BITS = 40
_BEFORE_CARRY = 256  # A buffer starts this far below a multiple of 2**32, so that a lost carry shows.


@dataclass(frozen=True)
class Region:
    """`data` has a row of bytes for each owner: a block, a thread, or the whole grid."""

    name: str
    data: np.ndarray
    writable: bool = True

    @staticmethod
    def poisoned(name: str, owners: int, size: int) -> "Region":
        return Region(name, np.full((owners, size), POISON, np.uint8))

    def load(self, owners: np.ndarray | int, offsets: np.ndarray, size: int) -> np.ndarray:
        """[offsets, size] bytes."""
        return self._windows(offsets, size)[owners, offsets].view(np.uint8).reshape(-1, size)

    def store(self, owners: np.ndarray | int, offsets: np.ndarray, values: np.ndarray) -> None:
        if not self.writable:
            raise EmulationError(f"{self.name} is read-only")
        windows = self._windows(offsets, values.shape[1])
        windows[owners, offsets] = np.ascontiguousarray(values).view(windows.dtype)[:, 0]

    def _windows(self, offsets: np.ndarray, size: int) -> np.ndarray:
        """A view with one element for the `size` bytes at each offset, since accesses need not be aligned."""
        owners, length = self.data.shape
        for offset in (offsets.min(), offsets.max()):
            if not 0 <= offset <= length - size:
                raise EmulationError(f"{size} bytes at {offset} are out of bounds of {self.name}, which has {length}")
        return np.ndarray((owners, length - size + 1), f"V{size}", self.data, strides=(length, 1))


def base_address(number: int) -> int:
    return (number + 1 << _SPACING_BITS) - _BEFORE_CARRY


class GlobalMemory:
    """Region `n` lies at `base_address(n)`, far from all others."""

    def __init__(self, regions: Sequence[Region]) -> None:
        self._regions = regions

    @cached_property
    def in_whole_vectors(self) -> "GlobalMemory":
        """For scalar loads, which LLVM widens from an input's last bytes to the end of their aligned vector."""

        def padded(region: Region) -> Region:
            if region.writable or not (spare := -region.data.size % VECTOR_BYTES):
                return region
            return replace(region, data=np.pad(region.data, ((0, 0), (0, spare)), constant_values=POISON))

        return GlobalMemory([padded(region) for region in self._regions])

    def load(self, addresses: np.ndarray, size: int) -> np.ndarray:
        values = np.empty((len(addresses), size), np.uint8)
        for region, chosen, offsets in self._split(addresses):
            values[chosen] = region.load(0, offsets, size)
        return values

    def store(self, addresses: np.ndarray, values: np.ndarray) -> None:
        for region, chosen, offsets in self._split(addresses):
            region.store(0, offsets, values[chosen])

    def _split(self, addresses: np.ndarray) -> Iterator[tuple[Region, np.ndarray | slice, np.ndarray]]:
        nearest = (addresses - (1 << _SPACING_BITS - 1)) >> _SPACING_BITS
        is_single = nearest.min() == nearest.max()
        for number in (nearest[:1] if is_single else np.unique(nearest)).tolist():
            chosen = slice(None) if is_single else nearest == number
            if not 0 <= number < len(self._regions):
                raise EmulationError(f"address {addresses[chosen][0]:#x} is out of bounds of every buffer")
            yield self._regions[number], chosen, addresses[chosen] - base_address(number)

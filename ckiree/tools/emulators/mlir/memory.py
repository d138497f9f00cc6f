"""One address space that holds the buffers and the shared memory of a cluster, with every access checked."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from ckiree.tools.emulators.errors import EmulationError

POISON = 0xFF  # NaN in every floating-point type but the FNUZ ones.
RANK_SHIFT = 24  # A shared address holds its block's rank in the cluster, as on Hopper.
_SHARED_START = 1024 + 16  # No better aligned than IREE promises.
_BUFFER_SHIFT = 44
_REGION_ALIGNMENT = 16


def shared_base(rank: int) -> int:
    return (rank << RANK_SHIFT) + _SHARED_START


def buffer_base(binding: int) -> int:
    return binding + 1 << _BUFFER_SHIFT


def in_block(address: Any, rank: Any) -> Any:
    """The same place in the shared memory of another block of the cluster."""
    return address & (1 << RANK_SHIFT) - 1 | np.int64(rank) << RANK_SHIFT


@cache
def chunk(size: int) -> np.dtype:
    """`size` bytes as one element."""
    return np.dtype(f"V{size}")


def poison(size: int) -> np.ndarray:
    return np.frombuffer(bytes([POISON]) * size, chunk(size))


def check_alignment(addresses: Any, alignment: int, what: str = "the address") -> None:
    if np.bitwise_or.reduce(addresses, axis=None) & alignment - 1:
        culprit = next(address for address in np.ravel(addresses) if address % alignment)
        raise EmulationError(f"{what} {culprit:#x} is misaligned: it must be a multiple of {alignment}")


class Region:
    def __init__(self, name: str, base: int, data: np.ndarray, *, writable: bool = True) -> None:
        self.name, self.base, self.data, self.writable = name, base, data, writable
        self._windows: dict[int, np.ndarray] = {}

    def windows(self, size: int) -> np.ndarray:
        """A view whose element i is the `size` bytes from offset i, so that NumPy checks the upper bound."""
        if size not in self._windows:
            self._windows[size] = np.ndarray((max(0, len(self.data) - size + 1),), chunk(size), self.data, 0, (1,))
        return self._windows[size]

    def check(self, offset: int, size: int) -> None:
        if not 0 <= offset <= len(self.data) - size:
            raise EmulationError(
                f"out of bounds: {size} bytes at offset {offset} of {self.name}, which has {len(self.data)} bytes"
            )

    def close(self) -> None:
        self.name, self.data, self._windows = f"{self.name} (its block has exited)", self.data[:0], {}


class Memory:
    def __init__(self, shared: Sequence[Region], buffers: Sequence[Region]) -> None:
        self._regions = [*shared, *buffers]
        self._borders = [(low.base + high.base) // 2 for low, high in zip(self._regions, self._regions[1:])]
        self._overwritten: list[tuple[np.ndarray, Any, np.ndarray]] = []

    def nearest(self, address: int) -> Region:
        return self._regions[bisect_right(self._borders, address)]

    def read(self, addresses: np.ndarray, size: int, alignment: int) -> np.ndarray:
        """One chunk for each address."""
        region, offsets = self._locate(addresses, alignment)
        try:
            if offsets is not None:
                return region.windows(size)[offsets]
        except IndexError:
            pass
        data = np.empty(len(addresses), chunk(size))
        for part in self._by_region(addresses, size):
            data[part] = self.read(addresses[part], size, alignment)
        return data

    def write(self, addresses: np.ndarray, data: np.ndarray, alignment: int) -> None:
        """`data` has a chunk for each address, or one for all."""
        region, offsets = self._locate(addresses, alignment)
        try:
            if offsets is not None:
                return self.assign(region, region.windows(data.itemsize), offsets, data)
        except IndexError:
            pass
        for part in self._by_region(addresses, data.itemsize):
            self.write(addresses[part], np.broadcast_to(data, addresses.shape)[part], alignment)

    def assign(self, region: Region, view: np.ndarray, index: Any, data: np.ndarray) -> None:
        """`view[index] = data`, for a view of `region`."""
        if not region.writable:
            raise EmulationError(f"a store to {region.name}, which is read-only")
        if region.base >> _BUFFER_SHIFT:
            self._overwritten.append((view, index, view[index].copy()))
        view[index] = data

    def undo(self) -> None:
        """Takes back every write to a buffer."""
        for view, index, data in reversed(self._overwritten):
            view[index] = data

    def _locate(self, addresses: np.ndarray, alignment: int) -> tuple[Region, np.ndarray | None]:
        """The first address's region, and the offsets in it unless one is negative."""
        region = self.nearest(addresses.item(0))
        offsets = addresses - region.base
        bits = int(np.bitwise_or.reduce(offsets))
        if bits & alignment - 1 or alignment > _REGION_ALIGNMENT:
            check_alignment(addresses, alignment)
        return region, offsets if bits >= 0 else None

    def _by_region(self, addresses: np.ndarray, size: int) -> list[np.ndarray]:
        """A mask for each region that is touched, once all addresses are known to be in bounds."""
        numbers = np.searchsorted(self._borders, addresses, side="right")
        parts = {number: numbers == number for number in set(numbers.tolist())}
        for number, part in parts.items():
            for address in (addresses[part].min(), addresses[part].max()):
                self._regions[number].check(int(address) - self._regions[number].base, size)
        return list(parts.values())

"""Counts the cycles that accesses to LDS take, and those that bank conflicts add.

LDS serves a wave in phases of as many lanes as could fill its banks. Each bank gives one word a cycle, to any number of
lanes. The banks and phases are those of CK Tile's guide, and of AMD's measurements of the MI300X and MI350X.
"""

import functools
from dataclasses import dataclass

import numpy as np

_LANES, _WORD_BYTES = 64, 4
# The phase of each four lanes in the first half of a wave, by the number of banks.
_PHASES_OF_WIDE_READS = {32: (0, 1, 2, 3, 1, 0, 3, 2), 64: (0, 1, 1, 0, 1, 0, 0, 1)}


@dataclass
class LdsUse:
    """Of a kernel's loops that hold matrix instructions, in a sample of its blocks."""

    target: str
    cycles: int = 0
    conflicts: int = 0  # Among the cycles.

    def add(self, addresses: np.ndarray, live: np.ndarray, size: int, *, is_read: bool) -> None:
        """One wave's access, of `size` bytes in each live lane."""
        banks = 64 if self.target == "gfx950" and is_read else 32
        words = np.where(live, addresses // _WORD_BYTES, -1).astype(np.int32)
        cycles, phases = _cycles(words.tobytes(), -(-size // _WORD_BYTES), banks, is_read)
        self.cycles += cycles
        self.conflicts += cycles - phases


@functools.lru_cache(maxsize=1 << 14)
def _cycles(first_words: bytes, count: int, banks: int, is_read: bool) -> tuple[int, int]:
    """Also gives the phases that have any lane."""
    first, lane = np.frombuffer(first_words, np.int32), np.arange(_LANES)
    phase = lane // (banks >> (count - 1).bit_length())
    if count > 2 and is_read:
        phase = np.take(_PHASES_OF_WIDE_READS[banks], lane % 32 // 4) + lane // 32 * 4
    words = (first[:, None] + np.arange(count)) * _LANES + phase[:, None]
    word, phase = np.divmod(np.unique(words[first >= 0]), _LANES)
    busiest = np.bincount(phase * banks + word % banks, minlength=_LANES * banks).reshape(-1, banks).max(axis=1)
    return int(busiest.sum()), int(np.count_nonzero(busiest))

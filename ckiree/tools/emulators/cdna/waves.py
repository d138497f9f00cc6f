"""The state of the same wave in each of several blocks, which one NumPy call advances together."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ckiree.tools.emulators.cdna.assembly import EXEC, SCC, Instruction, Operand
from ckiree.tools.emulators.cdna.banks import LdsUse
from ckiree.tools.emulators.cdna.memory import GlobalMemory, Region

LANES = 64
LANE = np.arange(LANES)
_UNSET = 0xFFFFFFFF


class Arrival(NamedTuple):
    """The bytes that a direct load will write to LDS, with a row for each of its lanes."""

    blocks: np.ndarray
    addresses: np.ndarray
    values: np.ndarray


class Waves:
    """A vector register is [blocks, 64] words and a scalar one [blocks, 1], so that the two broadcast.

    Only the `active` waves are at the current instruction. `live` is their lanes that EXEC enables.
    """

    def __init__(self, settings: dict[str, int], memory: GlobalMemory, shared: Region) -> None:
        self.count, self.memory, self.shared = len(shared.data), memory, shared
        self.private = Region.poisoned("scratch", self.count * LANES, settings["private_segment_fixed_size"])
        self.files = {
            "s": np.full((SCC.first + 1, self.count, 1), _UNSET, np.uint32),
            "v": np.full((settings["next_free_vgpr"], self.count, LANES), _UNSET, np.uint32),
        }
        self.lds: LdsUse | None = None  # Where their accesses are counted at present.
        self.arriving: list[Arrival] = []
        self.activate(np.ones(self.count, bool))

    def activate(self, chosen: np.ndarray) -> None:
        self.active = chosen.reshape(-1, 1)
        self.live = self.mask(EXEC) & self.active
        self._written = True if self.live.all() else self.live  # An unmasked copy is several times faster.

    def words(self, operand: Operand) -> np.ndarray:
        """A view of [registers, blocks, lanes]."""
        return self.files[operand.file][operand.first : operand.first + operand.count]

    def set_words(self, operand: Operand, words: np.ndarray, lanes: np.ndarray | None = None) -> None:
        """Writes the live lanes, unless `lanes` names others."""
        usual = self._written if operand.file == "v" else self.active
        np.copyto(self.words(operand), words, where=usual if lanes is None else lanes)
        if operand.file == "s" and EXEC.first <= operand.first < SCC.first:
            self.activate(self.active)

    def bytes(self, operand: Operand) -> np.ndarray:
        """A copy of [blocks, lanes, bytes]."""
        return self.words(operand).transpose(1, 2, 0).copy().view(np.uint8)

    def set_bytes(self, operand: Operand, values: np.ndarray, lanes: np.ndarray | None = None) -> None:
        self.set_words(operand, np.ascontiguousarray(values).view(np.uint32).transpose(2, 0, 1), lanes)

    def mask(self, pair: Operand) -> np.ndarray:
        """The bit of each lane in a pair of scalar registers."""
        return np.unpackbits(self.bytes(pair)[:, 0], axis=1, bitorder="little").view(bool)

    def set_mask(self, pair: Operand, bits: np.ndarray) -> None:
        """Lanes that are not live get zero."""
        self.set_bytes(pair, np.packbits(bits & self.live, axis=1, bitorder="little")[:, None])


Step = Callable[[Waves], None]
Decoders = dict[str, Callable[[Instruction], Step]]  # Each key is a pattern for whole opcodes.

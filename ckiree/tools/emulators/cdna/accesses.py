"""Loads and stores. Only live lanes touch memory, and all but a direct load to LDS complete at once."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ckiree.tools.emulators.cdna.assembly import M0, OFF, Instruction, Operand
from ckiree.tools.emulators.cdna.memory import POISON
from ckiree.tools.emulators.cdna.operands import Reader, reader
from ckiree.tools.emulators.cdna.waves import LANE, LANES, Arrival, Decoders, Step, Waves
from ckiree.tools.emulators.errors import EmulationError

PRIVATE_BASE = 0x5C000000  # The first word of the buffer descriptor through which gfx90a reaches scratch.
_CACHE_HINTS = ("glc", "slc", "nt", "sc0", "sc1")
_SIZES = {
    name: size
    for size, names in {
        1: "byte ubyte sbyte b8 u8 i8",
        2: "short ushort sshort b16 u16 i16",
        4: "dword b32",
        8: "dwordx2 b64",
        12: "dwordx3 b96",
        16: "dwordx4 b128",
        32: "dwordx8",
        64: "dwordx16",
    }.items()
    for name in names.split()
}
_SIGNED = ("sbyte", "sshort", "i8", "i16")
_WIDTH = f"({'|'.join(_SIZES)})"


@dataclass(frozen=True)
class _Place:
    """Where each lane reads or writes: in "global", "shared" or "private" memory."""

    space: str
    address: Reader

    def load(self, waves: Waves, size: int) -> np.ndarray:
        """[blocks, lanes, size] bytes."""
        lanes, addresses = self._live(waves, size, is_read=True)
        if not len(lanes):
            return np.zeros((waves.count, LANES, size), np.uint8)
        if self.space == "global":
            found = waves.memory.load(addresses, size)
        else:
            found = getattr(waves, self.space).load(self._owners(lanes), addresses, size)
        if len(lanes) < waves.live.size:
            found, some = np.zeros((waves.live.size, size), np.uint8), found
            found[lanes] = some
        return found.reshape(waves.count, LANES, size)

    def store(self, waves: Waves, values: np.ndarray) -> None:
        lanes, addresses = self._live(waves, values.shape[-1], is_read=False)
        values = values.reshape(waves.live.size, -1).take(lanes, axis=0)
        if len(lanes) and self.space == "global":
            waves.memory.store(addresses, values)
        elif len(lanes):
            getattr(waves, self.space).store(self._owners(lanes), addresses, values)

    def _live(self, waves: Waves, size: int, *, is_read: bool) -> tuple[np.ndarray, np.ndarray]:
        addresses = np.broadcast_to(self.address(waves), waves.live.shape)
        if waves.lds and self.space == "shared":
            waves.lds.add(addresses[0], waves.live[0], size, is_read=is_read)
        return np.flatnonzero(waves.live), addresses[waves.live]

    def _owners(self, lanes: np.ndarray) -> np.ndarray:
        return lanes // LANES if self.space == "shared" else lanes


def _sum(offset: int, *terms: Operand) -> Reader:
    """An address. A term in one register is unsigned, and `off` adds nothing."""
    readers = [reader(term, "i64" if term.count == 2 else "u32") for term in terms if term != OFF]
    start = np.full((1, 1), offset, np.int64)
    return lambda waves: sum((read(waves) for read in readers), start)


def _local(space: str, offset: int, *terms: Operand) -> _Place:
    """LLVM relies on these addresses wrapping at 32 bits."""
    address = _sum(offset, *terms)
    return _Place(space, lambda waves: address(waves).astype(np.int32))


def _transfer(instruction: Instruction, place: _Place, data: Operand) -> Step:
    parts = re.search(rf"(load|read|store|write)_{_WIDTH}(_d16_hi)?$", instruction.opcode)
    assert parts
    size, start = _SIZES[parts[2]], 2 if parts[3] else 0
    for hint in _CACHE_HINTS:
        instruction.flag(hint)
    if data.count != -(-size // 4):
        raise EmulationError(f"{data.count} registers do not hold {size} bytes")
    if parts[1] in ("store", "write"):
        return lambda waves: place.store(waves, waves.bytes(data)[..., start : start + size])
    if size >= 4:
        return lambda waves: waves.set_bytes(data, place.load(waves, size))
    narrow = f"{'i' if parts[2] in _SIGNED else 'u'}{size}"
    return lambda waves: waves.set_words(data, place.load(waves, size).view(narrow)[..., 0].astype(np.uint32))


def _data_and_terms(instruction: Instruction) -> tuple[Operand, list[Operand]]:
    terms = list(instruction.operands)
    return terms.pop(1 if re.match("(global|scratch)_store|ds_write", instruction.opcode) else 0), terms


def _global(instruction: Instruction) -> Step:
    if instruction.flag("lds"):  # gfx90a's spelling.
        return _load_to_shared(instruction)
    data, terms = _data_and_terms(instruction)
    return _transfer(instruction, _Place("global", _sum(instruction.number("offset"), *terms)), data)


def _load_to_shared(instruction: Instruction) -> Step:
    """The lanes write side by side, from the address in M0. Their bytes are poison until the wave waits for them."""
    size, offset = _SIZES[instruction.opcode.rpartition("_")[2]], instruction.number("offset")
    if size not in (4, 16):
        raise EmulationError("only direct loads of 4 or 16 bytes are modelled")
    source, first = _Place("global", _sum(offset, *instruction.operands)), reader(M0, "u32")

    def step(waves: Waves) -> None:
        if waves.live.any():
            addresses = (first(waves) & 0x3FFFC) + offset + LANE * size
            arrival = Arrival(waves.live.nonzero()[0], addresses[waves.live], source.load(waves, size)[waves.live])
            waves.shared.store(arrival.blocks, arrival.addresses, np.full_like(arrival.values, POISON))
            waves.arriving.append(arrival)

    return step


def _wait(instruction: Instruction) -> Step:
    """Only a wait for all of vector memory delivers direct loads. `waits` checks the loads to registers."""
    is_for_all = instruction.number("vmcnt", 1) == 0
    for other in ("lgkmcnt", "expcnt"):
        instruction.flag(other)

    def step(waves: Waves) -> None:
        if not is_for_all:
            return
        arriving, waves.arriving = waves.arriving, []
        for arrival in arriving:
            arrived = waves.active[arrival.blocks, 0]
            if arrived.any():
                waves.shared.store(*(each[arrived] for each in arrival))
            if not arrived.all():
                waves.arriving.append(Arrival(*(each[~arrived] for each in arrival)))

    return step


def _within(space: str) -> Callable[[Instruction], Step]:
    def decode(instruction: Instruction) -> Step:
        data, terms = _data_and_terms(instruction)
        return _transfer(instruction, _local(space, instruction.number("offset"), *terms), data)

    return decode


def _spill(instruction: Instruction) -> Step:
    data, address, descriptor, wave_offset = instruction.operands
    if wave_offset.file or wave_offset.value or instruction.flag("offen") == (address == OFF):
        raise EmulationError("this form of buffer address is not modelled")
    transfer = _transfer(instruction, _local("private", instruction.number("offset"), address), data)

    def step(waves: Waves) -> None:
        if (waves.words(descriptor)[0][waves.active] != PRIVATE_BASE).any():
            raise EmulationError("buffer instructions are modelled only for scratch")
        transfer(waves)

    return step


def _shared_pair(instruction: Instruction) -> Step:
    size, is_write = _SIZES[instruction.opcode[-3:]], "write" in instruction.opcode
    stride, address = size * (64 if "st64" in instruction.opcode else 1), instruction.operands[0 if is_write else 1]
    places = [_local("shared", stride * instruction.number(f"offset{number}"), address) for number in range(2)]

    def load(waves: Waves) -> None:
        waves.set_bytes(instruction.operands[0], np.concatenate([each.load(waves, size) for each in places], axis=2))

    def store(waves: Waves) -> None:
        for place, data in zip(places, instruction.operands[1:]):
            place.store(waves, waves.bytes(data))

    return store if is_write else load


def _transposing_read(instruction: Instruction) -> Step:
    data, address = instruction.operands
    place = _local("shared", instruction.number("offset"), address)

    def step(waves: Waves) -> None:
        if (waves.live != waves.active).any():
            raise EmulationError("a transposing read needs all lanes")
        rows = place.load(waves, 8).view(np.uint16).reshape(waves.count, -1, 4, 16)
        waves.set_bytes(data, rows.swapaxes(2, 3).reshape(waves.count, LANES, 4))

    return step


def _scalar_load(instruction: Instruction) -> Step:
    data, *terms = instruction.operands
    # An immediate offset is signed.
    offset = instruction.number("offset") + sum(int(term.value) for term in terms)
    address, size = _sum(offset, *(term for term in terms if term.file)), _SIZES[instruction.opcode.split("_")[2]]

    def step(waves: Waves) -> None:
        values = np.zeros((waves.count, 1, size), np.uint8)
        values[waves.active] = waves.memory.in_whole_vectors.load(address(waves)[waves.active] & ~3, size)
        waves.set_bytes(data, values)

    return step


_VERBS = f"(load_{_WIDTH}|store_{_WIDTH}(_d16_hi)?)"
DECODERS: Decoders = {
    f"global_{_VERBS}": _global,
    "global_load_lds_dword(x4)?": _load_to_shared,
    f"scratch_{_VERBS}": _within("private"),
    f"buffer_{_VERBS}": _spill,
    f"ds_(read_{_WIDTH}|write_{_WIDTH}(_d16_hi)?)": _within("shared"),
    "ds_(read|write)2(st64)?_b(32|64)": _shared_pair,
    "ds_read_b64_tr_b16": _transposing_read,
    "s_load_dword(x2|x4|x8|x16)?": _scalar_load,
    "s_waitcnt": _wait,
}

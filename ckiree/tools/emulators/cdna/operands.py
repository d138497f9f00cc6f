"""Reads and writes operands as typed values. Types have the ISA's names, and "mask" is a bit for each lane."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ckiree.tools.emulators.cdna.assembly import Operand
from ckiree.tools.emulators.cdna.waves import LANE, Waves
from ckiree.tools.emulators.errors import EmulationError

Reader = Callable[[Waves], np.ndarray]
Field = tuple[int, int]  # The lowest bit, and the number of bits.

FIELDS: dict[str, Field] = {"DWORD": (0, 32), "WORD_0": (0, 16), "WORD_1": (16, 16)} | {
    f"BYTE_{number}": (8 * number, 8) for number in range(4)
}
WHOLE = FIELDS["DWORD"]
_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
DTYPES = {
    f"{letter}{bits}": np.dtype(f"{kind}{size}")
    for letter, kind in zip("buif", "uuif")
    for bits, size in ((16, 2), (24, 4), (32, 4), (64, 8))
}


def bits_of(values: np.ndarray) -> np.ndarray:
    return values.view(_UNSIGNED[values.itemsize])


def extract(words: np.ndarray, field: Field, *, signed: bool) -> np.ndarray:
    lowest, width = field
    top = words << 32 - lowest - width
    return bits_of((top.view(np.int32) if signed else top) >> 32 - width)


def reader(operand: Operand, kind: str, field: Field = WHOLE) -> Reader:
    """What it returns broadcasts to [blocks, lanes], and may be a view of the registers."""
    if kind == "mask" and operand.file:
        return lambda waves: waves.mask(operand)
    if kind == "mask":
        lanes = np.int64(operand.value) >> LANE & 1 == 1
        return lambda waves: lanes
    dtype = DTYPES[kind]
    unsigned = _UNSIGNED[dtype.itemsize]
    sign = 1 << 8 * dtype.itemsize - 1

    def typed(raw: np.ndarray) -> np.ndarray:
        if field != WHOLE:
            raw = extract(raw, field, signed=operand.sign_extended)
        if kind.endswith("24"):
            raw = extract(raw, (0, 24), signed=kind == "i24")
        raw = raw.astype(unsigned, copy=False)
        raw = raw & sign - 1 if operand.absolute else raw
        return (raw ^ sign if operand.negated else raw).view(dtype)

    if not operand.file:
        constant = typed(_constant_bits(operand.value, dtype))
        return lambda waves: constant
    _require_width(operand, dtype)
    if operand.count == 2:
        return lambda waves: typed(waves.bytes(operand).view(np.uint64)[..., 0])
    return lambda waves: typed(waves.files[operand.file][operand.first])


def _constant_bits(value: int | float, dtype: np.dtype) -> np.ndarray:
    size = max(4, dtype.itemsize)
    if isinstance(value, float):
        return bits_of(np.full((1, 1), value, dtype if dtype.kind == "f" else f"f{size}")).astype(_UNSIGNED[size])
    if dtype == np.float64 and 64 < value < 1 << 32:  # Too large to be inline: a literal, which is the upper half.
        value <<= 32
    return np.full((1, 1), value % (1 << 8 * size), _UNSIGNED[size])


def _require_width(operand: Operand, dtype: np.dtype) -> None:
    if operand.count != max(1, dtype.itemsize // 4):
        raise EmulationError(f"{operand.count} registers do not hold one {dtype}")


def half_reader(operand: Operand, kind: str, half: int) -> Reader:
    """One of the two values in a packed operand. A constant fills the lower one."""
    if DTYPES[kind].itemsize == 2:
        return reader(operand, kind, FIELDS[f"WORD_{half}"])
    return reader(operand.register(half) if operand.file or not half else replace(operand, value=0), kind)


def write(waves: Waves, operand: Operand, kind: str, values: np.ndarray) -> None:
    """Converts the values to `kind`. A 16-bit result clears the upper half of its register."""
    if kind == "mask":
        waves.set_mask(operand, values)
        return
    raw = bits_of(values.astype(DTYPES[kind], copy=False))
    _require_width(operand, raw.dtype)
    waves.set_words(operand, np.stack([raw, raw >> 32]).astype(np.uint32) if raw.itemsize == 8 else raw)

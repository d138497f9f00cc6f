"""Instructions that move values between the lanes of a wave."""

from collections.abc import Callable

import numpy as np

from ckiree.tools.emulators.cdna.assembly import Instruction
from ckiree.tools.emulators.cdna.operands import Reader, reader, write
from ckiree.tools.emulators.cdna.waves import LANE, LANES, Decoders, Step, Waves
from ckiree.tools.emulators.errors import EmulationError

# The lane that each lane reads under a DPP control, given its numbers.
_CONTROLS: dict[str, Callable[[list[int]], np.ndarray]] = {
    "quad_perm": lambda picks: LANE & ~3 | np.array(picks)[LANE & 3],
    "row_ror": lambda by: LANE & ~15 | LANE - by[0] & 15,
}


def _gather(waves: Waves, values: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """A lane that is not live supplies zero."""
    return np.take_along_axis(np.where(waves.live, values, 0), np.broadcast_to(sources, waves.live.shape), axis=1)


def first_source(instruction: Instruction, read: Reader) -> Reader:
    """What an instruction reads as its first source, which DPP takes from another lane."""
    control = next((name for name in _CONTROLS if name in instruction.modifiers), None)
    if control is None:
        return read
    if not instruction.flag("bound_ctrl") or {instruction.number(f"{each}_mask") for each in ("row", "bank")} != {15}:
        raise EmulationError("DPP that leaves some lanes unwritten is not modelled")
    sources = _CONTROLS[control](instruction.numbers(control))
    return lambda waves: _gather(waves, read(waves), sources)


def _swizzle(instruction: Instruction) -> Step:
    result, source = instruction.operands
    sources = LANE ^ int(instruction.modifiers.pop("offset").removeprefix("swizzle(SWAP,"))
    return lambda waves: waves.set_words(result, _gather(waves, waves.words(source)[0], sources))


def _backward_permute(instruction: Instruction) -> Step:
    (result, address, source), offset = instruction.operands, instruction.number("offset")

    def step(waves: Waves) -> None:
        sources = (waves.words(address)[0] + offset) // 4 % LANES
        waves.set_words(result, _gather(waves, waves.words(source)[0], sources))

    return step


def _swap_rows(instruction: Instruction) -> Step:
    """Odd groups of lanes in the first register trade places with even groups in the second."""
    (first, second), group = instruction.operands, 16 if "16" in instruction.opcode else 32
    odd = LANE & group != 0

    def step(waves: Waves) -> None:
        one, other = (waves.words(each)[..., LANE ^ group] for each in (first, second))
        waves.set_words(first, other, waves.live & odd)
        waves.set_words(second, one, waves.live & ~odd)

    return step


def _swap(instruction: Instruction) -> Step:
    first, second = instruction.operands

    def step(waves: Waves) -> None:
        old = waves.words(first).copy()
        waves.set_words(first, waves.words(second))
        waves.set_words(second, old)

    return step


def _read_lane(instruction: Instruction) -> Step:
    result, source, *named = instruction.operands
    lane = reader(named[0], "u32") if named else lambda waves: waves.live.argmax(axis=1, keepdims=True)
    return lambda waves: waves.set_words(result, np.take_along_axis(waves.words(source)[0], lane(waves) % LANES, 1))


def _write_lane(instruction: Instruction) -> Step:
    result, value, lane = instruction.operands[0], *(reader(each, "u32") for each in instruction.operands[1:])
    return lambda waves: waves.set_words(result, value(waves), waves.active & (lane(waves) % LANES == LANE))


def _count_lower_lanes(instruction: Instruction) -> Step:
    result, bits, start = instruction.operands[0], *(reader(each, "u32") for each in instruction.operands[1:])
    lower = (1 << np.clip(LANE - 32 * ("_hi_" in instruction.opcode), 0, 32)) - 1
    return lambda waves: write(waves, result, "u32", np.bitwise_count(bits(waves) & lower) + start(waves))


DECODERS: Decoders = {
    "ds_swizzle_b32": _swizzle,
    "ds_bpermute_b32": _backward_permute,
    "v_permlane(16|32)_swap_b32": _swap_rows,
    "v_swap_b32": _swap,
    "v_read(first)?lane_b32": _read_lane,
    "v_writelane_b32": _write_lane,
    "v_mbcnt_(lo|hi)_u32_b32": _count_lower_lanes,
}

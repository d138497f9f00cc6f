"""Instructions that move values between the lanes of a wave."""

import re
from collections.abc import Callable

import numpy as np

from ckiree.tools.cdna.assembly import Instruction
from ckiree.tools.cdna.operands import reader, write
from ckiree.tools.cdna.waves import LANE, LANES, Decoders, Step, Waves
from ckiree.tools.emulator.errors import EmulationError

Exchange = Callable[[Waves, np.ndarray], tuple[np.ndarray, np.ndarray]]
_COLUMN = LANE % 16
_ROW_START = LANE - _COLUMN

# The lane that each lane reads, given the control's numbers. It is negative where there is none.
_CONTROLS: dict[str, Callable[[list[int]], np.ndarray]] = {
    "quad_perm": lambda picks: LANE & ~3 | np.array(picks)[LANE & 3],
    "row_shl": lambda by: np.where(_COLUMN + by[0] < 16, LANE + by[0], -1),
    "row_shr": lambda by: np.where(by[0] <= _COLUMN, LANE - by[0], -1),
    "row_ror": lambda by: _ROW_START + (_COLUMN - by[0]) % 16,
    "wave_shl": lambda _: np.where(LANE < LANES - 1, LANE + 1, -1),
    "wave_shr": lambda _: LANE - 1,
    "wave_rol": lambda _: (LANE + 1) % LANES,
    "wave_ror": lambda _: (LANE - 1) % LANES,
    "row_mirror": lambda _: LANE ^ 15,
    "row_half_mirror": lambda _: LANE ^ 7,
    "row_bcast": lambda lane: (LANE & ~lane[0]) - 1,
    "row_newbcast": lambda lane: _ROW_START + lane[0],
}
_SWIZZLES: dict[str, Callable[[list[int]], np.ndarray]] = {
    "QUAD_PERM": _CONTROLS["quad_perm"],
    "SWAP": lambda size: LANE ^ size[0],
    "REVERSE": lambda size: LANE ^ size[0] - 1,
    "BROADCAST": lambda group: LANE & -group[0] | group[1],
}


def _gather(waves: Waves, values: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """A lane that is not live supplies zero."""
    return np.take_along_axis(np.where(waves.live, values, 0), np.broadcast_to(sources, waves.live.shape), axis=1)


def data_parallel(instruction: Instruction) -> Exchange | None:
    """For a DPP instruction, a function that gives the permuted first source and the lanes to write."""
    control = next((name for name in _CONTROLS if name in instruction.modifiers), None)
    if control is None:
        return None
    if instruction.opcode.startswith("v_cmp") or "_co_" in instruction.opcode:
        raise EmulationError("DPP with a mask as its result is not modelled")
    sources = _CONTROLS[control](instruction.numbers(control))
    rows, banks = instruction.number("row_mask", 15), instruction.number("bank_mask", 15)
    enabled = (rows >> LANE // 16) & (banks >> _COLUMN // 4) & 1 == 1
    reads_zero = instruction.flag("bound_ctrl")

    def exchange(waves: Waves, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        found = waves.live[:, sources] & (sources >= 0)
        return np.where(found, values[:, sources], 0), waves.live & enabled & (found | reads_zero)

    return exchange


def _swizzle(instruction: Instruction) -> Step:
    result, source = instruction.operands
    mode, *numbers = re.findall(r"\w+", instruction.modifiers.pop("offset").removeprefix("swizzle"))
    sources = _SWIZZLES[mode]([int(each) for each in numbers])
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

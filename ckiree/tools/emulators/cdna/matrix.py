"""MFMA instructions that compute one square block."""

import functools
import re
from typing import Any

import ml_dtypes
import numpy as np

from ckiree.tools.emulators.cdna.assembly import Instruction, Operand
from ckiree.tools.emulators.cdna.operands import DTYPES, reader
from ckiree.tools.emulators.cdna.waves import LANES, Decoders, Step, Waves
from ckiree.tools.emulators.errors import EmulationError
from ckiree.tools.emulators.mlir.matrices import widen

_ELEMENTS = {
    "f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "xf32": np.float32, "f64": np.float64,
    "i8": np.int8,
}  # fmt: skip
_OPCODE = rf"v_mfma_(f32|f64|i32)_(16|32)x\2x(\d+)_?(?:({'|'.join(_ELEMENTS)})(?:_1k)?|(fp8|bf8)_(fp8|bf8)|f8f6f4)"


def _fp8_type(name: str, target: str) -> Any:
    """gfx950 has the OCP formats under the names that gfx942 gives to its own."""
    if target == "gfx950":
        return ml_dtypes.float8_e4m3fn if name == "fp8" else ml_dtypes.float8_e5m2
    return ml_dtypes.float8_e4m3fnuz if name == "fp8" else ml_dtypes.float8_e5m2fnuz


def _formats(instruction: Instruction) -> list[str]:
    """Those of f8f6f4's operands. Its lanes hold k in another order, but one that both share."""
    numbers = [instruction.number(name) for name in ("cbsz", "blgp")]
    if max(numbers) > 1:
        raise EmulationError("only the 8-bit formats are modelled")
    return [("fp8", "bf8")[each] for each in numbers]


@functools.cache
def _every_value(dtype: Any, *, flushes: bool) -> np.ndarray:
    """Indexed by an element's bits, which is faster than NumPy's conversion of a narrow float."""
    size = np.dtype(dtype).itemsize
    values = np.arange(1 << 8 * size, dtype=f"u{size}").view(dtype).astype(np.float32)
    return (
        np.where(abs(values) < ml_dtypes.finfo(dtype).smallest_normal, np.copysign(0, values), values)
        if flushes
        else values
    )


def _multiply(instruction: Instruction) -> Step:
    """Lane l holds row l % side of A, or that column of B, over the (l // side)th run of k.

    In C and D it holds column l % side. Rows go to the groups of `side` lanes in turn, four at a time (one for f64).
    """
    parts = re.fullmatch(_OPCODE, instruction.opcode)
    assert parts
    kind, side, depth = parts[1], int(parts[2]), int(parts[3])
    names = [parts[5], parts[6]] if parts[4] or parts[5] else _formats(instruction)
    types = [_ELEMENTS[parts[4]] if parts[4] else _fp8_type(name, instruction.target) for name in names]
    (d, a, b, c), dtype = instruction.operands, DTYPES[kind]
    groups, run = LANES // side, 1 if kind == "f64" else 4
    if (4 * a.count * groups, 4 * d.count * LANES) != (depth * np.dtype(types[0]).itemsize, side**2 * dtype.itemsize):
        raise EmulationError("the registers do not make one block of this shape")
    flushes = instruction.target == "gfx90a" and parts[4] in ("f16", "bf16")  # It takes subnormal factors for zero.
    constant = None if c.file else reader(c, kind)

    def rows(waves: Waves, operand: Operand, element: Any) -> np.ndarray:
        data, size = waves.bytes(operand), np.dtype(element).itemsize
        if size > 2:
            values = widen(data, element, tf32=parts[4] == "xf32")
        else:
            values = _every_value(element, flushes=flushes).take(data.view(f"u{size}"))
        return values.reshape(waves.count, groups, side, -1).swapaxes(1, 2).reshape(waves.count, side, depth)

    def step(waves: Waves) -> None:
        # f32 holds a sum of so few int8 products exactly.
        product = (rows(waves, a, types[0]) @ rows(waves, b, types[1]).swapaxes(1, 2)).astype(dtype, copy=False)
        held = product.reshape(waves.count, -1, groups, run, side).transpose(1, 3, 0, 2, 4)
        held = held.reshape(-1, waves.count, LANES)
        lanes = None if waves.live.all() else waves.active  # MFMA ignores EXEC.
        if kind == "f64":
            old = constant(waves)[..., None] if constant else waves.bytes(c).view(dtype)
            waves.set_bytes(d, held.transpose(1, 2, 0) + old, lanes)
        else:
            waves.set_words(d, (held + (constant(waves) if constant else waves.words(c).view(dtype))).view("u4"), lanes)

    return step


DECODERS: Decoders = {_OPCODE: _multiply}

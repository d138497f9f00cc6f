"""Scalar ALU instructions, and what each leaves in the condition code."""

import operator
import re
from dataclasses import replace

import numpy as np

from ckiree.tools.emulators.cdna import arithmetic
from ckiree.tools.emulators.cdna.arithmetic import Function, shift_left, shift_right, table
from ckiree.tools.emulators.cdna.assembly import EXEC, SCC, Instruction
from ckiree.tools.emulators.cdna.operands import reader, write
from ckiree.tools.emulators.cdna.waves import Decoders, Step, Waves
from ckiree.tools.emulators.errors import EmulationError


def _nonzero(function: Function) -> Function:
    return lambda *values: (result := function(*values), result != 0)


def _overflow(function: Function) -> Function:
    """For unsigned operands, that is the carry or the borrow."""
    return lambda a, *rest: (exact := function(a.astype(np.int64), *rest), exact != exact.astype(a.dtype))


_LOGIC: dict[str, Function] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "andn2": lambda a, b: a & ~b,
    "orn2": lambda a, b: a | ~b,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
}
_TESTS = arithmetic.ORDERINGS | {"lg": operator.ne}
_BITS = "b32 b64"

# "scc" is the condition code, which the assembly does not list among the operands.
_OPERATIONS = table(
    ("mov_T", f"{_BITS} i32", "T < T", lambda a: a),
    ("cselect_T", _BITS, "T < T T scc", lambda a, b, chosen: np.where(chosen, a, b)),
    ("brev_T", "b32", "T < T", arithmetic.reverse_bits),
    ("sext_i32_i16", "", "i32 < i16", lambda a: a),
    ("sext_i32_i8", "", "i32 < b32", lambda a: a.astype(np.int8)),
    ("pack_ll_b32_b16", "", "b32 < b16 b16", arithmetic.pack),
    ("pack_lh_b32_b16", "", "b32 < b32 b32", lambda a, b: a & 0xFFFF | b & 0xFFFF0000),
    ("pack_hh_b32_b16", "", "b32 < b32 b32", lambda a, b: a >> 16 | b & 0xFFFF0000),
    ("mul_T", "i32", "T < T T", operator.mul),
    ("mul_hi_T", "i32 u32", "T < T T", arithmetic.multiply_high),
    ("add_T", "i32 u32", "T scc < T T", _overflow(operator.add)),
    ("sub_T", "i32 u32", "T scc < T T", _overflow(operator.sub)),
    ("addc_T", "u32", "T scc < T T scc", _overflow(lambda a, b, carry: a + b + carry)),
    ("subb_T", "u32", "T scc < T T scc", _overflow(lambda a, b, borrow: a - b - borrow)),
    *((f"lshl{n}_add_T", "u32", "T scc < T T", _overflow(lambda a, b, n=n: (a << n) + b)) for n in range(1, 5)),
    ("min_T", "i32 u32", "T scc < T T", lambda a, b: (np.minimum(a, b), a < b)),
    ("max_T", "i32 u32", "T scc < T T", lambda a, b: (np.maximum(a, b), a >= b)),
    ("abs_T", "i32", "T scc < T", _nonzero(abs)),
    ("not_T", _BITS, "T scc < T", _nonzero(operator.invert)),
    *((f"{name}_T", _BITS, "T scc < T T", _nonzero(function)) for name, function in _LOGIC.items()),
    ("lshl_T", _BITS, "T scc < T u32", _nonzero(shift_left)),
    ("lshr_T", _BITS, "T scc < T u32", _nonzero(shift_right)),
    ("ashr_T", "i32 i64", "T scc < T u32", _nonzero(shift_right)),
    ("bfe_T", "u32 i32 u64 i64", "T scc < T u32", _nonzero(lambda a, b: arithmetic.bit_field(a, b, b >> 16 & 127))),
    ("bcnt1_i32_T", _BITS, "i32 scc < T", _nonzero(np.bitwise_count)),
    ("ff1_i32_T", _BITS, "i32 < T", lambda a: np.where(a, np.bitwise_count(~a & a - 1).astype(int), -1)),
    ("bitcmp0_T", _BITS, "scc < T u32", lambda a, b: shift_right(a, b) & 1 == 0),
    ("bitcmp1_T", _BITS, "scc < T u32", lambda a, b: shift_right(a, b) & 1 == 1),
    ("bitset0_T", "b32", "T < T T", lambda a, b: a & ~(1 << (b & 31))),
    ("bitset1_T", "b32", "T < T T", lambda a, b: a | 1 << (b & 31)),
    *((f"cmp_{name}_T", "i32 u32 u64", "scc < T T", test) for name, test in _TESTS.items()),
)


def _operate(instruction: Instruction) -> Step:
    name, operands = instruction.opcode[2:], list(instruction.operands)
    if re.match("(mov|add|mul|cmp)k_", name):  # The same operations, on a 16-bit immediate.
        name, immediate = name.replace("k_", "_", 1), int(operands[1].value) & 0xFFFF
        operands[1] = replace(operands[1], value=(immediate ^ 0x8000) - 0x8000 if "i32" in name else immediate)
    if re.match("s_(addk|mulk|bitset)", instruction.opcode):
        operands.insert(0, operands[0])
    if name not in _OPERATIONS:
        raise EmulationError("unknown instruction")
    operation = _OPERATIONS[name]
    places = [
        (SCC, "u32") if kind == "scc" else (operands.pop(0), kind) for kind in operation.results + operation.sources
    ]
    results, readers = places[: len(operation.results)], [reader(*each) for each in places[len(operation.results) :]]

    def step(waves: Waves) -> None:
        values = operation.function(*(read(waves) for read in readers))
        for (operand, kind), value in zip(results, values if len(results) > 1 else [values]):
            write(waves, operand, kind, value)

    return step


def _save_exec(instruction: Instruction) -> Step:
    _, name, _, kind = instruction.opcode.split("_")
    saved, source = instruction.operands
    function, read, read_exec = _LOGIC[name], reader(source, kind), reader(EXEC, kind)

    def step(waves: Waves) -> None:
        old = read_exec(waves)
        new = function(read(waves), old)
        write(waves, saved, kind, old)
        write(waves, EXEC, kind, new)
        write(waves, SCC, "u32", new != 0)

    return step


DECODERS: Decoders = {f"s_({'|'.join(_LOGIC)})_saveexec_b64": _save_exec, r"s_\w+": _operate}

"""Decodes vector ALU instructions: the table's operations, with their modifiers and their packed forms."""

import functools
import operator
import re
from dataclasses import replace

import numpy as np

from ckiree.tools.emulators.cdna.arithmetic import OPERATIONS, Function, Operation, pack
from ckiree.tools.emulators.cdna.assembly import Instruction
from ckiree.tools.emulators.cdna.lanes import first_source
from ckiree.tools.emulators.cdna.operands import DTYPES, FIELDS, WHOLE, Field, bits_of, half_reader, reader, write
from ckiree.tools.emulators.cdna.waves import Decoders, Step, Waves
from ckiree.tools.emulators.errors import EmulationError

_ACCUMULATES = re.compile(r"v_(f?mac|dot\dc)_")
# Unlike the other 16-bit instructions, these leave the other half of their destination as it was.
_KEEPS_OTHER_HALF = re.compile(r"v_(mad|fma|min3|max3|med3|bitop3)_[iufb]16$")


def _named(name: str) -> Operation:
    if name not in OPERATIONS:
        raise EmulationError("unknown instruction")
    return OPERATIONS[name]


def _clamped(instruction: Instruction, operation: Operation) -> Function:
    function, dtype = operation.function, DTYPES.get(operation.results[0])
    if dtype is not None and dtype.kind == "f" and instruction.flag("clamp"):
        return lambda *values: np.fmin(np.fmax(function(*values), 0), 1)
    if re.fullmatch(r"v_(pk_)?(add|sub|subrev)_[iu]\d+", instruction.opcode) and instruction.flag("clamp"):
        limits = np.iinfo(DTYPES[operation.results[0]])
        return lambda a, b: np.clip(function(a.astype(np.int64), b), limits.min, limits.max)
    return function


def _field(instruction: Instruction, modifier: str, default: Field) -> Field:
    return FIELDS[instruction.modifiers.pop(modifier)] if modifier in instruction.modifiers else default


def _lanewise(instruction: Instruction, operation: Operation | None = None) -> Step:
    operation = operation or _named(instruction.opcode[2:])
    function, kinds = _clamped(instruction, operation), operation.results
    results, sources = instruction.operands[: len(kinds)], instruction.operands[len(kinds) :]
    sources += results[:1] if _ACCUMULATES.match(instruction.opcode) else []
    upper = instruction.numbers("op_sel")
    readers = [
        reader(source, kind, _field(instruction, f"src{number}_sel", FIELDS["WORD_1"] if upper[number] else WHOLE))
        for number, (source, kind) in enumerate(zip(sources, operation.sources, strict=True))
    ]
    keeps = bool(_KEEPS_OTHER_HALF.match(instruction.opcode))
    field = _field(instruction, "dst_sel", FIELDS[f"WORD_{upper[len(sources)]}"] if keeps else WHOLE)
    keeps |= {"UNUSED_PAD": False, "UNUSED_PRESERVE": True}[instruction.modifiers.pop("dst_unused", "UNUSED_PAD")]
    place = (1 << field[1]) - 1 << field[0]
    readers[0] = first_source(instruction, readers[0])

    def step(waves: Waves) -> None:
        value, kind = function(*(read(waves) for read in readers)), kinds[0]
        if len(kinds) == 2:
            value, carry = value
            waves.set_mask(results[1], carry)
        if field != WHOLE:
            value, kind = bits_of(value.astype(DTYPES[kind])).astype(np.uint32) << field[0] & place, "b32"
            value = value | waves.words(results[0])[0] & ~np.uint32(place) if keeps else value
        write(waves, results[0], kind, value)

    return step


def _packed(instruction: Instruction) -> Step:
    operation = _named(instruction.opcode.removeprefix("v_pk_"))
    function, (kind,), (result, *sources) = _clamped(instruction, operation), operation.results, instruction.operands
    halves = [
        [
            half_reader(replace(source, negated=bool(negated)), kind, half)
            for source, half, negated in zip(sources, instruction.numbers(*selector), instruction.numbers(negation))
        ]
        for selector, negation in ((("op_sel", 0), "neg_lo"), (("op_sel_hi", 1), "neg_hi"))
    ]

    def step(waves: Waves) -> None:
        low, high = (function(*(read(waves) for read in readers)).astype(DTYPES[kind]) for readers in halves)
        for number, words in enumerate([pack(low, high)] if low.itemsize == 2 else [low, high]):
            waves.set_words(result.register(number), bits_of(words))

    return step


def _packed_move(instruction: Instruction) -> Step:
    result, *sources = instruction.operands
    low, high = (half_reader(source, "b32", half) for source, half in zip(sources, instruction.numbers("op_sel")))
    return lambda waves: write(waves, result, "b64", high(waves).astype(np.uint64) << 32 | low(waves))


def _truth_table(instruction: Instruction) -> Step:
    truths, kind = instruction.number("bitop3"), instruction.opcode[-3:]

    def function(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        rows = (row for row in range(8) if truths >> row & 1)
        terms = ((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows)
        return functools.reduce(operator.or_, terms, np.zeros_like(a))

    return _lanewise(instruction, Operation([kind], [kind] * 3, function))


DECODERS: Decoders = {
    "v_pk_mov_b32": _packed_move,
    r"v_pk_\w+": _packed,
    "v_bitop3_b(16|32)": _truth_table,
    r"v_\w+": _lanewise,
}

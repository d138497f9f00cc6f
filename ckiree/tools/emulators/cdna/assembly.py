"""Reads LLVM's AMDGPU assembly into kernels, instructions and operands."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ckiree.tools.emulators.errors import EmulationError

_WORD = re.compile(r"(?:\[[^\]]*\]|\([^)]*\)|[^\s,])+")
_REGISTERS = re.compile(r"([sva])\[?(\d+)(?::(\d+))?\]?")
_NUMBER = re.compile(r"-?(0x[0-9a-f]+|\d+(\.\d+)?)")


@dataclass(frozen=True)
class Operand:
    file: str  # "s" or "v" for registers; "" for a constant.
    first: int = 0
    count: int = 1
    value: int | float = 0
    negated: bool = False
    absolute: bool = False
    sign_extended: bool = False

    def register(self, number: int) -> "Operand":
        return replace(self, first=self.first + number, count=1)


VCC, EXEC = Operand("s", 106, 2), Operand("s", 126, 2)
SCC = Operand("s", 128)  # A single bit in hardware, kept here after the last scalar register.
M0, OFF = Operand("s", 124), Operand("", count=0)
_NAMED = {"vcc": VCC, "exec": EXEC, "m0": M0, "off": OFF} | {
    f"{name}_{half}": pair.register(number)
    for name, pair in (("vcc", VCC), ("exec", EXEC))
    for number, half in enumerate(("lo", "hi"))
}


@dataclass(frozen=True, kw_only=True)
class Instruction:
    """Decoding takes each modifier that it models out of `modifiers`, so any that remain are unknown."""

    opcode: str  # Without the suffix that names its encoding.
    operands: list[Operand]
    modifiers: dict[str, str]
    label: str
    target: str

    def flag(self, name: str) -> bool:
        return self.modifiers.pop(name, None) is not None

    def number(self, name: str, default: int = 0) -> int:
        return int(self.modifiers.pop(name, str(default)), 0)

    def numbers(self, name: str, default: int = 0) -> list[int]:
        """A list such as op_sel:[0,1], which is `default` four times if absent."""
        return [int(each) for each in re.findall(r"\d+", self.modifiers.pop(name, ""))] or [default] * 4


@dataclass(frozen=True, kw_only=True)
class Listing:
    """One kernel. `settings` holds its descriptor, and `labels` positions in `lines`."""

    name: str
    target: str
    settings: dict[str, int]
    lines: list[str]
    labels: dict[str, int]

    def instruction(self, line: str) -> Instruction:
        opcode, *words = _WORD.findall(line)
        operands, modifiers, label = [], {}, ""
        for word in words:
            if word.startswith(".L"):
                label = word
            elif operand := self._operand(word):
                operands.append(operand)
            else:
                name, value = re.split("[:(]", f"{word}:", maxsplit=1)
                modifiers[name] = value.rstrip(":)")
        opcode = re.sub("_(e32|e64|sdwa|dpp)$", "", opcode)
        return Instruction(opcode=opcode, operands=operands, modifiers=modifiers, label=label, target=self.target)

    def _operand(self, word: str) -> Operand | None:
        if word in _NAMED:
            return _NAMED[word]
        if _NUMBER.fullmatch(word):
            return Operand("", value=float(word) if "." in word else int(word, 0))
        if found := _REGISTERS.fullmatch(word):
            return self._registers(found[1], int(found[2]), int(found[3] or found[2]))
        if (found := re.fullmatch(r"-(.+)|neg\((.+)\)", word)) and (inner := self._operand(found[1] or found[2])):
            return replace(inner, negated=True)
        if (found := re.fullmatch(r"\|(.+)\|", word)) and (inner := self._operand(found[1])):
            return replace(inner, absolute=True)
        if (found := re.fullmatch(r"sext\((.+)\)", word)) and (inner := self._operand(found[1])):
            return replace(inner, sign_extended=True)
        return None

    def _registers(self, letter: str, first: int, last: int) -> Operand:
        file = "s" if letter == "s" else "v"
        # Accumulators are the upper part of the one vector file.
        start = self.settings["accum_offset"] if letter == "a" else 0
        if start + last >= self.settings[f"next_free_{file}gpr"]:
            raise EmulationError(f"{letter}{last} is beyond the kernel's registers")
        return Operand(file, start + first, last - first + 1)


def listings(assembly: str, target: str) -> Iterator[Listing]:
    for name, descriptor in re.findall(r"\.amdhsa_kernel (\S+)(.*?)\.end_amdhsa_kernel", assembly, re.DOTALL):
        lines: list[str] = []
        labels = {}
        for text in assembly.partition(f"\n{name}:")[2].partition(".amdhsa_kernel")[0].splitlines():
            line = text.partition(";")[0].strip()
            if line.endswith(":"):
                labels[line[:-1]] = len(lines)
            elif line and not line.startswith("."):
                lines.append(line)
        settings = {key: int(value) for key, value in re.findall(r"\.amdhsa_(\w+) (\d+)\n", descriptor)}
        yield Listing(name=name, target=target, settings=settings, lines=lines, labels=labels)

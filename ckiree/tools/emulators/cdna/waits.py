"""Checks that, on every path through a kernel, `s_waitcnt` comes between an access and what depends on it.

Vector memory and LDS each finish in order, so a count of n ends all but their last n accesses. Scalar loads finish in
any order, so only a count of 0 ends them.
"""

import re
from dataclasses import dataclass

from ckiree.tools.emulators.cdna.assembly import Instruction, Operand

Register = tuple[str, int]
Pending = dict[tuple[str, Register], int]  # For a queue and a register that it will write, the accesses issued since.

_QUEUES = {"global": "vector", "scratch": "vector", "buffer": "vector", "ds": "lds", "s_load": "scalar"}
_COUNTERS = {"vector": "vmcnt", "lds": "lgkmcnt", "scalar": "lgkmcnt"}
_LDS = ("lds", 0)  # Stands for its contents, which a barrier hands to the other waves.


@dataclass(frozen=True)
class Dependence:
    """What one instruction waits for, needs, and starts."""

    counts: dict[str, int]
    needed: frozenset[Register]
    queue: str | None
    loaded: frozenset[Register]

    def apply(self, pending: Pending) -> Pending:
        if self.counts:
            return {key: age for key, age in pending.items() if not self._ends(key[0], age)}
        if not self.queue:
            return pending
        aged = {key: age + (key[0] == self.queue) for key, age in pending.items()}
        return aged | {(self.queue, register): 0 for register in self.loaded}

    def _ends(self, queue: str, age: int) -> bool:
        count = self.counts.get(_COUNTERS[queue])
        return count is not None and count <= (0 if queue == "scalar" else age)

    def fault(self, pending: Pending) -> str | None:
        for queue, register in pending:
            overtakes = register in self.loaded and (queue != self.queue or queue == "scalar")
            if register in self.needed or overtakes:
                subject = "an access to LDS" if register == _LDS else f"the load of {register[0]}{register[1]}"
                return f"{subject} was not waited for with {_COUNTERS[queue]}"
        return None


def dependence(instruction: Instruction) -> Dependence:
    """It leaves the modifiers in place, and must see them before decoding takes them."""
    opcode, operands = instruction.opcode, instruction.operands
    counts = {name: int(count) for name, count in instruction.modifiers.items() if opcode == "s_waitcnt"}
    unit = re.match("|".join(f"{name}(?=_)" for name in _QUEUES), opcode)
    results = int(bool(unit) and not re.search("store|write|_lds_", opcode) and "lds" not in instruction.modifiers)
    needed, loaded = _registers(operands[results:]), _registers(operands[:results])
    if opcode == "s_barrier":
        needed |= {_LDS}
    if opcode.startswith(("ds_read", "ds_write")):
        loaded |= {_LDS}
    return Dependence(counts, needed, _QUEUES[unit[0]] if unit else None, loaded)


def _registers(operands: list[Operand]) -> frozenset[Register]:
    return frozenset((each.file, each.first + n) for each in operands if each.file for n in range(each.count))


def merged(one: Pending, other: Pending) -> Pending:
    """What is pending on either of two paths, at the age that takes the stricter wait."""
    return one | {key: min(age, one.get(key, age)) for key, age in other.items()}

"""Decodes a kernel into straight runs of steps, and takes waves through them."""

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from ckiree.tools.emulators.cdna import accesses, lanes, matrix, scalar, vector, waits
from ckiree.tools.emulators.cdna.assembly import EXEC, SCC, VCC, Instruction, Listing, Operand
from ckiree.tools.emulators.cdna.banks import LdsUse
from ckiree.tools.emulators.cdna.waves import Step, Waves
from ckiree.tools.emulators.errors import EmulationError

# The first pattern that matches wins, so the two that take any opcode of their unit come last.
_DECODERS = accesses.DECODERS | lanes.DECODERS | matrix.DECODERS | scalar.DECODERS | vector.DECODERS
_TIMING = ("s_nop", "s_setprio")
# The registers that a branch tests, and whether it is taken when they are not zero.
_BRANCHES: dict[str, tuple[Operand, bool]] = {
    "s_cbranch_scc0": (SCC, False),
    "s_cbranch_scc1": (SCC, True),
    "s_cbranch_vccz": (VCC, False),
    "s_cbranch_vccnz": (VCC, True),
    "s_cbranch_execz": (EXEC, False),
    "s_cbranch_execnz": (EXEC, True),
}
_CONTROL = (*_BRANCHES, "s_branch", "s_barrier", "s_endpgm")
_ENDED = np.iinfo(np.int64).max


@dataclass
class _Run:
    """Instructions that are entered only at the first. Waves then go to `following`, or take the branch."""

    steps: list[tuple[str, Step]] = field(default_factory=list)
    dependences: list[tuple[str, waits.Dependence]] = field(default_factory=list)
    following: int = _ENDED
    control: str = ""
    destination: int = _ENDED

    @property
    def successors(self) -> set[int]:
        return {self.destination, _ENDED if self.control == "s_branch" else self.following} - {_ENDED}


@functools.cache
def _decoder(opcode: str) -> Callable[[Instruction], Step]:
    for pattern, decode in _DECODERS.items():
        if re.fullmatch(pattern, opcode):
            return decode
    raise EmulationError("unknown instruction")


class Code:
    """All of it is decoded at once, so an unknown instruction is an error even if no wave would reach it."""

    def __init__(self, listing: Listing) -> None:
        self.listing = listing
        self._runs = {0: (run := _Run())}
        entries = set(listing.labels.values())
        for position, line in enumerate(listing.lines, 1):
            try:
                self._decode(line, run)
            except EmulationError as error:
                raise self._located(line, error) from None
            except (KeyError, IndexError, ValueError) as error:
                raise self._located(line, "these operands or modifiers are not modelled") from error
            if run.control or position in entries:
                run.following = _ENDED if run.control == "s_endpgm" else position
                self._runs[position] = run = _Run()
        self._check_waits()
        self.lds, self._counted = LdsUse(listing.target), self._main_loops()

    def _decode(self, line: str, run: _Run) -> None:
        if line.split()[0] in _TIMING:
            return
        instruction = self.listing.instruction(line)
        run.dependences.append((line, waits.dependence(instruction)))
        if instruction.opcode in _CONTROL:
            run.control = instruction.opcode
            run.destination = self.listing.labels[instruction.label] if "branch" in run.control else _ENDED
        else:
            run.steps.append((line, _decoder(instruction.opcode)(instruction)))
        if instruction.modifiers:
            raise EmulationError(f"unknown modifier {', '.join(instruction.modifiers)}")

    def _check_waits(self) -> None:
        """Follows what is pending along every branch, until no run's entry learns of more."""
        entries: dict[int, waits.Pending] = {0: {}}
        stale = {0}
        while stale:
            stale.remove(position := min(stale))
            run, pending = self._runs[position], entries[position]
            for line, dependence in run.dependences:
                if fault := dependence.fault(pending):
                    raise self._located(line, fault)
                pending = dependence.apply(pending)
            for successor in run.successors:
                if (entry := waits.merged(entries.get(successor, {}), pending)) != entries.get(successor):
                    entries[successor] = entry
                    stale.add(successor)

    def _main_loops(self) -> set[int]:
        """The runs that can be reached from a matrix instruction, and that can reach one."""
        edges = [(position, each) for position, run in self._runs.items() for each in run.successors]
        matrices = {at for at, run in self._runs.items() if any(line.startswith("v_mfma") for line, _ in run.steps)}

        def reached(edges: list[tuple[int, int]]) -> set[int]:
            found = set(matrices)
            while more := {end for start, end in edges if start in found} - found:
                found |= more
            return found

        return reached(edges) & reached([(end, start) for start, end in edges])

    def _located(self, line: str, cause: object) -> EmulationError:
        return EmulationError(f"{self.listing.name}, `{line}`: {cause}")

    def advance(self, waves: Waves, spend: Callable[[int], None]) -> Iterator[bool]:
        """Yields whenever every wave has ended or reached a barrier. `spend` is told of the instructions run.

        Waves that branch apart take turns. Those furthest behind go first, so that they meet again soon.
        """
        positions, waiting = np.zeros(waves.count, np.int64), np.zeros(waves.count, bool)
        while positions.min() != _ENDED:
            position = positions.min(where=~waiting, initial=_ENDED)
            if position == _ENDED:
                yield True
                waiting[:] = False
                continue
            chosen, run = (positions == position) & ~waiting, self._runs[position]
            spend(len(run.steps) + 1)
            waves.activate(chosen)
            waves.lds = self.lds if position in self._counted else None
            for line, step in run.steps:
                try:
                    step(waves)
                except EmulationError as error:
                    raise self._located(line, error) from None
            if run.following == _ENDED and run.control != "s_endpgm":
                raise EmulationError(f"{self.listing.name} runs past its last instruction")
            positions[chosen] = run.destination if run.control == "s_branch" else run.following
            if run.control in _BRANCHES:
                tested, if_set = _BRANCHES[run.control]
                positions[chosen & (waves.words(tested).any(axis=(0, 2)) == if_set)] = run.destination
            waiting |= chosen & (run.control == "s_barrier")

"""Runs lowered GPU kernels on NumPy, and reports the faults that hardware would hide."""

from ckiree.tools.emulator.errors import EmulationError
from ckiree.tools.emulator.program import Program

__all__ = ["EmulationError", "Program"]

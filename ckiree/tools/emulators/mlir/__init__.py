"""Runs lowered GPU kernels on NumPy, and reports the faults that hardware would hide."""

from ckiree.tools.emulators.errors import EmulationError
from ckiree.tools.emulators.mlir.program import Program

__all__ = ["EmulationError", "Program"]

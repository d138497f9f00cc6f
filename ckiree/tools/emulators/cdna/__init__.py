"""Runs the assembly of gfx90a, gfx942 and gfx950 kernels on NumPy, instruction by instruction."""

from ckiree.tools.emulators.cdna.program import TARGETS, Program

__all__ = ["TARGETS", "Program"]

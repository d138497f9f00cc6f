"""Runs GPU kernels in NumPy: from their MLIR, or from CDNA's assembly."""

"""Rewrites of a convolution: as a GEMM, or on repacked operands."""

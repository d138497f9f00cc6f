"""GEMM and convolution on the CPU: tasks sweep blocks that fit in their cache with register tiles of vectors."""

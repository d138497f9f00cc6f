"""One operand's tile in shared memory. The same XOR swizzle keeps every kind of read free of bank conflicts."""

import math
from dataclasses import dataclass

from ckiree.dialects import wgmma
from ckiree.dialects.dtypes import I8, DType
from ckiree.dialects.memory import VECTOR_BYTES, Pointer
from ckiree.dialects.values import Int

ALIGNMENT = 1024


@dataclass(frozen=True, kw_only=True)
class Panel:
    """`count` rows or columns by `depth`. Its contiguous axis is cut into slabs."""

    dtype: DType
    count: int
    depth: int
    k_major: bool
    pieces: int = 1  # Of each f32 element. Each piece has a tile of its own.
    most_row_bytes: int = 128

    @property
    def bytes(self) -> int:
        return self.pieces * self.count * self.depth * self.dtype.bytes

    def piece(self, base: Pointer, number: int) -> Pointer:
        return base + number * self.bytes // self.pieces // base.dtype.bytes if number else base

    @property
    def widest(self) -> int:
        """The most elements that one access can take along the contiguous axis."""
        return VECTOR_BYTES // self.dtype.bytes

    @property
    def row_bytes(self) -> int:
        return math.gcd(self.most_row_bytes, (self.depth if self.k_major else self.count) * self.dtype.bytes)

    @property
    def slab_bytes(self) -> int:
        return (self.count if self.k_major else self.depth) * self.row_bytes

    def unswizzled(self, index: Int, k: Int) -> Int:
        row, along = (index, k) if self.k_major else (k, index)
        along_bytes = along * self.dtype.bytes
        return along_bytes // self.row_bytes * self.slab_bytes + row * self.row_bytes + along_bytes % self.row_bytes

    def place(self, base: Pointer, index: Int, k: Int) -> Pointer:
        return (base.cast(I8) + wgmma.swizzle(self.unswizzled(index, k), self.row_bytes)).cast(self.dtype)

    def matrix(self, base: Pointer, index: Int = 0) -> wgmma.Matrix:
        """The panel as a wgmma operand, from a row or column. `unswizzled(0, k)` moves it along the depth."""
        next_run = 16 if self.k_major else self.slab_bytes
        start = base.cast(I8) + self.unswizzled(index, 0)
        return wgmma.Matrix.at(
            start.cast(self.dtype), self.row_bytes, transposed=not self.k_major, next_run_bytes=next_run
        )

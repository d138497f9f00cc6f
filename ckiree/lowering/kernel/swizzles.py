"""How rows of a matrix are scrambled in shared memory, so that the lanes of one access meet different banks."""

from dataclasses import dataclass, replace

from ckiree.dialects.dtypes import I32
from ckiree.dialects.memory import VECTOR_BYTES, Pointer
from ckiree.dialects.values import Bool, Int, Value, pack, select


@dataclass(frozen=True, kw_only=True)
class Swizzle:
    """The bits of `mask` in an offset are flipped by those that lie `shift` places higher."""

    shift: int
    mask: int

    @staticmethod
    def spreading(row_bytes: int, piece_bytes: int = VECTOR_BYTES, bank_bytes: int = 128) -> "Swizzle":
        """For accesses that fill the banks with one piece from each of several rows, from any row on.

        By default it is wgmma's, which suits ldmatrix too.
        """
        return Swizzle(shift=(bank_bytes // piece_bytes).bit_length() - 1, mask=row_bytes - piece_bytes)

    @property
    def period_bytes(self) -> int:
        return 1 << self.mask.bit_length() + self.shift

    def __call__(self, offset_bytes: Int) -> Int:
        """From the start of a period."""
        return offset_bytes ^ (offset_bytes >> self.shift & self.mask)

    def store(self, place: Pointer, value: Value, where: Bool = True) -> None:
        """`place` is that of the first byte. A vector's halves may have changed places."""
        if self.mask % VECTOR_BYTES and value.lanes * value.dtype.bytes == VECTOR_BYTES:
            words, surplus = value.bitcast(I32), place.address & VECTOR_BYTES // 2
            value = select(surplus.eq(0), words, pack([words[2:], words[:2]]))
            place = replace(place, ir=Pointer.at(place.address - surplus, place.space).ir)
        place.cast(value.dtype).store(value, where=where)

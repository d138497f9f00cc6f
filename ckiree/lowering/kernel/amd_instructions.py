"""The MFMA and WMMA instructions of each generation of AMD's GPUs."""

from dataclasses import dataclass, replace

from ckiree.dialects.dtypes import BF16, E4M3, E4M3_FNUZ, E5M2, E5M2_FNUZ, F16, F32, F64, I8, DType


@dataclass(frozen=True, kw_only=True)
class Family:
    """Instructions that multiply any two of `dtypes` into a square of sums, with one of the `sides`."""

    dtypes: tuple[DType, ...]
    elements: int  # Of each operand, in one lane.
    rate: float  # Relative to the target's fastest f16 instruction.
    sides: tuple[int, ...] = (32, 16)
    run: int = 4  # Adjacent sums in one lane.
    copies: int = 1  # The lanes that hold each element of an operand.
    is_tf32: bool = False
    as_f32: bool = False  # Whether each element is widened, and gets an f32 instruction of its own.
    reads_transposed: bool = False  # Whether LDS can turn an operand that is not K-major as it is read.

    def depth(self, side: int, lanes: int) -> int:
        return self.elements * lanes // side // self.copies


def _each(like: Family, *dtypes: DType) -> list[Family]:
    return [replace(like, dtypes=(dtype,)) for dtype in dtypes]


_F32 = Family(dtypes=(F32,), elements=1, rate=1 / 8)
_F64 = Family(dtypes=(F64,), elements=1, rate=1 / 8, sides=(16,), run=1)
_HALF = Family(dtypes=(), elements=4, rate=1)
_BYTE = Family(dtypes=(I8,), elements=8, rate=2)
_RDNA3 = Family(dtypes=(), elements=16, rate=1, sides=(16,), run=1, copies=2)
_RDNA4 = Family(dtypes=(), elements=8, rate=1, sides=(16,), run=8)

FAMILIES: dict[str, list[Family]] = {
    # Its bf16 instruction has half the depth, in a layout that no later chip has. There is none for f64.
    "cdna1": [
        *_each(_HALF, F16, I8),
        replace(_HALF, dtypes=(BF16,), rate=1 / 4, as_f32=True),
        replace(_F32, rate=1 / 4),
    ],
    # Its f16 instruction takes subnormal factors for zero, and small gradients are such.
    "cdna2": [
        replace(_HALF, dtypes=(F16,), rate=1 / 4, as_f32=True),
        *_each(_HALF, BF16, I8),
        replace(_F32, rate=1 / 4),
        replace(_F64, rate=1 / 4),
    ],
    "cdna3": [
        *_each(_HALF, F16, BF16),
        _BYTE,
        replace(_BYTE, dtypes=(E4M3_FNUZ, E5M2_FNUZ)),
        replace(_F32, elements=2, rate=1 / 2, is_tf32=True),
        _F32,
        _F64,
    ],
    # It doubles the depth of CDNA3's instructions. Theirs remain, for K steps that are too short.
    "cdna4": [
        *_each(replace(_HALF, elements=8, reads_transposed=True), F16, BF16),
        *_each(replace(_HALF, rate=1 / 2, reads_transposed=True), F16, BF16),
        replace(_BYTE, elements=16),
        replace(_BYTE, rate=1),
        replace(_BYTE, dtypes=(E4M3, E5M2), elements=32),
        replace(_BYTE, dtypes=(E4M3, E5M2), rate=1),
        replace(_F32, rate=1 / 16),
        replace(_F64, rate=1 / 32),
    ],
    "rdna3": _each(_RDNA3, F16, BF16, I8),
    "rdna4": [
        *_each(_RDNA4, F16, BF16),
        replace(_RDNA4, dtypes=(I8,), rate=2),
        replace(_RDNA4, dtypes=(E4M3, E5M2), rate=2),
    ],
}

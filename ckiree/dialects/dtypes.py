"""Element types, by their NumPy and MLIR names."""

from dataclasses import dataclass


@dataclass(frozen=True, repr=False)
class DType:
    name: str
    mlir: str
    bits: int
    mantissa: int = 0  # Stored fraction bits; none for integers.
    bias: int = 0

    @property
    def bytes(self) -> int:
        return max(1, self.bits // 8)

    @property
    def is_float(self) -> bool:
        return self.mantissa > 0

    @property
    def is_fp8(self) -> bool:
        return self.is_float and self.bits == 8

    @property
    def is_packed(self) -> bool:
        return self.bits == 4

    @property
    def is_unsigned(self) -> bool:
        return self.name in ("bool", "uint8")

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest value of an integer type."""
        return (0, (1 << self.bits) - 1) if self.is_unsigned else (-(1 << self.bits - 1), (1 << self.bits - 1) - 1)

    @property
    def storage(self) -> str:
        """The MLIR type inside a kernel. IREE's backends disagree on bf16 and fp8, so those travel as bits."""
        return f"i{self.bits}" if self.is_fp8 or self.mlir == "bf16" else self.mlir

    def __repr__(self) -> str:
        return self.name


BOOL = DType("bool", "i1", 1)
I8 = DType("int8", "i8", 8)
U8 = DType("uint8", "i8", 8)  # MLIR's integers have no sign, so only an array has this type.
I16 = DType("int16", "i16", 16)
I32 = DType("int32", "i32", 32)
I64 = DType("int64", "i64", 64)
F16 = DType("float16", "f16", 16, 10, 15)
BF16 = DType("bfloat16", "bf16", 16, 7, 127)
F32 = DType("float32", "f32", 32, 23, 127)
F64 = DType("float64", "f64", 64, 52, 1023)
E4M3 = DType("float8_e4m3fn", "f8E4M3FN", 8, 3, 7)
E5M2 = DType("float8_e5m2", "f8E5M2", 8, 2, 15)
E4M3_FNUZ = DType("float8_e4m3fnuz", "f8E4M3FNUZ", 8, 3, 8)
E5M2_FNUZ = DType("float8_e5m2fnuz", "f8E5M2FNUZ", 8, 2, 16)
# These two are only read, from arrays of bytes.
I4 = DType("int4", "i4", 4)
E2M1 = DType("float4_e2m1fn", "f4E2M1FN", 4, 1, 1)

ALL = (BOOL, I8, I16, I32, I64, F16, BF16, F32, F64, E4M3, E5M2, E4M3_FNUZ, E5M2_FNUZ)
BY_NAME = {dtype.name: dtype for dtype in (*ALL, U8)}
BY_MLIR = {dtype.mlir: dtype for dtype in (*ALL, I4, E2M1)} | {"index": I64}
INTEGERS = {dtype.bits: dtype for dtype in ALL if not dtype.is_float}


def sum_type(dtype: DType) -> DType:
    """The type in which values of `dtype` are added up."""
    if dtype.bits == 64:
        return dtype
    return F32 if dtype.is_float else I32


def common_type(a: DType, b: DType, total: DType) -> DType:
    """The narrowest type that holds both operands exactly and is added up in `total`."""
    if a == b == I8 and not total.is_float:
        return I8
    wide = {dtype for dtype in (a, b) if dtype.bits > 8} or {F16}
    return wide.pop() if total == F32 and wide in ({F16}, {BF16}) else total

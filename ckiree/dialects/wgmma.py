"""Hopper's warpgroup matrix instruction: 128 threads multiply 64 rows by up to 256 columns from shared memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from iree.compiler import ir
from iree.compiler.dialects import llvm, nvvm

from ckiree.dialects.dtypes import BF16, E4M3, E5M2, F16, F32, I8, I32, I64, DType, sum_type
from ckiree.dialects.memory import Pointer
from ckiree.dialects.nvvm import fields_of, opaque, struct_of
from ckiree.dialects.values import Int, Value, constant, fma, ir_type

THREADS, ROWS, DEPTH_BYTES = 128, 64, 32
TYPES = {F16: "f16", BF16: "bf16", F32: "tf32", E4M3: "e4m3", E5M2: "e5m2", I8: "s8"}
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}


def swizzle(offset_bytes: Int, row_bytes: int) -> Int:
    """Where a byte lies in a 1024-byte-aligned tile whose rows of `row_bytes` are swizzled."""
    return offset_bytes ^ (offset_bytes >> 3 & row_bytes - 16)


@dataclass(frozen=True, kw_only=True)
class Matrix:
    """An operand in shared memory, made of swizzled rows of `row_bytes`. It may start at any row.

    Each row is a run along the depth, or, if `transposed`, a run along M or N at one depth.
    """

    start: Value  # In units of 16 bytes.
    dtype: DType
    row_bytes: int
    transposed: bool = False
    next_run_bytes: Int = 16  # From a row to the one that continues it.
    ahead_bytes: int = 0  # A constant part of the start.

    @staticmethod
    def at(tile: Pointer, row_bytes: int, *, transposed: bool = False, next_run_bytes: Int = 16) -> "Matrix":
        start = tile.address >> 4 & 0x3FFF
        return Matrix(
            start=start, dtype=tile.dtype, row_bytes=row_bytes, transposed=transposed, next_run_bytes=next_run_bytes
        )

    def moved(self, offset_bytes: Int) -> "Matrix":
        if isinstance(offset_bytes, int):
            return replace(self, ahead_bytes=self.ahead_bytes + offset_bytes)
        return replace(self, start=self.start + offset_bytes // 16)

    def opaque(self) -> "Matrix":
        """LLVM would keep every descriptor that it sees twice in a register."""
        return replace(self, start=opaque(self.start))

    def descriptor(self) -> Value:
        high = _SWIZZLE_MODES[self.row_bytes] << 62 | 8 * self.row_bytes >> 4 << 32
        start = self.start + self.ahead_bytes // 16
        return (start + self.next_run_bytes // 16 * (1 << 16)).resize(I64, signed=False) | high


def zeros(dtype: DType, columns: int) -> Value:
    """A thread's share of 64 x `columns` sums."""
    return Value(llvm.mlir_zero(struct_of([ir_type(dtype)] * (columns // 2))), dtype, columns // 2)


def unset(dtype: DType, columns: int) -> Value:
    """Registers for a first `multiply` that does not add."""
    return Value(llvm.mlir_undef(struct_of([ir_type(dtype)] * (columns // 2))), dtype, columns // 2)


def clocks(columns: int) -> float:
    """The time of one instruction: that of its arithmetic, or of reading its operands from shared memory."""
    return max(columns / 2, 16 + columns / 4)


@contextmanager
def batch() -> Iterator[None]:
    """The `multiply` calls inside run asynchronously, as one group."""
    nvvm.wgmma_fence_aligned()
    yield
    nvvm.wgmma_commit_group_sync_aligned()


def multiply(sums: Value, a: Matrix, b: Matrix, *, add: bool = True) -> Value:
    """a @ b, plus `sums` if `add`."""
    shape = ir.Attribute.parse(f"#nvvm.shape<m = {ROWS}, n = {2 * sums.lanes}, k = {DEPTH_BYTES // a.dtype.bytes}>")
    row, column, types = nvvm.MMALayout.row, nvvm.MMALayout.col, nvvm.WGMMATypes
    result = nvvm.wgmma_mma_async(
        sums.ir.type,
        sums.ir,
        a.descriptor().ir,
        b.descriptor().ir,
        shape,
        types[TYPES[a.dtype]],
        types[TYPES[b.dtype]],
        types.s32 if sum_type(a.dtype) == I32 else types.f32,
        nvvm.WGMMAScaleOut.one if add else nvvm.WGMMAScaleOut.zero,
        nvvm.WGMMAScaleIn.one,
        nvvm.WGMMAScaleIn.one,
        column if a.transposed else row,
        row if b.transposed else column,
    )
    return replace(sums, ir=result)


def wait(pending_batches: int) -> None:
    nvvm.wgmma_wait_group_sync_aligned(pending_batches)


def registers(sums: Value) -> list[Value]:
    """A thread's sums, after `wait`. Register i is at `row(thread, i)`, `column(thread, i)`."""
    kind = "f" if sums.dtype.is_float else "r"
    constraints = ",".join([f"={kind}"] * sums.lanes + [str(index) for index in range(sums.lanes)])
    # LLVM does not know that the wait defines the sums; an empty volatile statement keeps their uses behind it.
    pinned = llvm.inline_asm(sums.ir.type, fields_of(sums.ir), "", constraints, has_side_effects=True)
    return [Value(register, sums.dtype) for register in fields_of(pinned)]


def added(totals: Value, sums: Value, scale: float) -> Value:
    """After `wait`. Unlike the instruction's own additions, these are rounded to nearest."""
    result = totals.ir
    for index, (total, each) in enumerate(zip(fields_of(totals.ir), registers(sums))):
        result = llvm.insertvalue(result, fma(each, constant(scale, F32), Value(total, F32)).ir, [index])
    return replace(totals, ir=result)


def row(thread: Int, register: Int) -> Int:
    return thread % THREADS // 32 * 16 + thread % 32 // 4 + register // 2 % 2 * 8


def column(thread: Int, register: Int) -> Int:
    return thread % 4 * 2 + (register // 4 * 8 + register % 2)

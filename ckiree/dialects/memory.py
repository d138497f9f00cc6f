"""Typed pointers into global and shared memory."""

from __future__ import annotations

from dataclasses import dataclass, replace

from iree.compiler import ir
from iree.compiler.dialects import arith, llvm, memref

from ckiree.dialects.control import branch, when
from ckiree.dialects.dtypes import I8, I32, I64, DType
from ckiree.dialects.values import Bool, Int, Value, constant, ir_type, value_of

GENERIC, GLOBAL, SHARED = 0, 1, 3  # LLVM's address spaces, the same on CUDA and ROCm.
VECTOR_BYTES = 16  # The widest access of a GPU thread, and the alignment of every buffer.
DYNAMIC_INDEX = -(2**31)


@dataclass(frozen=True, eq=False)
class Pointer:
    """`pointer + n` moves by n elements. Nothing writes to `constant` memory while the kernel runs."""

    ir: ir.Value
    dtype: DType
    space: int
    constant: bool = False

    @staticmethod
    def at(address: Value, space: int, *, constant: bool = False) -> Pointer:
        return Pointer(llvm.inttoptr(ir.Type.parse(f"!llvm.ptr<{space}>"), address.ir), I8, space, constant)

    def __add__(self, offset: Int) -> Pointer:
        if isinstance(offset, int) and offset == 0:
            return self
        element = ir_type(self.dtype)
        return replace(
            self, ir=llvm.getelementptr(self.ir.type, self.ir, [value_of(offset).ir], [DYNAMIC_INDEX], element, 0)
        )

    def cast(self, dtype: DType) -> Pointer:
        return replace(self, dtype=dtype)

    @property
    def address(self) -> Value:
        dtype = I32 if self.space == SHARED else I64
        return Value(llvm.ptrtoint(ir_type(dtype), self.ir), dtype)

    def load(self, lanes: int = 1, *, aligned: int | None = None) -> Value:
        """`aligned` is the address's alignment in elements; by default that of the whole vector."""
        loaded = llvm.load(
            ir_type(self.dtype, lanes), self.ir, alignment=self._alignment(aligned or lanes), invariant=self.constant
        )
        return Value(loaded, self.dtype, lanes)

    def load_if(self, condition: Bool, lanes: int = 1) -> Value:
        """Zeros, and no access, unless the condition holds."""
        zeros = constant(0, self.dtype, lanes)
        return branch(condition, lambda: self.load(lanes), lambda: zeros, zeros)

    def store(self, value: Value, *, where: Bool = True, aligned: int | None = None) -> None:
        assert value.dtype == self.dtype, f"storing {value.dtype} as {self.dtype}"
        with when(where):
            llvm.store(value.ir, self.ir, alignment=self._alignment(aligned or value.lanes))

    def _alignment(self, elements: int) -> int:
        return min(VECTOR_BYTES, (elements & -elements) * self.dtype.bytes)


def address_of(buffer: ir.Value, dtype: DType) -> Value:
    return Value(arith.index_castui(ir_type(dtype), memref.extract_aligned_pointer_as_index(buffer)), dtype)

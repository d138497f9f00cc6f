"""The matrix instructions that one warp runs on registers: NVIDIA's mma.sync, and AMD's MFMA and WMMA."""

from collections.abc import Sequence
from functools import partial

from iree.compiler import ir
from iree.compiler.dialects import amdgpu, arith, nvvm

from ckiree.dialects.dtypes import BF16, F16, F32, I8, DType
from ckiree.dialects.nvvm import fields_of, struct_of
from ckiree.dialects.values import Value, pack

_PTX_TYPES = {F16: "f16", BF16: "bf16", F32: "tf32", I8: "s8"}
MMA_SYNC_TYPES = tuple(_PTX_TYPES)


def mma_sync(dtype: DType, a: Sequence[Value], b: Sequence[Value], sums: Value) -> Value:
    """16 x 8 sums, 32 bytes deep. `a` is four 32-bit registers and `b` two."""
    a_registers, b_registers = ([(r.bitcast(F16) if dtype == F16 else r).ir for r in each] for each in (a, b))
    so_far, ptx_type = [element.ir for element in sums.elements()], nvvm.MMATypes[_PTX_TYPES[dtype]]
    result = nvvm.mma_sync(
        struct_of([element.type for element in so_far]),
        ir.Attribute.parse(f"#nvvm.shape<m = 16, n = 8, k = {32 // dtype.bytes}>"),
        nvvm.MMALayout.row,
        nvvm.MMALayout.col,
        a_registers,
        b_registers,
        so_far,
        int_overflow_behavior=nvvm.MMAIntOverflow.wrapped if dtype == I8 else None,
        multiplicand_a_ptx_type=ptx_type,
        multiplicand_b_ptx_type=ptx_type,
    )
    return pack([Value(field, sums.dtype) for field in fields_of(result)])


def amd_matrix(unit: str, side: int, depth: int, a: Value, b: Value, sums: Value, *, tf32: bool = False) -> Value:
    """`side` x `side` sums on the "mfma" or "wmma" unit."""

    def typed(value: Value) -> ir.Value:
        if value.dtype.storage == value.dtype.mlir:
            return value.ir
        return arith.bitcast(ir.Type.parse(f"vector<{value.lanes}x{value.dtype.mlir}>"), value.ir)

    instruction = partial(amdgpu.mfma, reduce_precision=tf32) if unit == "mfma" else amdgpu.wmma
    return Value(instruction(side, side, depth, typed(a), typed(b), sums.ir), sums.dtype, sums.lanes)

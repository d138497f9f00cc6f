"""Rules for the matrix instructions whose operands are in a warp's registers: mma.sync, MFMA and WMMA."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from ckiree.tools.emulators.errors import EmulationError
from ckiree.tools.emulators.mlir.lanes import Mask, Value, by_thread
from ckiree.tools.emulators.mlir.operation import Op, Rules, Type
from ckiree.tools.emulators.mlir.threads import Strand

# f32 operands are TF32 in every NVIDIA instruction.
PTX_TYPES = {
    "f16": np.float16, "bf16": ml_dtypes.bfloat16, "tf32": np.float32, "f64": np.float64,
    "e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2, "s8": np.int8, "u8": np.uint8,
}  # fmt: skip
_TF32_BITS = 0xFFFFE000


def widen(data: np.ndarray, element: Any, *, tf32: bool = False) -> np.ndarray:
    """Contiguous operand bits as numbers. f32 holds one instruction's sum of 8-bit products exactly."""
    if tf32 and element is np.float32:
        data = data.view(np.uint32) & _TF32_BITS
    return data.view(element).astype(np.float64 if element is np.float64 else np.float32, copy=False)


def accumulate(sums: Value, products: np.ndarray) -> np.ndarray:
    if sums.dtype.kind == "u":
        return sums + products.astype(np.int32).view(np.uint32)
    return sums + products


def _fragments(strand: Strand, registers: Sequence[Value], length: int, element: Any) -> np.ndarray:
    """[registers, threads, elements of a register]"""
    return widen(np.array([by_thread(each, length, strand.threads) for each in registers]), element, tf32=True)


def _mma_sync(strand: Strand, mask: Mask, a: Value, b: Value, sums: Value, length: int, types: Value) -> Value:
    """Lane 4g + t has the t-th run of k in row g of A and column g of B, and columns 2t and 2t + 1 of row g of C.

    Registers of A and C step through the halves of 8 rows; further ones of A and B continue along k.
    """
    strand.require_whole_warps(mask)
    warps, halves = len(strand.warps), len(sums) // 2
    left = _fragments(strand, a, length, types[0]).reshape(len(b), halves, warps, 8, -1).transpose(2, 1, 3, 0, 4)
    right = _fragments(strand, b, length, types[1]).reshape(len(b), warps, 8, -1).transpose(1, 0, 3, 2)
    products = left.reshape(warps, 8 * halves, -1) @ right.reshape(warps, -1, 8)
    registers = products.reshape(warps, halves, 32, 2).transpose(1, 3, 0, 2).reshape(len(sums), -1)
    return tuple(map(accumulate, sums, registers))


def _mma_sync_rule(op: Op) -> str:
    a, b, sums = op.segments()
    inferred = {np.float16: "f16", np.float64: "f64"}.get(op.type(0).element, "tf32")
    names = [op.keyword(f"multiplicand{side}PtxType", inferred) for side in "AB"]
    op.require(set(names) <= PTX_TYPES.keys() and not op.result.fields[0].length, "this element type")
    op.require((op.keyword("layoutA"), op.keyword("layoutB")) == ("row", "col"), "a layout other than row by column")
    op.require(op.numbers("shape")[0] == 4 * len(sums), "this shape")
    return op.act(_mma_sync, a, b, sums, op.type(0).length, [PTX_TYPES[name] for name in names])


def _wave_products(strand: Strand, mask: Mask, operands: Value, types: Value, size: int, depth: int) -> np.ndarray:
    """[waves, size, size]. Lane l has row l % size of A, that column of B, and the (l // size)-th run of k."""
    strand.require_whole_warps(mask)
    sides = []
    for value, type_ in zip(operands, types):
        # Of the instructions on f32, only xf32 takes two elements from a lane.
        numbers = widen(by_thread(value, type_.length, strand.threads), type_.element, tf32=type_.length == 2)
        runs = numbers.reshape(len(strand.warps), strand.lanes // size, size, -1)
        if runs.shape[-1] == depth:  # RDNA3 wants all of k in each half of the wave.
            differs = (runs[:, 0].view(np.uint32) != runs[:, 1].view(np.uint32)).any(axis=(1, 2))
            if (differs.repeat(strand.lanes) & mask).any():
                raise EmulationError("the two halves of a wave must hold the same operands")
            runs = runs[:, :1]
        if runs.shape[1] * runs.shape[3] != depth:
            raise EmulationError(f"the operands do not fit waves of {strand.lanes} lanes")
        sides.append(runs.transpose(0, 2, 1, 3).reshape(-1, size, depth))
    return sides[0] @ sides[1].transpose(0, 2, 1)


def _wave_multiply(strand: Strand, mask: Mask, a: Value, b: Value, sums: Value, types: Value, shape: Value) -> Value:
    """Lane l has column l % size. Runs of `run` rows go to each group of `size` lanes in turn."""
    size, depth, run = shape
    products = _wave_products(strand, mask, (a, b), types, size, depth)
    registers = products.reshape(len(products), -1, strand.lanes // size, run, size).transpose(1, 3, 0, 2, 4)
    return accumulate(sums, registers.reshape(-1, strand.threads))


def _wave_rule(op: Op, run: int) -> str:
    op.require(op.get("m") == op.get("n") and op.result.element_bytes >= 4, "this shape or result type")
    types = []
    for operand, side in enumerate("AB"):
        type_ = op.type(operand)
        if np.dtype(type_.element).kind == "u":
            type_ = Type(np.uint8 if op.has(f"unsigned{side}") else np.int8, type_.length)
        types.append(type_)
    return op.act(_wave_multiply, *op.arguments, types, (op.get("m"), op.get("k"), run))


def _mfma(op: Op) -> str:
    modifiers = ("negateA", "negateB", "negateC")
    plain = op.get("blocks", 1) == 1 and not op.get("cbsz") and op.keyword("blgp", "none") == "none"
    op.require(plain and not any(map(op.has, modifiers)), "a modifier, or more than one block,")
    return _wave_rule(op, 1 if op.result.element is np.float64 else 4)


def _wmma(op: Op) -> str:
    is_rdna3 = op.type(0).length == op.get("k")
    return _wave_rule(op, 1 if is_rdna3 else 8)


RULES: Rules = {"nvvm.mma.sync": _mma_sync_rule, "amdgpu.mfma": _mfma, "amdgpu.wmma": _wmma}

"""Rules for Hopper's warpgroup matrix instruction, with both operands in shared memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from ckiree.tools.emulators.errors import EmulationError
from ckiree.tools.emulators.mlir.lanes import Mask, Value, pack
from ckiree.tools.emulators.mlir.matrices import PTX_TYPES, accumulate, widen
from ckiree.tools.emulators.mlir.memory import in_block
from ckiree.tools.emulators.mlir.operation import Op, Rules, ignored
from ckiree.tools.emulators.mlir.threads import Strand
from ckiree.tools.emulators.mlir.tma import UNIT_BYTES, swizzled

_WARPS, _WARP_ROWS = 4, 16
_SWIZZLE_BYTES = (UNIT_BYTES, 128, 64, 32)


@dataclass(frozen=True)
class _Operand:
    element: Any
    rows: int  # Along M or N.
    transposed: bool  # Whether M or N, and not k, is contiguous.

    def read(self, strand: Strand, descriptor: int) -> np.ndarray:
        """[rows, k]"""
        units = strand.memory.read(_units(descriptor, self.rows, self.transposed, strand.block.rank), UNIT_BYTES, 1)
        numbers = widen(units, self.element, tf32=True)
        return numbers.reshape(-1, self.rows).T if self.transposed else numbers.reshape(self.rows, -1)


@lru_cache(maxsize=4096)
def _units(descriptor: int, rows: int, transposed: bool, rank: int) -> np.ndarray:
    """The addresses of an operand's 16-byte units, with the contiguous axis last."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) * UNIT_BYTES for shift in (0, 16, 32))
    width = _SWIZZLE_BYTES[descriptor >> 62]
    if descriptor >> 49 & 7:
        raise EmulationError("a descriptor's base offset is not modelled")
    if transposed:
        k, along = np.ogrid[:16, : 2 * rows : UNIT_BYTES]
        next_run, next_eight = (stride, leading) if width == UNIT_BYTES else (leading, stride)
        offsets = k // 8 * next_eight + k % 8 * width + along // width * next_run + along % width
    else:
        row, half = np.ogrid[:rows, :2]
        offsets = row // 8 * stride + row % 8 * width + half * (leading if width == UNIT_BYTES else UNIT_BYTES)
    return in_block(swizzled(start + offsets.ravel(), width), rank)


class Sums:
    """The struct that an instruction returns. Its `matrix`, 16 rows for each warp, is set when it retires.

    Register 4j + 2h + c of lane 4g + t is row 8h + g, column 8j + 2t + c.
    """

    matrix: np.ndarray | None = None

    @cached_property
    def registers(self) -> np.ndarray:
        if self.matrix is None:
            raise EmulationError("the sums of a wgmma are read before the wait that retires it")
        columns = self.matrix.shape[1]
        return self.matrix.reshape(-1, 2, 8, columns // 8, 4, 2).transpose(3, 1, 5, 0, 2, 4).reshape(columns // 2, -1)

    def __len__(self) -> int:
        return len(self.registers)

    def __iter__(self) -> Iterator[Value]:
        return iter(self.registers)

    def __getitem__(self, index: int) -> Value:
        return self.registers[index]


def _as_matrix(sums: Value, threads: int) -> Value:
    if isinstance(sums, Sums):
        return sums.matrix
    if len(set(map(id, sums))) == 1 and not sums[0].ndim:
        return sums[0]
    registers = np.broadcast_to(pack(sums), (len(sums), threads))
    return registers.reshape(len(sums) // 4, 2, 2, -1, 8, 4).transpose(3, 1, 4, 0, 5, 2).reshape(-1, 2 * len(sums))


def _multiply(strand: Strand, mask: Mask, sums: Value, a: Value, b: Value, sides: Value, scales: Value) -> Sums:
    descriptors, result = strand.agreed(mask, a, b), Sums()
    sign, keeps_sums = scales

    def finish(due: Mask) -> None:
        left, right = (side.read(strand, descriptor) for side, descriptor in zip(sides, descriptors))
        own = left.reshape(_WARPS, _WARP_ROWS, -1)[[warp % _WARPS for warp in strand.warps]]
        products = (sign * own).reshape(-1, left.shape[1]) @ right.T
        before = _as_matrix(sums, strand.threads)
        result.matrix = accumulate(before if keeps_sums else before.dtype.type(0), products)

    strand.multiplies.start(mask, finish)
    return result


def _multiply_rule(op: Op) -> str:
    rows, columns, _ = op.numbers("shape")
    op.require(op.keyword("typeD") != "f16", "a sum in f16")
    a = _Operand(PTX_TYPES[op.keyword("typeA")], rows, op.keyword("layoutA") == "col")
    b = _Operand(PTX_TYPES[op.keyword("typeB")], columns, op.keyword("layoutB") == "row")
    if any(side.transposed and np.dtype(side.element).itemsize != 2 for side in (a, b)):
        raise EmulationError("only f16 and bf16 operands can be transposed")
    sign = 1 if op.keyword("scaleA") == op.keyword("scaleB") else -1
    return op.act(_multiply, *op.arguments, (a, b), (sign, op.keyword("scaleD") == "one"))


def _commit(strand: Strand, mask: Mask) -> None:
    strand.agreed(mask)
    strand.multiplies.commit(mask)


def _wait(strand: Strand, mask: Mask, pending_groups: int) -> None:
    strand.agreed(mask)
    strand.multiplies.wait(mask, pending_groups)


RULES: Rules = {
    "nvvm.wgmma.mma_async": _multiply_rule,
    "nvvm.wgmma.fence.aligned": ignored,
    "nvvm.wgmma.commit.group.sync.aligned": lambda op: op.act(_commit),
    "nvvm.wgmma.wait.group.sync.aligned": lambda op: op.act(_wait, op.get("group")),
}

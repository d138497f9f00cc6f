"""The epilogue of a warpgroup's 64 rows of sums, which Hopper's GEMM and convolutions share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ckiree.dialects import nvvm, wgmma
from ckiree.dialects.control import when
from ckiree.dialects.dtypes import I32
from ckiree.dialects.memory import VECTOR_BYTES, Pointer
from ckiree.dialects.values import Bool, Int, Value, pack, select, within
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.scope import Scope
from ckiree.lowering.spec.specs import Output

_WARP_ROWS, _CHUNK_COLUMNS, _ROW_BYTES = 16, 64, 128
_VECTOR = VECTOR_BYTES // 2
STAGING_BYTES = wgmma.ROWS * _ROW_BYTES  # For each consumer.


class Row(NamedTuple):
    scope: Scope  # Safe to read even if the row does not exist.
    exists: Bool
    first: Int  # The index of the first column of sums.


@dataclass(frozen=True, kw_only=True)
class Rows:
    """Where 64 rows go. Columns are values of the name `along`, from 0 to `end`; stores may be `lanes` wide."""

    locate: Callable[[Value], Row]
    along: str
    end: Int
    lanes: int


def is_staged(outputs: Sequence[Output], lanes: int) -> bool:
    """A thread holds pairs of columns. Only 16-bit pairs are too narrow to store as they are, and can be regrouped."""
    return len(outputs) == 1 and outputs[0].place.dtype.bits == 16 and lanes == _VECTOR


def store_sums(
    block: Block, outputs: Sequence[Output], sums: Sequence[list[Value]], rows: Rows, staging: Pointer
) -> None:
    """`sums` has the thread's registers for each of the epilogue's slots. `staging` is that of all consumers."""
    if is_staged(outputs, rows.lanes):
        _store_vectors(block, outputs[0], sums, rows, staging + block.warp * (_WARP_ROWS * _ROW_BYTES))
    else:
        _store_pairs(block, outputs, sums, rows)


def _store_pairs(block: Block, outputs: Sequence[Output], sums: Sequence[list[Value]], rows: Rows) -> None:
    """Stores from the registers. If it can, a thread first trades pairs with its neighbour, to store four columns."""
    count = len(sums[0])
    lanes = 4 if rows.lanes >= 4 and count % 8 == 0 else min(rows.lanes, 2)
    is_odd = (block.lane & 1).eq(1)

    def run(registers: list[Value], first: int) -> Value:
        if lanes < 4:
            return pack(registers[first : first + lanes])
        left, right = pack(registers[first : first + 2]), pack(registers[first + 4 : first + 6])
        traded = block.from_opposite_lane(select(is_odd, left, right), 1)
        return pack([select(is_odd, traded, left), select(is_odd, right, traded)])

    for half in (0, 2):
        row = rows.locate(wgmma.row(block.thread, half))
        for register in (
            first + lane for first in range(half, count, 8 if lanes == 4 else 4) for lane in range(0, 2, lanes)
        ):
            column = row.first + wgmma.column(block.thread, register) + (select(is_odd, 6, 0) if lanes == 4 else 0)
            values = [run(each, register) for each in sums]
            with when(row.exists & within(column, rows.end)):
                scope = row.scope.bind(**{rows.along: column})
                for output in outputs:
                    scope.pointer(output.place).store(
                        scope.evaluate(output.value, along=rows.along, lanes=lanes, sums=values)
                    )


def _store_vectors(block: Block, output: Output, sums: Sequence[list[Value]], rows: Rows, staging: Pointer) -> None:
    """Each warp finishes 64 columns at a time, and regroups them in shared memory into whole cache lines."""
    count, lane = len(sums[0]), block.lane
    held = [rows.locate(wgmma.row(block.thread, register)) for register in (0, 2)]
    stored = [rows.locate(block.warp % 4 * _WARP_ROWS + lane // 8 + row) for row in range(0, _WARP_ROWS, 4)]

    def finished(register: int) -> Value:
        row = held[register // 2 % 2]
        column = row.first + wgmma.column(block.thread, register)
        scope = row.scope.bind(**{rows.along: select(within(column, rows.end), column, 0)})
        pairs = [pack(each[register : register + 2]) for each in sums]
        return scope.evaluate(output.value, along=rows.along, lanes=2, sums=pairs).bitcast(I32)

    def place(row: Int, vector: Int) -> Pointer:
        return staging + wgmma.swizzle(row * _ROW_BYTES + vector * VECTOR_BYTES, _ROW_BYTES)

    for chunk in range(0, count, _CHUNK_COLUMNS // 2):
        end = min(chunk + _CHUNK_COLUMNS // 2, count)
        for first in range(chunk, end, 8):
            matrices = [finished(register) for register in range(first, min(first + 8, end), 2)]
            nvvm.store_matrices(place(lane % 16, lane // 16 + (first - chunk) // 4), matrices)
        nvvm.sync_warp()
        vectors = [
            place(lane // 8 + row, lane % 8).cast(output.place.dtype).load(_VECTOR) for row in range(0, _WARP_ROWS, 4)
        ]
        has_sums = end - chunk == _CHUNK_COLUMNS // 2 or lane % 8 < (end - chunk) // 4
        for row, vector in zip(stored, vectors):
            column = row.first + lane % 8 * _VECTOR + 2 * chunk
            where = row.exists & has_sums & within(column, rows.end)
            row.scope.bind(**{rows.along: column}).pointer(output.place).store(vector, where=where)
        nvvm.sync_warp()

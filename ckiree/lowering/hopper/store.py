"""The epilogue of a warpgroup's 64 rows of sums, which Hopper's GEMM and convolution share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from ckiree.dialects import nvvm, wgmma
from ckiree.dialects.control import when
from ckiree.dialects.dtypes import I32
from ckiree.dialects.memory import VECTOR_BYTES, Pointer
from ckiree.dialects.values import Bool, Int, Value, pack, select
from ckiree.lowering.block import Block
from ckiree.lowering.scope import Scope
from ckiree.lowering.specs import Output

CHUNK_ROWS, CHUNK_COLUMNS, _ROW_BYTES = 16, 64, 128
CHUNK_BYTES = CHUNK_ROWS * _ROW_BYTES  # What one warp stages at a time.
_VECTOR = VECTOR_BYTES // 2


@dataclass(frozen=True, kw_only=True)
class Rows:
    """Where 64 rows go. Their columns are the values from `first` to `end` of the name `along`."""

    locate: Callable[[Value], tuple[Scope, Bool]]  # A row's scope, which is safe to read, and whether it exists.
    along: str
    first: Int
    end: Int


def is_staged(outputs: Sequence[Output], lanes: int) -> bool:
    """A thread holds pairs of columns. Only 16-bit pairs are too narrow to store as they are, and can be regrouped."""
    return len(outputs) == 1 and outputs[0].place.dtype.bits == 16 and lanes == _VECTOR


def store_sums(
    block: Block, outputs: Sequence[Output], lanes: int, sums: Sequence[list[Value]], rows: Rows, staging: Pointer
) -> None:
    """`sums` has the thread's registers for each of the epilogue's slots. Stores may be `lanes` wide."""
    if not is_staged(outputs, lanes):
        _store_pairs(block, outputs, min(lanes, 2), sums, rows)
        return
    (output,) = outputs
    first_row = block.warp % 4 * CHUNK_ROWS
    targets = [rows.locate(first_row + block.lane // 8 + row) for row in range(0, CHUNK_ROWS, 4)]
    for chunk, stage_chunk in enumerate(chunks(block, output, sums, rows)):
        stage_chunk(staging)
        nvvm.sync_warp()
        column = chunk * CHUNK_COLUMNS + block.lane % 8 * _VECTOR
        inside = (rows.first + column < rows.end) & (
            (chunk + 1) * CHUNK_COLUMNS <= 2 * len(sums[0]) or column < 2 * len(sums[0])
        )
        staged = (
            wgmma.swizzle(block.lane * VECTOR_BYTES + row * _ROW_BYTES, _ROW_BYTES) for row in range(0, CHUNK_ROWS, 4)
        )
        vectors = [(staging + offset).cast(output.place.dtype).load(_VECTOR) for offset in staged]
        for (scope, exists), vector in zip(targets, vectors):
            scope.bind(**{rows.along: rows.first + column}).pointer(output.place).store(vector, where=exists & inside)
        nvvm.sync_warp()


def chunks(block: Block, output: Output, sums: Sequence[list[Value]], rows: Rows) -> list[Callable[[Pointer], None]]:
    """For each 64 columns, a function that finishes the warp's 16 rows and puts them in swizzled shared memory."""
    scopes = [rows.locate(wgmma.row(block.thread, register))[0] for register in (0, 2)]

    def finished(register: int) -> Value:
        column = rows.first + wgmma.column(block.thread, register)
        scope = scopes[register // 2 % 2].bind(**{rows.along: select(column < rows.end, column, 0)})
        pairs = [pack(each[register : register + 2]) for each in sums]
        return scope.evaluate(output.value, along=rows.along, lanes=2, sums=pairs).bitcast(I32)

    def stage(registers: range, to: Pointer) -> None:
        for first in registers[::8]:
            offset = block.lane % 16 * _ROW_BYTES + (block.lane // 16 + (first - registers.start) // 4) * VECTOR_BYTES
            matrices = [finished(register) for register in range(first, min(first + 8, registers.stop), 2)]
            nvvm.store_matrices(to + wgmma.swizzle(offset, _ROW_BYTES), matrices)

    count, per_chunk = len(sums[0]), CHUNK_COLUMNS // 2
    return [partial(stage, range(first, min(first + per_chunk, count))) for first in range(0, count, per_chunk)]


def _store_pairs(block: Block, outputs: Sequence[Output], lanes: int, sums: Sequence[list[Value]], rows: Rows) -> None:
    for half in (0, 2):
        row_scope, exists = rows.locate(wgmma.row(block.thread, half))
        for register in (first + lane for first in range(half, len(sums[0]), 4) for lane in range(0, 2, lanes)):
            column = rows.first + wgmma.column(block.thread, register)
            with when(exists & (column < rows.end)):
                scope = row_scope.bind(**{rows.along: column})
                values = [pack(each[register : register + lanes]) for each in sums]
                for output in outputs:
                    scope.pointer(output.place).store(
                        scope.evaluate(output.value, along=rows.along, lanes=lanes, sums=values)
                    )

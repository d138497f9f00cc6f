"""An epilogue whose sums are rounded to 16 bits first. Each warp regroups them, and does all else on whole vectors.

In the matrix instructions' own layout, a thread would read other images four bytes at a time.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ckiree.dialects import nvvm, wgmma
from ckiree.dialects.combiners import identity
from ckiree.dialects.control import branch, fold, when
from ckiree.dialects.dtypes import I32, DType
from ckiree.dialects.memory import VECTOR_BYTES, Pointer
from ckiree.dialects.values import Int, Value, ceil_div, constant, pack, select, within
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.combining import combined
from ckiree.lowering.kernel.epilogue.fragments import Destination, Fragment, Lines, Row, Team
from ckiree.lowering.kernel.epilogue.mending import mended_fragment
from ckiree.lowering.kernel.epilogue.stores import store_sums
from ckiree.lowering.kernel.epilogue.totals import across_lanes, write_totals
from ckiree.lowering.spec.epilogues import Epilogue
from ckiree.lowering.spec.expressions import Poly, Sum
from ckiree.lowering.spec.strides import vector_width

WARP_ROWS, CHUNK_COLUMNS, ROW_BYTES = 16, 64, 128
VECTOR = VECTOR_BYTES // 2
_CHUNK_VECTORS = CHUNK_COLUMNS // VECTOR

Parts = list[tuple[Int, Value]]  # Of a total, each with its column in the tile.


def suits(epilogue: Epilogue, along: str, multiple: int | Poly) -> bool:
    """Whether it takes only rounded sums, stores whole vectors, and has anything to gain."""
    has_vectors = all(vector_width(each.place.offset, along, multiple, VECTOR) == VECTOR for each in epilogue.stores)
    over_rows = all(each.over_rows for each in epilogue.totals)
    return bool((epilogue.totals or epilogue.loads) and has_vectors and over_rows and epilogue.rounded)


def registers_for(epilogue: Epilogue, columns: int) -> int:
    """About those that a thread needs for so many columns, with their sums, beyond a plain epilogue's."""
    if not (epilogue.rounded and (epilogue.totals or epilogue.loads)):
        return columns // 2
    rows, images = min(4, ceil_div(columns, 2 * VECTOR)), epilogue.images
    loaded = sum(load.dtype.bytes * (rows if load in images else 1) for load in epilogue.loads)
    totals = sum(each.value.dtype.bytes for each in epilogue.totals) + 4 * (len(epilogue.totals) > 2)  # Their terms.
    return max(columns // 2, columns // 4 + (loaded + totals) * VECTOR // 4)


def staged_at(staging: Pointer, row: Int, vector: Int) -> Pointer:
    return staging + wgmma.swizzle(row * ROW_BYTES + vector * VECTOR_BYTES, ROW_BYTES)


def stage(block: Block, staging: Pointer, pairs: Iterable[Sequence[Value]]) -> None:
    """For each of a chunk's vectors, a thread has a pair of results in each of its two rows."""
    lane, pending = block.lane, enumerate(pairs)
    for vector, first in pending:
        matrices = [*first, *next(pending, (0, ()))[1]]
        if block.target.has_wgmma:  # Only Hopper has an instruction for several.
            nvvm.store_matrices(staged_at(staging, lane % 16, lane // 16 + vector), matrices)
            continue
        for number, pair in enumerate(matrices):
            (staged_at(staging, lane // 4 + number % 2 * 8, vector + number // 2).cast(I32) + lane % 4).store(pair)
    nvvm.sync_warp()


def finish_regrouped(block: Block, whole: Epilogue, sums: Fragment, destination: Destination, team: Team) -> None:
    epilogue = whole.rounded
    assert epilogue
    if whole.terms:
        sums = mended_fragment(block, whole.terms, sums, destination)
    # What LLVM can see through, it keeps in registers: the sums unpacked, and each column's loads for all tiles.
    dtype, block = epilogue.find(Sum)[0].dtype, replace(block, lane=nvvm.opaque(block.lane))
    pairs = [
        [nvvm.opaque(block.scope.convert(pack(row[first : first + 2]), dtype).bitcast(I32)) for row in sums.sums]
        for first in range(0, len(sums.sums[0]), 2)
    ]
    chunks = [pairs[first : first + _CHUNK_VECTORS] for first in range(0, len(pairs), _CHUNK_VECTORS)]
    first_row, first_column = sums.rows.warp * WARP_ROWS, 0
    parts: list[Parts] = [[] for _ in epilogue.totals]
    for _, alike in itertools.groupby(chunks, len):
        walk = _Chunks(block, epilogue, destination, team.memory + first_row * ROW_BYTES, first_row, list(alike))
        for found, more in zip(parts, walk.finish(first_column)):
            found += more
        first_column += CHUNK_COLUMNS * len(walk.chunks)
    if epilogue.totals:
        write_totals(block, epilogue.totals, parts, sums, destination, team)


class _Chunks:
    """A warp's chunks of one width, which share their code. A narrow chunk gives each row fewer lanes."""

    def __init__(
        self, block: Block, epilogue: Epilogue, destination: Destination, staging: Pointer, first_row: Int, chunks: list
    ) -> None:
        self._block, self._epilogue, self._destination = block, epilogue, destination
        self._staging, self.chunks, vectors = staging, chunks, len(chunks[0])
        lanes = max(2, 1 << (vectors - 1).bit_length())
        masks, offsets = [mask for mask in (2, 4, 8, 16) if mask >= lanes], range(0, WARP_ROWS, 32 // lanes)
        self._rows = Lines(first=block.lane // lanes, offsets=offsets, count=WARP_ROWS, masks=masks)
        self._columns = Lines(
            first=block.lane % lanes * VECTOR, offsets=range(VECTOR), count=vectors * VECTOR, masks=()
        )
        self._has_vector = vectors == lanes or block.lane % lanes < vectors
        self._located = [destination.locate(first_row + self._rows.first + offset) for offset in offsets]

    def finish(self, first_column: int) -> list[Parts]:
        """Stores them all, and gives the warp's parts of each total."""
        count, totals = len(self.chunks), self._epilogue.totals
        if count == 1:
            return [[(line + first_column, value) for line, value in each] for each in self._finish(0, first_column)]
        held = max(1, VECTOR >> len(self._rows.masks))
        unset = [[(0, [constant(0, total.value.dtype)] * count)] * held for total in totals]

        @fold(0, count, unset)
        def kept(number: Value, earlier: Any) -> Any:
            """Registers have no addresses, so each chunk's parts push the others on."""
            pairs = zip(self._finish(number, first_column + number * CHUNK_COLUMNS), earlier)
            return [[(line, [*old[1:], value]) for (line, value), (_, old) in zip(*each)] for each in pairs]

        starts = range(first_column, first_column + count * CHUNK_COLUMNS, CHUNK_COLUMNS)
        return [[(line + at, value) for line, values in each for at, value in zip(starts, values)] for each in kept]

    def _finish(self, number: Int, first_column: Int) -> list[Parts]:
        block, epilogue, rows, columns = self._block, self._epilogue, self._rows, self._columns
        places = [self._with_loads(row, first_column) for row in self._located]
        for own, chunk in enumerate(self.chunks):
            with when(len(self.chunks) == 1 or number.eq(own)):
                stage(block, self._staging, chunk)
        staged = (staged_at(self._staging, rows.first + row, columns.first // VECTOR) for row in rows.offsets)
        vectors = [each.cast(epilogue.find(Sum)[0].dtype).load(VECTOR) for each in staged]
        totals = _finish_rows(block, epilogue, self._destination.along, places, vectors)
        nvvm.sync_warp()
        return [across_lanes(block, *each, columns, rows) for each in zip(epilogue.totals, map(Value.elements, totals))]

    def _with_loads(self, row: Row, first_column: Int) -> Row:
        """The thread's vector, with all that it reads. These loads start together, before the sums are regrouped."""
        along, column = self._destination.along, row.first + first_column + self._columns.first
        exists = within(column, self._destination.end) & self._has_vector
        scope = row.scope.bind(**{along: select(exists, column, 0)})
        loaded = {load: scope.evaluate(load, along=along, lanes=VECTOR) for load in self._epilogue.loads}
        return Row(replace(scope, hoisted={**scope.hoisted, **loaded}), row.exists & exists, column)


def _finish_rows(
    block: Block, epilogue: Epilogue, along: str, rows: Sequence[Row], vectors: Sequence[Value]
) -> list[Value]:
    """Stores the vectors, and gives the thread's part of each total."""

    def finish(row: Row, sums: Value, so_far: list[Value]) -> list[Value]:
        values = [row.scope.evaluate(each.value, along=along, lanes=VECTOR, sums=[sums]) for each in epilogue.totals]
        store_sums(row.scope, epilogue.stores, along, [sums])
        return [combined(block.target, each.combiner, *pair) for each, *pair in zip(epilogue.totals, so_far, values)]

    totals = [_neutral(each.combiner, each.value.dtype) for each in epilogue.totals]
    for row, sums in zip(rows, vectors):
        totals = branch(row.exists, partial(finish, row, sums, totals), lambda: totals, totals)
    return totals


def _neutral(combiner: str, dtype: DType) -> Value:
    """A sum starts from -0, which the compiler can drop."""
    return constant(-0.0 if combiner == "arith.addf" else identity(combiner, dtype), dtype, VECTOR)

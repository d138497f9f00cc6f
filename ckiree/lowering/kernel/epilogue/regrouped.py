"""An epilogue whose sums are rounded to 16 bits first. Each warp regroups them, and does all else on whole vectors.

In the matrix instructions' own layout, a thread would read other images four bytes at a time.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from ckiree.dialects import nvvm, wgmma
from ckiree.dialects.combiners import identity
from ckiree.dialects.control import branch, when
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
from ckiree.lowering.spec.expressions import Load, Poly, Sum, step, vector_width

WARP_ROWS, CHUNK_COLUMNS, ROW_BYTES = 16, 64, 128
VECTOR = VECTOR_BYTES // 2
_SECTOR_BYTES, _SECTORS_IN_A_LINE = 32, 4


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
    totals = sum(each.value.dtype.bytes for each in epilogue.totals)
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
    dtype, staging = epilogue.find(Sum)[0].dtype, team.memory + sums.rows.warp * (WARP_ROWS * ROW_BYTES)
    pairs = [
        [block.scope.convert(pack(row[first : first + 2]), dtype).bitcast(I32) for first in range(0, len(row), 2)]
        for row in sums.sums
    ]
    located: dict[int, list[Row]] = {}
    parts: list[list[tuple[Int, Value]]] = [[] for _ in epilogue.totals]
    for first in range(0, sums.columns.count, CHUNK_COLUMNS):
        chunk = [row[first // VECTOR :][: CHUNK_COLUMNS // VECTOR] for row in pairs]
        rows, columns = _lines(block, first, len(chunk[0]))
        if len(rows.offsets) not in located:
            firsts = (sums.rows.warp * WARP_ROWS + rows.first + offset for offset in rows.offsets)
            located[len(rows.offsets)] = list(map(destination.locate, firsts))
        places = list(_with_loads(epilogue, destination, located[len(rows.offsets)], columns))
        stage(block, staging, zip(*chunk))
        inside = (columns.first - first) // VECTOR
        vectors = [staged_at(staging, rows.first + row, inside).cast(dtype).load(VECTOR) for row in rows.offsets]
        totals = _finish_rows(block, epilogue, destination.along, places, vectors)
        for total, values, found in zip(epilogue.totals, totals, parts):
            found += across_lanes(block, total, values.elements(), columns, rows)
        nvvm.sync_warp()
    if epilogue.totals:
        write_totals(block, epilogue.totals, parts, sums, destination, team)


def _lines(block: Block, first: int, vectors: int) -> tuple[Lines, Lines]:
    """A thread's rows and columns in a chunk. A narrow chunk gives each row fewer lanes."""
    lanes = max(2, 1 << (vectors - 1).bit_length())
    masks = [mask for mask in (2, 4, 8, 16) if mask >= lanes]
    rows = Lines(first=block.lane // lanes, offsets=range(0, WARP_ROWS, 32 // lanes), count=WARP_ROWS, masks=masks)
    own = block.lane % lanes
    return rows, Lines(first=first + own * VECTOR, offsets=range(VECTOR), count=first + vectors * VECTOR, masks=())


def _with_loads(epilogue: Epilogue, destination: Destination, rows: Sequence[Row], columns: Lines) -> Iterator[Row]:
    """Each row's vector, with all that it reads. These loads start together, and wait while the sums are regrouped."""
    for row in rows:
        column = row.first + columns.first
        exists = within(column, destination.end) & (columns.count % CHUNK_COLUMNS == 0 or columns.first < columns.count)
        scope = row.scope.bind(**{destination.along: select(exists, column, 0)})
        loaded = {load: scope.evaluate(load, along=destination.along, lanes=VECTOR) for load in epilogue.loads}
        yield Row(replace(scope, hoisted={**scope.hoisted, **loaded}), row.exists & exists, column)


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


def prefetch_strip(block: Block, epilogue: Epilogue, destination: Destination, columns: int) -> None:
    """Asks L2 for what a warpgroup's 64 rows will read of other images. Four lanes take a line."""
    along, lane = destination.along, block.lane
    images = [load for load in epilogue.images if step(load.offset, along, VECTOR) == 1]
    for first in (0, 8) if images and block.target.is_cuda and destination.parts == 1 else ():
        row = destination.locate(block.warp % 4 * WARP_ROWS + lane // _SECTORS_IN_A_LINE + first)
        for load in images:
            _prefetch_row(load, row, destination, lane % _SECTORS_IN_A_LINE, columns)


def _prefetch_row(load: Load, row: Row, destination: Destination, sector: Int, columns: int) -> None:
    each = _SECTOR_BYTES // load.dtype.bytes
    for start in range(0, columns, each * _SECTORS_IN_A_LINE):
        offset = start + sector * each
        is_needed = start + each * _SECTORS_IN_A_LINE <= columns or offset < columns
        with when(row.exists & within(row.first + offset, destination.end) & is_needed):
            nvvm.prefetch(row.scope.bind(**{destination.along: row.first + offset}).pointer(load))

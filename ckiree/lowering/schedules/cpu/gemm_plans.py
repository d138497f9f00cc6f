"""Plans a GEMM on the CPU: sizes it to the registers, the second cache and the cores."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ckiree.dialects.simd import LINE_BYTES
from ckiree.dialects.tile import Tile
from ckiree.dialects.values import ceil_div, round_up
from ckiree.errors import TileError
from ckiree.lowering.rewrites.producers import written_out
from ckiree.lowering.schedules import vectors
from ckiree.lowering.schedules.cpu import gemm_thin
from ckiree.lowering.schedules.cpu.gemm import CpuGemm, CpuGemmKernel
from ckiree.lowering.schedules.cpu.gemm_factors import has_packed_b, reads_in_place
from ckiree.lowering.schedules.cpu.lanes import is_contiguous
from ckiree.lowering.schedules.cpu.moves import even_block, source_of
from ckiree.lowering.schedules.cpu.products import Multiplier
from ckiree.lowering.schedules.cpu.tasks import dispatch_of
from ckiree.lowering.schedules.partial_sums import finish_splits, split_choices
from ckiree.lowering.schedules.plan import Plan
from ckiree.lowering.spec.specs import Gemm
from ckiree.lowering.targets import Target

_TILES_PER_CORE, _MOST_TASKS_PER_CORE = 6, 32  # Groups differ in size, and cores in speed.
_MOST_ROWS = 1536
_LEAST_ROWS = 48  # With fewer in a task, packing b costs more than idle cores do.
_LEAST_SPLIT_DEPTH = 1024
# A row of b's panel. A copy of a is repaid by a wide panel; without one, a deep panel saves passes over the sums.
_IN_PLACE_ROW_BYTES, _PACKED_ROW_BYTES = 512, 1024
_SHORT_SUM = 64
_OTHER_TILES = list(itertools.product((384, 192, 48, 768), (128, 64, 256), (1024, 512, 256)))
_THIN_ROWS, _THIN_TASK = 32, 64
_LEAST_DOT_VECTORS = 8  # Shorter dot products spend their time adding up lanes.


def candidates(gemm: Gemm, target: Target, breadth: int = 0) -> Iterator[Plan]:
    if gemm.epilogue.totals:
        return
    multiplier = Multiplier.of((gemm.a.value, gemm.b.value), gemm.sum_type, target)
    yield (_thin_plan if _is_thin(gemm, multiplier) else _packed_plan)(gemm, multiplier)
    # Sizes follow from rules, so a tuner's other schedules come from pinned tiles.
    for m, n, k in _OTHER_TILES[:breadth]:
        options = replace(gemm.options, tile=Tile(m_per_block=m, n_per_block=n, k_per_block=k))
        with contextlib.suppress(TileError):  # It does not fit in scratch.
            yield _packed_plan(replace(gemm, options=options), multiplier)


def _is_thin(gemm: Gemm, multiplier: Multiplier) -> bool:
    """Whether a side is too short to repay packing or to fill vectors, and the sums are long runs of memory."""
    (_, m, n, k), loads = gemm.typical, (source_of(operand.value, "mnk") for operand in (gemm.a, gemm.b))
    if gemm.options.tile or (gemm.options.split_k or 1) * gemm.least_splits > 1 or gemm.epilogue.terms:
        return False
    is_wide = not any(operand.value.dtype.is_fp8 for operand in (gemm.a, gemm.b))  # That takes long to widen again.
    is_long = multiplier.words(k) >= _LEAST_DOT_VECTORS * multiplier.lanes
    return (
        (m <= _THIN_ROWS and is_wide or n <= multiplier.lanes)
        and is_long
        and all(is_contiguous(each, "k") for each in loads)
    )


def _thin_plan(gemm: Gemm, multiplier: Multiplier) -> Plan:
    (groups, m, n, _), target = gemm.typical, multiplier.target
    tiles = max(1, groups * ceil_div(m, _THIN_TASK) * ceil_div(n, _THIN_TASK))
    schedule = gemm_thin.CpuThinGemm(
        rows=_THIN_TASK,
        columns=_THIN_TASK,
        register_rows=4,
        register_columns=max(1, min(n, multiplier.lanes, target.vector_registers // 8 // gemm.parts)),
        tasks=min(tiles, _MOST_TASKS_PER_CORE * target.cores),
    )
    dispatch = dispatch_of("gemm", partial(gemm_thin.emit, gemm, multiplier, schedule), schedule.tasks)
    return Plan(schedules=(schedule,), dispatches=(dispatch,))


def _packed_plan(gemm: Gemm, multiplier: Multiplier) -> Plan:
    tile, target = gemm.options.tile or Tile(), multiplier.target
    kernel = CpuGemmKernel(gemm, multiplier, _shared_out(gemm, _cached(gemm, multiplier, tile), multiplier, tile))
    if kernel.has_packed_b and not kernel.in_place and gemm.typical[2] > kernel.schedule.columns:
        for detour in written_out(gemm):  # Each tile of columns would compute a again.
            if detour.main.b == gemm.b and reads_in_place(detour.main, multiplier, multiplier.per_word):
                copy = replace(next(vectors.candidates(detour.before[0], target)), scratch=detour.scratch)
                return copy.then(_packed_plan(detour.main, multiplier))
    schedule, needed = kernel.schedule, kernel.scratch_bytes + LINE_BYTES
    shape = f"a {schedule.rows}x{schedule.columns}x{schedule.depth} tile of {gemm.sum_type}"
    if needed > target.shared_bytes:
        raise TileError(f"{shape} needs {needed} bytes of scratch; cpu has {target.shared_bytes}")
    if schedule.columns % gemm.parts:
        raise TileError(f"{shape} must have a width that the {gemm.parts} parts of a result share evenly")
    dispatch = dispatch_of("gemm", kernel.emit, schedule.tasks, kernel.scratch_bytes)
    kept = {name: getattr(tile, name) for name in ("m_per_block", "n_per_block", "k_per_block", "k0_per_block")}
    notes = (
        dict.fromkeys(tile.given(), "a CPU task has one thread and no matrix unit")
        | kept
        | {"split_k": schedule.splits}
    )
    return finish_splits(Plan(schedules=(schedule,), dispatches=(dispatch,), tile=notes), gemm, schedule.splits, target)


def _cached(gemm: Gemm, multiplier: Multiplier, tile: Tile) -> CpuGemm:
    """The panel of b takes half of the cache. The sums are read once in each step, so they may spill over."""
    n, parts, cache_bytes = max(gemm.typical[2], 1), gemm.parts, multiplier.target.cache_bytes
    register_rows, width = multiplier.register_tile(max(gemm.typical[1], 1), n, parts)
    unit, word_bytes = multiplier.lanes * multiplier.per_word, multiplier.word.bytes
    row_bytes = _IN_PLACE_ROW_BYTES if reads_in_place(gemm, multiplier, unit) else _PACKED_ROW_BYTES
    if gemm.k.static and gemm.k.static <= _SHORT_SUM:  # Stores set the pace, and whole rows of them are fastest.
        row_bytes = max(row_bytes, cache_bytes // 4 // _SHORT_SUM)
    if gemm.k.static and has_packed_b(gemm, multiplier) and n * gemm.k.static * word_bytes <= cache_bytes // 2:
        row_bytes = round_up(n, width * multiplier.lanes) * word_bytes
    columns = tile.n_per_block or even_block(n * parts, row_bytes // word_bytes, width * multiplier.lanes)
    deepest = cache_bytes // 2 // max(row_bytes, columns * word_bytes) * multiplier.per_word
    schedule = CpuGemm(
        rows=tile.m_per_block or _MOST_ROWS,
        columns=columns,
        depth=tile.k_step or even_block(deepest if gemm.k.static is None else gemm.k.static, deepest, unit),
        register_rows=register_rows,
        register_vectors=width,
    )
    return _in_scratch(gemm, schedule, multiplier, tile)


def _in_scratch(gemm: Gemm, schedule: CpuGemm, multiplier: Multiplier, tile: Tile) -> CpuGemm:
    """With fewer rows, or else less depth, until it fits."""
    room = min(2 * multiplier.target.cache_bytes, multiplier.target.shared_bytes)
    register_rows, unit = schedule.register_rows, multiplier.lanes * multiplier.per_word
    while CpuGemmKernel(gemm, multiplier, schedule).scratch_bytes >= room:
        if not tile.m_per_block and schedule.rows > register_rows:
            schedule = replace(schedule, rows=max(schedule.rows * 7 // 8 // register_rows, 1) * register_rows)
        elif not tile.k_step and schedule.depth > unit:
            schedule = replace(schedule, depth=round_up(schedule.depth // 2, unit))
        else:
            break
    return schedule


def _shared_out(gemm: Gemm, schedule: CpuGemm, multiplier: Multiplier, tile: Tile) -> CpuGemm:
    """Tiles are halved until there are enough for the cores. If there are still too few, long sums are split."""
    (groups, m, n, k), cores = gemm.typical, multiplier.target.cores
    strip = schedule.register_vectors * multiplier.lanes
    copies_a, copies_b = not reads_in_place(gemm, multiplier, multiplier.per_word), not has_packed_b(gemm, multiplier)
    # Smaller tiles would copy both factors more often, which takes longer than adding up a long sum's parts.
    capacity = _TILES_PER_CORE * cores if copies_a and copies_b and cores > 1 else cores
    while True:
        tiles = max(1, groups * ceil_div(m, schedule.rows) * ceil_div(n * gemm.parts, schedule.columns))
        rows = min(schedule.rows, m)
        may_narrow = not tile.n_per_block and schedule.columns > strip
        may_shorten = not tile.m_per_block and rows > _LEAST_ROWS
        splits = max(split_choices(gemm, tiles, 2 * k // _LEAST_SPLIT_DEPTH, capacity))
        enough = tiles * (splits if capacity > cores else 1) >= _TILES_PER_CORE * cores
        if cores == 1 or enough or not (may_narrow or may_shorten):
            break
        if may_narrow and (not may_shorten or 2 * schedule.columns >= rows and (copies_b or not copies_a)):
            schedule = replace(schedule, columns=round_up(schedule.columns // 2, strip))
        else:
            schedule = replace(schedule, rows=round_up(ceil_div(rows, 2), schedule.register_rows))
    schedule = replace(schedule, splits=splits, tasks=min(tiles * splits, _MOST_TASKS_PER_CORE * cores))
    return _in_scratch(gemm, schedule, multiplier, tile)  # Partial sums may be fetched ahead, which takes a list.

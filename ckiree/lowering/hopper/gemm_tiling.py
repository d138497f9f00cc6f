"""Candidates for Hopper's GEMM, with their costs."""

import itertools
import math
from collections.abc import Iterator

from ckiree.dialects import wgmma
from ckiree.dialects.dtypes import F32, sum_type
from ckiree.dialects.memory import VECTOR_BYTES
from ckiree.dialects.values import ceil_div, round_up
from ckiree.lowering.expressions import Load, Poly
from ckiree.lowering.gemm.results import Results, finish_splits, split_choices
from ckiree.lowering.gemm.sides import Side, sides_of
from ckiree.lowering.gemm.walk import most_tiles
from ckiree.lowering.hopper.boxes import Boxes, TableBoxes
from ckiree.lowering.hopper.gemm import (
    DEPTH_BYTES,
    DESCRIPTORS,
    FP8_COLUMNS,
    STAGING_BYTES,
    GemmKernel,
    HopperGemm,
)
from ckiree.lowering.hopper.ring import MOST_STAGES, room_bytes
from ckiree.lowering.plan import Plan
from ckiree.lowering.specs import Gemm
from ckiree.lowering.targets import Target

_TILES = ((256, 128), (128, 256), (128, 192), (128, 128), (256, 64), (128, 64), (128, 32), (128, 16))
_L2_BYTES_PER_CLOCK = 52
_GATHER_CLOCKS, _WINDOW_CLOCKS = 2.5, 5  # For one warpgroup to copy a line of a panel.
_CANDIDATES = 5


def candidates(gemm: Gemm, target: Target) -> Iterator[Plan]:
    sides = sides_of(gemm)
    if not _suits_wgmma(gemm, sides):
        return
    groups, m, n, k = gemm.typical
    kernels = []
    for (rows, columns), cluster in itertools.product(_TILES, (1, 2)):
        tiles = max(1, groups * round_up(ceil_div(m, rows), cluster) * ceil_div(n * len(gemm.shifts), columns))
        for splits in split_choices(gemm, tiles, ceil_div(k * sides[0].dtype.bytes, DEPTH_BYTES), target.processors):
            if kernel := build(gemm, target, rows, columns, splits, cluster):
                kernels.append(kernel)
    for kernel in sorted(kernels, key=lambda each: _microseconds(each, target))[:_CANDIDATES]:
        yield plan_of(kernel, target)


def plan_of(kernel: GemmKernel, target: Target) -> Plan:
    plan = Plan(
        schedules=(kernel.schedule,),
        dispatches=(kernel.ring.dispatch("gemm", kernel.emit, kernel.blocks, kernel.ring.bytes + STAGING_BYTES),),
        microseconds=_microseconds(kernel, target),
        scratch={DESCRIPTORS: Poly.of(kernel.blocks * kernel.descriptor_bytes)},
    )
    return finish_splits(plan, kernel.gemm, kernel.schedule.splits, target)


def _suits_wgmma(gemm: Gemm, sides: tuple[Side, Side]) -> bool:
    a, b = (side.dtype for side in sides)
    typed = {a, b} <= wgmma.TYPES.keys() and (a == b or a.is_fp8 and b.is_fp8) and sum_type(a) == gemm.sum_type
    readable = all(side.operand.plain and (side.k_major or side.dtype.bits == 16) for side in sides)
    return typed and readable and (a != F32 or gemm.options.tf32)


def _boxes(gemm: Gemm, side: Side, height: int) -> Boxes | TableBoxes | None:
    """How TMA can load a side, `height` rows or columns at a time if it is K-major."""
    operand = gemm.a if side.outer == "m" else gemm.b
    if side.outer == "m":
        extents = {"m": gemm.m, "k": gemm.k}
    elif gemm.shifts[0].terms or not side.k_major and gemm.shifts[-1].multiple() % 8:
        return None
    else:  # All of b: a tile's surplus columns may read on into the second half, since nothing stores them.
        extents = {"n": gemm.n + gemm.shifts[-1], "k": gemm.k}
    if not operand.plain or operand.guard:
        return None
    if side.k_major:
        return Boxes.of(gemm, operand.plain, "k", side.outer, extents, height)
    depth = DEPTH_BYTES // side.dtype.bytes
    return Boxes.of(gemm, operand.plain, side.outer, "k", extents, depth) or TableBoxes.of(gemm, operand, depth)


def build(gemm: Gemm, target: Target, rows: int, columns: int, splits: int, cluster: int) -> GemmKernel | None:
    a, b = sides = sides_of(gemm)
    box_columns = columns // max(b.halves, cluster)
    if box_columns % (8 if b.k_major else wgmma.ROWS) or a.dtype.is_fp8 and columns % min(columns, FP8_COLUMNS):
        return None
    boxes = {
        n: found for n, height in enumerate((wgmma.ROWS, box_columns)) if (found := _boxes(gemm, sides[n], height))
    }
    by_threads = [side for number, side in enumerate(sides) if number not in boxes]
    if any(side.lanes * side.dtype.bytes < VECTOR_BYTES for side in by_threads) or cluster > 1 and b in by_threads:
        return None
    # A second producer leaves too few registers for the widest instruction, or for fp8's extra sums.
    producers = 2 if by_threads and columns <= 192 and not a.dtype.is_fp8 else 1
    tiles = most_tiles(gemm, rows * cluster, columns // b.halves)
    blocks = target.processors if tiles is None else min(target.processors, max(tiles, 1) * splits * cluster)
    loads = tuple("tma" if number in boxes else "threads" for number in range(len(sides)))
    stages = min(MOST_STAGES, (room_bytes(target) - STAGING_BYTES) // ((rows + columns) * DEPTH_BYTES))
    schedule = HopperGemm(
        rows=rows, columns=columns, cluster=cluster, stages=stages, splits=splits, loads=loads, producers=producers
    )
    return GemmKernel(gemm, schedule, sides, boxes, Results.of(gemm, splits), blocks)


def _microseconds(kernel: GemmKernel, target: Target) -> float:
    gemm, schedule, grid = kernel.gemm, kernel.schedule, kernel.grid
    groups, m, n, k = gemm.typical
    # A size that only the device knows ends, on average, halfway through a tile.
    uneven = 0.5 if gemm.ragged and gemm.m.static is None or gemm.m.find(Load) else 0.0
    row_tiles = max(ceil_div(m, grid.rows) + uneven * (m >= grid.rows), 1)
    tiles = max(groups * row_tiles * ceil_div(n, grid.columns) * schedule.splits, 1)
    strips = max((ceil_div(m, wgmma.ROWS) + uneven * (m >= wgmma.ROWS)) / row_tiles / schedule.cluster, 1)

    multiply = strips * DEPTH_BYTES / wgmma.DEPTH_BYTES * wgmma.clocks(schedule.columns)
    load = (strips * wgmma.ROWS + schedule.columns / schedule.cluster) * DEPTH_BYTES / _L2_BYTES_PER_CLOCK
    lines = sum(panel.count for panel, how in zip(kernel.panels, schedule.loads) if how == "threads")
    issue = lines / schedule.producers * (_GATHER_CLOCKS if gemm.ragged else _WINDOW_CLOCKS) + 150 * bool(lines)
    steps = ceil_div(ceil_div(k, grid.depth), schedule.splits)
    out_bytes = sum(output.place.dtype.bytes for output in kernel.results.outputs)
    narrow_stores = 1 if kernel.results.along == "n" and kernel.results.lanes * out_bytes >= 8 else 4
    describes = 1500 * any(not each.serves_all_groups for each in kernel.boxes.values())
    write = 400 + strips * wgmma.ROWS * grid.columns * out_bytes * narrow_stores / 32 + describes
    step = max(multiply, load, issue) + 0.2 * min(multiply, load) + 30
    clocks = math.ceil(tiles / (target.processors // schedule.cluster)) * (steps * step + write)
    return 3.5 + 0.3 * (schedule.cluster > 1) + clocks / target.clock_ghz / 1000

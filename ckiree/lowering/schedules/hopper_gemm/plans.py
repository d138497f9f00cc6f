"""Candidates for Hopper's GEMM, with their costs."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ckiree.dialects import wgmma
from ckiree.dialects.dtypes import F32, common_type, sum_type
from ckiree.dialects.memory import VECTOR_BYTES
from ckiree.dialects.values import ceil_div, round_up
from ckiree.lowering.kernel.epilogue.regrouped import registers_for
from ckiree.lowering.kernel.fetching import stream_of
from ckiree.lowering.kernel.ring import MOST_STAGES, room_bytes
from ckiree.lowering.kernel.sides import Side, sides_of
from ckiree.lowering.kernel.tile_walk import most_tiles
from ckiree.lowering.schedules.costs import FITTED
from ckiree.lowering.schedules.hopper_gemm.boxes import AnyBoxes, Boxes, PlaneBoxes, TableBoxes, WindowBoxes, row_bytes
from ckiree.lowering.schedules.hopper_gemm.cost import microseconds
from ckiree.lowering.schedules.hopper_gemm.kernel import DESCRIPTORS, FP8_COLUMNS, STAGING_BYTES, HopperGemmKernel
from ckiree.lowering.schedules.hopper_gemm.scales import Scales
from ckiree.lowering.schedules.hopper_gemm.schedule import (
    CONSUMERS,
    DEPTH_BYTES,
    HopperGemm,
    count_unit,
    is_transposed,
    panels_of,
)
from ckiree.lowering.schedules.hopper_gemm.transposing import TransposingKernel
from ckiree.lowering.schedules.partial_sums import Results, finish_microseconds, finish_splits, split_choices
from ckiree.lowering.schedules.plan import Plan
from ckiree.lowering.schedules.totals import finish_totals
from ckiree.lowering.spec.expressions import Poly, converted
from ckiree.lowering.spec.images import Planes
from ckiree.lowering.spec.specs import Gemm, Operand
from ckiree.lowering.targets import Target

_ROWS = (128, 192, 256)
_MOST_SUM_REGISTERS = 128
_OTHER_REGISTERS = 48  # Of a consumer, beside its sums and what their epilogue loads.
_WRITE_STEPS = 6  # Steps that take as long as writing a tile's partial sums.
_MOST_SCALES = 16  # Of b, in a thread's registers.
_CANDIDATES = 2


def candidates(gemm: Gemm, target: Target, breadth: int = 0) -> Iterator[Plan]:
    """A tuner also gets the kernels whose threads copy windows that TMA could load."""

    def estimate(kernel: HopperGemmKernel) -> float:
        return microseconds(kernel, target, FITTED) + finish_microseconds(gemm, kernel.schedule.splits, FITTED)

    ranked = sorted(kernels(gemm, target), key=estimate)[: breadth or _CANDIDATES]
    if breadth and any(isinstance(each, WindowBoxes) for kernel in ranked for each in kernel.boxes.values()):
        copying = sorted(kernels(gemm, target, walks=False), key=estimate)[:breadth]
        ranked = list({each.schedule: each for each in sorted(ranked + copying, key=estimate)}.values())
    yield from (plan_of(kernel, target) for kernel in ranked)


def kernels(gemm: Gemm, target: Target, *, walks: bool = True) -> Iterator[HopperGemmKernel]:
    gemm, scales = Scales.split_off(gemm)
    sides = _with_decoding(gemm, *sides_of(gemm))
    if not _suits_wgmma(gemm, sides):
        return
    groups, m, n, k = gemm.typical
    found = (_boxes(gemm, side) or walks and _window_boxes(side) for side in sides)
    boxes = {number: each for number, each in enumerate(found) if each}
    for rows, columns, (cluster, by_tma) in itertools.product(
        _ROWS, _widths(gemm, sides[1]), ((1, boxes), (2, boxes), (1, {}))
    ):
        if scales and (columns % (8 * gemm.parts) or scales.count(columns, gemm.parts) > _MOST_SCALES):
            continue
        tiles = max(1, groups * round_up(ceil_div(m, rows), cluster) * ceil_div(n * gemm.parts, columns))
        for splits in split_choices(gemm, tiles, ceil_div(k * sides[0].dtype.bytes, DEPTH_BYTES), target.processors):
            if kernel := _build(gemm, target, sides, by_tma, (rows, columns, cluster, splits)):
                yield (kernel := replace(kernel, scales=scales))
                yield from _with_tail(kernel, target)


def _with_decoding(gemm: Gemm, a: Side, b: Side) -> tuple[Side, Side]:
    """Beside a of 16 bits, the producers widen a b that is stored in 8 or 4."""
    found = not b.operand.guard and stream_of(b.operand.value, b.along, gemm.k if b.k_major else gemm.n)
    is_exact = common_type(a.dtype, b.dtype, gemm.sum_type) == a.dtype and a.dtype.bits == 16
    if not found or found[0].dtype.bits > 8 or found[1] < 8 or not is_exact:
        return a, b
    return a, replace(b, operand=Operand(converted(b.operand.value, a.dtype)), lanes=found[1], is_decoded=True)


def _with_tail(kernel: HopperGemmKernel, target: Target) -> Iterator[HopperGemmKernel]:
    """If one wave of splits leaves processors idle, they take one more, short split of every tile."""
    gemm, schedule, idle = kernel.gemm, kernel.schedule, target.processors - kernel.blocks
    is_one_matrix = gemm.groups.static == 1 and gemm.k.is_size and gemm.m.static and gemm.n.static and not gemm.ragged
    if (
        not (idle and is_one_matrix and schedule.splits > 1 and schedule.cluster == 1)
        or gemm.options.split_k
        or gemm.least_splits > 1
    ):
        return
    rounds = ceil_div(kernel.blocks // schedule.splits, idle)
    steps = ceil_div(gemm.typical[3], kernel.grid.depth) - schedule.splits * (rounds - 1) * _WRITE_STEPS
    if (tail := steps // (schedule.splits * rounds + 1)) > 0:
        yield replace(
            kernel, schedule=replace(schedule, splits=schedule.splits + 1, tail=tail), blocks=target.processors
        )


def _widths(gemm: Gemm, b: Side) -> list[int]:
    """The usual widths, and those that cut a known number of columns into a few equal tiles."""
    widths = {256, 192, 128, 64}
    if n := gemm.n.static and gemm.n.static * gemm.parts:
        fewest = ceil_div(n, 256)
        # Boxes that start inside a cache line load slowly, so a b that is contiguous along n keeps to whole lines.
        widths |= {round_up(ceil_div(n, tiles), count_unit(b)) for tiles in range(fewest, fewest + 4)}
    return sorted(widths)


def plan_of(kernel: HopperGemmKernel, target: Target) -> Plan:
    plan = Plan(
        schedules=(kernel.schedule,),
        dispatches=(kernel.ring.dispatch("gemm", kernel.emit, kernel.blocks, kernel.ring.bytes + STAGING_BYTES),),
        estimates=(partial(microseconds, kernel, target),),
        scratch={DESCRIPTORS: Poly.of(kernel.blocks * kernel.descriptor_bytes)},
    )
    _, m, n, _ = kernel.gemm.typical
    plan = finish_totals(
        plan,
        kernel.gemm,
        target,
        regroups=True,
        row_tiles=ceil_div(m, wgmma.ROWS),
        column_tiles=ceil_div(n, kernel.grid.columns),
    )
    return finish_splits(plan, kernel.gemm, kernel.schedule.splits, target)


def _suits_wgmma(gemm: Gemm, sides: tuple[Side, Side]) -> bool:
    a, b = (side.dtype for side in sides)
    typed = {a, b} <= wgmma.TYPES.keys() and (a == b or a.is_fp8 and b.is_fp8) and sum_type(a) == gemm.sum_type
    readable = all(
        (side.operand.plain or side.is_decoded) and (side.k_major or side.dtype.bits >= 16) for side in sides
    )
    return typed and readable and (a != F32 or gemm.options.may_round_to_tf32)


def _boxes(gemm: Gemm, side: Side) -> AnyBoxes | None:
    """How TMA can load a side, 64 rows or columns at a time."""
    operand = gemm.a if side.outer == "m" else gemm.b
    if side.outer == "m":
        extents = {"m": gemm.m, "k": gemm.k}
    else:
        pitch = gemm.column.stride("part")
        if gemm.column != Poly.of("n") + pitch * Poly.of("part") or not side.k_major and pitch.multiple() % 8:
            return None
        # All of b: a tile's surplus columns may read on into the next part, since nothing stores them.
        extents = {"n": gemm.n + pitch * (gemm.parts - 1), "k": gemm.k}
    if isinstance(operand, Planes):
        return PlaneBoxes.of(operand, extents[side.outer], wgmma.ROWS) if side.k_major else None
    if not side.operand.plain or not operand.plain or operand.guard:
        return None
    if side.k_major:
        return Boxes.of(gemm, operand.plain, "k", side.outer, extents, wgmma.ROWS) or TableBoxes.of(gemm, operand, "k")
    depth = DEPTH_BYTES // side.dtype.bytes
    return Boxes.of(gemm, operand.plain, side.outer, "k", extents, depth) or TableBoxes.of(gemm, operand, "n")


def _window_boxes(side: Side) -> WindowBoxes | None:
    boxes = WindowBoxes.of(side.operand, side.along, wgmma.ROWS if side.k_major else DEPTH_BYTES // side.dtype.bytes)
    return None if is_transposed(side) and row_bytes(boxes) < DEPTH_BYTES else boxes


def _build(
    gemm: Gemm,
    target: Target,
    sides: tuple[Side, Side],
    boxes: dict[int, AnyBoxes],
    shape: tuple[int, int, int, int],
) -> HopperGemmKernel | None:
    (a, b), (rows, columns, cluster, splits) = sides, shape
    panels, parts = panels_of(sides, rows, columns), math.lcm(b.parts, cluster)
    registers = ceil_div(rows // wgmma.ROWS, CONSUMERS) * columns // 2
    whole_boxes = panels[1].count % (parts * count_unit(b)) == 0 and (b.parts == 1 or panels[1].count == columns)
    if registers > _MOST_SUM_REGISTERS or not whole_boxes or a.dtype.bits == 8 and columns % _byte_unit(a, columns):
        return None
    by_threads = [side for number, side in enumerate(sides) if number not in boxes]
    if any(side.lanes * side.dtype.bytes < VECTOR_BYTES for side in by_threads) or cluster > 1 and b in by_threads:
        return None
    if cluster > 1 and any(isinstance(each, WindowBoxes) and not each.serves_all_groups for each in boxes.values()):
        return None  # Measured to be up to half as slow again.
    transposes = any(map(is_transposed, sides))
    if by_threads and (transposes or a.dtype == F32 and not gemm.options.tf32):
        return None  # Only TMA rounds as it loads.
    if 1 in boxes and b.k_major:
        boxes = boxes | {1: replace(boxes[1], height=columns // parts)}
    # A second producer leaves too few registers for the widest instruction, or for fp8's extra sums.
    producers = 2 if (by_threads or transposes) and columns <= 192 and not a.dtype.is_fp8 else 1
    tiles = most_tiles(gemm, rows * cluster, columns // b.parts) if gemm.m.static is not None else None
    blocks = min(target.processors, max(tiles, 1) * splits * cluster) if isinstance(tiles, int) else target.processors
    loads = tuple(_way_of_loading(side, number in boxes) for number, side in enumerate(sides))
    room = (room_bytes(target) - STAGING_BYTES) // sum(panel.bytes for panel in panels)
    stages = min(MOST_STAGES // (1 + transposes), room)
    schedule = HopperGemm(
        rows=rows, columns=columns, cluster=cluster, stages=stages, splits=splits, loads=loads, producers=producers
    )
    kind = TransposingKernel if transposes else HopperGemmKernel
    kernel = kind(gemm, schedule, sides, boxes, Results.of(gemm, splits), blocks)
    loaded = registers_for(kernel.results.epilogue, columns) - columns // 2
    return kernel if not loaded or registers + loaded + _OTHER_REGISTERS <= kernel.ring.consumer_registers else None


def _way_of_loading(side: Side, has_boxes: bool) -> str:
    if has_boxes:
        return "transposed" if is_transposed(side) else "tma"
    return "decoded" if side.is_decoded else "threads"


def _byte_unit(a: Side, columns: int) -> int:
    """What the columns must be a multiple of, for the instructions on 8-bit types."""
    return min(columns, FP8_COLUMNS) if a.dtype.is_fp8 else 16

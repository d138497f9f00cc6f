"""Candidates for Hopper's GEMM, with their costs."""

from collections.abc import Iterator
from dataclasses import replace

from ckiree.dialects import wgmma
from ckiree.dialects.dtypes import F32, sum_type
from ckiree.dialects.memory import VECTOR_BYTES
from ckiree.dialects.values import ceil_div
from ckiree.lowering.expressions import Poly
from ckiree.lowering.gemm.results import Results, finish_splits, split_choices
from ckiree.lowering.gemm.sides import Side, sides_of
from ckiree.lowering.gemm.walk import most_tiles
from ckiree.lowering.hopper import store
from ckiree.lowering.hopper.boxes import Boxes
from ckiree.lowering.hopper.gemm import CONSUMERS, DEPTH_BYTES, DESCRIPTORS, GemmKernel, HopperGemm
from ckiree.lowering.hopper.ring import MOST_STAGES, room_bytes
from ckiree.lowering.plan import Plan
from ckiree.lowering.specs import Gemm
from ckiree.lowering.targets import Target

_TILES = ((256, 128), (128, 256), (128, 192), (128, 128), (256, 64), (128, 64), (128, 32), (128, 16))
_MOST_SUM_REGISTERS = 192
_TMA_BYTES_PER_CLOCK, _THREAD_BYTES_PER_CLOCK = 52, 36
_CANDIDATES = 5


def candidates(gemm: Gemm, target: Target) -> Iterator[Plan]:
    sides = sides_of(gemm)
    if not _suits_wgmma(gemm, sides):
        return
    groups, m, n, k = gemm.typical
    kernels = []
    for rows, columns in _TILES:
        tiles = max(1, groups * ceil_div(m, rows) * ceil_div(n * len(gemm.shifts), columns))
        for splits in split_choices(gemm, tiles, ceil_div(k * sides[0].dtype.bytes, DEPTH_BYTES), target.processors):
            if kernel := build(gemm, target, rows, columns, splits):
                kernels.append(kernel)
    for kernel in sorted(kernels, key=lambda each: _microseconds(each, target))[:_CANDIDATES]:
        yield plan_of(kernel, target)


def plan_of(kernel: GemmKernel, target: Target) -> Plan:
    plan = Plan(
        schedules=(kernel.schedule,),
        dispatches=(
            kernel.ring.dispatch("gemm", kernel.emit, kernel.blocks, kernel.ring.bytes + kernel.staging_bytes),
        ),
        microseconds=_microseconds(kernel, target),
        scratch={DESCRIPTORS: Poly.of(kernel.blocks * kernel.descriptor_bytes)},
    )
    return finish_splits(plan, kernel.gemm, kernel.schedule.splits, target)


def _suits_wgmma(gemm: Gemm, sides: tuple[Side, Side]) -> bool:
    a, b = (side.dtype for side in sides)
    typed = {a, b} <= wgmma.TYPES.keys() and (a == b or a.is_fp8 and b.is_fp8) and sum_type(a) == gemm.sum_type
    readable = all(side.operand.plain and (side.k_major or side.dtype.bits == 16) for side in sides)
    return typed and readable and (a != F32 or gemm.options.tf32)


def build(
    gemm: Gemm, target: Target, rows: int, columns: int, splits: int, store_buffers: int = 0
) -> GemmKernel | None:
    a, b = sides = sides_of(gemm)
    half_columns = columns // b.halves
    strips = rows // wgmma.ROWS // CONSUMERS + a.dtype.is_fp8
    if strips * columns // 2 > _MOST_SUM_REGISTERS or half_columns % (8 if b.k_major else wgmma.ROWS):
        return None

    # The whole of b, shifted halves included: a tile's surplus columns may read on, since nothing stores them.
    extents = [{"m": gemm.m, "k": gemm.k}, {"n": gemm.n + gemm.shifts[-1], "k": gemm.k}]
    ordered = len(gemm.shifts) == 1 or not gemm.shifts[0].terms
    shifts_fit = ordered and (b.k_major or all(shift.multiple() % 8 == 0 for shift in gemm.shifts))
    boxes: list[Boxes | None] = []
    for side, operand, sizes, height in zip(sides, (gemm.a, gemm.b), extents, (wgmma.ROWS, half_columns)):
        axes = ("k", side.outer, sizes, height) if side.k_major else (side.outer, "k", sizes, DEPTH_BYTES // 2)
        usable = operand.plain and not operand.guard and (side is a or shifts_fit)
        found = Boxes.of(gemm, operand.plain, *axes) if usable else None  # type: ignore[arg-type]
        if not found and side.lanes * side.dtype.bytes < VECTOR_BYTES:
            return None
        boxes.append(found)
    loads = tuple("tma" if each else "threads" for each in boxes)

    results, out = Results.of(gemm, splits), None
    if store_buffers and store.is_staged(results.outputs, results.lanes) and half_columns % store.CHUNK_COLUMNS == 0:
        out = Boxes.of(gemm, results.outputs[0].place, "n", "m", {"m": gemm.m, "n": gemm.n}, store.CHUNK_ROWS)
    out = out if out and out.serves_all_groups else None

    tiles = most_tiles(gemm, rows, half_columns)
    blocks = target.processors if tiles is None else max(1, min(target.processors, tiles * splits))
    schedule = HopperGemm(
        rows=rows, columns=columns, stages=1, splits=splits, loads=loads, store_buffers=store_buffers if out else 0
    )
    kernel = GemmKernel(gemm, schedule, sides, (*boxes, out), results, blocks)
    stages = min(MOST_STAGES, (room_bytes(target) - kernel.staging_bytes) // kernel.ring.stage_bytes)
    return replace(kernel, schedule=replace(schedule, stages=stages))


def _microseconds(kernel: GemmKernel, target: Target) -> float:
    gemm, schedule, grid = kernel.gemm, kernel.schedule, kernel.grid
    groups, m, n, k = gemm.typical
    # A size that only the device knows ends, on average, halfway through a tile.
    uneven = 0.0 if gemm.m.static is not None else 0.5
    strips = max(ceil_div(m, wgmma.ROWS) + uneven * (m >= wgmma.ROWS), 1)
    row_tiles = max(ceil_div(m, schedule.rows) + uneven * (m >= schedule.rows), 1)
    tiles = max(groups * row_tiles * ceil_div(n, grid.columns) * schedule.splits, 1)
    rows = strips / row_tiles * wgmma.ROWS

    multiply = strips / row_tiles * DEPTH_BYTES / wgmma.DEPTH_BYTES * wgmma.clocks(schedule.columns)
    rates = [_TMA_BYTES_PER_CLOCK if load == "tma" else _THREAD_BYTES_PER_CLOCK for load in schedule.loads]
    load = sum(count * DEPTH_BYTES / rate for count, rate in zip((rows, schedule.columns), rates))
    steps = ceil_div(ceil_div(k, grid.depth), schedule.splits)
    out_bytes = sum(output.place.dtype.bytes for output in kernel.results.outputs)
    narrow_stores = 1 if kernel.results.along == "n" and kernel.results.lanes * out_bytes >= 8 else 4
    describes = 1500 * any(each and not each.serves_all_groups for each in kernel.boxes)
    write = 300 + rows * grid.columns * out_bytes * narrow_stores / 32 + describes
    clocks = -(-tiles // target.processors) * (steps * (max(multiply, load) + 0.15 * min(multiply, load) + 30) + write)
    return 3.5 + clocks / target.clock_ghz / 1000

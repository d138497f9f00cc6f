"""How long a `HopperGemm` takes."""

import math
from dataclasses import dataclass

from ckiree.dialects import wgmma
from ckiree.dialects.values import ceil_div
from ckiree.lowering.kernel.panel import Panel
from ckiree.lowering.kernel.ring import SHARED_BYTES_PER_CLOCK
from ckiree.lowering.kernel.sides import Side
from ckiree.lowering.schedules.costs import Costs
from ckiree.lowering.schedules.hopper_gemm.kernel import HopperGemmKernel
from ckiree.lowering.schedules.hopper_gemm.schedule import DEPTH_BYTES
from ckiree.lowering.spec.expressions import Load, Multiple
from ckiree.lowering.spec.images import Planes, Windows
from ckiree.lowering.spec.specs import Gemm, typical
from ckiree.lowering.targets import Target

_SECTOR_BYTES, _LINE_BYTES = 32, 128
_NEARLY_BOUND = 0.85  # From this share of a block's time on, memory holds it up too.


@dataclass(frozen=True, kw_only=True)
class HopperGemmCosts:
    """Times are in clocks, unless their names say otherwise."""

    launch_us: float
    cluster_launch_us: float
    l2_bytes_per_clock: float
    straddling_loads: float  # How much slower rows load that start inside a sector.
    narrow_row: float  # For TMA to load a row that is shorter than a line.
    matrix_line: float  # For a warpgroup to copy 128 bytes of a matrix,
    window_line: float  # of a window, which checks its padding,
    pixel_line: float  # of a window that finds a new pixel for each line,
    tap_line: float  # and of one that also finds a new tap.
    gathered_line: float  # To copy one whose index is read for each step.
    decoded_line: float  # To make one from quantised numbers.
    short_gather: float  # A lone producer of gathered rows is no faster on a group's short last tile.
    producer_wait: float
    exposed_loading: float  # The share of loading that multiplying does not hide.
    step: float
    tile: float
    describe: float  # To write a tensor map.
    locate: float  # To divide by sizes that only the device knows.
    written_bytes_per_clock: float
    narrow_stores: float  # How much slower they are.
    crosswise_halves: float  # And again, those of 16 bits whose neighbours lie in other rows.
    torn_lines: float  # How much slower rows are written that start inside a cache line.
    exposed_memory: float
    coupling: float  # Blocks of a cluster wait for one another, which shows when they also wait for memory.


def microseconds(kernel: HopperGemmKernel, target: Target, costs: Costs) -> float:
    schedule, fit = kernel.schedule, costs[HopperGemmCosts]
    tiles, strips = _tiles_and_strips(kernel, target)
    all_steps = ceil_div(kernel.gemm.typical[3], kernel.grid.depth)
    steps = ceil_div(all_steps - schedule.tail, schedule.splits - bool(schedule.tail))
    waves = 1 if schedule.tail else math.ceil(tiles / (target.processors // schedule.cluster))
    work = waves * (steps * _step_clocks(kernel, strips, fit) + _write_clocks(kernel, strips, fit))

    memory = _moved_bytes(kernel, fit) / target.bytes_per_clock / target.processors
    coupling = fit.coupling if schedule.cluster > 1 and memory > _NEARLY_BOUND * work else 1
    clocks = (max(work, memory) + fit.exposed_memory * min(work, memory)) * coupling + fit.describe * bool(kernel.boxes)
    return fit.launch_us + fit.cluster_launch_us * (schedule.cluster > 1) + clocks / target.clock_ghz / 1000


def _tiles_and_strips(kernel: HopperGemmKernel, target: Target) -> tuple[float, float]:
    """All tiles, and the 64-row strips that a block has of each."""
    gemm, schedule, grid = kernel.gemm, kernel.schedule, kernel.grid
    groups, m, n, _ = gemm.typical
    # A size that only the device knows ends, on average, halfway through a tile.
    uneven = 0.5 if gemm.ragged and gemm.m.static is None or gemm.m.find(Load) and m > 256 else 0.0
    row_tiles = max(ceil_div(m, grid.rows) + uneven * (m >= grid.rows), 1)
    tiles = max(groups * row_tiles * ceil_div(n, grid.columns) * schedule.splits, 1)
    strips = max((ceil_div(m, wgmma.ROWS) + uneven * (m >= wgmma.ROWS)) / row_tiles / schedule.cluster, 1)
    return tiles, strips if uneven or tiles > target.processors else math.ceil(strips)


def _step_clocks(kernel: HopperGemmKernel, strips: float, fit: HopperGemmCosts) -> float:
    """A step is bound by the tensor cores, by shared memory, by L2, or by the producers' instructions."""
    schedule, (a, b), a_bytes = kernel.schedule, kernel.panels, strips * wgmma.ROWS * DEPTH_BYTES
    multiply = strips * DEPTH_BYTES / wgmma.DEPTH_BYTES * schedule.columns / 2
    filled = (a_bytes if 0 in kernel.boxes else a.bytes, b.bytes)
    transposed = sum(size for size, how in zip(filled, schedule.loads) if how == "transposed")
    shared = (sum(filled) + 2 * transposed + a_bytes + strips * schedule.columns * DEPTH_BYTES) / SHARED_BYTES_PER_CLOCK

    load, issue, own_bytes = 0.0, 0.0, (a_bytes, b.bytes / schedule.cluster)
    for side, panel, how, size in zip(kernel.sides, kernel.panels, schedule.loads, own_bytes):
        straddles = side.operand.plain and _straddles(side.operand.plain, side.along, _SECTOR_BYTES)
        load += size * side.stored_bytes / side.dtype.bytes * (fit.straddling_loads if straddles else 1)
        issue += panel.count * _line_clocks(kernel.gemm, side, panel, fit) if how in ("threads", "decoded") else 0
    narrow_rows = sum(size / panel.row_bytes for size, panel in zip(filled, (a, b)) if panel.row_bytes < DEPTH_BYTES)
    load = max(load / fit.l2_bytes_per_clock, narrow_rows * fit.narrow_row)
    bound = max(multiply, shared, load, issue / schedule.producers + fit.producer_wait)
    gathers_alone = kernel.gemm.ragged and schedule.loads[0] == "threads" and schedule.producers == 1
    if gathers_alone and kernel.gemm.m.static is None and kernel.gemm.typical[1] >= schedule.rows:
        bound += fit.short_gather * max(1 - strips * wgmma.ROWS / schedule.rows, 0)
    return bound + fit.exposed_loading * (load + issue) + fit.step


def _line_clocks(gemm: Gemm, side: Side, panel: Panel, fit: HopperGemmCosts) -> float:
    if side.is_decoded:
        return fit.decoded_line
    if side.is_indirect_in_depth:
        return fit.gathered_line
    if side.line_stride or gemm.ragged:
        return fit.matrix_line
    if side.k_major:
        return fit.window_line
    return fit.pixel_line if wgmma.THREADS % (panel.count // side.lanes) == 0 else fit.tap_line


def _write_clocks(kernel: HopperGemmKernel, strips: float, fit: HopperGemmCosts) -> float:
    gemm, results, out_bytes = kernel.gemm, kernel.results, kernel.results.epilogue.stored_bytes
    slowness = 1 if results.along == "n" and results.lanes * out_bytes >= 8 else fit.narrow_stores
    slowness *= fit.crosswise_halves if results.along != "n" and out_bytes < 4 else 1
    stores = strips * wgmma.ROWS * kernel.grid.columns * out_bytes * slowness / fit.written_bytes_per_clock
    describes = any(not each.serves_all_groups for each in kernel.boxes.values())
    locates = not gemm.m.is_size and not gemm.ragged and not gemm.m.find(Load)
    return fit.tile + fit.locate * locates + stores + fit.describe * describes


def _moved_bytes(kernel: HopperGemmKernel, fit: HopperGemmCosts) -> float:
    gemm, splits, out_bytes = kernel.gemm, kernel.schedule.splits, kernel.results.epilogue.stored_bytes
    groups, m, n, k = gemm.typical
    counts = zip(kernel.sides, (m, n * gemm.parts))
    matrices = sum(_read_elements(side, count * k, groups) * side.stored_bytes for side, count in counts)
    is_long = splits == 1 and n * out_bytes > _LINE_BYTES
    is_torn = is_long and _straddles(gemm.epilogue.place, kernel.results.along, _LINE_BYTES)
    matrices += m * n * sum(each.dtype.bytes for each in gemm.epilogue.images)
    return groups * (matrices + m * n * out_bytes * splits * (fit.torn_lines if is_torn else 1))


def _read_elements(side: Side, elements: int, groups: int) -> float:
    """Those of a group's operand that come from memory, and not from L2."""
    operand = side.operand
    if isinstance(operand, Windows):
        pixels = typical(math.prod((each.size for each in operand.sweeps), start=operand.images))
        return min(elements, pixels * operand.all_channels / max(groups, 1))
    if isinstance(operand, Planes):
        return elements * typical(operand.pixels) / max(typical(operand.padded), 1)
    is_shared = not operand.indices - {side.outer, "k"}
    return side.is_read_once * elements / (max(groups, 1) if is_shared else 1)


def _straddles(place: Load | None, along: str, unit_bytes: int) -> bool:
    """Whether rows are known to start inside sectors or cache lines. A list's strides are not known."""
    assert place
    start = place.offset.rewrite({along: 0})
    return not start.find(Multiple) and start.multiple() * place.dtype.bytes % unit_bytes != 0

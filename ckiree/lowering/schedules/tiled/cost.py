"""How many blocks of a `TiledGemm` fit on a processor, and how long they take."""

from dataclasses import dataclass

from ckiree.dialects.values import ceil_div
from ckiree.lowering.kernel.engines import MmaSync, Wgmma
from ckiree.lowering.kernel.panel import ALIGNMENT
from ckiree.lowering.kernel.sides import Side
from ckiree.lowering.schedules.costs import Costs, fused_instructions
from ckiree.lowering.schedules.tiled.kernel import TiledKernel
from ckiree.lowering.spec.expressions import Load

REGISTER_FILE = 65536


@dataclass(frozen=True, kw_only=True)
class TiledCosts:
    """Times are in clocks, unless their names say otherwise."""

    launch_us: float
    memory_latency: float  # From a load's issue to its data.
    copied_bytes_per_clock: float
    copied_vectors_per_clock: float
    scattered_copy: float  # How much slower one or two halves are copied, with an address and a mask of their own.
    fused_instructions_per_clock: float
    fused_operand: float  # How much slower a kernel is whose operand passes through registers to be computed.
    split_operand: float  # And one that splits its operands into pieces.
    lone_pieces_per_clock: float  # Elements that are loaded, split and stored one by one.
    written_sums_per_clock: float
    crosswise_write: float  # How much slower sums leave shared memory down its columns.
    barrier: float
    exposed: float  # The share of the shorter of copying and multiplying that the longer does not hide.
    uneven_pipeline: float  # All warps stop at every step's barrier.
    shallow_queue: float  # With few copies in flight, memory does not reach its full speed.


def typical_work(kernel: TiledKernel) -> tuple[int, int]:
    """Tiles, and the steps in each."""
    schedule, (groups, m, n, k) = kernel.schedule, kernel.gemm.typical
    tiles = groups * ceil_div(m, schedule.rows) * ceil_div(n * kernel.gemm.parts, schedule.columns)
    return max(tiles, 1), ceil_div(k, schedule.depth)


def _slots(kernel: TiledKernel) -> list[int]:
    """The vectors that a thread copies from each operand in a step."""
    return [
        ceil_div(panel.count * panel.depth // side.lanes, kernel.threads)
        for side, panel in zip(kernel.sides, kernel.panels)
    ]


def resident_blocks(kernel: TiledKernel) -> int:
    """About how many blocks one processor holds."""
    sums = kernel.schedule.rows * kernel.schedule.columns * kernel.gemm.sum_type.bytes // 4 // kernel.threads
    sums *= 1 + (kernel.engine.pieces == 3)  # A step's own, beside the totals.
    copies = zip(kernel.sides, kernel.panels, _slots(kernel))
    per_slot = (
        (
            0 if side.line_stride else 3,
            0 if kernel.is_async(side, panel) else ceil_div(side.lanes * side.dtype.bytes, 4),
            n,
        )
        for side, panel, n in copies
    )
    # A list's sizes and strides stay in registers, which mma.sync's fragments leave little room for.
    table = 40 * (isinstance(kernel.engine, MmaSync) and kernel.gemm.n.static is None)
    registers = min(
        255,
        sums
        + table
        + (32 if isinstance(kernel.engine, Wgmma) else 64)
        + sum((address + data) * slots for address, data, slots in per_slot),
    )
    by_memory = (kernel.target.shared_bytes + ALIGNMENT) // (kernel.shared_bytes + 2 * ALIGNMENT)
    return max(1, min(by_memory, REGISTER_FILE // (registers * kernel.threads), 8))


def _sources_bytes(side: Side) -> int:
    """Of the matrices that an element is computed from."""
    loads = (load for load in side.operand.value.find(Load) if {side.outer, "k"} <= load.names)
    return sum(
        load.dtype.bytes for load in loads if not side.operand.plain and load.offset.linear_in([side.outer, "k"])
    )


def microseconds(kernel: TiledKernel, costs: Costs) -> float:
    """The larger of one processor's work, the chain of one block's waits, and the time to move the data."""
    schedule, target, fit = kernel.schedule, kernel.target, costs[TiledCosts]
    tiles, steps = typical_work(kernel)
    tiles, steps = tiles * schedule.splits, ceil_div(steps, schedule.splits)

    multiply = 2 * schedule.rows * schedule.columns * schedule.depth / kernel.engine.flops_per_clock
    copy = sum(panel.bytes for panel in kernel.panels) / fit.copied_bytes_per_clock
    for side, slots in zip(kernel.sides, _slots(kernel)):
        is_scattered = side.lanes <= 2 and side.dtype.bytes <= 2 and not side.line_stride
        copy += slots * kernel.threads / fit.copied_vectors_per_clock * (fit.scattered_copy if is_scattered else 1)
    fused = sum(
        fused_instructions(side.operand.value) * each.count * each.depth
        for side, each in zip(kernel.sides, kernel.panels)
    )
    copy += fused / fit.fused_instructions_per_clock
    if kernel.engine.pieces > 1:
        lone = sum(each.count * each.depth for side, each in zip(kernel.sides, kernel.panels) if side.lanes == 1)
        copy += lone / fit.lone_pieces_per_clock
    write = schedule.rows * schedule.columns / fit.written_sums_per_clock * (1 + 1 / kernel.results.lanes)
    write *= 1 if kernel.results.along == "n" else fit.crosswise_write
    step = max(multiply, copy) + fit.exposed * min(multiply, copy)
    work = ceil_div(tiles, target.processors) * (steps * step + write)

    alone = step if kernel.overlaps or kernel.reads_ahead else multiply + copy
    step_latency = max(alone + fit.barrier, fit.memory_latency / max(schedule.stages - 1, 1))
    waves = ceil_div(tiles, target.processors * resident_blocks(kernel))
    waits = waves * (steps * step_latency + write + 2 * fit.memory_latency)

    groups, m, n, k = kernel.gemm.typical
    counts = zip(kernel.sides, (m, kernel.gemm.typical_columns))
    matrices = sum(
        count * k * (side.stored_bytes if side.is_read_once else _sources_bytes(side)) for side, count in counts
    )
    written = m * n * kernel.results.epilogue.moved_bytes * schedule.splits
    memory = groups * (matrices + written) / target.bytes_per_clock / target.processors

    clocks = max(fit.uneven_pipeline * max(work, waits), fit.shallow_queue * memory)
    clocks *= fit.fused_operand if fused else fit.split_operand if kernel.engine.pieces > 1 else 1
    return fit.launch_us + clocks / target.clock_ghz / 1000

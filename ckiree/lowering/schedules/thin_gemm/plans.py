"""Candidates for the thin GEMM, with their costs."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from ckiree.dialects.dtypes import BF16, F16
from ckiree.dialects.values import ceil_div, maximum, minimum
from ckiree.lowering.kernel.dispatch import Dispatch
from ckiree.lowering.kernel.engines import operand_type
from ckiree.lowering.kernel.fetching import stream_of
from ckiree.lowering.kernel.tile_walk import most_tiles
from ckiree.lowering.schedules.costs import FITTED, Costs
from ckiree.lowering.schedules.plan import Plan
from ckiree.lowering.schedules.thin_gemm.kernel import ROWS, ThinGemm, ThinKernel
from ckiree.lowering.spec.expressions import Load
from ckiree.lowering.spec.specs import Gemm
from ckiree.lowering.spec.strides import step
from ckiree.lowering.targets import Target

_QUEUED_STEPS = 3  # Of a b that is decoded. A plain one leaves its warps time to wait.
_STEP_INSTRUCTIONS, _TILE_INSTRUCTIONS = 40, 200
_MOST_PLAIN_VECTORS = 64  # Of a quad's lane in a step. More leave too few warps on a processor.
_CANDIDATES = 2


@dataclass(frozen=True, kw_only=True)
class ThinCosts:
    launch_us: float
    short_run_bytes: float  # Each run that a block reads from a column takes as long as one so much longer.
    latency_us: float  # Of a step's loads.
    tile_us: float
    decoding: float  # Instructions for each number.
    clocks_of_a_warp: float  # From one of its instructions to the next.
    instructions_per_clock: float  # Of warps, on one processor.


def candidates(gemm: Gemm, target: Target, breadth: int = 0) -> Iterator[Plan]:
    ranked = sorted(kernels(gemm, target), key=lambda kernel: microseconds(kernel, target, FITTED))
    yield from (plan_of(kernel, target) for kernel in ranked[: breadth or _CANDIDATES])


def kernels(gemm: Gemm, target: Target) -> Iterator[ThinKernel]:
    dtype, epilogue, m = operand_type(gemm, target), gemm.epilogue, gemm.typical[1]
    is_plain = not (epilogue.totals or epilogue.terms or gemm.options.tile or (gemm.options.split_k or 1) > 1)
    if not (target.is_cuda and dtype in (F16, BF16) and is_plain and gemm.k.static and m <= 2 * ROWS):
        return
    a, b = (stream_of(each.value, "k", gemm.k) for each in (gemm.a, gemm.b_of_part))
    if not a or not b or min(a[1], b[1]) < ROWS or b[0].dtype.bits >= 16 and m > ROWS:
        return
    (stream, lanes), guards = b, [each.guard for each in (gemm.a, gemm.b) if each.guard]
    is_decoded, a_loads = stream.dtype.bits < 16, gemm.a.value.find(Load)
    while lanes > ROWS and (
        any(step(each, "k", lanes) != 0 for each in guards)
        or any(step(each.offset, "k", lanes) is None for each in a_loads)
    ):
        lanes //= 2
    if any(step(each, "k", lanes) != 0 for each in guards):
        return
    for columns, warps, vectors in itertools.product((16, 32, 64), (1, 2, 4, 8, 16), (1, 2) if is_decoded else (2, 4)):
        schedule = ThinGemm(
            rows=ROWS if m < ROWS else 2 * ROWS,
            columns=columns,
            warps=warps,
            lanes=lanes,
            vectors=vectors,
            stages=_QUEUED_STEPS * is_decoded,
        )
        kernel = ThinKernel(gemm, schedule, dtype, stream, target)
        if (
            (is_decoded or columns * vectors <= _MOST_PLAIN_VECTORS)
            and columns % (ROWS * gemm.parts) == 0
            and kernel.resident
        ):
            yield kernel


def plan_of(kernel: ThinKernel, target: Target) -> Plan:
    schedule, most = kernel.schedule, target.processors * kernel.resident
    tiles = most_tiles(kernel.gemm, schedule.rows, schedule.columns // kernel.gemm.parts)
    blocks = most if tiles is None else minimum(maximum(tiles, 1), most)
    dispatch = Dispatch(
        name="thin_gemm",
        body=partial(kernel.emit, blocks),
        blocks=blocks,
        threads=32 * schedule.warps,
        shared_bytes=kernel.shared_bytes,
        blocks_per_processor=kernel.resident,
    )
    return Plan(schedules=(schedule,), dispatches=(dispatch,), estimates=(partial(microseconds, kernel, target),))


def microseconds(kernel: ThinKernel, target: Target, costs: Costs) -> float:
    """The time of memory, of a block's chain of loads and of the instructions, blended as their 3-norm."""
    (groups, m, n, k), schedule, fit = kernel.gemm.typical, kernel.schedule, costs[ThinCosts]
    n *= kernel.gemm.parts
    row_tiles = ceil_div(m, schedule.rows) + (0.5 if kernel.gemm.ragged and m >= schedule.rows else 0)
    tiles, steps = max(groups * row_tiles * ceil_div(n, schedule.columns), 1), ceil_div(k, kernel.depth)
    bits, per_processor = kernel.stream.dtype.bits, math.ceil(tiles / target.processors)
    run_bytes = schedule.warps * kernel.depth * bits / 8
    memory = groups * n * k * bits / 8 / (target.memory_gb_per_s * 1e3) * (1 + fit.short_run_bytes / run_bytes)
    instructions = (
        kernel.depth / 32 * (schedule.columns * (fit.decoding * (bits < 16) + schedule.rows / 16) + schedule.rows / 4)
    )
    instructions, clocks_per_us = instructions + _STEP_INSTRUCTIONS, target.clock_ghz * 1e3
    turn = fit.latency_us / max(schedule.stages - 1, 1) + instructions * fit.clocks_of_a_warp / clocks_per_us
    waits = math.ceil(per_processor / kernel.resident) * (fit.tile_us + ceil_div(steps, schedule.warps) * turn)
    work = per_processor * (steps * instructions + _TILE_INSTRUCTIONS * schedule.warps)
    work /= fit.instructions_per_clock * clocks_per_us
    return fit.launch_us + (memory**3 + waits**3 + work**3) ** (1 / 3)

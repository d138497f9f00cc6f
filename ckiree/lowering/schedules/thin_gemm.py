"""A GEMM with few rows, as in decoding, on NVIDIA's GPUs. Its time is that of reading b.

So b goes straight from memory to registers, where it is decoded, and is the 16-row operand of mma.sync. Each lane reads
a whole vector of the depth: any order of the depth will do, if a has the same. A block's warps take the steps in turn.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial

from ckiree.dialects import nvvm
from ckiree.dialects.control import fold, loop, when
from ckiree.dialects.dtypes import BF16, F16, F32, I32, DType
from ckiree.dialects.memory import Pointer
from ckiree.dialects.values import Bool, Int, Value, ceil_div, constant, maximum, minimum, round_up, select, unravel
from ckiree.dialects.warp_matrix import mma_sync
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.dispatch import Dispatch
from ckiree.lowering.kernel.engines import operand_type
from ckiree.lowering.kernel.epilogue import finish_vector
from ckiree.lowering.kernel.fetching import Fetch, Raw, stream_of
from ckiree.lowering.kernel.scope import Scope
from ckiree.lowering.kernel.tile_walk import Grid, Work, fill_spare_rows, most_tiles, walk
from ckiree.lowering.schedules.costs import FITTED, Costs
from ckiree.lowering.schedules.plan import Plan
from ckiree.lowering.spec.expressions import Load, converted, step
from ckiree.lowering.spec.specs import Gemm, Operand
from ckiree.lowering.targets import Target

_ROWS, _COLUMNS, _QUAD = 8, 16, 4  # An instruction's, and the lanes that share one of those.
_MOST_ROWS = 32
_REGISTER_FILE, _OTHER_REGISTERS, _MOST_REGISTERS = 65536, 24, 232
_DECODING, _STEP_INSTRUCTIONS, _TILE_INSTRUCTIONS = 3, 40, 200  # The first is for each number.
_MOST_BLOCKS, _RESERVED_BYTES = 16, 1024
_QUEUES_SHARE = 0.85  # The rest is L1, for a and the scales.
_CANDIDATES = 2

Sums = list[list[Value]]  # For each 16 columns and each 8 rows.


@dataclass(frozen=True, kw_only=True)
class ThinGemm:
    rows: int
    columns: int
    warps: int
    lanes: int  # Of a vector of the depth.
    vectors: int  # That a lane reads from a column in one step.
    stages: int  # Steps of b in a lane's own queue, in shared memory.


@dataclass(frozen=True, kw_only=True)
class ThinCosts:
    launch_us: float
    short_run_bytes: float  # Each run that a block reads from a column takes as long as one so much longer.
    latency_us: float  # Of a step's loads.
    tile_us: float
    clocks_of_a_warp: float  # From one of its instructions to the next.
    instructions_per_clock: float  # Of warps, on one processor.


@dataclass(frozen=True)
class ThinKernel:
    gemm: Gemm
    schedule: ThinGemm
    dtype: DType
    stream: Load  # The large array behind b.
    target: Target

    @cached_property
    def operands(self) -> tuple[Operand, Operand]:
        return self.gemm.a, self.gemm.b_of_part

    @cached_property
    def fetches(self) -> list[Fetch]:
        given = self.stream if self.schedule.stages else None
        return [Fetch((each.value,), "k", self.schedule.lanes, own) for each, own in zip(self.operands, (None, given))]

    @property
    def vector_bytes(self) -> int:
        return self.schedule.lanes * self.stream.dtype.bits // 8

    @property
    def table_bytes(self) -> int:
        return self.schedule.warps * self.schedule.rows * self.schedule.columns * F32.bytes

    @property
    def stage_bytes(self) -> int:
        return self.schedule.warps * self.schedule.columns * self.depth * self.stream.dtype.bits // 8

    @property
    def shared_bytes(self) -> int:
        return self.table_bytes + self.schedule.stages * self.stage_bytes

    @property
    def depth(self) -> int:
        """Of a warp's step."""
        return _QUAD * self.schedule.lanes * self.schedule.vectors

    @cached_property
    def resident(self) -> int:
        """Blocks on a processor. A thread holds two steps' loads, and one vector of each operand in the making."""
        schedule = self.schedule
        lines = schedule.rows // _ROWS, schedule.columns // _ROWS
        loaded = sum(count * (2 * schedule.vectors * each.registers + 2) for count, each in zip(lines, self.fetches))
        registers = loaded + schedule.rows * schedule.columns // 32 + _OTHER_REGISTERS
        registers = round_up(registers + schedule.lanes, 8)
        by_memory = self.target.shared_bytes * _QUEUES_SHARE // (self.shared_bytes + _RESERVED_BYTES)
        by_registers = _REGISTER_FILE // (registers * 32 * schedule.warps) * (registers <= _MOST_REGISTERS)
        return int(min(by_memory, by_registers, _MOST_BLOCKS))

    def emit(self, blocks: Int, block: Block) -> None:
        schedule = self.schedule
        grid = Grid(rows=schedule.rows, columns=schedule.columns // self.gemm.parts, depth=self.depth, blocks=blocks)
        end = walk(block, self.gemm, grid, lambda work, _: self._finish(block, work, self._multiply(block, work)))
        fill_spare_rows(block, self.gemm, end, blocks, block.thread, 32 * schedule.warps)

    def _lines(self, block: Block, work: Work) -> list[list[Scope]]:
        """The lane's rows of a, and its columns of b. Those past the end repeat the first."""
        own, width = block.lane // _QUAD, self.schedule.columns // self.gemm.parts
        rows = (work.row + first + own for first in range(0, self.schedule.rows, _ROWS))
        columns = (
            (first // width, work.column + first % width + own) for first in range(0, self.schedule.columns, _ROWS)
        )
        return [
            [work.scope.bind(m=select(m < work.row_end, m, work.row)).hoist(self.operands[0]) for m in rows],
            [
                work.scope.bind(part=part, n=select(n < work.n, n, work.column)).hoist(self.operands[1])
                for part, n in columns
            ],
        ]

    def _multiply(self, block: Block, work: Work) -> Sums:
        schedule, lines = self.schedule, self._lines(block, work)
        is_whole = self.gemm.k.multiple() % self.depth == 0

        def vectors(step: Int, side: int) -> Iterator[tuple[Scope, Bool]]:
            """By depth, then by line: a scope whose depth exists, and whether the vector counts."""
            first = (minimum(step, work.steps - 1) * schedule.vectors * _QUAD + block.lane % _QUAD) * schedule.lanes
            for vector, line in itertools.product(range(schedule.vectors), lines[side]):
                k = first + vector * _QUAD * schedule.lanes
                exists = is_whole or k < work.k
                scope = line.bind(k=select(exists, k, 0))
                yield scope, exists & scope.holds(self.operands[side].guard)

        def start(step: Int) -> list[list[Raw]]:
            return [
                [fetch.start(scope, counts if operand.guard else True) for scope, counts in vectors(step, side)]
                for side, (fetch, operand) in enumerate(zip(self.fetches, self.operands))
            ]

        def queue(turn: Int, number: int) -> Pointer:
            place = (number * 32 * schedule.warps + block.thread) * self.vector_bytes
            return block.shared + (turn % schedule.stages * self.stage_bytes + place + self.table_bytes)

        def enqueue(turn: Int) -> None:
            step = block.warp + turn * schedule.warps
            with when(step < work.steps):
                for number, (scope, counts) in enumerate(vectors(step, 1)):
                    valid = counts if self.operands[1].guard else True
                    nvvm.copy_async(queue(turn, number), scope.pointer(self.stream), self.vector_bytes, valid=valid)
            nvvm.commit_copies()

        def words(turn: Int, side: int, loaded: list[Raw]) -> Iterator[list[Value]]:
            value, step = converted(self.operands[side].value, self.dtype), block.warp + turn * schedule.warps
            for number, ((scope, counts), raw) in enumerate(zip(vectors(step, side), loaded)):
                if self.fetches[side].given:
                    raw = [*raw, queue(turn, number).cast(I32).load(self.vector_bytes // I32.bytes)]
                vector = self.fetches[side].finish(scope, raw).evaluate(value, along="k", lanes=schedule.lanes)
                yield select(counts, vector.bitcast(I32), 0).elements()

        zeros = [[constant(0, F32, 4)] * (schedule.rows // _ROWS) for _ in range(schedule.columns // _COLUMNS)]
        first = start(block.warp)

        for turn in range(schedule.stages - 1):
            enqueue(turn)

        @fold(0, ceil_div(work.steps - block.warp, schedule.warps), (zeros, first))
        def state(turn: Value, state: tuple[Sums, list[list[Raw]]]) -> tuple[Sums, list[list[Raw]]]:
            (sums, loaded), following = state, start(block.warp + (turn + 1) * schedule.warps)
            if schedule.stages:
                enqueue(turn + (schedule.stages - 1))
                nvvm.wait_for_copies(schedule.stages - 1)
            a, b = (words(turn, side, each) for side, each in enumerate(loaded))
            for _ in range(schedule.vectors):
                rows = [next(a) for _ in sums[0]]
                for held in sums:
                    low, high = next(b), next(b)
                    for at, (number, row) in itertools.product(range(0, len(low), 2), enumerate(rows)):
                        left = [low[at], high[at], low[at + 1], high[at + 1]]
                        held[number] = mma_sync(self.dtype, left, row[at : at + 2], held[number])
            return sums, following

        return state[0]

    def _finish(self, block: Block, work: Work, sums: Sums) -> None:
        """The warps' sums meet in shared memory, by warp, row and column."""
        schedule, table = self.schedule, block.shared.cast(F32)
        area, width = schedule.rows * schedule.columns, schedule.columns // self.gemm.parts
        own = table + (block.warp * area + block.lane % _QUAD * 2 * schedule.columns + block.lane // _QUAD)
        for across, held in enumerate(sums):
            for down, four in enumerate(held):
                for number, each in enumerate(four.elements()):
                    row, column = down * _ROWS + number % 2, across * _COLUMNS + number // 2 * _ROWS
                    (own + (row * schedule.columns + column)).store(each)
        block.sync()
        for index in loop(block.thread, (work.row_end - work.row) * width, 32 * schedule.warps):
            row, column = unravel(index, (0, width))
            with when(work.column + column < work.n):
                totals = []
                for part in range(self.gemm.parts):
                    place = table + (row * schedule.columns + column + part * width)
                    head, *others = ((place + warp * area).load() for warp in range(schedule.warps))
                    totals.append(sum(others, head))
                scope = work.scope.bind(m=work.row + row, n=work.column + column)
                finish_vector(scope, self.gemm.epilogue, "n", totals)
        block.sync()


def candidates(gemm: Gemm, target: Target, breadth: int = 0) -> Iterator[Plan]:
    ranked = sorted(kernels(gemm, target), key=lambda kernel: microseconds(kernel, target, FITTED))
    yield from (plan_of(kernel, target) for kernel in ranked[: breadth or _CANDIDATES])


def kernels(gemm: Gemm, target: Target) -> Iterator[ThinKernel]:
    dtype, epilogue, m = operand_type(gemm, target), gemm.epilogue, gemm.typical[1]
    is_plain = not (epilogue.totals or epilogue.terms or gemm.options.tile or (gemm.options.split_k or 1) > 1)
    if not (target.is_cuda and dtype in (F16, BF16) and is_plain and gemm.k.static and m <= _MOST_ROWS):
        return
    a, b = (stream_of(each.value, "k", gemm.k) for each in (gemm.a, gemm.b_of_part))
    if not a or not b or min(a[1], b[1]) < _ROWS:
        return
    guards, a_loads = [each.guard for each in (gemm.a, gemm.b) if each.guard], gemm.a.value.find(Load)
    for lanes, rows, columns, warps, vectors, stages in itertools.product(
        {b[1], max(b[1] // 2, _ROWS)}, (8, 16, 32), (16, 32, 64), (1, 2, 4, 8, 16), (1, 2, 4), (0, 2, 3, 4, 6)
    ):
        is_even = all(step(each, "k", lanes) == 0 for each in guards)
        is_even &= all(step(load.offset, "k", lanes) in (0, 1) for load in a_loads)
        if is_even and columns % (_ROWS * gemm.parts) == 0 and rows < 4 * max(m, _QUAD):
            schedule = ThinGemm(rows=rows, columns=columns, warps=warps, lanes=lanes, vectors=vectors, stages=stages)
            if (kernel := ThinKernel(gemm, schedule, dtype, b[0], target)).resident:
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
        kernel.depth / 32 * (schedule.columns * (_DECODING * (bits < 16) + schedule.rows / 16) + schedule.rows / 4)
    )
    instructions, clocks_per_us = instructions + _STEP_INSTRUCTIONS, target.clock_ghz * 1e3
    turn = fit.latency_us / max(schedule.stages - 1, 1) + instructions * fit.clocks_of_a_warp / clocks_per_us
    waits = math.ceil(per_processor / kernel.resident) * (fit.tile_us + ceil_div(steps, schedule.warps) * turn)
    work = per_processor * (steps * instructions + _TILE_INSTRUCTIONS * schedule.warps)
    work /= fit.instructions_per_clock * clocks_per_us
    return fit.launch_us + (memory**3 + waits**3 + work**3) ** (1 / 3)

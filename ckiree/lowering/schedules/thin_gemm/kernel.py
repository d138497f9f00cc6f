"""A GEMM with few rows, as in decoding, on NVIDIA's GPUs. Its time is that of reading b.

So no panel is shared: each lane reads whole vectors of b's depth, decodes them in its registers, and makes them the
16-row operand of mma.sync. Any order of the depth will do, if a has the same. A block's warps take the steps in turn.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from ckiree.dialects import nibbles, nvvm
from ckiree.dialects.control import fold, loop, when
from ckiree.dialects.dtypes import F32, I32, DType
from ckiree.dialects.memory import Pointer
from ckiree.dialects.values import Bool, Int, Value, ceil_div, constant, minimum, round_up, select, unravel
from ckiree.dialects.warp_matrix import mma_sync
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.epilogue import finish_vector
from ckiree.lowering.kernel.fetching import Fetch, Raw
from ckiree.lowering.kernel.scope import Scope
from ckiree.lowering.kernel.tile_walk import Grid, Work, fill_spare_rows, walk
from ckiree.lowering.spec.expressions import Load, converted
from ckiree.lowering.spec.specs import Gemm, Operand
from ckiree.lowering.targets import Target

ROWS, _COLUMNS, QUAD = 8, 16, 4  # An instruction's, and the lanes that share one of those.
_REGISTER_FILE, _OTHER_REGISTERS, _MOST_REGISTERS = 65536, 24, 232
_MOST_BLOCKS, _RESERVED_BYTES = 16, 1024
_QUEUES_SHARE = 0.85  # The rest is L1, for a and the scales.

Sums = list[list[Value]]  # For each 16 columns and each 8 rows.


@dataclass(frozen=True, kw_only=True)
class ThinGemm:
    rows: int
    columns: int
    warps: int
    lanes: int  # Of a vector of the depth.
    vectors: int  # That a lane reads from a column in one step.
    stages: int  # Steps of b in a lane's own queue, in shared memory. With none, it loads them itself.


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
        a, b = (Fetch((each.value,), "k", self.schedule.lanes) for each in self.operands)
        return [a, replace(b, given=self.stream if self.schedule.stages else None, shuffled=b.can_shuffle)]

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
        return QUAD * self.schedule.lanes * self.schedule.vectors

    @cached_property
    def resident(self) -> int:
        """Blocks on a processor. A thread holds two steps' loads, and one vector of each operand in the making."""
        schedule = self.schedule
        lines = schedule.rows // ROWS, schedule.columns // ROWS
        loaded = sum(count * (2 * schedule.vectors * each.registers + 2) for count, each in zip(lines, self.fetches))
        registers = loaded + schedule.rows * schedule.columns // 32 + _OTHER_REGISTERS
        registers = round_up(registers + schedule.lanes, 8)
        by_memory = self.target.shared_bytes * _QUEUES_SHARE // (self.shared_bytes + _RESERVED_BYTES)
        by_registers = _REGISTER_FILE // (registers * 32 * schedule.warps) * (registers <= _MOST_REGISTERS)
        return int(min(by_memory, by_registers, _MOST_BLOCKS))

    def emit(self, blocks: Int, block: Block) -> None:
        schedule = self.schedule
        grid = Grid(rows=schedule.rows, columns=schedule.columns // self.gemm.parts, depth=self.depth, blocks=blocks)
        end, _ = walk(block, self.gemm, grid, lambda work, _: self._finish(block, work, self._multiply(block, work)))
        fill_spare_rows(block, self.gemm, end, blocks, block.thread, 32 * schedule.warps)

    def _lines(self, block: Block, work: Work) -> list[list[Scope]]:
        """The lane's rows of a, and its columns of b. Those past the end repeat the first."""
        own, width = block.lane // QUAD, self.schedule.columns // self.gemm.parts
        rows = (work.row + first + own for first in range(0, self.schedule.rows, ROWS))
        columns = (
            (first // width, work.column + first % width + own) for first in range(0, self.schedule.columns, ROWS)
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
            first = (minimum(step, work.steps - 1) * schedule.vectors * QUAD + block.lane % QUAD) * schedule.lanes
            for vector, line in itertools.product(range(schedule.vectors), lines[side]):
                k = first + vector * QUAD * schedule.lanes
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
                pairs = select(counts, vector.bitcast(I32), 0).elements()
                yield nibbles.shuffle(pairs) if side == 0 and self.fetches[1].shuffled else pairs

        zeros = [[constant(0, F32, 4)] * (schedule.rows // ROWS) for _ in range(schedule.columns // _COLUMNS)]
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
        own = table + (block.warp * area + block.lane % QUAD * 2 * schedule.columns + block.lane // QUAD)
        for across, held in enumerate(sums):
            for down, four in enumerate(held):
                for number, each in enumerate(four.elements()):
                    row, column = down * ROWS + number % 2, across * _COLUMNS + number // 2 * ROWS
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

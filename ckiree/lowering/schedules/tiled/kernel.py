"""The portable GPU GEMM, shaped as CK's is: copy panels to shared memory, multiply them, shuffle the sums out."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import Any

from ckiree.dialects import amdgpu, nvvm, wgmma
from ckiree.dialects.control import fold, loop, when
from ckiree.dialects.dtypes import F32
from ckiree.dialects.memory import Pointer
from ckiree.dialects.pieces import SCALES
from ckiree.dialects.tile import Tile
from ckiree.dialects.values import Int, Value, constant, pack, round_up, select, unravel, value_of
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.copier import Copier, Fetched, can_copy_async, copier_for
from ckiree.lowering.kernel.engines import AmdMatrix, Engine, Fma, MmaSync, Source, Wgmma
from ckiree.lowering.kernel.epilogue import finish
from ckiree.lowering.kernel.epilogue.fragments import Destination, Fragment, Row, Team
from ckiree.lowering.kernel.epilogue.shuffle import PART_RUN, Shuffle, shuffle_bytes
from ckiree.lowering.kernel.panel import ALIGNMENT, Panel
from ckiree.lowering.kernel.sides import Side
from ckiree.lowering.kernel.tile_walk import Grid, Work, fill_spare_rows, walk
from ckiree.lowering.schedules.partial_sums import Results
from ckiree.lowering.schedules.tiled.direct_load import DirectCopier
from ckiree.lowering.schedules.tiled.overflow import largest_finite, without_false_overflows
from ckiree.lowering.schedules.tiled.transfers import PaddedCopier, ThreadCluster, Transfer, store_cluster
from ckiree.lowering.spec.specs import Gemm
from ckiree.lowering.targets import Target

_SHUFFLE_BYTES = 34 << 10

_State = tuple[list[list[Value]], list[list[Fetched]]]  # The sums, and each operand's step that waits in registers.


@dataclass(frozen=True, kw_only=True)
class TiledGemm:
    """Teams of threads, `teams_m` by `teams_n`, each run a grid of the engine's instructions."""

    instruction: str
    rows: int
    columns: int
    depth: int
    teams_m: int
    teams_n: int
    stages: int
    splits: int


@dataclass(frozen=True)
class TiledKernel:
    gemm: Gemm
    target: Target
    schedule: TiledGemm
    engine: Engine
    sides: tuple[Side, Side]
    results: Results
    transfers: tuple[Transfer | None, ...] = (None, None)  # For each operand, if it moves as a CK tile says.
    loads_directly: bool = False
    holds_a_step: bool = False  # Whether one more step is loaded ahead, and waits in registers.

    @property
    def _ck_tile(self) -> Tile:
        """The tile whose shuffle is followed. Its fields are made for AMD's matrix instructions."""
        return isinstance(self.engine, AmdMatrix) and self.gemm.options.tile or Tile()

    @property
    def prefetch(self) -> int:
        return max(self.schedule.stages - 1, 1) + self.holds_a_step

    @property
    def overlaps(self) -> bool:
        return self.holds_a_step and isinstance(self.engine, Wgmma)

    @property
    def reads_ahead(self) -> bool:
        """Whether factors come from shared memory while those before them are multiplied, across steps too."""
        is_deep = self.schedule.stages > 2 and self.schedule.depth > self.engine.depth
        return isinstance(self.engine, MmaSync) and is_deep and all(map(self.is_async, self.sides, self.panels))

    @property
    def threads(self) -> int:
        return self.schedule.teams_m * self.schedule.teams_n * self.engine.threads

    @cached_property
    def panels(self) -> list[Panel]:
        schedule, engine = self.schedule, self.engine
        return [
            transfer.panel
            if transfer
            else Panel(
                dtype=dtype,
                count=count,
                depth=schedule.depth,
                k_major=side.k_major or not engine.transposes,
                pieces=engine.pieces,
            )
            for side, transfer, dtype, count in zip(
                self.sides, self.transfers, engine.operand_types, (schedule.rows, schedule.columns)
            )
        ]

    @property
    def stage_bytes(self) -> int:
        return sum(round_up(panel.bytes, ALIGNMENT) for panel in self.panels)

    def is_async(self, side: Side, panel: Panel) -> bool:
        return self.target.is_cuda and self.schedule.stages > 1 and can_copy_async(side, panel)

    @cached_property
    def shuffle(self) -> tuple[int, int]:
        """The rows and columns of sums that go through shared memory at once."""
        schedule, room = self.schedule, max(self.schedule.stages * self.stage_bytes, _SHUFFLE_BYTES)
        row_unit = schedule.teams_m * self.engine.rows
        column_unit = math.lcm(schedule.teams_n * self.engine.columns, PART_RUN * self.gemm.parts)
        shapes = [
            (rows, columns)
            for rows in range(row_unit, schedule.rows + 1, row_unit)
            for columns in range(column_unit, schedule.columns + 1, column_unit)
            if schedule.rows % rows == 0 and schedule.columns % columns == 0
        ]
        tile = self._ck_tile
        asked = [
            (rows, columns)
            for rows, columns in shapes
            if tile.c_shuffle_m_xdl in (None, rows // row_unit)
            and tile.c_shuffle_n_xdl in (None, columns // (schedule.teams_n * self.engine.columns))
            and self._shuffle_bytes(rows, columns) <= self.target.shared_bytes
        ]
        shapes = asked or shapes
        fitting = [shape for shape in shapes if self._shuffle_bytes(*shape) <= room]
        return max(fitting, key=lambda shape: (math.prod(shape), shape[1])) if fitting else shapes[0]

    @cached_property
    def store_cluster(self) -> ThreadCluster | None:
        if self.results.along != "n":
            return None
        rows, columns = self.shuffle
        return store_cluster(self._ck_tile, rows, columns // self.gemm.parts, self.results.lanes, self.threads)

    def _shuffle_bytes(self, rows: int, columns: int) -> int:
        return shuffle_bytes(rows, columns, self.gemm.sum_type)

    @property
    def shared_bytes(self) -> int:
        return max(self.schedule.stages * self.stage_bytes, self._shuffle_bytes(*self.shuffle))

    def emit(self, blocks: Int, block: Block) -> None:
        schedule = self.schedule
        columns = schedule.columns // self.gemm.parts
        grid = Grid(rows=schedule.rows, columns=columns, depth=schedule.depth, splits=schedule.splits, blocks=blocks)
        multiply = (
            self._multiply_pieces if self.overlaps else self._multiply_ahead if self.reads_ahead else self._multiply
        )
        end, _ = walk(block, self.gemm, grid, lambda work, _: self._write(block, work, multiply(block, work)))
        fill_spare_rows(block, self.gemm, end, blocks, block.thread, self.threads)

    def _starts(self, block: Block) -> list[list[Int]]:
        """The first row, and the first column, of each instruction of this thread's team."""
        schedule, engine = self.schedule, self.engine
        team = unravel(block.thread // engine.threads, (schedule.teams_m, schedule.teams_n))
        axes = zip(
            team, (schedule.teams_m, schedule.teams_n), (engine.rows, engine.columns), (schedule.rows, schedule.columns)
        )
        return [[mine * size + first for first in range(0, total, teams * size)] for mine, teams, size, total in axes]

    def _copiers(self, block: Block, work: Work) -> list[Copier]:
        thread, threads = value_of(block.thread), self.threads
        if self.loads_directly:
            return [DirectCopier(work, *each, thread, threads, run=PART_RUN) for each in zip(self.sides, self.panels)]
        return [
            PaddedCopier(work, side, transfer, thread, threads, run=PART_RUN)
            if transfer
            else copier_for(work, side, panel, thread, threads, run=PART_RUN, is_async=self.is_async(side, panel))
            for side, panel, transfer in zip(self.sides, self.panels, self.transfers)
        ]

    def _bases(self, block: Block, step: Int) -> list[Pointer]:
        first = block.shared + step % self.schedule.stages * self.stage_bytes
        return [first, first + round_up(self.panels[0].bytes, ALIGNMENT)]

    def _multiply_pieces(self, block: Block, work: Work) -> Fragment:
        """wgmma runs by itself, so the threads meanwhile store the next step and load the one after it."""
        engine, starts, copiers = self.engine, self._starts(block), self._copiers(block, work)
        is_exact = engine.pieces == 3  # The instruction's own additions would then lose too much.

        def advance(step: Int, held: list[list[Fetched]], largest: Value) -> tuple[list[list[Fetched]], Value]:
            following = []
            for copier, base, fetched in zip(copiers, self._bases(block, step), held):
                for store in copier.stores(base, fetched):
                    store()
                largest = reduce(largest_finite, map(copier.masked, fetched), largest) if is_exact else largest
                following.append(copier.fetch(step + 1))
            return following, largest

        zeros = [[engine.zeros() for _ in starts[1]] for _ in starts[0]]

        @fold(0, work.steps, (zeros, *advance(0, [copier.fetch(0) for copier in copiers], constant(0, F32))))
        def state(step: Value, state: Any) -> Any:
            totals, held, largest = state
            nvvm.fence_async_proxy()
            block.sync()
            a, b = map(Source, self.panels, self._bases(block, step), starts)
            so_far: Any = [[None] * len(row) for row in totals] if is_exact else totals
            sums = engine.multiply(block.thread % engine.threads, a, b, so_far)
            held, largest = advance(step + 1, held, largest)
            engine.finish()
            if is_exact:
                add = partial(wgmma.added, scale=SCALES[engine.pieces] ** -2)
                sums = [list(map(add, *rows)) for rows in zip(totals, sums)]
            return sums, held, largest

        sums, depth = self._fragment(block, state[0]), self.schedule.depth
        return (
            without_false_overflows(block, self.threads, work, self.sides, depth, sums, state[2]) if is_exact else sums
        )

    def _multiply_ahead(self, block: Block, work: Work) -> Fragment:
        """The barrier comes before a step's last products, which then hide the reading of the next step's first."""
        engine, starts, copiers = self.engine, self._starts(block), self._copiers(block, work)
        ahead, depths = self.schedule.stages - 1, range(engine.depth, self.schedule.depth, engine.depth)

        def factors(step: Int, k: int) -> Any:
            a, b = map(Source, self.panels, self._bases(block, step), starts)
            return engine.factors(block.thread % engine.threads, a, b, k)

        def first_factors(step: Int) -> Any:
            nvvm.wait_for_copies(ahead - 1)
            block.sync()
            return factors(step, 0)

        with when(work.steps > 0):
            for step in loop(0, ahead):
                for copier, base in zip(copiers, self._bases(block, step)):
                    copier.start(step, base)
                nvvm.commit_copies()

        @fold(0, work.steps, ([[engine.zeros() for _ in starts[1]] for _ in starts[0]], first_factors(0)))
        def state(step: Value, state: Any) -> Any:
            sums, held = state
            for number, k in enumerate(depths):
                sums, held = engine.accumulate(held, sums), factors(step, k)
                for copier, base in list(zip(copiers, self._bases(block, step + ahead)))[number :: len(depths)]:
                    copier.start(step + ahead, base)
            nvvm.commit_copies()
            following = first_factors(step + 1)
            return engine.accumulate(held, sums), following

        nvvm.wait_for_copies(0)
        return self._fragment(block, state[0])

    def _multiply(self, block: Block, work: Work) -> Fragment:
        schedule, engine, starts = self.schedule, self.engine, self._starts(block)
        ahead = max(schedule.stages - 1, 1)
        copiers = self._copiers(block, work)
        any_async, bases = any(map(self.is_async, self.sides, self.panels)), partial(self._bases, block)

        def start_copies(step: Int) -> list[Callable[[], None]]:
            pending = [store for copier, base in zip(copiers, bases(step)) for store in copier.start(step, base)]
            if any_async:
                nvvm.commit_copies()
            return pending

        def hold(step: Int) -> list[list[Fetched]]:
            return [copier.fetch(step) for copier in copiers if self.holds_a_step]

        def release(step: Int, held: list[list[Fetched]]) -> None:
            for copier, base, fetched in zip(copiers, bases(step), held):
                for store in copier.stores(base, fetched):
                    store()

        with when(work.steps > 0):
            for step in loop(0, ahead):
                for store in start_copies(step):
                    store()

        @fold(0, work.steps, ([[engine.zeros() for _ in starts[1]] for _ in starts[0]], hold(ahead)))
        def state(step: Value, state: _State) -> _State:
            sums, held = state
            if any_async:
                nvvm.wait_for_copies(ahead - 1)
            if self.loads_directly:
                amdgpu.wait_for_loads()
            if isinstance(engine, Wgmma) and not all(copier.is_async for copier in copiers):
                nvvm.fence_async_proxy()
            block.sync()
            if self.holds_a_step:
                release(step + ahead, held)
                pending, held = [], hold(step + ahead + 1)
            else:
                pending = start_copies(step + ahead)
            a, b = map(Source, self.panels, bases(step), starts)
            sums = engine.multiply(block.thread % engine.threads, a, b, sums)
            engine.finish()
            if not self.target.is_cuda:
                if isinstance(engine, Fma):  # Plain arithmetic would sink below the stores to LDS, and their waits.
                    sums = [[pack([amdgpu.pinned(x) for x in each.elements()]) for each in row] for row in sums]
                amdgpu.keep_order()  # Else LLVM waits for the next step's loads before it multiplies.
            if schedule.stages == 1:
                block.sync()
            for store in pending:
                store()
            return sums, held

        if any_async:
            nvvm.wait_for_copies(0)
        return self._fragment(block, state[0])

    def _write(self, block: Block, work: Work, sums: Fragment) -> None:
        def locate(row: Int) -> Row:
            exists = work.row + row < work.row_end
            return Row(
                work.scope.bind(m=select(not reads_missing_rows or exists, work.row + row, 0)), exists, work.column
            )

        epilogue, (rows, columns), cluster = self.results.epilogue, self.shuffle, self.store_cluster
        reads_missing_rows = bool(epilogue.totals or epilogue.terms)
        lines = work.row // self.schedule.rows, work.column // self.schedule.columns
        destination = Destination(
            locate=locate, along="n", end=work.n, multiple=self.gemm.n, parts=self.gemm.parts, lines=lines
        )
        team = Team(
            thread=block.thread,
            threads=self.threads,
            memory=block.shared,
            memory_bytes=self.shared_bytes,
            sync=block.sync,
        )
        shuffle = Shuffle(
            rows=rows,
            columns=columns,
            along=self.results.along,
            lanes=self.results.lanes,
            threads=cluster.threads if cluster else self.threads,
            place_of=partial(cluster.place_of_vector, self.results.lanes) if cluster else None,
        )
        finish(block, epilogue, sums, destination, team, shuffle)

    def _fragment(self, block: Block, sums: list[list[Value]]) -> Fragment:
        """The fragments of all a thread's instructions, as one."""
        schedule, engine = self.schedule, self.engine
        fragments = [
            [engine.fragment(block.thread % engine.threads, each, *self.panels) for each in row] for row in sums
        ]
        team_m, team_n = unravel(block.thread // engine.threads, (schedule.teams_m, schedule.teams_n))
        one = fragments[0][0]
        return Fragment(
            rows=one.rows.repeated(team_m, schedule.teams_m, schedule.rows),
            columns=one.columns.repeated(team_n, schedule.teams_n, schedule.columns),
            run=one.run,
            sums=[list(itertools.chain(*line)) for row in fragments for line in zip(*(each.sums for each in row))],
        )

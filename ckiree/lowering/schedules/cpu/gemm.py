"""GEMM on the CPU: each task packs a panel of b, and sweeps it with register tiles that broadcast a's elements."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ckiree.dialects import simd
from ckiree.dialects.control import branch, fold, loop
from ckiree.dialects.dtypes import I8, I64
from ckiree.dialects.memory import GENERIC, Pointer
from ckiree.dialects.values import Bool, Int, Value, ceil_div, maximum, minimum, round_up, select, unravel, value_of
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.epilogue.mending import mended
from ckiree.lowering.kernel.tile_walk import Grid, Work, fill_spare_rows, walk
from ckiree.lowering.schedules.cpu.fetching import Fetch, Fetcher, Runs, list_bytes
from ckiree.lowering.schedules.cpu.gemm_factors import has_packed_b, reads_in_place
from ckiree.lowering.schedules.cpu.lanes import Lanes, Write, is_contiguous, write_all
from ckiree.lowering.schedules.cpu.moves import Region, ScratchPanel, allocate, clear, pack, source_of
from ckiree.lowering.schedules.cpu.products import Multiplier, Sums
from ckiree.lowering.schedules.cpu.strips import strip_starts
from ckiree.lowering.schedules.partial_sums import Results
from ckiree.lowering.spec.expressions import Expr
from ckiree.lowering.spec.specs import Gemm

_PACKED_TILES = 16  # The register tiles whose rows of a are packed at once.
_MOST_PREFETCHING_TURNS = 32

Rows = Callable[[int, Value], Value]  # Reads a word of one of a register tile's rows of a.


@dataclass(frozen=True, kw_only=True)
class CpuGemm:
    """A task's part of the product, and the register tile that sweeps it."""

    rows: int
    columns: int
    depth: int
    register_rows: int
    register_vectors: int
    tasks: int = 1
    splits: int = 1


@dataclass(frozen=True)
class CpuGemmKernel:
    gemm: Gemm
    multiplier: Multiplier
    schedule: CpuGemm

    @cached_property
    def in_place(self) -> bool:
        return reads_in_place(self.gemm, self.multiplier, self.schedule.depth)

    @cached_property
    def has_packed_b(self) -> bool:
        return has_packed_b(self.gemm, self.multiplier) and self.schedule.columns % self.multiplier.lanes == 0

    @cached_property
    def prefetched_bytes(self) -> int:
        """In each step of a register tile. Packed weights come from memory, which few rows do not make up for."""
        schedule = self.schedule
        turns = ceil_div(min(self.gemm.typical[1], schedule.rows), schedule.register_rows) // schedule.register_vectors
        is_worth_it = self.has_packed_b and 0 < turns <= _MOST_PREFETCHING_TURNS
        return ceil_div(self.multiplier.target.vector_bytes, turns) if is_worth_it else 0

    @cached_property
    def strip(self) -> int:
        """The output columns of a register tile. Its vectors are shared among their parts."""
        return self.schedule.register_vectors // self.gemm.parts * self.multiplier.lanes

    @cached_property
    def grid(self) -> Grid:
        schedule = self.schedule
        return Grid(
            rows=schedule.rows,
            columns=schedule.columns // self.gemm.parts,
            depth=schedule.depth,
            splits=schedule.splits,
            blocks=schedule.tasks,
            band=1,  # Cores do not share that cache.
            row_unit=0 if schedule.rows % schedule.register_rows else schedule.register_rows,
        )

    @property
    def is_one_step(self) -> bool:
        return self.gemm.k.static is not None and self.gemm.k.static <= self.schedule.depth

    @cached_property
    def panels(self) -> tuple[ScratchPanel, ScratchPanel, ScratchPanel]:
        """Of a, of b, and of the sums between steps. If a stays in place, its panel is a row of zeros."""
        schedule, multiplier, parts = self.schedule, self.multiplier, self.gemm.parts
        rows, words = round_up(schedule.rows, schedule.register_rows), multiplier.words(schedule.depth)
        a = {"m": 1 if self.in_place else min(rows, _PACKED_TILES * schedule.register_rows), "k": words}
        source = source_of(self.gemm.a.value, "mk")
        if not self.in_place and is_contiguous(source, "m"):  # Broadcasts suit either order.
            a = dict(reversed(a.items()))
        columns = round_up(self.grid.columns, self.strip)
        return (
            ScratchPanel(a, multiplier),
            ScratchPanel({"k": words * (not self.has_packed_b), "part": parts, "n": columns}, multiplier, self.strip),
            ScratchPanel({"m": 0 if self.is_one_step else rows, "part": parts, "n": columns}, multiplier, self.strip),
        )

    @property
    def row_steps(self) -> int:
        """Of the innermost loop, in a typical row of register tiles."""
        depth = max(min(self.schedule.depth, self.gemm.typical[3]), 1)
        return self.multiplier.words(depth) * ceil_div(self.grid.columns, self.strip)

    @cached_property
    def fetched(self) -> dict[str, Runs]:
        """A row of register tiles' part of a and of the result, where those are too large to be in the cache."""
        (groups, m, n, k), schedule, found = self.gemm.typical, self.schedule, {}
        result = Results.of(self.gemm, schedule.splits).epilogue.place
        parts = {
            "k": (self.gemm.a.plain if self.in_place else None, k, schedule.depth),
            "n": (result, n, self.grid.columns),
        }
        for name, (load, length, most) in parts.items():
            if load and groups * m * length * load.dtype.bytes > self.multiplier.target.cache_bytes:
                found[name] = Runs.of(load, {"m": schedule.register_rows, name: min(length, most)}, self.row_steps)
        return {name: runs for name, runs in found.items() if runs}

    @property
    def panel_bytes(self) -> int:
        return sum(panel.bytes for panel in self.panels)

    @property
    def scratch_bytes(self) -> int:
        return self.panel_bytes + list_bytes(self.multiplier.target) * bool(self.fetched)

    def emit(self, block: Block) -> None:
        starts = [*allocate(block.shared, self.panels), block.shared + self.panel_bytes]
        if self.in_place and self.gemm.a.guard:
            clear(self.panels[0], starts[0])
        end, _ = walk(block, self.gemm, self.grid, lambda work, _: _Task(self, work, *starts).emit())
        fill_spare_rows(block, self.gemm, end, self.grid.blocks, 0, 1)


@dataclass(frozen=True)
class _Task:
    """One tile of the output."""

    kernel: CpuGemmKernel
    work: Work
    a_start: Pointer
    b_start: Pointer
    sums_start: Pointer
    list_start: Pointer

    def emit(self) -> None:
        kernel, work, schedule = self.kernel, self.work, self.kernel.schedule
        rows, packed_rows = work.row_end - work.row, kernel.panels[0].sizes["m"]
        steps = maximum(work.steps, 1)  # An empty sum is written too.
        for step in [0] if kernel.is_one_step else loop(0, steps):
            k_start = work.k_start + step * schedule.depth
            depth = select(work.steps > 0, minimum(work.k - k_start, schedule.depth), 0)
            if not kernel.has_packed_b:
                self._pack_b(k_start, depth)
            for first in [0] if kernel.in_place else loop(0, rows, packed_rows):
                count = rows if kernel.in_place else minimum(rows - first, packed_rows)
                if not kernel.in_place:
                    self._pack_a(first, count, k_start, depth)
                for row in loop(0, count, schedule.register_rows):
                    a = self._rows_in_place(row, k_start) if kernel.in_place else self._packed_rows(row)
                    fetch = self._fetching(first + row + schedule.register_rows, k_start, depth, step + 1 >= steps)
                    for column in loop(0, self._columns, kernel.strip):
                        self._tile(a, first + row, column, depth, step, steps, fetch)

    def _fetching(self, row: Int, k_start: Int, depth: Int, is_last_step: Bool) -> Fetch:
        """What fetches a little of a later row of register tiles."""
        kernel, work, schedule = self.kernel, self.work, self.kernel.schedule
        if not kernel.fetched:
            return lambda: None
        origin, extents = {"m": work.row + row, "k": k_start, "n": work.column}, {"k": depth, "n": self._columns}
        region, exists = self._region(origin, extents | {"m": schedule.register_rows}), work.row + row < work.row_end
        blocks = [(runs, region, exists & (name == "k" or is_last_step)) for name, runs in kernel.fetched.items()]
        return Fetcher.of(blocks, kernel.row_steps, self.list_start).step

    @cached_property
    def _columns(self) -> Int:
        size, n = self.kernel.grid.columns, self.work.n
        is_whole = self.kernel.gemm.n.multiple() % size == 0 and size % self.kernel.strip == 0
        return size if is_whole else minimum(n - self.work.column, size)

    def _region(self, origin: dict[str, Int], extents: dict[str, Int], guard: Expr | None = None) -> Region:
        grid, multiplier = self.kernel.grid, self.kernel.multiplier
        sizes = {"n": (grid.columns, multiplier.lanes), "k": (grid.depth, multiplier.lanes * multiplier.per_word)}
        return Region(
            scope=self.work.scope,
            multiplier=multiplier,
            origin=origin,
            extents=extents,
            conditions=[guard] if guard else [],
            aligned=frozenset(name for name, (size, lanes) in sizes.items() if size % lanes == 0),
        )

    def _pack_a(self, first: Int, count: Int, k_start: Int, depth: Int) -> None:
        a = self.kernel.gemm.a
        region = self._region({"m": self.work.row + first, "k": k_start}, {"m": count, "k": depth}, a.guard)
        pack(a.value, region, self.kernel.panels[0], self.a_start, "k", "k")

    def _pack_b(self, k_start: Int, depth: Int) -> None:
        b, origin = self.kernel.gemm.b_of_part, {"part": 0, "n": self.work.column, "k": k_start}
        extents = {"part": self.kernel.gemm.parts, "n": self._columns, "k": depth}
        pack(b.value, self._region(origin, extents, b.guard), self.kernel.panels[1], self.b_start, "k", "k")

    def _packed_rows(self, row: Int) -> Rows:
        panel = self.kernel.panels[0]
        start = self.a_start.cast(self.kernel.multiplier.word) + panel.offset({"m": row})
        return lambda i, k: (start + panel.offset({"k": k}) + panel.offset({"m": i})).load()

    def _rows_in_place(self, row: Int, k_start: Int) -> Rows:
        """Rows past the end repeat the last."""
        a, work, starts = self.kernel.gemm.a, self.work, []
        assert a.plain
        for i in range(self.kernel.schedule.register_rows):
            scope = work.scope.bind(m=minimum(work.row + row + i, work.row_end - 1), k=k_start)
            address = select(scope.holds(a.guard), scope.pointer(a.plain).address, self.a_start.address)
            starts.append(Pointer.at(address, GENERIC).cast(self.kernel.multiplier.word))
        return lambda i, k: (starts[i] + k).load()

    def _columns_of_b(self, column: Int, step: Int) -> Callable[[int, int, Value], Value]:
        """Reads the vector of a part, so many columns on, at a word of the step."""
        kernel, work, lanes, panel = self.kernel, self.work, self.kernel.multiplier.lanes, self.kernel.panels[1]
        if not kernel.has_packed_b:
            b = self.b_start.cast(kernel.multiplier.word) + panel.offset({"n": column})
            return lambda part, n, k: (b + panel.offset({"k": k}) + panel.offset({"part": part, "n": n})).load(lanes)
        scope = work.scope.bind(part=0, k=work.k_start + step * kernel.schedule.depth)
        columns = [work.column + column + n for n in range(0, kernel.strip, lanes)]
        starts = strip_starts(scope, kernel.gemm.b_of_part.value, "n", columns, kernel.gemm.n.static or 0, lanes)
        return lambda _, n, k: (starts[n // lanes] + k * lanes).load(lanes, aligned=1)

    def _coming_b(self, row: Int, column: Int, step: Int, steps: Int) -> Pointer:
        """This register tile's share of the next step's panel, or else of that of the next columns."""
        kernel, work, schedule = self.kernel, self.work, self.kernel.schedule
        part, vector = unravel(row // schedule.register_rows, (0, schedule.register_vectors))
        is_last = step + 1 >= steps
        scope = work.scope.bind(
            part=0,
            k=work.k_start + select(is_last, 0, (step + 1) * schedule.depth),
            n=work.column + column + vector * kernel.multiplier.lanes + select(is_last, schedule.columns, 0),
        )
        assert kernel.gemm.b_of_part.plain
        return scope.pointer(kernel.gemm.b_of_part.plain).cast(I8) + part * (schedule.depth * kernel.prefetched_bytes)

    def _tile(self, a: Rows, row: Int, column: Int, depth: Int, step: Int, steps: Int, fetch: Fetch) -> None:
        kernel, multiplier = self.kernel, self.kernel.multiplier
        sums_panel = kernel.panels[2]
        vectors = [(part, n) for part in range(kernel.gemm.parts) for n in range(0, kernel.strip, multiplier.lanes)]
        terms = [((i, *vector), i, vector) for i in range(kernel.schedule.register_rows) for vector in vectors]
        b = self._columns_of_b(column, step)
        coming = self._coming_b(row, column, step, steps) if kernel.prefetched_bytes else None
        kept = self.sums_start.cast(multiplier.sum_type) + sums_panel.offset({"m": row, "n": column})
        places = {place: kept + sums_panel.offset(dict(zip(("m", "part", "n"), place))) for place, _, _ in terms}

        zeros = dict.fromkeys(places, multiplier.zeros())

        def multiply(columns: int) -> Sums:
            needed = [term for term in terms if term[2][1] < columns]

            @fold(value_of(0, I64), multiplier.words(depth), {place: zeros[place] for place, _, _ in needed})
            def sums(k: Value, sums: Sums) -> Sums:
                fetch()
                if coming:
                    simd.prefetch(coming + k * kernel.prefetched_bytes)
                return multiplier.add_products(sums, needed, lambda i: a(i, k), lambda at: b(at[0], at[1], k))

            return zeros | sums

        def narrowest(columns: int) -> Sums:
            """Where rows have a run-time length, their last tile skips up to half of its vectors."""
            fewer = columns - multiplier.lanes
            may_end = kernel.gemm.n.static is None and 2 * fewer >= kernel.strip and self._columns - column <= fewer
            return branch(may_end, lambda: narrowest(fewer), lambda: multiply(columns), zeros)

        sums = narrowest(kernel.strip)
        if kernel.is_one_step:
            return self._write(sums, row, column)
        totals = branch(
            step > 0,
            lambda: {place: total + places[place].load(multiplier.lanes) for place, total in sums.items()},
            lambda: sums,
            sums,
        )

        def keep() -> None:
            for place, total in totals.items():
                places[place].store(total)

        branch(step + 1 < steps, keep, lambda: self._write(totals, row, column))

    def _write(self, sums: Sums, row: Int, column: Int) -> None:
        kernel, work, lanes = self.kernel, self.work, self.kernel.multiplier.lanes
        region = self._region({"m": work.row, "n": work.column}, {"n": self._columns})
        epilogue = Results.of(kernel.gemm, kernel.schedule.splits).epilogue

        def locate(at: Sequence[Int]) -> Lanes:
            found = region.lanes({"m": row + at[0], "n": column + at[2]}, "n", lanes, kernel.strip)
            return replace(found, exist=at[0] == 0 or work.row + row + at[0] < work.row_end)

        if epilogue.terms:
            sums = mended(work.scope, epilogue.terms, sums, locate)
        places = [(i, n) for i in range(kernel.schedule.register_rows) for n in range(0, kernel.strip, lanes)]
        parts = range(kernel.gemm.parts)
        write_all([Write(locate((i, 0, n)), epilogue.stores, [sums[i, each, n] for each in parts]) for i, n in places])

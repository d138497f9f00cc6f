"""Reductions on the CPU: tasks that keep vectors of partial results in registers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

from ckiree.dialects import simd
from ckiree.dialects.control import branch, loop, when
from ckiree.dialects.dtypes import I64
from ckiree.dialects.values import Int, Value, ceil_div, pack, select, unravel, value_of
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.combining import Combiner, Partial, lanes_of, pairwise_tree
from ckiree.lowering.kernel.epilogue import finish_vector
from ckiree.lowering.kernel.epilogue.mending import SumGrid, WholeRun, mended
from ckiree.lowering.kernel.epilogue.stores import store_sums
from ckiree.lowering.kernel.scope import Scope
from ckiree.lowering.schedules.reduce import forms
from ckiree.lowering.schedules.reduce.forms import SPLIT, Form
from ckiree.lowering.spec.epilogues import Terms
from ckiree.lowering.spec.expressions import Apply, Digit, Extent, Load, Poly
from ckiree.lowering.spec.sizes import divides, extent, is_one, typical
from ckiree.lowering.spec.specs import Reduction
from ckiree.lowering.spec.strides import count, innermost_run

_ROWS_AHEAD, _BYTES_AHEAD = 4, 8192
_CACHED_BYTES = 16 << 20  # A larger input seldom stays in the last cache.


@dataclass(frozen=True, kw_only=True)
class CpuReduce:
    """A step reads `vectors` vectors: along the kept axis, for a panel of results, or else along the reduced one."""

    along_kept: bool
    vector: int
    vectors: int
    rows: int  # Along the reduced axis, the results whose lanes are combined together.
    tasks: int  # Over the results.
    splits: int  # Over the elements behind each result. A second dispatch combines them.

    @property
    def table_bytes(self) -> int:
        """For a tile's vectors of values, or of positions."""
        return self.rows * self.vector * I64.bytes


def emit(form: Form, schedule: CpuReduce, block: Block) -> None:
    (_Columns if schedule.along_kept else _Rows)(form, schedule, block).emit()


def outer_and_run(spec: Reduction, sizes: Mapping[str, Extent]) -> tuple[dict[str, Extent], dict[str, Extent]]:
    run = innermost_run(sizes, forms.source(spec))
    return {name: size for name, size in sizes.items() if name not in run}, run


def joined(spec: Reduction) -> Reduction | None:
    """If each row follows the last in memory, their elements along the one name "j"."""
    sizes = spec.kept | spec.reduced
    elements = spec.elements.flattened("j", sizes)
    if elements.find(Digit):
        return None
    return replace(spec, kept={}, reduced={"j": count(sizes)}, elements=elements, position=None)


class _Task:
    def __init__(self, form: Form, schedule: CpuReduce, block: Block) -> None:
        self.form, self.schedule, self.block = form, schedule, block
        self.combiner = Combiner.of(form.bulk, form.dtypes, block.target)
        self.task: Int = block.index % schedule.tasks
        self.split: Int = block.index // schedule.tasks if schedule.splits > 1 else 0
        self.scope = block.scope.bind(**{SPLIT: self.split})

    def pieces(self, total: Extent) -> tuple[Value, Value]:
        """This task's range of the results' panels or tiles."""
        return _share(total, self.task, self.schedule.tasks)

    def write(self, flat: Reduction, scope: Scope, total: Partial) -> None:
        finish_vector(scope, flat.epilogue, "m", self.combiner.sums(total))

    def sweep(
        self, combiner: Combiner, steps: Extent, lanes: Sequence[int], batch: Callable[[Value], list[Partial]]
    ) -> list[Partial]:
        """Combines this split's share of the steps."""
        splits = self.schedule.splits
        return combiner.accumulate(*_share(steps, self.split, splits), ceil_div(steps, splits), lanes, batch)


class _Columns(_Task):
    """Each panel of adjacent results is summed down its rows. A run's last panel ends in ever narrower vectors."""

    def emit(self) -> None:
        spec = self.form.bulk
        outer, run = outer_and_run(spec, spec.kept)
        width = self.schedule.vector * self.schedule.vectors
        whole, rest, panels = count(run) // width, extent(count(run) % width), ceil_div(count(run), width)
        # The hardware does not foresee the jump to a panel's next row.
        prefetch = (
            not is_one(panels) and typical(count(spec.reduced)) > 4 * _ROWS_AHEAD and forms.is_kept_innermost(spec)
        )
        for index in loop(*self.pieces(count(outer) * panels)):
            row, panel = self.scope.bind(m_outer=index // panels), index % panels
            branch(
                panel < whole if whole and rest else not rest,
                lambda: self._panel(row, panel * width, width, prefetch=prefetch),
                lambda: self._last_panel(row, whole * width, rest, prefetch=prefetch),
            )

    def _last_panel(self, row: Scope, first: Extent, columns: Extent, *, prefetch: bool) -> None:
        if isinstance(columns, int):
            return self._panel(row, value_of(first, I64), columns, prefetch=prefetch)
        vector = self.schedule.vector
        for width in dict.fromkeys((vector, min(vector, 4), 1)):
            end = first + columns // width * width
            for column in loop(value_of(first, I64), end, width):
                self._panel(row, column, width, prefetch=prefetch)
            first, columns = end, columns % width

    def _flat(self, spec: Reduction) -> Reduction:
        outer, run = outer_and_run(self.form.bulk, self.form.bulk.kept)
        return forms.flattened(spec, m_outer=outer, m=run, r=spec.reduced)

    def _panel(self, row: Scope, first: Int, columns: int, *, prefetch: bool) -> None:
        lanes = _vectors_covering(columns, self.schedule.vector)
        scopes = [row.bind(m=first + sum(lanes[:index])) for index in range(len(lanes))]
        totals = self._totals(self.form.bulk, scopes, lanes, prefetch)
        if self.form.rest:
            totals = list(map(self.combiner.merge, totals, self._totals(self.form.rest, scopes, lanes, False)))
        flat = self._flat(self.form.bulk)
        if terms := flat.epilogue.terms:
            totals = [(each,) for each in _mended_panel(row, terms, first, [total for (total,) in totals])]
        for scope, total in zip(scopes, totals):
            store_sums(scope, flat.epilogue.stores, "m", self.combiner.sums(total))

    def _totals(self, spec: Reduction, scopes: list[Scope], lanes: list[int], prefetch: bool) -> list[Partial]:
        combiner, (flat, column_part) = (
            Combiner.of(spec, self.form.dtypes, self.block.target),
            _positions_by_row(self._flat(spec)),
        )

        def batch(r: Value) -> list[Partial]:
            if prefetch:
                _prefetch(flat, scopes[0].bind(r=r + _ROWS_AHEAD), sum(lanes))
            return [combiner.read(flat, each.bind(r=r), "m", size) for each, size in zip(scopes, lanes)]

        totals = self.sweep(combiner, count(spec.reduced), lanes, batch)
        if column_part is None:
            return totals
        offsets = [each.evaluate(column_part, along="m", lanes=size) for each, size in zip(scopes, lanes)]
        return [(value, at + offset.resize(at.dtype)) for (value, at), offset in zip(totals, offsets)]


def _mended_panel(row: Scope, terms: Terms, first: Int, sums: list[Value]) -> list[Value]:
    """Vectors of one width share the code that takes a sum again."""
    vectors = {(start,): each for start, each in zip(accumulate((each.lanes for each in sums), initial=0), sums)}
    for lanes in dict.fromkeys(each.lanes for each in sums):
        alike: SumGrid = {at: each for at, each in vectors.items() if each.lanes == lanes}
        vectors |= mended(row, terms, alike, lambda at: WholeRun(row.bind(m=first + at[0]), "m", lanes))
    return list(vectors.values())


def _positions_by_row(flat: Reduction) -> tuple[Reduction, Poly | None]:
    """With positions that are the same in all columns, and what each column must add to them at the end."""
    if flat.position is None or not flat.position.names & flat.kept.keys():
        return flat, None
    by_row = flat.position.rewrite(dict.fromkeys(flat.kept, 0))
    by_column = flat.position - by_row
    return (flat, None) if "r" in by_column.names else (replace(flat, position=by_row), by_column)


class _Rows(_Task):
    """Each result is summed into one vector. A tile of such vectors then has its lanes combined all at once."""

    def __init__(self, form: Form, schedule: CpuReduce, block: Block) -> None:
        super().__init__(form, schedule, block)
        assert not form.rest
        outer, run = outer_and_run(form.bulk, form.bulk.reduced)
        self.flat = forms.flattened(form.bulk, m=form.bulk.kept, r_outer=outer, r=run)

    def emit(self) -> None:
        rows, results = self.schedule.rows, self.flat.kept["m"]
        is_short = self.flat.reduced["r"] in range(1, self.schedule.vector)
        for tile in loop(*self.pieces(results // rows)):
            totals = self._short_rows(tile * rows, rows) if is_short else self._tile(tile * rows, rows)
            self.write(self.flat, self.scope.bind(m=tile * rows), totals)
        if not divides(rows, results):
            with when(value_of(self.task).eq(0)):
                for m in loop(value_of(results - results % rows, I64), results):
                    total = self._short_rows(m, 1) if is_short else self._tile(m, 1)
                    self.write(self.flat, self.scope.bind(m=m), total)

    def _short_rows(self, first: Value, rows: int) -> Partial:
        """A vector holds several rows, so the tile is read as one run."""
        spec, length = joined(self.form.bulk), typical(self.flat.reduced["r"])
        assert spec
        scopes = [self.scope.bind(j=first * length + index * rows) for index in range(length)]
        self._read_ahead(spec, scopes[0], rows * length)
        elements = [lane for each in scopes for lane in lanes_of(self.combiner.read(spec, each, "j", rows))]
        if position := self.flat.position:
            places = (self.scope.bind(m=first + m, r_outer=0, r=r) for m in range(rows) for r in range(length))
            positions = (each.evaluate(position).resize(self.form.dtypes[1]) for each in places)
            elements = [(value, at) for (value,), at in zip(elements, positions)]
        return self._across_rows(self.combiner.follow, elements, rows)

    def _tile(self, first: Value, rows: int) -> Partial:
        if rows == 1:
            return self.combiner.across_lanes(self._row(first))
        # The vectors wait in memory, so that the code of a row is emitted once.
        vector, size = self.schedule.vector, self.schedule.table_bytes
        tables = [(self.block.shared + number * size).cast(dtype) for number, dtype in enumerate(self.form.dtypes)]
        for row in loop(value_of(0, I64), rows):
            for table, part in zip(tables, self._row(first + row)):
                (table + row * vector).store(part)
        vectors = (tuple((table + row * vector).load(vector) for table in tables) for row in range(rows))
        return self._across_rows(self.combiner.merge, [lane for each in vectors for lane in lanes_of(each)], rows)

    def _row(self, m: Value) -> Partial:
        """Its runs in steps of several vectors, and then the ends of the runs."""
        vector, vectors, run = self.schedule.vector, self.schedule.vectors, self.flat.reduced["r"]
        row, width = self.scope.bind(m=m), vector * vectors
        whole, rest = run // width, extent(run % width)

        def step(outer: Int, number: Int) -> list[Partial]:
            inside, start = row.bind(r_outer=outer), number * width
            self._read_ahead(self.flat, inside.bind(r=start), width)
            return [self._read(inside, start + number * vector) for number in range(vectors)]

        def end(index: Value) -> list[Partial]:
            inside = row.bind(r_outer=index)
            if not isinstance(rest, int) or not isinstance(run, int):
                return [self._run_time_end(inside, whole * width)]
            self._read_ahead(self.flat, inside.bind(r=run - rest), rest)
            parts = [self._read(inside, start) for start in range(run - rest, run - vector + 1, vector)]
            return parts + ([self._read_last(inside)] if run % vector else [])

        runs, lanes, totals = self.flat.reduced["r_outer"], [vector] * vectors, []
        if not isinstance(whole, int):  # A division would take longer than its step.
            totals += self.combiner.accumulate(
                0, runs, runs, lanes, lambda outer: self.sweep(self.combiner, whole, lanes, partial(step, outer))
            )
        elif whole:
            totals += self.sweep(self.combiner, runs * whole, lanes, lambda at: step(*unravel(at, (runs, whole))))
        if rest:
            totals += self.sweep(
                self.combiner, runs, [vector] * (ceil_div(rest, vector) if isinstance(run, int) else 1), end
            )
        return pairwise_tree(self.combiner.merge, totals or [self.combiner.neutral(vector)])

    def _run_time_end(self, run: Scope, first: Extent) -> Partial:
        """Whole vectors from `first`, and then the last elements of a run, which may be shorter than a vector."""
        vector, length, combiner = self.schedule.vector, self.flat.reduced["r"], self.combiner

        def read_lanes() -> Partial:
            return _packed([combiner.read(self.flat, run.bind(r=r), "r", 1, length > r) for r in range(vector)])

        (total,) = combiner.accumulate(
            first // vector, length // vector, 1, [vector], lambda number: [self._read(run, number * vector)]
        )
        if divides(vector, length):
            return total
        return combiner.merge(total, branch(length >= vector, lambda: self._read_last(run), read_lanes, total))

    def _read_ahead(self, spec: Reduction, scope: Scope, elements: int) -> None:
        """With several instructions for each line, a core alone does not look far enough ahead in uncached memory."""
        load, bulk = forms.source(self.form.bulk), self.form.bulk
        is_one_stream = self.flat.reduced["r_outer"] == 1
        is_short = typical(self.flat.reduced["r"]) < 4 * self.schedule.vectors * self.schedule.vector
        is_busy = is_short or bulk.position or bulk.elements.find(Apply)
        if (
            load
            and is_one_stream
            and is_busy
            and typical(count(bulk.kept | bulk.reduced)) * load.dtype.bytes > _CACHED_BYTES
        ):
            _prefetch(spec, scope, elements, _BYTES_AHEAD // load.dtype.bytes)

    def _read(self, run: Scope, start: Int) -> Partial:
        return self.combiner.read(self.flat, run.bind(r=start), "r", self.schedule.vector)

    def _read_last(self, run: Scope) -> Partial:
        """The vector that ends with the run, but neutral where it overlaps the one before."""
        vector, length = self.schedule.vector, self.flat.reduced["r"]
        shifted = forms.rewritten(self.flat, {"r": Poly.of("r") + (length - vector)})
        is_new = simd.lane_numbers(vector) >= vector - length % vector
        parts = zip(self.combiner.read(shifted, run.bind(r=0), "r", vector), self.combiner.neutral(vector))
        return tuple(select(is_new, *each) for each in parts)

    def _across_rows(
        self, combine: Callable[[Partial, Partial], Partial], elements: list[Partial], rows: int
    ) -> Partial:
        """The totals of rows that lie one after another. Each pass combines neighbours, a whole vector at a time."""
        vector = self.schedule.vector
        while (length := len(elements) // rows) > 1:
            padding = [self.combiner.neutral()] * (length % 2)
            even = [each for row in range(rows) for each in elements[row * length : (row + 1) * length] + padding]
            pairs = (even[start : start + 2 * vector] for start in range(0, len(even), 2 * vector))
            elements = [lane for each in pairs for lane in lanes_of(combine(_packed(each[::2]), _packed(each[1::2])))]
        return _packed(elements)


def _prefetch(spec: Reduction, scope: Scope, elements: int, ahead: int = 0) -> None:
    """Asks for so many elements of the main input, from `ahead` past the scope's."""
    load = forms.source(spec)
    if load and not load.offset.find(Load):  # Past the last row, a table of addresses has no entry.
        start = scope.pointer(load)
        for offset in range(ahead, ahead + elements, simd.LINE_BYTES // load.dtype.bytes):
            simd.prefetch(start + offset)


def _packed(partials: Sequence[Partial]) -> Partial:
    return tuple(map(pack, zip(*partials)))


def _share(total: Extent, part: Int, parts: int) -> tuple[Value, Value]:
    """The range of one of `parts` even shares."""
    part = value_of(part, I64)
    return value_of(part * total // parts, I64), value_of((part + 1) * total // parts, I64)


def _vectors_covering(size: int, widest: int) -> list[int]:
    """Widths that add up to `size`, so ordered that each vector starts at a multiple of its width."""
    return [widest] * (size // widest) + [
        1 << bit for bit in reversed(range(widest.bit_length() - 1)) if size >> bit & 1
    ]

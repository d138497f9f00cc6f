"""A tile of pixels with all their channels, on its way to and from shared memory.

A thread keeps to one vector of channels, so what depends only on those is read once, and its totals need no exchange.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

from ckiree.dialects import nvvm, wgmma
from ckiree.dialects.combiners import identity
from ckiree.dialects.control import State, branch, fold, loop, when
from ckiree.dialects.dtypes import DType
from ckiree.dialects.memory import Pointer
from ckiree.dialects.values import Bool, Int, Value, ceil_div, constant, minimum, round_up, select
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.combining import combined, pairwise_tree
from ckiree.lowering.kernel.epilogue.regrouped import CHUNK_COLUMNS, VECTOR
from ckiree.lowering.kernel.panel import Panel
from ckiree.lowering.kernel.scope import Scope
from ckiree.lowering.spec.epilogues import LINE, Epilogue, Total
from ckiree.lowering.spec.expressions import Digit, Load
from ckiree.lowering.spec.parts import Parts

ROW, CHANNEL = "row", "channel"


@dataclass(frozen=True, kw_only=True, eq=False)
class Tile:
    """So many `rows` of a matrix, which has `extent` of them. Threads take whole rows in each pass."""

    parts: Parts  # In terms of ROW and CHANNEL.
    dtype: DType
    channels: int
    extent: int
    rows: int = wgmma.ROWS
    most_loaded: int  # The registers that a thread's loads may have in flight.
    copy: Load | None = None  # Where `fill` also writes.

    @property
    def vectors(self) -> int:
        return self.channels // VECTOR

    @cached_property
    def passes(self) -> int:
        return ceil_div(self.rows, wgmma.THREADS // self.vectors)

    @cached_property
    def rows_in_pass(self) -> int:
        return ceil_div(self.rows, self.passes)

    @property
    def pass_registers(self) -> int:
        return self.parts.stream_bytes * VECTOR // 4

    @cached_property
    def batch(self) -> int:
        """The passes whose loads start together."""
        most = max(1, self.most_loaded // max(self.pass_registers, 4))
        return ceil_div(self.passes, ceil_div(self.passes, most))

    @property
    def images(self) -> list[Load]:
        """The streams that have a row of their own for each of the tile's."""
        return [each for each in self.parts.streams if CHANNEL in each.names and not each.offset.find(Digit)]

    def panel(self, *, sums_rows: bool = False) -> Panel:
        """The same memory serves as an operand whose depth is the channels, or else the rows."""
        width = round_up(self.channels, CHUNK_COLUMNS)
        count, depth = (width, self.rows) if sums_rows else (self.rows, width)
        return Panel(dtype=self.dtype, count=count, depth=depth, k_major=not sums_rows)

    def prefetch(self, block: Block, first: Int) -> None:
        """Asks L2 for the rows from `first`, of those images in which they follow one another."""
        dense = [each for each in self.images if each.offset.stride(ROW).static == self.channels]
        with when(block.thread.eq(0) & (first + self.rows <= self.extent)):
            for load in (each for each in dense if each.offset.rewrite({CHANNEL: 0}).multiple() % VECTOR == 0):
                start = block.scope.bind(**{ROW: first, CHANNEL: 0}).pointer(load)
                nvvm.prefetch_run(start, self.rows * self.channels * load.dtype.bytes)

    def fill(self, block: Block, memory: Pointer, first: Int) -> None:
        """Computes the rows from `first`. Those past the extent are zero."""

        def store(scope: Scope, row: Value, is_own: Bool, given: list[Value], state: tuple[()]) -> tuple[()]:
            value = scope.evaluate(self.parts.values[0], along=CHANNEL, lanes=VECTOR, sums=given)
            if self.copy:
                scope.pointer(self.copy).store(value, where=is_own & self._exists(first + row))
            value = select(self._exists(first + row), value, 0)
            self.panel().place(memory, row, scope.names[CHANNEL]).store(value, where=is_own)
            return state

        self._sweep(block, first, store, ())

    def finish(self, block: Block, memory: Pointer, first: Int, epilogue: Epilogue, totals: list[Value]) -> list[Value]:
        """Passes the rounded sums in memory through the epilogue, whose stores and totals are the parts' values."""

        def finish_row(scope: Scope, row: Value, is_own: Bool, given: list[Value], so_far: list[Value]) -> list[Value]:
            def finished() -> list[Value]:
                sums = [self.panel().place(memory, row, scope.names[CHANNEL]).load(VECTOR), *given]
                values = [scope.evaluate(each, along=CHANNEL, lanes=VECTOR, sums=sums) for each in self.parts.values]
                for each, value in zip(epilogue.stores, values):
                    scope.pointer(each.place).store(value)
                terms = zip(epilogue.totals, so_far, values[len(epilogue.stores) :])
                return [combined(block.target, each.combiner, *pair) for each, *pair in terms]

            return branch(is_own & self._exists(first + row), finished, lambda: so_far, so_far)

        return self._sweep(block, first, finish_row, totals)

    def neutral_totals(self, epilogue: Epilogue) -> list[Value]:
        types = (each.dtype for each in self.parts.values[len(epilogue.stores) :])
        return [constant(identity(each.combiner, dtype), dtype, VECTOR) for each, dtype in zip(epilogue.totals, types)]

    def write_total(self, block: Block, memory: Pointer, total: Total, own: Value, line: Int) -> None:
        """Combines the threads' parts in `memory`, in a fixed order and in the total's own type."""
        table = memory.cast(own.dtype)
        block.sync()
        (table + block.thread * VECTOR).store(own)
        block.sync()
        for channel in loop(block.thread, self.channels, wgmma.THREADS):
            parts = ((table + channel + row * self.channels).load() for row in range(self.rows_in_pass))
            widened = [block.scope.convert(each, total.place.dtype) for each in parts]
            value = pairwise_tree(partial(combined, block.target, total.combiner), widened)
            block.scope.bind(**{CHANNEL: channel, LINE: line}).pointer(total.place).store(value)

    def _exists(self, row: Value) -> Bool:
        return self.extent % self.rows == 0 or row < self.extent

    def _sweep(
        self, block: Block, first: Int, body: Callable[[Scope, Value, Bool, list[Value], State], State], state: State
    ) -> State:
        """Gives `body` each of the thread's rows, whether it is the thread's own, and the values of the parts."""
        thread = nvvm.opaque(block.thread)  # Or the fixed values of all tiles would stay in registers.
        scope = block.scope.bind(**{CHANNEL: thread % self.vectors * VECTOR})
        fixed = [scope.evaluate(each, along=CHANNEL, lanes=VECTOR) for each in self.parts.fixed]
        has_rows = self.rows_in_pass * self.vectors == wgmma.THREADS or thread < self.rows_in_pass * self.vectors
        step = self.batch * self.rows_in_pass
        is_whole = has_rows is True and self.rows % step == 0

        def take_batch(start: Int, state: State) -> State:
            rows = [thread // self.vectors + start + each for each in range(0, step, self.rows_in_pass)]
            # A row that is not there reads another, since a branch would make each load wait for the last.
            places = [first + (row if is_whole else minimum(row, self.rows - 1)) for row in rows]
            places = [minimum(each, self.extent - 1) if self.extent % self.rows else each for each in places]
            scopes = [scope.bind(**{ROW: each}) for each in places]
            loaded = [[at.evaluate(each, along=CHANNEL, lanes=VECTOR) for each in self.parts.streams] for at in scopes]
            for at, row, streams in zip(scopes, rows, loaded):
                state = body(at, row, is_whole or (row < self.rows) & has_rows, streams + fixed, state)
            return state

        if step >= self.rows:
            return take_batch(0, state)
        return fold(0, self.rows, state, step)(take_batch)

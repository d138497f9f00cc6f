"""CK's shuffle: sums pass through shared memory, so that the stores run in a loop, in whole vectors along any axis."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from ckiree.dialects.control import loop, when
from ckiree.dialects.dtypes import DType
from ckiree.dialects.memory import VECTOR_BYTES, Pointer
from ckiree.dialects.values import Int, Value, pack, select, unravel
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.epilogue.fragments import Destination, Fragment, Team
from ckiree.lowering.kernel.epilogue.stores import store_sums
from ckiree.lowering.spec.epilogues import Epilogue

PART_RUN = 16  # A tile's columns go to the parts in turn, in runs of this.
_VECTORS_IN_FLIGHT = 4


def shuffle_bytes(rows: int, columns: int, dtype: DType) -> int:
    return rows * (columns * dtype.bytes + VECTOR_BYTES)


@dataclass(frozen=True, kw_only=True)
class Shuffle:
    """A pass takes so many `rows` and `columns`. Its first `threads` threads store vectors of `lanes` sums `along`."""

    rows: int
    columns: int
    along: str
    lanes: int
    threads: int
    # The row and the column of a thread's vector, from its number, unless threads take them in turn.
    place_of: Callable[[Int, Int], tuple[Int, Int]] | None = None

    def __call__(self, block: Block, epilogue: Epilogue, sums: Fragment, destination: Destination, team: Team) -> None:
        dtype, runs = sums.sums[0][0].dtype, sums.runs()
        staged, pitch = team.memory.cast(dtype), self.columns + VECTOR_BYTES // dtype.bytes
        passes = (sums.rows.count // self.rows, sums.columns.count // self.columns)
        for this_pass in loop(0, math.prod(passes)):
            team.sync()
            for number in range(math.prod(passes)):
                with when(this_pass.eq(number)):
                    for (row, column), run in runs.items():
                        if [row // self.rows, column // self.columns] == unravel(number, passes):
                            row, column = sums.rows.first + row % self.rows, sums.columns.first + column % self.columns
                            (staged + (row * pitch + column)).store(run)
            team.sync()
            self._store(epilogue, destination, team.thread, staged, pitch, unravel(this_pass, passes))
        team.sync()

    def _store(
        self, epilogue: Epilogue, destination: Destination, thread: Int, staged: Pointer, pitch: int, at: list[Int]
    ) -> None:
        parts, by_rows = destination.parts, self.along == destination.along
        columns = self.columns // parts
        vectors = self.rows * columns // self.lanes
        batch = math.gcd(vectors // self.threads, _VECTORS_IN_FLIGHT) if vectors % self.threads == 0 else 1
        for first in loop(select(thread < self.threads, thread, vectors), vectors, self.threads * batch):
            pending = []
            for vector in (first + number * self.threads for number in range(batch)):
                if self.place_of:
                    row, column = self.place_of(thread, vector)
                else:
                    row, column = unravel(vector * self.lanes, (0, columns if by_rows else self.rows))[:: by_rows or -1]
                start = staged + (row * pitch + column // PART_RUN * (PART_RUN * parts) + column % PART_RUN)
                values = [_read(start + part * PART_RUN, self.lanes, 1 if by_rows else pitch) for part in range(parts)]
                pending.append((at[0] * self.rows + row, at[1] * columns + column, values))
            for row, column, values in pending:
                located = destination.locate(row)
                column += located.first
                with when(located.exists & (column < destination.end)):
                    store_sums(located.scope.bind(**{destination.along: column}), epilogue.stores, self.along, values)


def _read(first: Pointer, lanes: int, stride: int) -> Value:
    return first.load(lanes) if stride == 1 else pack([(first + lane * stride).load() for lane in range(lanes)])

"""How a tile's sums lie in its threads' registers, and where they belong."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ckiree.dialects import wgmma
from ckiree.dialects.memory import Pointer
from ckiree.dialects.values import Bool, Int, Value, pack
from ckiree.lowering.kernel.scope import Scope
from ckiree.lowering.spec.expressions import Poly


@dataclass(frozen=True, kw_only=True)
class Lines:
    """A thread's rows, or its columns, out of the tile's `count`: `first` plus each of the `offsets`."""

    first: Int
    offsets: Sequence[int]
    count: int
    masks: Sequence[int]  # Lanes whose numbers differ by these hold other lines.
    warp: Int = 0  # So do the other `warps`.
    warps: int = 1

    def repeated(self, team: Int, teams: int, count: int) -> Lines:
        """For a larger tile, whose blocks of these lines go to the teams in turn."""
        return replace(
            self,
            first=self.first + team * self.count,
            offsets=[start + offset for start in range(0, count, teams * self.count) for offset in self.offsets],
            count=count,
            warp=self.warp + team * self.warps,
            warps=self.warps * teams,
        )


@dataclass(frozen=True, kw_only=True)
class Fragment:
    """A thread's sums, by row and column. Each `run` of its columns is adjacent."""

    rows: Lines
    columns: Lines
    run: int
    sums: Sequence[Sequence[Value]]

    @staticmethod
    def of_wgmma(thread: Int, registers: Sequence[Value], warps: int = wgmma.THREADS // 32) -> Fragment:
        """mma.sync has the same layout, in one warp."""
        rows = Lines(
            first=wgmma.row(thread, 0),
            offsets=(0, 8),
            count=16 * warps,
            masks=(4, 8, 16),
            warp=thread // 32 % warps,
            warps=warps,
        )
        own = [[number for number in range(len(registers)) if wgmma.row(0, number) == row] for row in rows.offsets]
        offsets = [wgmma.column(0, number) for number in own[0]]
        columns = Lines(first=wgmma.column(thread, 0), offsets=offsets, count=2 * len(registers), masks=(1, 2))
        return Fragment(rows=rows, columns=columns, run=2, sums=[[registers[n] for n in each] for each in own])

    def runs(self) -> dict[tuple[int, ...], Value]:
        """By the offsets of their rows and their first columns."""
        return {
            (row, self.columns.offsets[start]): pack(sums[start : start + self.run])
            for row, sums in zip(self.rows.offsets, self.sums)
            for start in range(0, len(sums), self.run)
        }

    def with_runs(self, runs: dict[tuple[int, ...], Value]) -> Fragment:
        columns = self.columns.offsets[:: self.run]
        sums = [[each for column in columns for each in runs[row, column].elements()] for row in self.rows.offsets]
        return replace(self, sums=sums)


class Row(NamedTuple):
    scope: Scope  # Safe to read even if the row does not exist.
    exists: Bool
    first: Int  # The index of the tile's first column.


@dataclass(frozen=True, kw_only=True)
class Destination:
    """Where a tile goes. Its columns are values of the name `along`, from 0 to `end`."""

    locate: Callable[[Int], Row]
    along: str
    end: Int
    multiple: int | Poly  # Tiles start and end at multiples of what divides this.
    parts: int = 1  # As in a GEMM.
    lines: tuple[Int, Int] = (0, 0)  # The tile's number among those that share its columns, and its rows.


@dataclass(frozen=True, kw_only=True)
class Team:
    """The threads that hold a tile, and the shared memory that they may use to finish it."""

    thread: Int
    threads: int
    memory: Pointer
    memory_bytes: int
    sync: Callable[[], None]

"""Producers that must wait for memory before they can copy: they read a step ahead."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

from ckiree.dialects import nvvm, wgmma
from ckiree.dialects.control import when
from ckiree.dialects.memory import Pointer
from ckiree.dialects.values import Bool, Int, Value, select, value_of
from ckiree.lowering.kernel.copier import Copier
from ckiree.lowering.kernel.fetching import Fetch, Raw
from ckiree.lowering.kernel.scope import Scope
from ckiree.lowering.spec.expressions import Load

_PREFETCHED_STEPS = 4


def skip_absent_strips(copier: Copier) -> None:
    """Of a K-major a. No consumer reads a strip past the tile's end, so it needs no zeros."""
    rows = copier.work.row_end - copier.work.row
    for number, slot in enumerate(copier.slots):
        if first_row := slot.lines_on // wgmma.ROWS * wgmma.ROWS:
            copier.slots[number] = slot._replace(active=slot.active & (rows > first_row))


class ReadingAhead(Copier):
    """`ahead(step)` starts a step's loads, and `finish` takes what it returned."""

    def _scopes(self, step: Int) -> Iterator[tuple[Scope, Bool]]:
        """For each slot, one that is safe to read if the sum is not empty, and whether the slot exists."""
        for slot, (scope, exists) in zip(self.slots, self.rows):
            depth = self.work.k_start + step * self.panel.depth + self._index_and_depth(slot)[1]
            yield scope.bind(k=select(depth < self.k_end, depth, 0)), exists & (depth < self.k_end)

    def ahead(self, step: Int) -> list[Any]:
        raise NotImplementedError

    def finish(self, step: Int, base: Pointer, ahead: list[Any]) -> None:
        raise NotImplementedError


class GatheringCopier(ReadingAhead):
    """For rows that are gathered along the depth."""

    @cached_property
    def _indices(self) -> list[Load]:
        return [load for load in self.side.operand.find(Load) if load != self.side.operand.plain and "k" in load.names]

    def ahead(self, step: Int) -> list[list[Value]]:
        return [[scope.evaluate(each) for each in self._indices] for scope, _ in self._scopes(step)]

    def finish(self, step: Int, base: Pointer, ahead: list[list[Value]]) -> None:
        operand = self.side.operand
        assert operand.plain
        for slot, (scope, exists), indices in zip(self.slots, self._scopes(step), ahead):
            scope = replace(scope, hoisted={**scope.hoisted, **dict(zip(self._indices, indices))})
            with when(slot.active):
                place, size = self._place(base, slot, 0), self.side.lanes * self.side.dtype.bytes
                nvvm.copy_async(place, scope.pointer(operand.plain), size, valid=exists & scope.holds(operand.guard))


class DecodingCopier(ReadingAhead):
    """For quantised weights, which pass through registers."""

    @cached_property
    def _fetch(self) -> Fetch:
        return Fetch((self.side.operand.value,), self.side.along, self.side.lanes)

    def ahead(self, step: Int) -> list[Raw]:
        stream = max(self._fetch.loads, key=self._fetch.lanes_of)
        for scope, _ in self._scopes(step + _PREFETCHED_STEPS):
            nvvm.prefetch(scope.pointer(stream))
        return [self._fetch.start(scope) for scope, _ in self._scopes(step)]

    def finish(self, step: Int, base: Pointer, ahead: list[Raw]) -> None:
        side, is_whole = self.side, isinstance(self.work.k, int) and self.work.k % self.panel.depth == 0
        for slot, (scope, exists), raw in zip(self.slots, self._scopes(step), ahead):
            value = self._fetch.finish(scope, raw).evaluate(side.operand.value, along=side.along, lanes=side.lanes)
            # A surplus column may hold anything, but a surplus depth must be zero.
            self._store(base, slot, (value,) if is_whole else (value, value_of(exists)))

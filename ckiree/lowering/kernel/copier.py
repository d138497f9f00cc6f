"""Threads copy an operand's panels from global to shared memory, masking edges, padding and gathered rows."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

from ckiree.dialects import amdgpu, nvvm
from ckiree.dialects.control import when
from ckiree.dialects.dtypes import F32, I8
from ckiree.dialects.memory import Pointer
from ckiree.dialects.pieces import split
from ckiree.dialects.values import Bool, Int, Value, minimum, select, value_of
from ckiree.lowering.kernel.panel import Panel
from ckiree.lowering.kernel.scope import Scope
from ckiree.lowering.kernel.sides import Side
from ckiree.lowering.kernel.tile_walk import Work

_SWIZZLE_LINES = 8


def can_copy_async(side: Side, panel: Panel) -> bool:
    """Whether a CUDA thread can copy straight to shared memory, past its registers."""
    as_stored = side.operand.plain and side.dtype == panel.dtype and side.k_major == panel.k_major
    return bool(as_stored and panel.pieces == 1 and side.lanes * side.dtype.bytes >= 4)


class CopySlot(NamedTuple):
    """A vector that a thread copies in every step. A line of the panel runs along the operand's contiguous axis."""

    line: Int
    lines_on: int  # A multiple of the swizzle's period, kept apart so that it becomes an immediate offset.
    along: Int
    active: Bool


Fetched = tuple[Value, ...]  # A slot's vector, then whether it counts, unless the load itself was masked.


class Copier:
    """One thread's share of one tile's panels. `run` is as in `Side.at`."""

    def __init__(self, work: Work, side: Side, panel: Panel, thread: Value, threads: int, *, run: int, is_async: bool):
        self.work, self.side, self.panel, self.is_async = work, side, panel, is_async
        self.k_end = minimum(work.k, work.k_start + work.steps * panel.depth)
        self.slots = self._slots(thread, threads)
        self.rows = [side.at(work, self._index_and_depth(slot)[0], run) for slot in self.slots]

    def _slots(self, thread: Value, threads: int) -> list[CopySlot]:
        side, slots = self.side, []
        per_line, vectors = _vectors(side, self.panel)
        for first in range(0, vectors, threads):
            active = first + threads <= vectors or thread < vectors - first
            if threads % per_line == 0:
                lines = first // per_line
                line, lines_on = thread // per_line + lines % _SWIZZLE_LINES, lines - lines % _SWIZZLE_LINES
                slots.append(CopySlot(line, lines_on, thread % per_line * side.lanes, active))
            else:
                slots.append(
                    CopySlot((thread + first) // per_line, 0, (thread + first) % per_line * side.lanes, active)
                )
        return slots

    def _index_and_depth(self, slot: CopySlot) -> tuple[Int, Int]:
        return (slot.line + slot.lines_on, slot.along) if self.side.k_major else (slot.along, slot.line + slot.lines_on)

    def _sources(self, k_start: Int) -> Iterator[tuple[Scope | Pointer, Bool]]:
        """For each slot, its address or the scope to evaluate it in, and whether it is not zero."""
        side = self.side
        for slot, (scope, exists) in zip(self.slots, self.rows):
            depth = k_start + self._index_and_depth(slot)[1]
            inside = depth < self.k_end
            scope = scope.bind(k=select(inside, depth, 0) if side.is_indirect_in_depth else depth)
            valid = exists & inside & scope.holds(side.operand.guard)
            yield scope.pointer(side.operand.plain) if side.operand.plain else scope, valid

    def start(self, step: Int, base: Pointer) -> list[Callable[[], None]]:
        """Starts a step's copy, and returns the stores to shared memory that are left to do."""
        if not self.is_async:
            return self.stores(base, self.fetch(step))
        size = self.side.lanes * self.side.dtype.bytes
        for slot, (source, valid) in zip(self.slots, self._sources(self.work.k_start + step * self.panel.depth)):
            assert isinstance(source, Pointer)
            with when(slot.active):
                nvvm.copy_async(self._place(base, slot, 0), source, size, valid=valid)
        return []

    def fetch(self, step: Int) -> list[Fetched]:
        """Loads a step's vectors into registers."""
        side = self.side
        return [
            (source.evaluate(side.operand.value, along=side.along, lanes=side.lanes, where=valid), value_of(valid))
            if isinstance(source, Scope)
            else (source.load_if(valid, side.lanes),)
            for source, valid in self._sources(self.work.k_start + step * self.panel.depth)
        ]

    def stores(self, base: Pointer, fetched: list[Fetched]) -> list[Callable[[], None]]:
        return [partial(self._store, base, slot, each) for slot, each in zip(self.slots, fetched)]

    def _place(self, base: Pointer, slot: CopySlot, lane: int) -> Pointer:
        panel, order = self.panel, 1 if self.side.k_major else -1
        if self.side.k_major != panel.k_major:
            return panel.place(base, *(slot.line + slot.lines_on, slot.along + lane)[::order])
        first = panel.place(base, *(slot.line, slot.along + lane)[::order])
        return (first.cast(I8) + slot.lines_on * panel.row_bytes).cast(panel.dtype)

    @property
    def _store_width(self) -> int:
        return min(self.side.lanes, self.panel.widest) if self.side.k_major == self.panel.k_major else 1

    def masked(self, fetched: Fetched) -> Value:
        loaded, *valid = fetched
        scope, dtype = self.work.scope, self.panel.dtype if self.panel.pieces == 1 else F32
        if not scope.target.is_cuda and loaded.dtype != dtype and loaded.dtype.bits * loaded.lanes % 32 == 0:
            loaded = amdgpu.pinned(loaded)  # Else the conversion moves up to the load, and waits for it there.
        return select(valid[0] if valid else True, scope.convert(loaded, dtype), 0)

    def _store(self, base: Pointer, slot: CopySlot, fetched: Fetched) -> None:
        panel, width = self.panel, self._store_width
        with when(slot.active):
            whole = self.masked(fetched)
            pieces = [whole] if panel.pieces == 1 else split(whole, panel.pieces, cuda=self.work.scope.target.is_cuda)
            for (number, value), lane in product(enumerate(pieces), range(0, whole.lanes, width)):
                place = panel.piece(self._place(base, slot, lane), number)
                place.store(value if width == value.lanes else value[lane : lane + width])


class _MatrixCopier(Copier):
    """In a plain matrix each slot is a fixed distance after the last, so none needs registers for its address."""

    def _sources(self, k_start: Int) -> Iterator[tuple[Scope | Pointer, Bool]]:
        side, work, (scope, exists) = self.side, self.work, self.rows[0]
        assert side.operand.plain and side.line_stride
        index, k = self._index_and_depth(self.slots[0])
        if side.k_major:
            rows = work.row_end - work.row if side.outer == "m" else work.n - work.column
            lines_left = select(k_start + k < self.k_end, rows - index, 0)
        else:
            lines_left = select(exists, self.k_end - k_start - k, 0)
        lines = (self.panel.count if side.k_major else self.panel.depth) // len(self.slots)
        source, distance = (
            scope.bind(k=k_start + k).pointer(side.operand.plain),
            scope.evaluate(side.line_stride * lines),
        )
        for number in range(len(self.slots)):
            yield source, lines_left > number * lines
            source += distance


def _vectors(side: Side, panel: Panel) -> tuple[int, int]:
    """In one line, and in the whole panel."""
    return (panel.depth if side.k_major else panel.count) // side.lanes, panel.count * panel.depth // side.lanes


def copier_for(
    work: Work, side: Side, panel: Panel, thread: Value, threads: int, *, run: int, is_async: bool
) -> Copier:
    per_line, vectors = _vectors(side, panel)
    even = threads % per_line == 0 and vectors % threads == 0 and not (side.k_major and side.parts > 1)
    kind = _MatrixCopier if even and side.line_stride else Copier
    return kind(work, side, panel, thread, threads, run=run, is_async=is_async)

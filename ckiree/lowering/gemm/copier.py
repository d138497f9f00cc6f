"""Threads copy an operand's panels from global to shared memory, masking edges, padding and gathered rows."""

from collections.abc import Callable
from functools import partial

from ckiree.dialects import nvvm
from ckiree.dialects.control import when
from ckiree.dialects.convert import convert
from ckiree.dialects.memory import VECTOR_BYTES, Pointer
from ckiree.dialects.values import Bool, Int, Value, minimum, select
from ckiree.lowering.gemm.panel import Panel
from ckiree.lowering.gemm.sides import Side
from ckiree.lowering.gemm.walk import Work


def can_copy_async(side: Side, panel: Panel) -> bool:
    """Whether a CUDA thread can copy straight to shared memory, past its registers."""
    as_stored = side.operand.plain and side.dtype == panel.dtype and side.k_major == panel.k_major
    return bool(as_stored and side.lanes * side.dtype.bytes >= 4)


class Copier:
    """One thread's share of one tile's panels. `run` is as in `Side.at`."""

    def __init__(self, work: Work, side: Side, panel: Panel, thread: Value, threads: int, *, run: int, is_async: bool):
        self.work, self.side, self.panel, self.is_async = work, side, panel, is_async
        self.k_end = minimum(work.k, work.k_start + work.steps * panel.depth)
        lines, length = (panel.count, panel.depth) if side.k_major else (panel.depth, panel.count)
        per_line = length // side.lanes
        self.slots = []
        # In a plain matrix, each slot is a fixed distance after the last, so that none needs registers of its own.
        regular = threads % per_line == 0 and lines * per_line % threads == 0 and not (side.k_major and side.halves > 1)
        self.slot_distance = side.line_stride * (threads // per_line) if regular and side.line_stride else None
        for first in range(0, lines * per_line, threads):
            if threads % per_line == 0:  # The thread keeps its place in the line, so its slots share arithmetic.
                line, along = thread // per_line + first // per_line, thread % per_line
            else:
                line, along = (thread + first) // per_line, (thread + first) % per_line
            index, k = (line, along * side.lanes) if side.k_major else (along * side.lanes, line)
            active = first + threads <= lines * per_line or thread < lines * per_line - first
            self.slots.append((index, k, active, *side.at(work, index, run)))

    def start(self, step: Int, base: Pointer) -> list[Callable[[], None]]:
        """Starts a step's copy, and returns the stores to shared memory that are left to do."""
        side, stores, source = self.side, [], None
        for index, k, active, scope, exists in self.slots:
            depth = self.work.k_start + step * self.panel.depth + k
            inside = depth < self.k_end
            scope = scope.bind(k=select(inside, depth, 0) if side.is_indirect_in_depth else depth)
            valid = exists & inside & scope.holds(side.operand.guard)
            if self.slot_distance and source:
                source += scope.evaluate(self.slot_distance)
            elif side.operand.plain:
                source = scope.pointer(side.operand.plain)
            if source and self.is_async:
                with when(active):
                    nvvm.copy_async(
                        self.panel.place(base, index, k), source, side.lanes * side.dtype.bytes, valid=valid
                    )
            elif source:
                stores.append(partial(self._store, base, index, k, active, True, source.load_if(valid, side.lanes)))
            else:
                loaded = scope.evaluate(side.operand.value, along=side.along, lanes=side.lanes, where=valid)
                stores.append(partial(self._store, base, index, k, active, valid, loaded))
        return stores

    def _store(self, base: Pointer, index: Int, k: Int, active: Bool, valid: Bool, loaded: Value) -> None:
        panel, k_major = self.panel, self.side.k_major
        width = min(loaded.lanes, VECTOR_BYTES // panel.dtype.bytes) if k_major == panel.k_major else 1
        with when(active):
            value = select(valid, convert(loaded, panel.dtype), 0)
            for lane in range(0, value.lanes, width):
                place = panel.place(base, index, k + lane) if k_major else panel.place(base, index + lane, k)
                place.store(value if width == value.lanes else value[lane : lane + width])

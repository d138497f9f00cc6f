"""CK's direct load: on CDNA, a wave copies from global memory straight to LDS, past its registers."""

from collections.abc import Callable

from ckiree.dialects import amdgpu, wgmma
from ckiree.dialects.control import branch, when
from ckiree.dialects.memory import Pointer
from ckiree.dialects.values import Bool, Int, Value, constant, unravel
from ckiree.lowering.kernel.copier import Copier, CopySlot
from ckiree.lowering.kernel.panel import Panel
from ckiree.lowering.kernel.sides import Side
from ckiree.lowering.kernel.tile_walk import Work
from ckiree.lowering.targets import Target

_WAVE = 64


def direct_lanes(side: Side, target: Target) -> int:
    """The elements that a thread loads at once: the target's most bytes, or else 4. It is 0 if one element is more."""
    return side.lanes if side.lanes * side.dtype.bytes == target.direct_load_bytes else 4 // side.dtype.bytes


class DirectCopier(Copier):
    """A wave's lanes can write only consecutive bytes, so each reads the vector that the swizzle puts at its place."""

    def __init__(self, work: Work, side: Side, panel: Panel, thread: Value, threads: int, *, run: int):
        self.thread, self.threads, self.size = thread, threads, side.lanes * side.dtype.bytes
        super().__init__(work, side, panel, thread, threads, run=run, is_async=True)

    def _slots(self, thread: Value, threads: int) -> list[CopySlot]:
        panel, slots, vectors = self.panel, [], self.panel.bytes // self.size
        for first in range(0, vectors, threads):
            offset = wgmma.swizzle((thread + first) * self.size, panel.row_bytes)  # The swizzle is its own inverse.
            slab, line, within = unravel(offset, (0, panel.slab_bytes // panel.row_bytes, panel.row_bytes))
            along = (slab * panel.row_bytes + within) // panel.dtype.bytes
            slots.append(CopySlot(line, 0, along, first + threads <= vectors or thread < vectors - first))
        return slots

    def start(self, step: Int, base: Pointer) -> list[Callable[[], None]]:
        side, lane = self.side, self.thread % _WAVE
        sources = self._sources(self.work.k_start + step * self.panel.depth)
        for number, (slot, (source, valid)) in enumerate(zip(self.slots, sources)):
            assert isinstance(source, Pointer)
            first = base.cast(side.dtype) + (self.thread - lane + number * self.threads) * side.lanes
            with when(slot.active):
                self._copy_or_clear(first, lane, source, valid)
        return []

    def _copy_or_clear(self, first: Pointer, lane: Int, source: Pointer, valid: Bool) -> None:
        side = self.side
        branch(
            valid,
            lambda: amdgpu.load_to_lds(first, source, self.size),
            lambda: (first + lane * side.lanes).store(constant(0, side.dtype, side.lanes)),
        )

"""A GEMM of TF32 with a side that is not K-major. Its square boxes are transposed where they land."""

import itertools
from dataclasses import dataclass, replace
from functools import cached_property

from ckiree.dialects import nvvm, wgmma
from ckiree.dialects.control import fold, loop, when
from ckiree.dialects.dtypes import F32
from ckiree.dialects.memory import VECTOR_BYTES, Pointer
from ckiree.dialects.values import Int, Value, ceil_div, pack, select
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.panel import Panel
from ckiree.lowering.kernel.ring import Ring, Turn
from ckiree.lowering.kernel.tile_walk import Work
from ckiree.lowering.schedules.hopper_gemm.boxes import ROW_BYTES
from ckiree.lowering.schedules.hopper_gemm.kernel import HopperGemmKernel
from ckiree.lowering.schedules.hopper_gemm.schedule import CONSUMERS, is_transposed

_WARP = 32
_BOX = Panel(dtype=F32, count=ROW_BYTES // F32.bytes, depth=ROW_BYTES // F32.bytes, k_major=True)
_SQUARE = VECTOR_BYTES // F32.bytes  # The side of what one thread transposes in its registers.
_SQUARES = _BOX.count // _SQUARE


@dataclass(frozen=True)
class TransposingKernel(HopperGemmKernel):
    """The first of the producers' warps loads. The others transpose, and it is they who make a stage full."""

    @property
    def warps(self) -> int:
        return self.schedule.producers * wgmma.THREADS // _WARP - 1

    @cached_property
    def ring(self) -> Ring:
        return replace(super().ring, arrivals=self.warps)

    @cached_property
    def landing(self) -> Ring:
        return self.ring.followed_by(self.ring.stages, 0, arrivals=1)

    def _produce(self, block: Block) -> None:
        warp = block.warp - CONSUMERS * wgmma.THREADS // _WARP - 1
        with when(warp < 0):
            super()._produce(block)
        with when(warp >= 0):
            self._walk(block, lambda work, turn: self._transpose_tile(block, work, warp, turn), Turn())

    def _transpose_tile(self, block: Block, work: Work, warp: Value, first: Turn) -> Turn:
        (a, b), (of_a, of_b) = self.panels, map(is_transposed, self.sides)
        in_a = ceil_div(work.row_end - work.row, wgmma.ROWS) * (of_a * wgmma.ROWS // _BOX.count)

        @fold(0, work.steps, first)
        def last(_: Value, turn: Turn) -> Turn:
            self.landing.wait(block, turn)
            stage = self.ring.memory(block, turn.stage)
            for box in loop(warp, in_a + of_b * b.count // _BOX.count, self.warps):
                _transpose(stage, select(box < in_a, box, box - in_a + a.count // _BOX.count), block.lane)
            nvvm.fence_async_proxy()
            nvvm.sync_warp()
            with when(block.lane.eq(0)):
                nvvm.arrive(self.ring.full(block, turn))
            return self.ring.after(turn)

        return last


def _transpose(stage: Pointer, box: Value, lane: Value) -> None:
    """Lanes that access memory together take squares from different rows and columns, so that no banks conflict."""
    column, rows = lane % _SQUARES, range(0, _SQUARES, _WARP // _SQUARES)
    row = column ^ lane // _SQUARES
    # The swizzle is linear in XOR, so one register reaches all of a lane's lines.
    source, target = (nvvm.opaque(box * _BOX.bytes + _offset(*at, 0)) for at in ((row, column), (column, row)))
    squares = [
        [(stage + (source ^ _offset(first, 0, line))).cast(F32).load(_SQUARE) for line in range(_SQUARE)]
        for first in rows
    ]
    nvvm.sync_warp()
    for (first, square), line in itertools.product(zip(rows, squares), range(_SQUARE)):
        (stage + (target ^ _offset(0, first, line))).cast(F32).store(pack([each[line] for each in square]))


def _offset(row: Int, column: Int, line: int) -> Int:
    """Of a square's line in its box."""
    return wgmma.swizzle(_BOX.unswizzled(row * _SQUARE + line, column * _SQUARE), ROW_BYTES)

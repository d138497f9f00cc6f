"""One warpgroup a block, with all the weights in shared memory. A processor's other blocks fill its waits."""

from dataclasses import dataclass
from functools import cached_property

from ckiree.dialects import nvvm, wgmma
from ckiree.dialects.control import fold, loop
from ckiree.dialects.dtypes import I32
from ckiree.dialects.memory import VECTOR_BYTES, Pointer
from ckiree.dialects.values import Int, Value, ceil_div, constant, minimum, pack, round_up, select
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.epilogue.fragments import Destination, Fragment, Row
from ckiree.lowering.kernel.epilogue.registers import finish_strip
from ckiree.lowering.kernel.epilogue.regrouped import CHUNK_COLUMNS, ROW_BYTES, WARP_ROWS, stage
from ckiree.lowering.schedules.partial_sums import Partials
from ckiree.lowering.schedules.pointwise.tiles import Tile
from ckiree.lowering.spec.epilogues import Epilogue
from ckiree.lowering.spec.specs import Convolution

DEPTH = 16  # Of one instruction.
_LONGEST_RUN = 256  # A thread adds so many elements to a total, and then the block writes it out.


@dataclass(frozen=True, kw_only=True)
class Pointwise:
    """Blocks take tiles of 64 pixels in turn."""

    resident: int  # Blocks on a processor.
    loaded: int  # The registers that a thread's loads may have in flight.
    prefetch: bool  # Whether L2 is asked for each tile's images while the tile before is finished.


@dataclass(frozen=True, kw_only=True)
class PointwiseKernel:
    """`result` is `source` times `weights`. The weights' gradient, if any, is `source` transposed times `inputs`."""

    conv: Convolution
    schedule: Pointwise
    weights: Tile  # A row for each channel of y.
    source: Tile
    result: Tile
    inputs: Tile | None
    epilogue: Epilogue  # In terms of the tiles' names.
    blocks: int

    @property
    def tiles(self) -> int:
        return ceil_div(self.source.extent, wgmma.ROWS)

    @property
    def tiles_in_round(self) -> int:
        """Of one block. Each round leaves a line of totals."""
        return _LONGEST_RUN // self.result.passes if self.epilogue.totals else ceil_div(self.tiles, self.blocks)

    @property
    def rounds(self) -> int:
        return ceil_div(self.tiles, self.blocks * self.tiles_in_round)

    @cached_property
    def starts(self) -> dict[Tile, int]:
        """In shared memory."""
        starts, used = {}, 0
        for tile in filter(None, (self.weights, self.source, self.inputs, self.result)):
            starts[tile], used = used, used + tile.panel().bytes
        return starts

    @property
    def shared_bytes(self) -> int:
        return self.starts[self.result] + self.result.panel().bytes

    @cached_property
    def gradient_sides(self) -> dict[str, Tile]:
        """The rows and the columns of the weights' gradient, whichever way takes fewer registers."""
        assert self.inputs
        ways = [{"k": self.source, "c": self.inputs}, {"c": self.inputs, "k": self.source}]
        return min(ways, key=lambda way: _registers(*way.values()))

    @property
    def gradient_registers(self) -> int:
        return _registers(*self.gradient_sides.values()) if self.inputs else 0

    @property
    def partials(self) -> Partials:
        assert self.conv.weights_gradient
        return Partials.of_weights(self.conv.weights_gradient, self.blocks)

    def emit(self, block: Block) -> None:
        self._prefetch_sources(block, block.index * wgmma.ROWS)
        self._clear(block)
        self.weights.fill(block, self._memory(block, self.weights), 0)
        span, gradient = self.blocks * self.tiles_in_round, []
        if self.inputs:
            rows, columns = (each.channels for each in self.gradient_sides.values())
            gradient = [wgmma.zeros(self.conv.sum_type, columns) for _ in range(0, rows, wgmma.ROWS)]

        @fold(0, self.rounds, gradient)
        def summed(number: Value, gradient: list[Value]) -> list[Value]:
            first, end = block.index + number * span, minimum((number + 1) * span, self.tiles)
            start = gradient, self.result.neutral_totals(self.epilogue)
            gradient, totals = fold(first, end, start, self.blocks)(lambda at, sums: self._take(block, at, *sums))
            for total, own in zip(self.epilogue.totals, totals):
                line = number * self.blocks + block.index
                self.result.write_total(block, self._memory(block, self.result), total, own, line)
            return gradient

        if self.inputs:
            self._write_gradient(block, summed)

    def _memory(self, block: Block, tile: Tile) -> Pointer:
        return block.shared + self.starts[tile]

    def _clear(self, block: Block) -> None:
        """An instruction's depth may reach past the channels, where nothing is ever written."""
        if any(each.channels % DEPTH for each in (self.weights, self.source)):
            end = self.starts[self.source] + self.source.panel().bytes
            for place in loop(block.thread * VECTOR_BYTES, end, wgmma.THREADS * VECTOR_BYTES):
                (block.shared + place).cast(I32).store(constant(0, I32, VECTOR_BYTES // 4))
            block.sync()

    def _prefetch_sources(self, block: Block, first: Int) -> None:
        for tile in filter(None, (self.source, self.inputs)) if self.schedule.prefetch else ():
            tile.prefetch(block, first)

    def _take(
        self, block: Block, tile: Value, gradient: list[Value], totals: list[Value]
    ) -> tuple[list[Value], list[Value]]:
        first = tile * wgmma.ROWS
        if self.schedule.prefetch:
            self.result.prefetch(block, first)
        for each in filter(None, (self.source, self.inputs)):
            each.fill(block, self._memory(block, each), first)
        self._prefetch_sources(block, first + self.blocks * wgmma.ROWS)
        nvvm.fence_async_proxy()
        block.sync()
        if self.inputs:
            gradient = self._add_to_gradient(block, gradient)
        for column in range(0, self.result.channels, CHUNK_COLUMNS):
            self._multiply(block, column)
        block.sync()
        return gradient, self.result.finish(block, self._memory(block, self.result), first, self.epilogue, totals)

    def _operand(self, block: Block, tile: Tile, index: int, k: int, *, sums_rows: bool) -> wgmma.Matrix:
        panel = tile.panel(sums_rows=sums_rows)
        return panel.matrix(self._memory(block, tile)).opaque().moved(panel.unswizzled(index, k))

    def _add_to_gradient(self, block: Block, strips: list[Value]) -> list[Value]:
        """The next wait covers these too."""
        rows, columns = self.gradient_sides.values()
        with wgmma.batch():
            for k in range(0, wgmma.ROWS, DEPTH):
                b = self._operand(block, columns, 0, k, sums_rows=True)
                a = (self._operand(block, rows, row, k, sums_rows=True) for row in range(0, rows.channels, wgmma.ROWS))
                strips = [wgmma.multiply(sums, each, b) for sums, each in zip(strips, a)]
        return strips

    def _multiply(self, block: Block, column: int) -> None:
        """Leaves a chunk of the result's rounded sums in shared memory."""
        sums = wgmma.zeros(self.conv.sum_type, min(CHUNK_COLUMNS, self.result.channels - column))
        with wgmma.batch():
            for k in range(0, self.source.channels, DEPTH):
                a = self._operand(block, self.source, 0, k, sums_rows=False)
                b = self._operand(block, self.weights, column, k, sums_rows=self.conv.direction == "x")
                sums = wgmma.multiply(sums, a, b)
        wgmma.wait(0)
        held = Fragment.of_wgmma(block.thread, wgmma.registers(sums)).sums
        pairs = (
            [block.scope.convert(pack(row[first : first + 2]), self.result.dtype).bitcast(I32) for row in held]
            for first in range(0, len(held[0]), 2)
        )
        chunk = self._memory(block, self.result) + self.result.panel().unswizzled(0, column)
        stage(block, chunk + block.thread // 32 * (WARP_ROWS * ROW_BYTES), pairs)

    def _write_gradient(self, block: Block, strips: list[Value]) -> None:
        (across, rows), (along, columns) = self.gradient_sides.items()
        others = self.conv.sizes("w").keys() - {across, along}
        epilogue = self.partials.epilogue.rewrite(dict.fromkeys(others, 0))
        block.sync()
        for number, sums in enumerate(strips):

            def locate(row: Int) -> Row:
                exists = (at := row + number * wgmma.ROWS) < rows.channels
                return Row(block.scope.bind(split=block.index, **{across: select(exists, at, 0)}), exists, 0)

            destination = Destination(locate=locate, along=along, end=columns.channels, multiple=columns.channels)
            fragment = Fragment.of_wgmma(block.thread, wgmma.registers(sums))
            finish_strip(block, epilogue, fragment, destination, self._memory(block, self.result))


def _registers(rows: Tile, columns: Tile) -> int:
    return round_up(rows.channels, wgmma.ROWS) * columns.channels // wgmma.THREADS

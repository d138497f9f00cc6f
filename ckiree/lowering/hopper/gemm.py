"""Hopper's GEMM: persistent blocks in which one warpgroup loads panels and two multiply them with wgmma."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ckiree.dialects import nvvm, tma, wgmma
from ckiree.dialects.control import branch, fold, when
from ckiree.dialects.dtypes import I8
from ckiree.dialects.memory import Pointer
from ckiree.dialects.values import Int, Value, ceil_div, constant, select, value_of
from ckiree.lowering.block import Block
from ckiree.lowering.gemm.copier import Copier
from ckiree.lowering.gemm.panel import Panel
from ckiree.lowering.gemm.results import Results
from ckiree.lowering.gemm.sides import Side
from ckiree.lowering.gemm.walk import Grid, Work, fill_spare_rows, walk
from ckiree.lowering.hopper import store
from ckiree.lowering.hopper.boxes import Boxes
from ckiree.lowering.hopper.ring import SCRATCH_OFFSET, Ring, Turn
from ckiree.lowering.specs import Gemm

CONSUMERS = 2
DEPTH_BYTES = 128
DESCRIPTORS = "descriptors"
_CONSUMER_WARPS = CONSUMERS * wgmma.THREADS // 32
_A, _B, _OUT = range(3)
Sums = tuple[list[list[Value]], Turn]  # Each strip's registers, and the turn after their last step.


@dataclass(frozen=True, kw_only=True)
class HopperGemm:
    """The consumers take a tile's 64-row strips in turn, and skip those past the group's end."""

    rows: int
    columns: int
    stages: int
    splits: int
    loads: tuple[str, ...]  # For a and b: "tma" or "threads".
    store_buffers: int  # For each warp, if TMA stores the output.


@dataclass(frozen=True)
class GemmKernel:
    gemm: Gemm
    schedule: HopperGemm
    sides: tuple[Side, Side]
    boxes: tuple[Boxes | None, ...]  # For a, b and the output.
    results: Results
    blocks: int

    @cached_property
    def panels(self) -> list[Panel]:
        return [
            Panel(dtype=side.dtype, count=count, depth=DEPTH_BYTES // side.dtype.bytes, k_major=side.k_major)
            for side, count in zip(self.sides, (self.schedule.rows, self.schedule.columns))
        ]

    @cached_property
    def ring(self) -> Ring:
        return Ring(
            stages=self.schedule.stages,
            stage_bytes=sum(panel.bytes for panel in self.panels),
            consumers=CONSUMERS,
            producer_registers=88 if self.uses_threads else 56,
        )

    @cached_property
    def grid(self) -> Grid:
        schedule = self.schedule
        return Grid(
            rows=schedule.rows,
            columns=schedule.columns // self.sides[_B].halves,
            depth=self.panels[_A].depth,
            splits=schedule.splits,
            blocks=self.blocks,
            row_unit=wgmma.ROWS,
        )

    @property
    def staging_bytes(self) -> int:
        return _CONSUMER_WARPS * store.CHUNK_BYTES * max(self.schedule.store_buffers, 1)

    @property
    def descriptor_bytes(self) -> int:
        """For each block. A group's descriptors must outlive its loads, which a full turn of the ring ensures."""
        return (self.schedule.stages + 2) * len(self.boxes) * tma.DESCRIPTOR_BYTES

    @property
    def uses_threads(self) -> bool:
        return "threads" in self.schedule.loads

    def emit(self, block: Block) -> None:
        for number, boxes in enumerate(self.boxes):
            if boxes and boxes.serves_all_groups:
                with when(block.warp.eq(number + 1)):
                    self._describe(block, number, boxes.tensor_map(block.scope), 0)
        self.ring.run(
            block,
            lambda _: self._produce(block),
            lambda warpgroup: self._consume(block, warpgroup),
            arrivals=1 + wgmma.THREADS * self.uses_threads,
        )

    def _descriptor(self, block: Block, number: int, version: Int = 0) -> Pointer:
        slot = version % (self.schedule.stages + 2) * len(self.boxes) + number
        return block.buffer(DESCRIPTORS, I8) + (block.index * self.descriptor_bytes + slot * tma.DESCRIPTOR_BYTES)

    def _describe(self, block: Block, number: int, tensor: tma.TensorMap, version: Int) -> None:
        scratch = block.shared + (SCRATCH_OFFSET + number * tma.DESCRIPTOR_BYTES)
        tma.write_descriptor(tensor, self._descriptor(block, number, version), scratch, block.lane)

    def _produce(self, block: Block) -> None:
        ring, thread = self.ring, block.thread % wgmma.THREADS
        by_tma = {number: boxes for number, boxes in enumerate(self.boxes[:_OUT]) if boxes}
        by_group = {number: boxes for number, boxes in by_tma.items() if not boxes.serves_all_groups}
        leads = block.warp.eq(_CONSUMER_WARPS)

        def tile(work: Work, state: Any) -> Any:
            first_turn, last_group, version = state
            if by_group:
                changed = value_of(work.scope.names["g"]).ne(last_group) & (work.steps > 0)
                last_group, version = (
                    select(changed, work.scope.names["g"], last_group),
                    version + select(changed, 1, 0),
                )
                with when(changed & leads):
                    for number, boxes in by_group.items():
                        self._describe(block, number, boxes.tensor_map(work.scope), version)
            copiers = {
                number: Copier(work, side, panel, thread, wgmma.THREADS, run=self.grid.columns, is_async=True)
                for number, (side, panel) in enumerate(zip(self.sides, self.panels))
                if number not in by_tma
            }

            @fold(0, work.steps, first_turn)
            def next_turn(step: Value, turn: Turn) -> Turn:
                stage, full = ring.acquire(block, turn), ring.full(block, turn)
                bases = [stage, stage + self.panels[_A].bytes]
                with when(nvvm.elect() & leads):
                    strips = ceil_div(work.row_end - work.row, wgmma.ROWS)
                    sizes = [strips * (wgmma.ROWS * DEPTH_BYTES), self.panels[_B].bytes]
                    nvvm.arrive_expecting(full, sum(sizes[number] for number in by_tma))
                    for number in by_tma:
                        descriptor = self._descriptor(block, number, version if number in by_group else 0)
                        self._load_boxes(
                            work, number, work.k_start + step * self.grid.depth, bases[number], descriptor, full
                        )
                for number, copier in copiers.items():
                    copier.start(step, bases[number])
                if copiers:
                    nvvm.arrive_after_copies(full)
                return ring.after(turn)

            return next_turn, last_group, version

        with when(self.uses_threads or leads):
            for number in by_tma.keys() - by_group.keys():
                tma.acquire_descriptor(self._descriptor(block, number))
            walk(block, self.gemm, self.grid, tile, (Turn(), -1, 0))
        if self.uses_threads:
            nvvm.finish_copies()

    def _load_boxes(self, work: Work, number: int, k: Int, base: Pointer, descriptor: Pointer, full: Pointer) -> None:
        side, panel, boxes = self.sides[number], self.panels[number], self.boxes[number]
        assert boxes
        for index in range(0, panel.count, boxes.height if side.k_major else wgmma.ROWS):
            if number == _A:
                position, needed = work.row + index, index == 0 or work.row + index < work.row_end
            else:
                half, within = divmod(index, self.grid.columns)
                position, needed = work.column + within + work.scope.size(self.gemm.shifts[half]), True
            with when(needed):
                at = boxes.coordinates(work.scope, *((k, position) if side.k_major else (position, k)))
                tma.load_box(base + panel.unswizzled(index, 0), descriptor, at, full)

    def _consume(self, block: Block, warpgroup: Value) -> None:
        most = self.schedule.rows // wgmma.ROWS // CONSUMERS
        if self.boxes[_OUT]:
            tma.acquire_descriptor(self._descriptor(block, _OUT))

        def tile(work: Work, turn: Turn) -> Turn:
            first_rows = [(warpgroup + CONSUMERS * strip) * wgmma.ROWS for strip in range(most)]
            exists = [work.row + first < work.row_end for first in first_rows]
            unset = [[constant(0, self.gemm.sum_type)] * (self.schedule.columns // 2)] * most

            def up_to(count: int) -> Sums:
                def multiply() -> Sums:
                    sums, next_turn = self._multiply(block, work, turn, first_rows[:count])
                    return sums + unset[count:], next_turn

                if not count:
                    return multiply()
                return branch(exists[count - 1], multiply, lambda: up_to(count - 1), (unset, turn))

            strips, next_turn = up_to(most)
            for first, present, sums in zip(first_rows, exists, strips):
                with when(present):
                    self._write(block, work, work.row + first, sums)
            return next_turn

        end = walk(block, self.gemm, self.grid, tile, Turn())
        fill_spare_rows(block, self.gemm, end, self.blocks, block.thread, CONSUMERS * wgmma.THREADS)
        if self.boxes[_OUT]:
            tma.wait_for_stores(0)

    def _multiply(self, block: Block, work: Work, turn: Turn, first_rows: list[Value]) -> Sums:
        """The sums of some strips, over all steps. With no strip, the warpgroup only keeps pace with the ring."""
        ring, (a_panel, b_panel), dtype, columns = self.ring, self.panels, self.gemm.sum_type, self.schedule.columns
        depths = range(0, a_panel.depth, wgmma.DEPTH_BYTES // a_panel.dtype.bytes)

        def multiply(stage: Pointer, row: Value, k: int, sums: Value, *, add: bool = True) -> Value:
            a = a_panel.matrix(stage, row).moved(a_panel.unswizzled(0, k))
            return wgmma.multiply(
                sums, a, b_panel.matrix(stage + a_panel.bytes).moved(b_panel.unswizzled(0, k)), add=add
            )

        def step(stage: Pointer, sums: list[Value]) -> list[Value]:
            for k in depths:
                sums = [multiply(stage, row, k, each) for row, each in zip(first_rows, sums)]
            return sums

        if first_rows and not a_panel.dtype.is_fp8:
            return ring.accumulate(block, turn, work.steps, [wgmma.zeros(dtype, columns) for _ in first_rows], step)

        # The fp8 instruction keeps about 14 bits of its sums, so each step's are added up in f32 outside it.
        @fold(0, work.steps, ([[constant(0, dtype)] * (columns // 2) for _ in first_rows], turn))
        def result(_: Value, state: Sums) -> Sums:
            totals, turn = state
            stage = ring.wait(block, turn)
            for strip, row in enumerate(first_rows):
                part = wgmma.unset(dtype, columns)
                with wgmma.batch():
                    for k in depths:
                        part = multiply(stage, row, k, part, add=k > 0)
                wgmma.wait(0)
                ring.release(block, turn, strip == len(first_rows) - 1)
                totals[strip] = [total + each for total, each in zip(totals[strip], wgmma.registers(part))]
            ring.release(block, turn, not first_rows)
            return totals, ring.after(turn)

        return result

    def _write(self, block: Block, work: Work, first_row: Value, registers: list[Value]) -> None:
        results, buffers, per_half = self.results, self.schedule.store_buffers, self.grid.columns // 2
        sums = [registers[first : first + per_half] for first in range(0, len(registers), per_half)]
        staging = self.ring.memory(block, self.ring.stages) + block.warp * (self.staging_bytes // _CONSUMER_WARPS)

        def locate(row: Value) -> Any:
            exists = first_row + row < work.row_end
            return work.scope.bind(m=select(exists, first_row + row, 0)).hoist(*results.outputs), exists

        rows = store.Rows(locate=locate, along="n", first=work.column, end=work.n)
        if not (boxes := self.boxes[_OUT]):
            store.store_sums(block, results.outputs, results.lanes if results.along == "n" else 1, sums, rows, staging)
            return
        warp_row = first_row + block.warp % 4 * store.CHUNK_ROWS
        strip = (first_row - work.row) // (CONSUMERS * wgmma.ROWS)
        with when(warp_row < work.row_end):
            stagers = store.chunks(block, results.outputs[0], sums, rows)
            for chunk, stage_chunk in enumerate(stagers):
                turn = strip * len(stagers) + chunk
                buffer = staging + turn % buffers * store.CHUNK_BYTES
                branch(value_of(turn).eq(0), lambda: tma.wait_for_stores(0), lambda: tma.wait_for_stores(buffers - 1))
                nvvm.sync_warp()
                stage_chunk(buffer)
                nvvm.fence_async_proxy()
                nvvm.sync_warp()
                with when(block.lane.eq(0)):
                    at = boxes.coordinates(work.scope, work.column + chunk * store.CHUNK_COLUMNS, warp_row)
                    tma.store_box(buffer, self._descriptor(block, _OUT), at)

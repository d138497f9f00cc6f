"""Hopper's GEMM: persistent blocks in which producers load panels, and two warpgroups multiply them with wgmma."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from ckiree.dialects import nvvm, tma, wgmma
from ckiree.dialects.control import branch, fold, when
from ckiree.dialects.dtypes import I8
from ckiree.dialects.memory import Pointer
from ckiree.dialects.values import Int, Value, ceil_div, constant, maximum, minimum, select, unravel, value_of
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.copier import Copier, copier_for
from ckiree.lowering.kernel.epilogue import registers
from ckiree.lowering.kernel.epilogue.fragments import Destination, Fragment, Row
from ckiree.lowering.kernel.panel import Panel
from ckiree.lowering.kernel.ring import SCRATCH_OFFSET, Ring, Turn
from ckiree.lowering.kernel.sides import Side
from ckiree.lowering.kernel.tile_walk import Grid, Walked, Work, fill_spare_rows, share, walk
from ckiree.lowering.schedules.hopper_gemm.boxes import AnyBoxes, row_bytes
from ckiree.lowering.schedules.hopper_gemm.copiers import (
    DecodingCopier,
    GatheringCopier,
    ReadingAhead,
    skip_absent_strips,
)
from ckiree.lowering.schedules.hopper_gemm.scales import Scales
from ckiree.lowering.schedules.hopper_gemm.schedule import CONSUMERS, DEPTH_BYTES, HopperGemm, panels_of
from ckiree.lowering.schedules.partial_sums import Results
from ckiree.lowering.spec.specs import Gemm

DESCRIPTORS = "descriptors"
FP8_COLUMNS = 128  # Of one instruction, whose sums need registers beside the totals.
STAGING_BYTES = CONSUMERS * registers.STAGING_BYTES
_LEAD_STEPS = 2
_A, _B = range(2)
Sums = tuple[list[list[Value]], Turn]  # Each strip's registers, and the turn after their last step.


def _copier_type(side: Side) -> Callable[..., Copier]:
    return DecodingCopier if not side.operand.plain else GatheringCopier if side.is_indirect_in_depth else copier_for


@dataclass(frozen=True)
class HopperGemmKernel:
    gemm: Gemm
    schedule: HopperGemm
    sides: tuple[Side, Side]
    boxes: dict[int, AnyBoxes]  # For those of a and b that TMA loads.
    results: Results
    blocks: int
    scales: Scales | None = None

    @cached_property
    def panels(self) -> list[Panel]:
        panels = panels_of(self.sides, self.schedule.rows, self.schedule.columns)
        return [replace(each, most_row_bytes=row_bytes(self.boxes.get(number))) for number, each in enumerate(panels)]

    @cached_property
    def ring(self) -> Ring:
        return Ring(
            stages=self.schedule.stages,
            stage_bytes=sum(panel.bytes for panel in self.panels),
            arrivals=1 + self.copying_threads * len({*self.schedule.loads} - {"tma"}),
            consumers=CONSUMERS,
            producers=self.schedule.producers,
            producer_registers=self._producer_registers,
            cluster=self.schedule.cluster,
        )

    @property
    def landing(self) -> Ring:
        """The ring at whose barriers the boxes arrive."""
        return self.ring

    @property
    def _producer_registers(self) -> int:
        if self.copying_threads:
            return 88 if self.schedule.producers == 1 else 72
        return 40 if self.scales else 56  # Scales take the last of a consumer's.

    @property
    def lead(self) -> int:
        """The last steps of a tile that the first consumer takes alone, so that one multiplies while the other writes.

        Ragged GEMMs have the many short tiles that repay this.
        """
        return _LEAD_STEPS if self.gemm.ragged and self.gemm.typical[1] > wgmma.ROWS else 0

    @cached_property
    def grid(self) -> Grid:
        """Of whole clusters."""
        return Grid(
            rows=self.schedule.rows * self.schedule.cluster,
            columns=self.schedule.columns // self.gemm.parts,
            depth=self.panels[_A].depth,
            splits=self.schedule.splits,
            blocks=self.blocks // self.schedule.cluster,
            row_unit=wgmma.ROWS,
            tail=self.schedule.tail,
        )

    @cached_property
    def _own_grid(self) -> Grid:
        """Of a sum whose length is a run-time size, the tail keeps its share."""
        grid, depth = self.grid, self.gemm.k
        if not grid.tail or depth.static is not None:
            return grid
        return replace(grid, tail=depth * grid.tail // self.gemm.typical[3])

    @property
    def descriptor_bytes(self) -> int:
        """For each block. A group's descriptors must outlive its loads, which a full lap of the ring ensures."""
        return (self.schedule.stages + 2) * len(self.sides) * tma.DESCRIPTOR_BYTES

    @property
    def copying_threads(self) -> int:
        return self.schedule.producers * wgmma.THREADS * (len(self.boxes) < len(self.sides))

    def emit(self, block: Block) -> None:
        for number, boxes in self.boxes.items():
            if boxes.serves_all_groups:
                with when(block.warp.eq(number + 1)):
                    self._describe(block, number, boxes.tensor_map(block.scope), 0)
        self.ring.run(
            block,
            lambda _: self._produce(block),
            lambda warpgroup: self._consume(block, warpgroup),
            beside=None if self.landing is self.ring else self.landing,
        )

    def _walk(self, block: Block, body: Callable[[Work, Any], Any], state: Any) -> Walked:
        """Walks the cluster's tiles, and gives `body` this block's strips of each. There may be none."""
        cluster = self.schedule.cluster

        def own_strips(work: Work, state: Any) -> Any:
            first, count = share(ceil_div(work.row_end - work.row, wgmma.ROWS), cluster, block.index % cluster)
            row = work.row + first * wgmma.ROWS
            return body(replace(work, row=row, row_end=minimum(row + count * wgmma.ROWS, work.row_end)), state)

        return walk(
            replace(block, index=block.index // cluster),
            self.gemm,
            self._own_grid,
            own_strips if cluster > 1 else body,
            state,
        )

    def _descriptor(self, block: Block, number: int, version: Int = 0) -> Pointer:
        slot = version % (self.schedule.stages + 2) * len(self.sides) + number
        return block.buffer(DESCRIPTORS, I8) + (block.index * self.descriptor_bytes + slot * tma.DESCRIPTOR_BYTES)

    def _describe(self, block: Block, number: int, tensor: tma.TensorMap, version: Int) -> None:
        scratch = block.shared + (SCRATCH_OFFSET + number * tma.DESCRIPTOR_BYTES)
        tma.write_descriptor(tensor, self._descriptor(block, number, version), scratch, block.lane)

    def _produce(self, block: Block) -> None:
        thread = block.thread - CONSUMERS * wgmma.THREADS
        by_group = {number: boxes for number, boxes in self.boxes.items() if not boxes.serves_all_groups}
        leads = thread < 32

        def tile(work: Work, state: Any) -> Any:
            first_turn, last_group, version = state
            if by_group:
                group = value_of(work.scope.names["g"])
                changed = group.ne(last_group) & (work.steps > 0)
                last_group, version = select(changed, group, last_group), version + select(changed, 1, 0)
                with when(changed & leads):
                    for number, boxes in by_group.items():
                        self._describe(block, number, boxes.tensor_map(work.scope), version)
                    tma.acquire_descriptors(*(self._descriptor(block, number, version) for number in by_group))
            descriptors = {n: self._descriptor(block, n, version if n in by_group else 0) for n in self.boxes}
            return self._load_tile(block, work, thread, descriptors, first_turn), last_group, version

        with when(self.copying_threads > 0 or leads):
            if for_all_groups := [self._descriptor(block, number) for number in self.boxes if number not in by_group]:
                with when(leads):
                    tma.acquire_descriptors(*for_all_groups)
            turn, *_ = self._walk(block, tile, (Turn(), -1, 0)).state
            self.ring.drain(block, turn)
        if self.copying_threads:
            nvvm.finish_copies()

    def _load_tile(self, block: Block, work: Work, thread: Value, descriptors: dict[int, Pointer], first: Turn) -> Turn:
        ring, threads, run = self.ring, self.copying_threads, self.grid.columns
        copiers = {
            number: _copier_type(side)(work, side, panel, thread, threads, run=run, is_async=True)
            for number, (side, panel) in enumerate(zip(self.sides, self.panels))
            if number not in self.boxes
        }
        if _A in copiers and self.sides[_A].k_major and self.gemm.m.name == "count":
            skip_absent_strips(copiers[_A])
        early = {number: each for number, each in copiers.items() if isinstance(each, ReadingAhead)}

        def load(step: Value, state: tuple[Turn, dict[int, Any]]) -> tuple[Turn, dict[int, Any]]:
            (turn, ahead), following = state, {number: each.ahead(step + 1) for number, each in early.items()}
            stage, full = ring.acquire(block, turn), self.landing.full(block, turn)
            with when(nvvm.elect() & (thread < 32)):
                self._load_boxes(block, work, work.k_start + step * self.grid.depth, stage, descriptors, full)
            for number, copier in copiers.items():
                if number in early:
                    early[number].finish(step, stage + number * self.panels[_A].bytes, ahead[number])
                else:
                    copier.start(step, stage + number * self.panels[_A].bytes)
            if "threads" in self.schedule.loads:
                nvvm.arrive_after_copies(full)
            if "decoded" in self.schedule.loads:
                nvvm.fence_async_proxy()
                nvvm.arrive(full)
            return ring.after(turn), following

        def all_steps() -> Turn:
            return fold(0, work.steps, (first, {number: each.ahead(0) for number, each in early.items()}))(load)[0]

        # An empty sum has nothing to read ahead.
        return branch(not early or work.steps > 0, all_steps, lambda: first, first)

    def _load_boxes(
        self, block: Block, work: Work, k: Int, stage: Pointer, descriptors: dict[int, Pointer], full: Pointer
    ) -> None:
        (a, b), cluster = self.panels, self.schedule.cluster

        def load(number: int, index: Int, position: Int, blocks: int = 1) -> None:
            panel, k_major = self.panels[number], self.sides[number].k_major
            for depth in range(0, panel.depth, panel.row_bytes // panel.dtype.bytes if k_major else panel.depth):
                at = self.boxes[number].corner(work.scope, *((k + depth, position) if k_major else (position, k)))
                to = stage + (number * a.bytes + panel.unswizzled(index, depth))
                tma.load_box(to, descriptors[number], at, full, blocks=blocks)

        strips = ceil_div(work.row_end - work.row, wgmma.ROWS)
        nvvm.arrive_expecting(
            full, strips * (wgmma.ROWS * DEPTH_BYTES * (_A in self.boxes)) + b.bytes * (_B in self.boxes)
        )
        if _A in self.boxes:
            for first in range(0, a.count, wgmma.ROWS):
                with when(work.row + first < work.row_end):
                    for row in range(first, first + wgmma.ROWS, self._box_count(_A)):
                        load(_A, row, work.row + row)
        if _B in self.boxes:
            for own in range(0, b.count // cluster, self._box_count(_B)):
                column = block.index % cluster * (b.count // cluster) + own
                part, inside = unravel(column, (0, self.grid.columns)) if self.gemm.parts > 1 else (0, column)
                first = work.scope.bind(n=work.column + inside, part=part).size(self.gemm.column)
                load(_B, column, first, cluster)

    def _box_count(self, number: int) -> int:
        side = self.sides[number]
        return self.boxes[number].height if side.k_major else self.panels[number].row_bytes // side.dtype.bytes

    def _consume(self, block: Block, warpgroup: Value) -> None:
        most = ceil_div(self.schedule.rows // wgmma.ROWS, CONSUMERS)

        def tile(work: Work, turn: Turn) -> Turn:
            first_rows = [(warpgroup + CONSUMERS * strip) * wgmma.ROWS for strip in range(most)]
            exists = [work.row + first < work.row_end for first in first_rows]
            unset = [[constant(0, self.gemm.sum_type)] * (self.schedule.columns // 2)] * most

            meeting = value_of(maximum(work.steps - warpgroup * self.lead, 0)) if self.lead else None
            for first in first_rows:
                self._prefetch(block, work, work.row + first)

            def up_to(count: int) -> Sums:
                def multiply() -> Sums:
                    sums, next_turn = self._multiply(block, work, turn, first_rows[:count], meeting)
                    return sums + unset[count:], next_turn

                if not count:
                    return multiply()
                return branch(exists[count - 1], multiply, lambda: up_to(count - 1), (unset, turn))

            strips, next_turn = up_to(most)
            for first, present, sums in zip(first_rows, exists, strips):
                with when(present):
                    self._write(block, work, work.row + first, sums)
            return next_turn

        end = self._walk(block, tile, Turn()).end
        fill_spare_rows(block, self.gemm, end, self.blocks, block.thread, CONSUMERS * wgmma.THREADS)

    def _multiply(self, block: Block, work: Work, turn: Turn, first_rows: list[Value], meeting: Value | None) -> Sums:
        """The sums of some strips, over all steps. With no strip, the warpgroup only keeps pace with the ring."""
        ring, (a_panel, b_panel), dtype, columns = self.ring, self.panels, self.gemm.sum_type, self.schedule.columns
        depths = range(0, a_panel.depth, wgmma.DEPTH_BYTES // a_panel.dtype.bytes)

        def operands(stage: Pointer, row: Value, column: int, k: int) -> tuple[wgmma.Matrix, wgmma.Matrix]:
            a, b = a_panel.matrix(stage, row), b_panel.matrix(stage + a_panel.bytes, column)
            return a.moved(a_panel.unswizzled(0, k)), b.moved(b_panel.unswizzled(0, k))

        def step(stage: Pointer, sums: list[Value]) -> list[Value]:
            for k in depths:
                sums = [wgmma.multiply(each, *operands(stage, row, 0, k)) for row, each in zip(first_rows, sums)]
            return sums

        if first_rows and not a_panel.dtype.is_fp8:
            zeros = [wgmma.zeros(dtype, columns) for _ in first_rows]
            return ring.accumulate(block, turn, work.steps, zeros, step, meeting)

        # The fp8 instruction keeps about 14 bits of its sums, so each step's are added up in f32 outside it.
        width = min(columns, FP8_COLUMNS)
        parts = list(itertools.product(range(len(first_rows)), range(0, columns, width)))

        def added(number: Value, state: Sums, add: Callable[[Value, Value, int, int], Value]) -> Sums:
            totals, turn = state
            ring.meet(meeting, number)
            stage = ring.wait(block, turn)
            for strip, column in parts:
                sums = wgmma.unset(dtype, width)
                with wgmma.batch():
                    for k in depths:
                        sums = wgmma.multiply(sums, *operands(stage, first_rows[strip], column, k), add=k > 0)
                wgmma.wait(0)
                ring.release(block, turn, (strip, column) == parts[-1])
                for register, each in enumerate(wgmma.registers(sums), column // 2):
                    totals[strip][register] = add(totals[strip][register], each, strip, register)
            ring.release(block, turn, not parts)
            return totals, ring.after(turn)

        start = [[constant(0, dtype)] * (columns // 2) for _ in first_rows], turn
        if self.scales and parts:
            result = self.scales.reader(block, work, first_rows, columns, self.gemm.parts).over_steps(start, added)
        else:
            result = fold(0, work.steps, start)(partial(added, add=lambda total, sums, *_: total + sums))
        ring.meet(meeting, work.steps)
        return result

    def _prefetch(self, block: Block, work: Work, first_row: Value) -> None:
        """What a strip's epilogue reads for each row comes into L2 while its sums are taken."""
        epilogue, row = self.results.epilogue, first_row + block.thread % wgmma.THREADS
        for load in epilogue.loads:
            if "m" in load.names and "n" not in load.names:
                with when(row < minimum(work.row_end, first_row + wgmma.ROWS)):
                    nvvm.prefetch(work.scope.bind(m=row).pointer(load))

    def _write(self, block: Block, work: Work, first_row: Value, sums: list[Value]) -> None:
        gemm, epilogue = self.gemm, self.results.epilogue

        def locate(row: Int) -> Row:
            exists = first_row + row < work.row_end
            return Row(
                work.scope.bind(m=select(exists, first_row + row, 0)).hoist(*epilogue.stores), exists, work.column
            )

        lines = first_row // wgmma.ROWS, work.column // self.grid.columns
        destination = Destination(locate=locate, along="n", end=work.n, multiple=gemm.n, parts=gemm.parts, lines=lines)
        fragment = Fragment.of_wgmma(block.thread, sums)
        registers.finish_strip(block, epilogue, fragment, destination, self.ring.memory(block, self.ring.stages))

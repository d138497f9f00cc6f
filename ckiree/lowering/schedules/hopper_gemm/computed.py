"""A GEMM whose a is computed from matrices. TMA loads those, and each consumer rewrites its own rows in the stage."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial

from ckiree.dialects import nvvm, tma, wgmma
from ckiree.dialects.control import fold, when
from ckiree.dialects.memory import Pointer
from ckiree.dialects.values import Bool, Int, Value, ceil_div, minimum, select
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.epilogue.registers import sync_warpgroup
from ckiree.lowering.kernel.epilogue.regrouped import VECTOR
from ckiree.lowering.kernel.ring import MOST_STAGES, Ring, Turn, room_bytes
from ckiree.lowering.kernel.scope import Scope
from ckiree.lowering.kernel.tile_walk import Work
from ckiree.lowering.schedules.costs import FITTED, Costs, element_instructions
from ckiree.lowering.schedules.hopper_gemm import cost, plans
from ckiree.lowering.schedules.hopper_gemm.boxes import Boxes
from ckiree.lowering.schedules.hopper_gemm.kernel import STAGING_BYTES, HopperGemmKernel, Sums
from ckiree.lowering.schedules.hopper_gemm.schedule import CONSUMERS, DEPTH_BYTES
from ckiree.lowering.schedules.plan import Plan
from ckiree.lowering.spec.expressions import Load, Operand
from ckiree.lowering.spec.parts import Parts
from ckiree.lowering.spec.specs import Gemm, sizes_of
from ckiree.lowering.spec.strides import vector_width
from ckiree.lowering.targets import Target

_SECOND = 2  # Among the boxes, after those of a and b.
_ROW_VECTORS = DEPTH_BYTES // 2 // VECTOR
_PASSES = range(0, wgmma.ROWS, wgmma.THREADS // _ROW_VECTORS)
_LEAST_STAGES, _OTHER_REGISTERS, _CANDIDATES = 3, 40, 2


@dataclass(frozen=True, kw_only=True)
class ComputedCosts:
    """Times are in clocks."""

    step: float  # Of a consumer, for its barrier and its waits.
    instruction: float
    memory_share: float
    norm: float  # How sharply the longer of two times hides the other.


@dataclass(frozen=True, kw_only=True)
class ComputingKernel(HopperGemmKernel):
    """Its GEMM's a is the first of the `matrices`. The parts' other streams are read by the threads themselves."""

    parts: Parts
    matrices: tuple[Load, ...]
    copy: Load | None  # Where a is also written.

    @cached_property
    def ring(self) -> Ring:
        ring, more = super().ring, len(self.matrices) - 1
        return replace(ring, stage_bytes=ring.stage_bytes + more * self.panels[0].bytes, arrivals=ring.arrivals + more)

    @property
    def registers(self) -> int:
        """About those of a consumer."""
        strips = ceil_div(self.schedule.rows // wgmma.ROWS, CONSUMERS)
        each_row = self.parts.stream_bytes + 2 * (strips - 1) * bool(self.copy)
        loaded = (self.parts.fixed_bytes + len(_PASSES) * each_row) * VECTOR // 4
        return strips * self.schedule.columns // 2 + loaded + _OTHER_REGISTERS

    def _memory(self, stage: Pointer, matrix: Load) -> Pointer:
        return stage + self.matrices.index(matrix) * sum(panel.bytes for panel in self.panels)

    def _load_boxes(
        self, block: Block, work: Work, k: Int, stage: Pointer, descriptors: dict[int, Pointer], full: Pointer
    ) -> None:
        super()._load_boxes(block, work, k, stage, descriptors, full)
        for matrix in self.matrices[1:]:
            nvvm.arrive_expecting(full, ceil_div(work.row_end - work.row, wgmma.ROWS) * (wgmma.ROWS * DEPTH_BYTES))
            for row in range(0, self.schedule.rows, wgmma.ROWS):
                with when(work.row + row < work.row_end):
                    at = self.boxes[_SECOND].corner(work.scope, k, work.row + row)
                    to = self._memory(stage, matrix) + self.panels[0].unswizzled(row, 0)
                    tma.load_box(to, descriptors[_SECOND], at, full, blocks=1)

    def _multiply(self, block: Block, work: Work, turn: Turn, first_rows: list[Value], meeting: Value | None) -> Sums:
        """A stage is released at once, since there are few. One consumer computes while the other multiplies."""
        if not first_rows:
            return super()._multiply(block, work, turn, first_rows, meeting)
        ring, (a_panel, b_panel) = self.ring, self.panels
        zeros = [wgmma.zeros(self.gemm.sum_type, self.schedule.columns) for _ in first_rows]

        @fold(0, work.steps, (zeros, turn, self._fixed(block, work, 0)))
        def state(step: Value, state: tuple[list[Value], Turn, list[Value]]) -> tuple[list[Value], Turn, list[Value]]:
            sums, turn, fixed = state
            stage = ring.wait(block, turn)
            vectors = self._compute(block, work, step, stage, first_rows, fixed)
            b = b_panel.matrix(stage + a_panel.bytes)
            with wgmma.batch():
                for k in range(0, a_panel.depth, wgmma.DEPTH_BYTES // a_panel.dtype.bytes):
                    a = (a_panel.matrix(stage, row).moved(a_panel.unswizzled(0, k)) for row in first_rows)
                    sums = [wgmma.multiply(*each, b.moved(b_panel.unswizzled(0, k))) for each in zip(sums, a)]
            # Global memory is touched only here, where the wait for it is the tensor cores' time.
            fixed = self._fixed(block, work, step + 1)
            if self.copy:
                with when(work.column < 1):
                    for scope, exists, value in vectors:
                        scope.pointer(self.copy).store(value, where=exists)
            wgmma.wait(0)
            ring.release(block, turn)
            return sums, ring.after(turn), fixed

        return [wgmma.registers(each) for each in state[0]], state[1]

    def _at_depth(self, thread: Value, work: Work, step: Int) -> tuple[Scope, Bool]:
        """The scope of the thread's vectors in a step, which is safe to read, and whether they exist."""
        depth = work.k_start + step * self.grid.depth + thread % _ROW_VECTORS * VECTOR
        scope = work.scope.bind(k=select(depth < work.k, depth, 0))
        return scope, self.gemm.k.multiple() % self.grid.depth == 0 or depth < work.k

    def _fixed(self, block: Block, work: Work, step: Int) -> list[Value]:
        scope, _ = self._at_depth(nvvm.opaque(block.lane), work, step)
        return [scope.evaluate(each, along="k", lanes=VECTOR) for each in self.parts.fixed]

    def _compute(
        self, block: Block, work: Work, step: Value, stage: Pointer, first_rows: list[Value], fixed: list[Value]
    ) -> list[tuple[Scope, Bool, Value]]:
        """Leaves the consumer's strips of a in the stage. Gives the thread's vectors, and whether each exists."""
        thread, panel, vectors = nvvm.opaque(block.thread % wgmma.THREADS), self.panels[0], []
        (scope, inside), along = self._at_depth(thread, work, step), thread % _ROW_VECTORS * VECTOR

        def read(load: Load, row: Value, at: Scope) -> Value:
            if load in self.matrices:
                return panel.place(self._memory(stage, load), row, along).load(VECTOR)
            return at.evaluate(load, along="k", lanes=VECTOR)

        for first in first_rows:
            rows = [first + thread // _ROW_VECTORS + each for each in _PASSES]
            scopes = [scope.bind(m=minimum(work.row + row, work.row_end - 1)) for row in rows]
            loaded = [[read(load, row, at) for load in self.parts.streams] for row, at in zip(rows, scopes)]
            for row, at, streams in zip(rows, scopes, loaded):
                value = at.evaluate(self.parts.values[0], along="k", lanes=VECTOR, sums=streams + fixed)
                panel.place(stage, row, along).store(select(inside, value, 0))
                vectors.append((at, inside & (work.row + row < work.row_end), value))
        nvvm.fence_async_proxy()
        sync_warpgroup(block)
        return vectors


def candidates(gemm: Gemm, target: Target, breadth: int = 0, copy: Load | None = None) -> Iterator[Plan]:
    ranked = sorted(_kernels(gemm, target, copy), key=lambda each: _microseconds(each, target, FITTED))
    for kernel in ranked[: breadth or _CANDIDATES]:
        plan, schedule = plans.plan_of(kernel, target), replace(kernel.schedule, loads=("computed", "tma"))
        own: Callable[[Costs], float] = partial(_microseconds, kernel, target)
        yield replace(plan, schedules=(schedule, *plan.schedules[1:]), estimates=(own, *plan.estimates[1:]))


def _kernels(gemm: Gemm, target: Target, copy: Load | None) -> Iterator[ComputingKernel]:
    a, is_one_matrix = gemm.a, gemm.groups.static == 1 and gemm.m.static and gemm.k.static and not gemm.ragged
    if a.plain or a.guard or a.value.dtype.bits != 16 or not is_one_matrix or gemm.parts > 1 or sizes_of(gemm):
        return
    if not (parts := Parts.of([a.value], ["m"])) or gemm.k.multiple() % VECTOR:
        return
    extents = {"m": gemm.m, "k": gemm.k}
    found = {each: Boxes.of(gemm, each, "k", "m", extents, wgmma.ROWS) for each in parts.streams}
    matrices = {load: boxes for load, boxes in found.items() if boxes and load.dtype == a.value.dtype}
    if len(matrices) not in (1, 2) or copy and vector_width(copy.offset, "k", gemm.k, VECTOR) < VECTOR:
        return
    first, *others = matrices
    for plain in plans.kernels(replace(gemm, a=Operand(first)), target):
        schedule, (a_panel, b_panel) = plain.schedule, plain.panels
        stages = min(
            MOST_STAGES, (room_bytes(target) - STAGING_BYTES) // (len(matrices) * a_panel.bytes + b_panel.bytes)
        )
        is_simple = schedule.splits == schedule.cluster == 1 and not plain.scales
        if schedule.loads != ("tma", "tma") or not is_simple or stages < _LEAST_STAGES:
            continue
        own = {each.name: getattr(plain, each.name) for each in fields(plain)}
        own |= {
            "schedule": replace(schedule, stages=stages),
            "boxes": plain.boxes | dict(zip([_SECOND], map(matrices.get, others))),
        }
        kernel = ComputingKernel(**own, parts=parts, matrices=tuple(matrices), copy=copy)
        if kernel.registers <= kernel.ring.consumer_registers and all(
            each.serves_all_groups for each in kernel.boxes.values()
        ):
            yield kernel


def _microseconds(kernel: ComputingKernel, target: Target, costs: Costs) -> float:
    fit, schedule, (_, m, n, k) = costs[ComputedCosts], kernel.schedule, kernel.gemm.typical
    tiles = ceil_div(m, kernel.grid.rows) * ceil_div(n, schedule.columns)
    steps = ceil_div(tiles, target.processors) * ceil_div(k, kernel.grid.depth)
    vectors = ceil_div(schedule.rows // wgmma.ROWS, CONSUMERS) * len(_PASSES)
    instructions = vectors * (VECTOR * element_instructions(kernel.parts.values) + 4 * len(kernel.parts.streams))
    computing = steps * (fit.step + fit.instruction * instructions) / target.clock_ghz / 1000

    operand_bytes = 2 * m * k * (len(kernel.matrices) + bool(kernel.copy))
    memory = (
        fit.memory_share * (operand_bytes + m * n * kernel.gemm.epilogue.moved_bytes) / target.memory_gb_per_s / 1e3
    )
    work = cost.microseconds(kernel, target, costs) + computing
    return (work**fit.norm + memory**fit.norm) ** (1 / fit.norm)

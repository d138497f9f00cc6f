"""Candidates for the portable GPU GEMM: its own shapes, or those that a CK tile allows, with their costs."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ckiree.dialects.tile import Tile
from ckiree.dialects.values import ceil_div
from ckiree.errors import TileError
from ckiree.lowering.kernel.copier import can_copy_async
from ckiree.lowering.kernel.engines import AmdMatrix, Engine, MmaSync, Wgmma, common_type, engines
from ckiree.lowering.kernel.panel import ALIGNMENT
from ckiree.lowering.kernel.sides import Side, sides_of
from ckiree.lowering.kernel.tile_walk import most_tiles
from ckiree.lowering.schedules.partial_sums import Results, finish_microseconds, finish_splits, split_choices
from ckiree.lowering.schedules.plan import Dispatch, Plan
from ckiree.lowering.schedules.tiled.account import account
from ckiree.lowering.schedules.tiled.direct_load import direct_lanes
from ckiree.lowering.schedules.tiled.kernel import HALF_RUN, TiledGemm, TiledKernel
from ckiree.lowering.schedules.tiled.transfers import transfer_for
from ckiree.lowering.spec.specs import Gemm
from ckiree.lowering.targets import Target

_SIDES = (128, 64, 32, 16)
_MOST_SUM_REGISTERS = 128
_REGISTER_FILE = 65536
_ROOMY_REGISTERS = 128  # No kernel is squeezed into fewer.
_MEMORY_CLOCKS = 1100  # From a load's issue to its data.
_UNEVEN_PIPELINE = 1.2  # Measured over modelled: all warps stop at every step's barrier.
_SHALLOW_QUEUE = 1.1  # With few copies in flight, memory does not reach its full speed.
_CANDIDATES = 2


def candidates(gemm: Gemm, target: Target) -> Iterator[Plan]:
    tile, sides = gemm.options.tile or Tile(), sides_of(gemm)
    failures: list[str] = []
    for smallest in reversed(_SIDES):  # A tile that just covers a small problem may be too small for the threads.
        shapes = _shapes(gemm, tile, smallest)
        if kernels := [kernel for shape in shapes if (kernel := _kernel(gemm, target, sides, *shape, failures))]:
            break
    else:
        raise TileError(failures[-1])
    split = [each for kernel in kernels for each in _with_splits(kernel)]
    split.sort(key=lambda each: _microseconds(each) + finish_microseconds(gemm, each.schedule.splits))
    for kernel in split[: target.breadth or _CANDIDATES]:
        schedule, resident = kernel.schedule, _resident(kernel)
        tiles = most_tiles(gemm, schedule.rows, schedule.columns // len(gemm.shifts))
        blocks = target.processors * resident if tiles is None else min(max(tiles * schedule.splits, 1), 1 << 20)
        dispatch = Dispatch(
            name="gemm",
            body=partial(kernel.emit, blocks),
            blocks=blocks,
            threads=kernel.threads,
            shared_bytes=kernel.shared_bytes,
            shared_alignment=ALIGNMENT if isinstance(kernel.engine, Wgmma) else 16,
            blocks_per_processor=min(resident, max(1, _REGISTER_FILE // _ROOMY_REGISTERS // kernel.threads)),
        )
        plan = Plan(
            schedules=(schedule,),
            dispatches=(dispatch,),
            microseconds=_microseconds(kernel),
            tile=account(kernel, tile),
        )
        yield finish_splits(plan, gemm, schedule.splits, target)


def _shapes(gemm: Gemm, tile: Tile, smallest: int) -> Iterator[tuple[int, int, int]]:
    """Rows, columns and threads."""
    _, m, n, _ = gemm.typical

    def sizes(given: int | None, xdl: int | None, repeats: int | None, extent: int, least: int) -> list[int]:
        unit = max((xdl or 1) * (repeats or 1), least)
        useful = [size for size in _SIDES if size % unit == 0 and size < 2 * max(extent, unit, smallest)]
        return [given] if given else useful or [unit]

    halves = len(gemm.shifts)
    return itertools.product(
        sizes(tile.m_per_block, tile.m_per_xdl, tile.m_xdl_per_wave, m, 16),
        sizes(tile.n_per_block, tile.n_per_xdl, tile.n_xdl_per_wave, n * halves, HALF_RUN * halves),
        [tile.block_size] if tile.block_size else [512, 256, 128, 64, 32] if tile.given() else [256, 128, 64, 32],
    )


def _arrangement(
    gemm: Gemm, target: Target, rows: int, columns: int, depth: int, threads: int
) -> tuple[Engine, int, int] | None:
    """The best engine that tiles a block, and its teams along each axis."""
    tile, fitting = gemm.options.tile or Tile(), []
    for teams_n in (1, 2, 4, 8, 16):
        for rank, engine in enumerate(engines(gemm, target, columns // teams_n)):
            teams_m, spare = divmod(threads, engine.threads * teams_n)
            if spare or not teams_m or depth % engine.depth:
                continue
            if rows % (teams_m * engine.rows) == columns % (teams_n * engine.columns) == 0:
                other_xdl = engine.name == "mfma" and tile.m_per_xdl not in (None, engine.rows)
                other_waves = tile.waves("m") not in (None, teams_m) and not isinstance(engine, Wgmma)
                reads = rows // teams_m + columns // teams_n
                fitting.append(
                    ((other_xdl, -engine.flops_per_clock, rank, other_waves, reads), (engine, teams_m, teams_n))
                )
    return min(fitting, key=lambda pair: pair[0])[1] if fitting else None


def _kernel(
    gemm: Gemm, target: Target, sides: tuple[Side, Side], rows: int, columns: int, threads: int, failures: list[str]
) -> TiledKernel | None:
    """The kernel of this shape, or None with the reason added to `failures`."""
    tile, dtype = gemm.options.tile or Tile(), common_type(sides[0].dtype, sides[1].dtype, gemm.sum_type)
    if tile.m_per_block and tile.n_per_block:  # Two warps cannot share what CK gives one wave: a 16 x 16 instruction.
        threads = min(threads, max(rows * columns // 16**2, 1) * target.lanes)
    a, b = (
        _narrowed(side, width)
        for side, width in zip(sides, (tile.a_src_scalar_per_vector, tile.b_src_scalar_per_vector))
    )
    # Narrow loads cost a register each, so their steps are shorter.
    depth = tile.k_step or (128 if min(a.lanes, b.lanes) * dtype.bytes >= 16 and target.is_cuda else 64) // max(
        dtype.bytes, 2
    )
    shape = f"a {rows}x{columns}x{depth} tile of {dtype} with {threads} threads"
    needed = (rows + columns) * depth * dtype.bytes
    arrangement = _arrangement(gemm, target, rows, columns, depth, threads)
    sum_registers = rows * columns * gemm.sum_type.bytes // 4 // threads
    if needed > target.shared_bytes:
        failures.append(f"{shape} needs {needed} bytes of shared memory; {target.name} has {target.shared_bytes}")
    elif threads > 1024 or sum_registers > _most_sum_registers(target, threads, sides, given=bool(tile.given())):
        failures.append(f"{shape} needs {sum_registers} registers a thread for its sums; {target.name} has too few")
    elif not arrangement or depth % (16 // dtype.bytes) or columns % (HALF_RUN * b.halves):
        failures.append(f"{shape} cannot be cut into whole matrix instructions and warps on {target.name}")
    else:
        engine, teams_m, teams_n = arrangement
        a, b = (_narrowed(side, depth if side.k_major else HALF_RUN) for side in (a, b))
        name = f"{engine.name} {engine.rows}x{engine.columns}x{engine.depth} {engine.type_name}"
        schedule = TiledGemm(
            instruction=name,
            rows=rows,
            columns=columns,
            depth=depth,
            teams_m=teams_m,
            teams_n=teams_n,
            stages=2,
            splits=1,
        )
        kernel = TiledKernel(
            gemm, target, schedule, engine, (a, b), Results.of(gemm, 1, tile.c_scalar_per_vector or 16)
        )
        if tile.direct_load and (direct := _loading_directly(kernel)):
            return direct
        wanted = (tile.num_prefetch or (3 if all(map(kernel.is_async, kernel.sides, kernel.panels)) else 1)) + 1
        # As in CK, the furthest step ahead takes no LDS. It is loaded even for an empty sum, which has no indices.
        holds_a_step = not target.is_cuda and wanted > 2 and not (a.is_indirect_in_depth or b.is_indirect_in_depth)
        kernel = _with_transfers(kernel, tile)
        for stages in range(min(wanted - holds_a_step, 9), 0, -1):
            kernel = replace(
                kernel, schedule=replace(schedule, stages=stages), holds_a_step=holds_a_step and stages > 1
            )
            room = target.shared_bytes // (2 if stages > 3 and not tile.num_prefetch else 1)
            if kernel.shared_bytes + ALIGNMENT * isinstance(engine, Wgmma) <= room:
                return kernel
        failures.append(
            f"{shape} needs {kernel.shared_bytes} bytes of shared memory; {target.name} has {target.shared_bytes}"
        )
    return None


def _loading_directly(kernel: TiledKernel) -> TiledKernel | None:
    """The kernel with direct loads, if both operands can reach two stages of LDS unchanged."""
    target = kernel.target
    can_copy = kernel.engine.name == "mfma" and all(map(can_copy_async, kernel.sides, kernel.panels))
    widths = [direct_lanes(side, target) for side in kernel.sides]
    if not can_copy or not all(widths) or kernel.shared_bytes > target.shared_bytes:
        return None
    a, b = map(_narrowed, kernel.sides, widths)
    return replace(kernel, sides=(a, b), loads_directly=True)


def _with_transfers(kernel: TiledKernel, tile: Tile) -> TiledKernel:
    """The kernel with the tile's LDS layout and copying threads, which suit only AMD's matrix instructions."""
    if not isinstance(kernel.engine, AmdMatrix):
        return kernel
    transfers = tuple(transfer_for(tile, *each, kernel.threads) for each in zip("ab", kernel.sides, kernel.panels))
    a, b = (_narrowed(side, each.load_width if each else None) for side, each in zip(kernel.sides, transfers))
    return replace(kernel, sides=(a, b), transfers=transfers)


def _most_sum_registers(target: Target, threads: int, sides: tuple[Side, Side], *, given: bool) -> int:
    if not given:
        # RDNA has 256 registers, and an operand that is read element by element takes many of them.
        is_tight = target.matrix_unit == "wmma" and not all(side.k_major and side.lanes > 1 for side in sides)
        return _MOST_SUM_REGISTERS // (4 if is_tight else 2)
    return 2 * _MOST_SUM_REGISTERS if target.matrix_unit == "mfma" else min(192, _REGISTER_FILE // threads * 3 // 4)


def _narrowed(side: Side, most: int | None) -> Side:
    return replace(side, lanes=min(side.lanes, most & -most)) if most else side


def _typical_work(kernel: TiledKernel) -> tuple[int, int]:
    """Tiles, and the steps in each."""
    schedule, (groups, m, n, k) = kernel.schedule, kernel.gemm.typical
    tiles = groups * ceil_div(m, schedule.rows) * ceil_div(n * len(kernel.gemm.shifts), schedule.columns)
    return max(tiles, 1), ceil_div(k, schedule.depth)


def _with_splits(kernel: TiledKernel) -> Iterator[TiledKernel]:
    gemm, tile = kernel.gemm, kernel.gemm.options.tile or Tile()
    for splits in split_choices(gemm, *_typical_work(kernel), kernel.target.processors * _resident(kernel)):
        results = kernel.results if splits == 1 else Results.of(gemm, splits, tile.c_scalar_per_vector or 16)
        yield replace(kernel, schedule=replace(kernel.schedule, splits=splits), results=results)


def _slots(kernel: TiledKernel) -> list[int]:
    """The vectors that a thread copies from each operand in a step."""
    return [
        ceil_div(panel.count * panel.depth // side.lanes, kernel.threads)
        for side, panel in zip(kernel.sides, kernel.panels)
    ]


def _resident(kernel: TiledKernel) -> int:
    """About how many blocks one processor holds."""
    sums = kernel.schedule.rows * kernel.schedule.columns * kernel.gemm.sum_type.bytes // 4 // kernel.threads
    copies = zip(kernel.sides, kernel.panels, _slots(kernel))
    per_slot = (
        (
            0 if side.line_stride else 3,
            0 if kernel.is_async(side, panel) else ceil_div(side.lanes * side.dtype.bytes, 4),
            n,
        )
        for side, panel, n in copies
    )
    # A list's sizes and strides stay in registers, which mma.sync's fragments leave little room for.
    table = 40 * (isinstance(kernel.engine, MmaSync) and kernel.gemm.n.static is None)
    registers = min(
        255,
        sums
        + table
        + (32 if isinstance(kernel.engine, Wgmma) else 64)
        + sum((address + data) * slots for address, data, slots in per_slot),
    )
    by_memory = (kernel.target.shared_bytes + ALIGNMENT) // (kernel.shared_bytes + 2 * ALIGNMENT)
    return max(1, min(by_memory, _REGISTER_FILE // (registers * kernel.threads), 8))


def _microseconds(kernel: TiledKernel) -> float:
    """The larger of one processor's work, the chain of one block's waits, and the time to move the data."""
    schedule, target, gemm = kernel.schedule, kernel.target, kernel.gemm
    tiles, steps = _typical_work(kernel)
    tiles, steps = tiles * schedule.splits, ceil_div(steps, schedule.splits)
    multiply = 2 * schedule.rows * schedule.columns * schedule.depth / kernel.engine.flops_per_clock
    copy = sum(panel.bytes for panel in kernel.panels) / 40 + sum(_slots(kernel)) * kernel.threads / 10
    write = schedule.rows * schedule.columns / 8 * (1 + 1 / kernel.results.lanes)
    work = ceil_div(tiles, target.processors) * (steps * (max(multiply, copy) + 0.3 * min(multiply, copy)) + write)
    step_latency = max(multiply + copy + 150, _MEMORY_CLOCKS / max(schedule.stages - 1, 1))
    waits = ceil_div(tiles, target.processors * _resident(kernel)) * (steps * step_latency + write + 2 * _MEMORY_CLOCKS)
    groups, m, n, k = gemm.typical
    matrices = sum(count * k * side.dtype.bytes for side, count in zip(kernel.sides, (m, n)) if side.line_stride)
    memory = (
        groups
        * (matrices + m * n * kernel.results.outputs[0].place.dtype.bytes * schedule.splits)
        / target.bytes_per_clock
        / target.processors
    )
    return 2 + max(_UNEVEN_PIPELINE * max(work, waits), _SHALLOW_QUEUE * memory) / target.clock_ghz / 1000

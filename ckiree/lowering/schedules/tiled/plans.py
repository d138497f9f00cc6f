"""Candidates for the portable GPU GEMM: its own shapes, or those that a CK tile allows, with their costs."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ckiree.dialects.tile import Tile
from ckiree.dialects.values import ceil_div, maximum, minimum
from ckiree.errors import TileError
from ckiree.lowering.kernel.copier import can_copy_async
from ckiree.lowering.kernel.dispatch import Dispatch
from ckiree.lowering.kernel.engines import AmdMatrix, Engine, Wgmma, engines, operand_type, piece_counts
from ckiree.lowering.kernel.epilogue.shuffle import PART_RUN
from ckiree.lowering.kernel.panel import ALIGNMENT
from ckiree.lowering.kernel.sides import Side, sides_of
from ckiree.lowering.kernel.tile_walk import most_tiles
from ckiree.lowering.schedules.costs import FITTED
from ckiree.lowering.schedules.partial_sums import Results, finish_microseconds, finish_splits, split_choices
from ckiree.lowering.schedules.plan import Plan
from ckiree.lowering.schedules.tiled.account import account
from ckiree.lowering.schedules.tiled.cost import REGISTER_FILE, microseconds, resident_blocks, typical_work
from ckiree.lowering.schedules.tiled.direct_load import direct_lanes
from ckiree.lowering.schedules.tiled.kernel import TiledGemm, TiledKernel
from ckiree.lowering.schedules.tiled.transfers import transfer_for
from ckiree.lowering.schedules.totals import finish_totals
from ckiree.lowering.spec.specs import Gemm
from ckiree.lowering.targets import Target

_SIDES = (128, 64, 32, 16)
_WIDE_SIDE, _WIDE_TEAMS = 64, ((2, 2), (2, 4), (4, 2))
_MOST_SUM_REGISTERS = 128
_ROOMY_REGISTERS = 128  # No kernel is squeezed into fewer.
_PIECES_DEPTH = 32  # The shortest whose panels are whole periods of the swizzle.
_CANDIDATES = 2


def candidates(gemm: Gemm, target: Target, breadth: int = 0) -> Iterator[Plan]:
    tile, sides, (_, m, n, _) = gemm.options.tile or Tile(), sides_of(gemm), gemm.typical
    failures: list[str] = []
    for smallest in reversed(_SIDES):  # A tile that just covers a small problem may be too small for the threads.
        shapes = itertools.product(piece_counts(gemm, target), _shapes(gemm, tile, smallest))
        kernels = list(filter(None, (_kernel(gemm, target, sides, pieces, *each, failures) for pieces, each in shapes)))
        if any(each.engine.pieces == 1 for each in kernels):
            break
    else:
        raise TileError(failures[-1])
    kernels += [each for kernel in kernels for each in _widened(kernel)]
    split = [each for kernel in kernels for each in _with_splits(kernel)]
    split.sort(key=lambda each: microseconds(each, FITTED) + finish_microseconds(gemm, each.schedule.splits, FITTED))
    for kernel in split[: breadth or _CANDIDATES]:
        schedule, resident = kernel.schedule, resident_blocks(kernel)
        tiles = most_tiles(gemm, schedule.rows, schedule.columns // gemm.parts)
        blocks = (
            target.processors * resident if tiles is None else minimum(maximum(tiles * schedule.splits, 1), 1 << 20)
        )
        dispatch = Dispatch(
            name="gemm",
            body=partial(kernel.emit, blocks),
            blocks=blocks,
            threads=kernel.threads,
            shared_bytes=kernel.shared_bytes,
            shared_alignment=ALIGNMENT if isinstance(kernel.engine, Wgmma) else 16,
            blocks_per_processor=min(resident, max(1, REGISTER_FILE // _ROOMY_REGISTERS // kernel.threads)),
        )
        plan = Plan(
            schedules=(schedule,),
            dispatches=(dispatch,),
            estimates=(partial(microseconds, kernel),),
            tile=account(kernel, tile),
        )
        plan = finish_totals(
            plan, gemm, target, row_tiles=ceil_div(m, schedule.rows), column_tiles=ceil_div(n, schedule.columns)
        )
        yield finish_splits(plan, gemm, schedule.splits, target)


def _shapes(gemm: Gemm, tile: Tile, smallest: int) -> Iterator[tuple[int, int, int]]:
    """Rows, columns and threads."""
    _, m, n, _ = gemm.typical

    def sizes(given: int | None, xdl: int | None, repeats: int | None, extent: int, least: int) -> list[int]:
        unit = max((xdl or 1) * (repeats or 1), least)
        useful = [size for size in _SIDES if size % unit == 0 and size < 2 * max(extent, unit, smallest)]
        return [given] if given else useful or [unit]

    return itertools.product(
        sizes(tile.m_per_block, tile.m_per_xdl, tile.m_xdl_per_wave, m, 16),
        sizes(tile.n_per_block, tile.n_per_xdl, tile.n_xdl_per_wave, n * gemm.parts, PART_RUN * gemm.parts),
        [tile.block_size] if tile.block_size else [512, 256, 128, 64, 32] if tile.given() else [256, 128, 64, 32],
    )


def _arrangement(
    gemm: Gemm, target: Target, pieces: int, rows: int, columns: int, depth: int, threads: int
) -> tuple[Engine, int, int] | None:
    """The best engine that tiles a block, and its teams along each axis."""
    tile, fitting = gemm.options.tile or Tile(), []
    for teams_n in (1, 2, 4, 8, 16):
        for rank, engine in enumerate(engines(gemm, target, columns // teams_n, pieces)):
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
    gemm: Gemm,
    target: Target,
    sides: tuple[Side, Side],
    pieces: int,
    rows: int,
    columns: int,
    threads: int,
    failures: list[str],
) -> TiledKernel | None:
    """The kernel of this shape, or None with the reason added to `failures`."""
    tile, dtype = gemm.options.tile or Tile(), operand_type(gemm, target)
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
    best_instruction = 0 if tile.k_step else next(engines(gemm, target, 0)).depth
    depth = max(depth, best_instruction) if pieces == 1 else _PIECES_DEPTH
    shape = f"a {rows}x{columns}x{depth} tile of {dtype} with {threads} threads"
    needed = (rows + columns) * depth * dtype.bytes
    arrangement = _arrangement(gemm, target, pieces, rows, columns, depth, threads)
    sum_registers = rows * columns * gemm.sum_type.bytes // 4 // threads
    if needed > target.shared_bytes:
        failures.append(f"{shape} needs {needed} bytes of shared memory; {target.name} has {target.shared_bytes}")
    elif threads > 1024 or sum_registers > _most_sum_registers(target, threads, sides, given=bool(tile.given())):
        failures.append(f"{shape} needs {sum_registers} registers a thread for its sums; {target.name} has too few")
    elif not arrangement or depth % (16 // dtype.bytes) or columns % (PART_RUN * b.parts):
        failures.append(f"{shape} cannot be cut into whole matrix instructions and warps on {target.name}")
    else:
        engine, teams_m, teams_n = arrangement
        a, b = (_narrowed(side, depth if side.k_major else PART_RUN) for side in (a, b))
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
        can_hold = not (a.is_indirect_in_depth or b.is_indirect_in_depth)
        if pieces > 1 and target.is_cuda:
            kernel = replace(kernel, holds_a_step=True)
            return kernel if can_hold and kernel.shared_bytes + ALIGNMENT <= target.shared_bytes else None
        holds_a_step = not target.is_cuda and wanted > 2 and can_hold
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


def _widened(kernel: TiledKernel) -> Iterator[TiledKernel]:
    """With 64 x 64 sums in each warp. Below that, mma.sync waits for shared memory and for L2."""
    schedule, (_, m, n, _) = kernel.schedule, kernel.gemm.typical
    is_widest = (schedule.rows, schedule.columns, kernel.threads) == (_SIDES[0], _SIDES[0], 256)
    if not (is_widest and kernel.reads_ahead) or kernel.gemm.options.tile or kernel.gemm.epilogue.totals:
        return
    for (teams_m, teams_n), depth in itertools.product(_WIDE_TEAMS, (schedule.depth, schedule.depth // 2)):
        rows, columns = teams_m * _WIDE_SIDE, teams_n * _WIDE_SIDE
        shape = replace(schedule, rows=rows, columns=columns, depth=depth, teams_m=teams_m, teams_n=teams_n)
        deepest_first = (replace(kernel, schedule=replace(shape, stages=stages)) for stages in (4, 3))
        # Registers hold eight such warps.
        room = kernel.target.shared_bytes * teams_m * teams_n // 8
        fitting = [each for each in deepest_first if each.shared_bytes <= room]
        yield from fitting[: rows < 2 * m and columns < 2 * n * kernel.gemm.parts]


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
    return 2 * _MOST_SUM_REGISTERS if target.matrix_unit == "mfma" else min(192, REGISTER_FILE // threads * 3 // 4)


def _narrowed(side: Side, most: int | None) -> Side:
    return replace(side, lanes=min(side.lanes, most & -most)) if most else side


def _with_splits(kernel: TiledKernel) -> Iterator[TiledKernel]:
    gemm, tile = kernel.gemm, kernel.gemm.options.tile or Tile()
    for splits in split_choices(gemm, *typical_work(kernel), kernel.target.processors * resident_blocks(kernel)):
        results = kernel.results if splits == 1 else Results.of(gemm, splits, tile.c_scalar_per_vector or 16)
        yield replace(kernel, schedule=replace(kernel.schedule, splits=splits), results=results)

"""Lists the GPU schedules of a reduction."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial

from ckiree.dialects.memory import VECTOR_BYTES
from ckiree.dialects.tile import ReduceTile
from ckiree.dialects.values import ceil_div, maximum
from ckiree.errors import TileError
from ckiree.lowering.kernel.dispatch import Dispatch
from ckiree.lowering.schedules.costs import FITTED, Costs
from ckiree.lowering.schedules.plan import Plan
from ckiree.lowering.schedules.reduce import forms, kernel
from ckiree.lowering.schedules.reduce.cost import Workload, microseconds, resident_blocks
from ckiree.lowering.schedules.reduce.forms import Form
from ckiree.lowering.schedules.reduce.schedule import KEPT, MOST_THREADS, REDUCED, GpuReduce, Pair
from ckiree.lowering.schedules.reduce.tiles import tile_fields, with_tile
from ckiree.lowering.spec.expressions import Extent
from ckiree.lowering.spec.sizes import typical
from ckiree.lowering.spec.strides import count
from ckiree.lowering.targets import Target

_LISTED = 6  # Of each way to finish.
_CLUSTERS = (2, 4, 8)
_MENDING_THREADS = 1024  # On a processor. More would leave too few registers to take a sum again.
_MOST_RESULTS = 32  # Of one thread.
_MOST_BYTES_IN_A_STEP = 128  # Of one thread in a loop. With more, too few warps fit to overlap loads and sums.


def candidates(form: Form, target: Target, breadth: int) -> Iterator[Plan]:
    @cache
    def stages(is_peeled: bool, splits: Extent, fold: int) -> tuple[forms.Stages, Plan]:
        both = forms.in_stages(variants[is_peeled, 1], splits, fold)
        time, best = _ranked(both.second, target, finishing=True)[0]
        return both, _plan("reduce_finish", both.second, best, time)

    variants = _variants(forms.joined(form))
    for (is_peeled, fold), variant in variants.items():
        for time, schedule in _ranked(variant, target, breadth, peeled=is_peeled, fold=fold):
            if schedule.finishes:
                yield _plan("reduce", variant, schedule, time)
            else:
                splits = _splits(variant, schedule)
                both, finish = stages(is_peeled, splits, fold)
                yield replace(_plan("reduce", both.first, schedule, time, splits), scratch=both.scratch).then(finish)


def _splits(form: Form, schedule: GpuReduce) -> Extent:
    """If the number of results varies, the host keeps that of the blocks as it is for the typical one."""
    results = count(form.bulk.kept)
    if isinstance(results, int) or schedule.splits == 1:
        return schedule.splits
    return maximum(schedule.blocks(typical(results)) // ceil_div(results, schedule.block_tile(KEPT)), 1)


def _variants(form: Form) -> dict[tuple[bool, int], Form]:
    """The form, and others that read whole vectors where it cannot; by whether they are peeled, and their fold."""
    spec, work, variants = form.bulk, Workload.of(form), {(False, 1): form}
    widest = VECTOR_BYTES // work.element_bytes
    if spec.tile or work.vector == widest or not spec.reduced or not work.sizes[REDUCED]:
        return variants
    if work.contiguous == REDUCED and (peeled := forms.peeled(form, widest)):
        variants[True, 1] = peeled
    *_, innermost = spec.reduced.values()
    fold = widest // math.gcd(work.run, widest) if work.contiguous == KEPT else innermost
    if isinstance(fold, int) and 1 < fold <= typical(innermost) and fold < work.sizes[REDUCED]:
        variants[False, fold] = forms.folded(form, fold)
    return {key: each for key, each in variants.items() if each is form or Workload.of(each).vector > work.vector}


def _plan(name: str, form: Form, schedule: GpuReduce, time: Callable[[Costs], float], splits: Extent = 0) -> Plan:
    roomy, running = max(1, _MENDING_THREADS // schedule.threads), replace(schedule, splits=splits or schedule.splits)
    dispatch = Dispatch(
        name=name,
        body=lambda block: kernel.ReduceKernel(form, running, block).emit(),
        blocks=running.blocks(count(form.bulk.kept)),
        threads=schedule.threads,
        shared_bytes=kernel.shared_bytes(form.dtypes, schedule),
        cluster=schedule.splits if schedule.in_cluster else 1,
        blocks_per_processor=min(schedule.resident, roomy) if form.bulk.epilogue.terms else schedule.resident,
    )
    fields = tile_fields(schedule, form.bulk.tile) if form.bulk.tile else {}
    return Plan(schedules=(schedule,), dispatches=(dispatch,), estimates=(time,), tile=fields)


def _ranked(
    form: Form, target: Target, breadth: int = 0, *, finishing: bool = False, peeled: bool = False, fold: int = 1
) -> list[tuple[Callable[[Costs], float], GpuReduce]]:
    """The best schedules, each with the time of its own dispatch."""
    work, tile = Workload.of(form), form.bulk.tile
    schedules: dict[GpuReduce, None] = {}
    for shape in _tiled(tile, work, target) if tile else _shapes(work, target):
        for each in [shape] if finishing else _splittings(replace(shape, peeled=peeled, fold=fold), work, target):
            each = each if tile else _evened(each, work)
            each = replace(each, resident=tile and tile.blocks_per_cu or resident_blocks(work, each, target))
            if kernel.shared_bytes(form.dtypes, each) <= target.shared_bytes:
                schedules[each] = None
    if not schedules:
        raise TileError(f"{tile} needs more than the {target.shared_bytes} bytes of shared memory of {target.name}")
    kinds = defaultdict(list)
    for each in sorted(schedules, key=lambda each: microseconds(work, each, target, FITTED)):
        kinds[each.finishes, each.in_cluster].append((partial(microseconds, work, each, target), each))
    return [pair for kind in kinds.values() for pair in kind[: breadth or _LISTED]]


def _shapes(work: Workload, target: Target) -> Iterator[GpuReduce]:
    """Unsplit schedules. A thread with too few loads for one result takes several results."""
    thread_tile = (work.vector, 1) if work.contiguous == KEPT else (1, work.vector)
    patches = [max(1, ceil_div(size, part)) for size, part in zip(work.sizes, thread_tile)]
    for lanes, warps in _layouts(work.contiguous, target):
        shape = GpuReduce(
            contiguous=work.contiguous, vector=work.vector, thread_tile=thread_tile, lanes=lanes, warps=warps
        )
        idle = [shape.threads_along(axis) >= 2 * patches[axis] for axis in (KEPT, REDUCED)]
        if any(idle) and shape.threads > target.lanes or idle[REDUCED] and lanes[REDUCED] > 1:
            continue
        kept, reduced = (ceil_div(patches[axis], shape.threads_along(axis)) for axis in (KEPT, REDUCED))
        for loads in (4, 8, 16) if work.vector * work.element_bytes > 4 else (8, 16, 32):
            rows = max(1, min(loads // reduced, kept, _MOST_RESULTS // thread_tile[KEPT]))
            yield from (replace(shape, repeats=(each, loads)) for each in {1, rows})


def _layouts(contiguous: int, target: Target) -> Iterator[tuple[Pair, Pair]]:
    """The lanes and warps along each axis. Lanes fill the contiguous axis before warps do."""

    def powers_of_two(most: int) -> list[int]:
        return [1 << bit for bit in range(most.bit_length())]

    for warps in powers_of_two(MOST_THREADS // target.lanes):
        for near in powers_of_two(warps * target.lanes):
            near_lanes, near_warps = min(near, target.lanes), ceil_div(near, target.lanes)
            lanes, spread = (near_lanes, target.lanes // near_lanes), (near_warps, warps // near_warps)
            yield (lanes, spread) if contiguous == KEPT else (lanes[::-1], spread[::-1])


def _tiled(tile: ReduceTile, work: Workload, target: Target) -> list[GpuReduce]:
    shapes, refusals = [], []
    for shape in _shapes(work, target):
        for start in (_evened(shape, work), replace(shape, repeats=(1, 1))):
            try:
                shapes.append(with_tile(start, tile, target))
            except TileError as refusal:
                refusals.append(refusal)
    if not shapes:
        raise refusals[0]
    return list(dict.fromkeys(shapes))


def _splittings(shape: GpuReduce, work: Workload, target: Target) -> Iterator[GpuReduce]:
    yield shape
    tiles, patches = ceil_div(work.sizes[KEPT], shape.block_tile(KEPT)), work.sizes[REDUCED] // shape.span(REDUCED)
    if tiles >= 8 * target.processors:
        return
    if target.has_clusters and shape.fold == 1:
        # Clusters pack unevenly onto processors, which costs more than a second dispatch once they fill the GPU.
        most = min(patches, target.processors * 7 // 8 // tiles)
        yield from (replace(shape, splits=size, in_cluster=True) for size in _CLUSTERS if size <= most)
    for splits in {target.processors * resident // tiles for resident in (1, 2, 4, 8, 16)}:
        if 1 < splits <= patches:
            yield replace(shape, splits=splits)


def _evened(schedule: GpuReduce, work: Workload) -> GpuReduce:
    """The schedule with the fewest loads in a step that need no more steps."""
    patches = max(1, ceil_div(work.sizes[REDUCED], schedule.span(REDUCED) * schedule.splits))
    most = schedule.repeats[REDUCED]
    if patches > most:
        most = min(most, max(1, int(_MOST_BYTES_IN_A_STEP / (schedule.vector * work.element_bytes * work.streams))))
    return replace(schedule, repeats=(schedule.repeats[KEPT], ceil_div(patches, ceil_div(patches, most))))

"""Lists the GPU schedules of a reduction."""

import heapq
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from ckiree.dialects.memory import VECTOR_BYTES
from ckiree.dialects.values import ceil_div
from ckiree.errors import TileError
from ckiree.lowering.expressions import vector_width
from ckiree.lowering.plan import Dispatch, Plan
from ckiree.lowering.reduce import forms, kernel
from ckiree.lowering.reduce.cost import Work, microseconds, resident_blocks
from ckiree.lowering.reduce.partials import Combiner
from ckiree.lowering.reduce.schedule import KEPT, MOST_THREADS, REDUCED, GpuReduce, tile_fields, with_tile
from ckiree.lowering.specs import Reduction
from ckiree.lowering.strides import count, innermost_run
from ckiree.lowering.targets import Target

_LISTED = 24
_CLUSTERS = (2, 4, 8)
_SECOND_DISPATCH_MICROSECONDS = 2.0


def candidates(spec: Reduction, target: Target) -> Iterator[Plan]:
    @cache
    def stages(splits: int) -> tuple[forms.Stages, Plan]:
        both = forms.in_stages(spec, splits)
        time, best = _ranked(both.second, target, may_split=False)[0]
        return both, _plan("reduce_finish", both.second, best, time)

    for time, schedule in _ranked(spec, target, may_split=True):
        if _finishes(schedule):
            yield _plan("reduce", spec, schedule, time)
        else:
            both, finish = stages(schedule.splits)
            first = _plan("reduce", both.first, schedule, time - _SECOND_DISPATCH_MICROSECONDS)
            yield replace(first, scratch=both.scratch).then(finish)


def _finishes(schedule: GpuReduce) -> bool:
    return schedule.splits == 1 or schedule.in_cluster


def _plan(name: str, spec: Reduction, schedule: GpuReduce, time: float) -> Plan:
    dispatch = Dispatch(
        name=name,
        body=lambda block: kernel.Kernel(spec, schedule, block).emit(),
        blocks=kernel.blocks(spec, schedule),
        threads=schedule.threads,
        shared_bytes=kernel.shared_bytes(Combiner.of(spec), schedule),
        cluster=schedule.splits if schedule.in_cluster else 1,
        blocks_per_processor=schedule.resident,
    )
    fields = tile_fields(schedule, spec.tile) if spec.tile else {}
    return Plan(schedules=(schedule,), dispatches=(dispatch,), microseconds=time, tile=fields)


def _ranked(spec: Reduction, target: Target, *, may_split: bool) -> list[tuple[float, GpuReduce]]:
    work, combiner = work_of(spec), Combiner.of(spec)
    shapes = _tiled(spec, work, target) if spec.tile else _shapes(work, target)
    schedules = {
        _with_residency(each if spec.tile else _evened(each, work), spec, work, target): None
        for shape in shapes
        for each in (_splittings(shape, work, target) if may_split else [shape])
        if kernel.shared_bytes(combiner, each) <= target.shared_bytes
    }
    if not schedules:
        raise TileError(
            f"{spec.tile} needs more than the {target.shared_bytes} bytes of shared memory of {target.name}"
        )
    times = (
        microseconds(work, each, target) + _SECOND_DISPATCH_MICROSECONDS * (not _finishes(each)) for each in schedules
    )
    return heapq.nsmallest(_LISTED, zip(times, schedules), key=lambda pair: pair[0])


def work_of(spec: Reduction) -> Work:
    load, contiguous = forms.source(spec), KEPT if forms.is_kept_innermost(spec) else REDUCED
    sizes = count(spec.kept), count(spec.reduced)
    vector = 1
    if load is not None:
        flat = forms.flattened(replace(spec, element=load, position=None, outputs=()), m=spec.kept, r=spec.reduced)
        offset = flat.element.offset  # type: ignore[union-attr]
        vector = vector_width(offset, "mr"[contiguous], sizes[contiguous], VECTOR_BYTES // load.dtype.bytes)
    return Work(
        sizes=sizes,
        contiguous=contiguous,
        run=max(1, count(innermost_run((spec.kept, spec.reduced)[contiguous], load))),
        vector=vector,
        element_bytes=load.dtype.bytes if load else 1,
        partial_bytes=Combiner.of(spec).bytes,
        output_bytes=sum(output.place.dtype.bytes for output in spec.outputs),
        has_positions=spec.position is not None,
        is_cached=load is not None and not re.fullmatch(r"in\d+", load.buffer),
    )


def _powers_of_two(most: int) -> list[int]:
    return [1 << bit for bit in range(most.bit_length())]


def _shapes(work: Work, target: Target) -> Iterator[GpuReduce]:
    """Blocks whose threads are spread over the two axes in every way that leaves most of them work."""
    inner = work.contiguous
    thread_tile = (work.vector, 1) if inner == KEPT else (1, work.vector)
    patches = [max(1, ceil_div(size, part)) for size, part in zip(work.sizes, thread_tile)]
    for threads in _powers_of_two(MOST_THREADS)[target.lanes.bit_length() - 1 :]:
        for near in _powers_of_two(threads):
            near_lanes = min(near, target.lanes)
            layout = [
                (near_lanes, near // near_lanes),
                (target.lanes // near_lanes, threads // max(near, target.lanes)),
            ]
            lanes, warps = zip(*(layout if inner == KEPT else reversed(layout)))
            idle = [lanes[axis] * warps[axis] >= 2 * patches[axis] for axis in (KEPT, REDUCED)]
            if any(idle) and threads > target.lanes or idle[REDUCED] and lanes[REDUCED] > 1:
                continue
            along = ceil_div(patches[REDUCED], lanes[REDUCED] * warps[REDUCED])
            for loads in (4, 8, 16) if work.vector * work.element_bytes > 4 else (8, 16, 32):
                rows = min(
                    max(1, loads // along),
                    ceil_div(patches[KEPT], lanes[KEPT] * warps[KEPT]),
                    max(1, 32 // thread_tile[KEPT]),
                )
                for repeats in {(1, loads), (rows, loads)}:
                    yield GpuReduce(
                        contiguous=inner, vector=work.vector, thread_tile=thread_tile, lanes=lanes, warps=warps,
                        repeats=repeats,
                    )  # fmt: skip


def _tiled(spec: Reduction, work: Work, target: Target) -> set[GpuReduce]:
    assert spec.tile
    shapes, refusals = {}, []
    for shape in _shapes(work, target):
        for start in (_evened(shape, work), replace(shape, repeats=(1, 1))):
            try:
                shapes[with_tile(start, spec.tile, target)] = None
            except TileError as refusal:
                refusals.append(refusal)
    if not shapes:
        raise refusals[0]
    return list(shapes)


def _splittings(shape: GpuReduce, work: Work, target: Target) -> Iterator[GpuReduce]:
    yield shape
    tiles, patches = ceil_div(work.sizes[KEPT], shape.block_tile(KEPT)), work.sizes[REDUCED] // shape.span(REDUCED)
    if tiles >= 8 * target.processors:
        return
    if target.is_hopper:
        yield from (replace(shape, splits=size, in_cluster=True) for size in _CLUSTERS if size <= patches)
    for splits in {target.processors * resident // tiles for resident in (1, 2, 4, 8, 16)}:
        if 1 < splits <= patches:
            yield replace(shape, splits=splits)


def _with_residency(schedule: GpuReduce, spec: Reduction, work: Work, target: Target) -> GpuReduce:
    return replace(schedule, resident=spec.tile and spec.tile.blocks_per_cu or resident_blocks(work, schedule, target))


def _evened(schedule: GpuReduce, work: Work) -> GpuReduce:
    """The schedule with the fewest loads in a step that need no more steps."""
    patches = max(1, ceil_div(work.sizes[REDUCED], schedule.span(REDUCED) * schedule.splits))
    steps = ceil_div(patches, schedule.repeats[REDUCED])
    return replace(schedule, repeats=(schedule.repeats[KEPT], ceil_div(patches, steps)))

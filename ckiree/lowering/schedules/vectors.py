"""Fills an array of any run-time shape, a vector at a time, on every target."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from ckiree.dialects.control import loop
from ckiree.dialects.dtypes import I32, I64
from ckiree.dialects.values import ceil_div, minimum, select, unravel, value_of
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.dispatch import Dispatch
from ckiree.lowering.kernel.tile_walk import share
from ckiree.lowering.schedules import copy
from ckiree.lowering.schedules.plan import Plan
from ckiree.lowering.spec.expressions import Load
from ckiree.lowering.spec.specs import Elementwise, typical
from ckiree.lowering.spec.strides import index_type, vector_width
from ckiree.lowering.targets import Target

_THREADS = 256
_BLOCKS_PER_PROCESSOR = 16  # More than fit at once, so that rows of unequal cost even out.


@dataclass(frozen=True, kw_only=True)
class Vectors:
    lanes: int
    blocks: int
    threads: int


def candidates(spec: Elementwise, target: Target, breadth: int = 0) -> Iterator[Plan]:
    place, (last, length) = spec.store.place, list(spec.sizes.items())[-1]
    lanes = vector_width(place.offset, last, length, target.vector_bytes // place.dtype.bytes)
    schedule = Vectors(
        lanes=lanes if not spec.guard or last not in spec.guard.names else 1,
        blocks=target.processors * (1 if target.is_cpu else _BLOCKS_PER_PROCESSOR),
        threads=1 if target.is_cpu else _THREADS,
    )
    dispatch = Dispatch(
        name="elementwise",
        body=lambda block: _emit(spec, schedule, block),
        blocks=schedule.blocks,
        threads=schedule.threads,
    )
    moved_bytes = typical(spec.elements) * sum(each.dtype.bytes for each in spec.store.find(Load) if last in each.names)
    estimates = () if target.is_cpu else (partial(copy.microseconds, moved_bytes, target),)
    yield Plan(schedules=(schedule,), dispatches=(dispatch,), estimates=estimates)


def _emit(spec: Elementwise, schedule: Vectors, block: Block) -> None:
    last, counts = next(reversed(spec.sizes)), [block.scope.size(size) for size in spec.sizes.values()]
    counts[-1] //= schedule.lanes
    rows, *inner = (each if isinstance(each, int) else value_of(each, I64) for each in counts)
    per_row = math.prod(inner)
    total = value_of(rows * per_row, I64)
    first, turns = share(ceil_div(total, schedule.threads), schedule.blocks, block.index.resize(I64))
    end = minimum((first + turns) * schedule.threads, total)
    for number in loop(first * schedule.threads + value_of(block.thread).resize(I64), end, schedule.threads):
        inside = value_of(number % per_row, index_type(per_row) if isinstance(per_row, int) else I64)
        at = {
            name: value_of(each, I32)
            for name, each in zip(spec.sizes, [number // per_row, *unravel(inside, counts[1:])])
        }
        at[last] *= schedule.lanes
        scope = block.scope.bind(**at)
        holds = scope.holds(spec.guard)
        value = scope.evaluate(spec.store.value, along=last, lanes=schedule.lanes, where=holds)
        scope.pointer(spec.store.place).store(select(holds, value, 0))

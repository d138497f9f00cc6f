"""Fills an array of any number of rows, a vector at a time, on every target."""

from collections.abc import Iterator
from dataclasses import dataclass

from ckiree.dialects.control import loop
from ckiree.dialects.dtypes import I32, I64
from ckiree.dialects.values import ceil_div, minimum, unravel, value_of
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.tile_walk import share
from ckiree.lowering.schedules.plan import Dispatch, Plan
from ckiree.lowering.spec.expressions import vector_width
from ckiree.lowering.spec.specs import Elementwise
from ckiree.lowering.spec.strides import count
from ckiree.lowering.targets import Target

_THREADS = 256
_BLOCKS_PER_PROCESSOR = 16  # More than fit at once, so that rows of unequal cost even out.


@dataclass(frozen=True, kw_only=True)
class Vectors:
    lanes: int
    blocks: int
    threads: int


def candidates(spec: Elementwise, target: Target) -> Iterator[Plan]:
    place, (last, length) = spec.output.place, list(spec.row_shape.items())[-1]
    schedule = Vectors(
        lanes=vector_width(place.offset, last, length, target.vector_bytes // place.dtype.bytes),
        blocks=target.processors * (1 if target.is_cpu else _BLOCKS_PER_PROCESSOR),
        threads=1 if target.is_cpu else _THREADS,
    )
    dispatch = Dispatch(
        name="elementwise",
        body=lambda block: _emit(spec, schedule, block),
        blocks=schedule.blocks,
        threads=schedule.threads,
    )
    yield Plan(schedules=(schedule,), dispatches=(dispatch,))


def _emit(spec: Elementwise, schedule: Vectors, block: Block) -> None:
    last = next(reversed(spec.row_shape))
    vectors = spec.row_shape | {last: spec.row_shape[last] // schedule.lanes}
    total = value_of(block.scope.size(spec.rows)).resize(I64) * count(vectors)
    first, turns = share(ceil_div(total, schedule.threads), schedule.blocks, block.index.resize(I64))
    end = minimum((first + turns) * schedule.threads, total)
    for number in loop(first * schedule.threads + value_of(block.thread).resize(I64), end, schedule.threads):
        row, inside = (value_of(each).resize(I32) for each in (number // count(vectors), number % count(vectors)))
        at = dict(zip(vectors, unravel(inside, list(vectors.values()))), d0=row)
        at[last] *= schedule.lanes
        scope = block.scope.bind(**at)
        scope.pointer(spec.output.place).store(scope.evaluate(spec.output.value, along=last, lanes=schedule.lanes))

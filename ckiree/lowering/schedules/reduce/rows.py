"""A GPU thread's walk along the reduced axis."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from ckiree.dialects.control import branch
from ckiree.dialects.dtypes import I64, DType
from ckiree.dialects.values import Bool, Int, Value, ceil_div, on_device, select, value_of
from ckiree.lowering.kernel.combining import Combiner, Partial, lanes_of, pairwise_tree
from ckiree.lowering.kernel.scope import Scope
from ckiree.lowering.schedules.reduce.forms import flattened
from ckiree.lowering.schedules.reduce.schedule import KEPT, REDUCED, GpuReduce
from ckiree.lowering.spec.expressions import Digit
from ckiree.lowering.spec.sizes import is_one, typical
from ckiree.lowering.spec.specs import Reduction
from ckiree.lowering.spec.strides import count, index_type

Read = Callable[[Int, Value, Bool], Partial]  # Of one load, from m, r and whether r is in range.

_LEAST_HALVED = 4  # From so many loads in a step, a short rest of run-time size gets a step of half as many.


def reads_twice(schedule: GpuReduce, length: Int) -> bool:
    """Whether to find the vector that holds an extreme first, and its lane later. That halves the instructions."""
    loads = typical(length) // (schedule.threads_along(REDUCED) * typical(schedule.splits) * schedule.vector)
    return schedule.width(REDUCED) >= 4 and loads >= 3


def walk(
    spec: Reduction, dtypes: tuple[DType, ...], schedule: GpuReduce, scope: Scope, results: Sequence[Int], place: Int
) -> list[Partial]:
    """The part of each of `results` that falls to the thread at `place` among all that share them."""
    combiner, length = Combiner.of(spec, dtypes, scope.target), count(spec.reduced)
    flat, dtype = flattened(spec, m=spec.kept, r=spec.reduced), index_type(length)
    first = value_of(place, dtype) * schedule.thread_tile[REDUCED]
    # The compiler folds constant offsets into a load only if they cannot wrap, but divides fast only in 32 bits.
    address_type = dtype if any("r" in digit.names for digit in flat.elements.find(Digit)) else I64

    def read(m: Int, r: Value, where: Bool, source: Reduction = flat) -> Partial:
        along = "m" if schedule.contiguous == KEPT else "r"
        partial = combiner.read(source, scope.bind(m=m, r=r), along, schedule.vector, where)
        return partial if along == "m" else pairwise_tree(combiner.follow, lanes_of(partial))

    def read_vector(m: Int, r: Value, where: Bool) -> Partial:
        return *read(m, r, where, replace(flat, position=None)), select(where, r.resize(dtype), 0)

    if spec.position is None or not combiner.in_order or not reads_twice(schedule, length):
        return _sweep(read, combiner, schedule, results, first, length, address_type)
    vectors = _sweep(
        read_vector, replace(combiner, dtypes=(dtypes[0], dtype)), schedule, results, first, length, address_type
    )
    none = [combiner.neutral()] * len(results)
    return branch(length > 0, lambda: [read(m, r, True) for m, (_, r) in zip(results, vectors)], lambda: none, none)


def _sweep(
    read: Read, combiner: Combiner, schedule: GpuReduce, results: Sequence[Int], first: Value, length: Int, dtype: DType
) -> list[Partial]:
    """The threads of all splits take turns, so they have equal work, and only a last patch can pass the end."""
    repeats, lanes = schedule.repeats[REDUCED], schedule.width(KEPT)
    stride = schedule.span(REDUCED) * schedule.splits
    steps, rest, neutral = length // (repeats * stride), length % (repeats * stride), combiner.neutral(lanes)

    def batch(start: Int, patches: int, safe: int) -> list[Partial]:
        """Only the first patches are `safe` from the end."""
        offsets, wide = schedule.offsets(REDUCED, patches, on_device(stride)), (first + start).resize(dtype)
        left, unchecked = on_device(rest) - first, safe * len(offsets) // patches
        places = [(wide + offset, number < unchecked or left > offset) for number, offset in enumerate(offsets)]
        return [pairwise_tree(combiner.follow, [read(m, r, where) for r, where in places]) for m in results]

    def whole_batch(step: Int) -> list[Partial]:
        return batch(step * (repeats * stride), repeats, repeats)

    parts = []
    if not is_one(steps):
        parts.append(combiner.accumulate(0, value_of(steps, first.dtype), steps, [lanes] * len(results), whole_batch))
    elif steps:
        parts.append(whole_batch(0))
    if not isinstance(rest, int):
        none, half = [neutral] * len(results), repeats if repeats < _LEAST_HALVED else ceil_div(repeats, 2)
        short, long = (
            functools.partial(batch, length - rest, patches, safe) for patches, safe in ((half, 0), (repeats, half))
        )
        last = functools.partial(branch, half == repeats or rest <= half * stride, short, long, none)
        parts.append(branch(first < rest, last, lambda: none, none))
    elif rest:
        parts.append(batch(length - rest, ceil_div(rest, stride), rest // stride))
    return [pairwise_tree(combiner.follow, each) for each in zip(*parts)] or [neutral] * len(results)

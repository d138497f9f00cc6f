"""A GPU thread's walk along the reduced axis."""

from collections.abc import Sequence

from ckiree.dialects.dtypes import DType
from ckiree.dialects.values import Bool, Int, Value, ceil_div, value_of
from ckiree.lowering.reduce.forms import flattened
from ckiree.lowering.reduce.partials import Combiner, Partial, lanes_of, pairwise_tree
from ckiree.lowering.reduce.schedule import KEPT, REDUCED, GpuReduce
from ckiree.lowering.scope import Scope
from ckiree.lowering.specs import Reduction
from ckiree.lowering.strides import count, index_type


def walk(
    spec: Reduction, dtypes: tuple[DType, ...], schedule: GpuReduce, scope: Scope, results: Sequence[Int], place: Int
) -> list[Partial]:
    """The part of each of `results` that falls to the thread at `place` among all that share them.

    The threads of all splits take turns, so they have equal work, and only a thread's last patch can pass the end.
    """
    combiner, length = Combiner.of(spec, dtypes), count(spec.reduced)
    flat = flattened(spec, m=spec.kept, r=spec.reduced)
    repeats, lanes = schedule.repeats[REDUCED], schedule.width(KEPT)
    stride, dtype = schedule.span(REDUCED) * schedule.splits, index_type(length)
    first = value_of(place, dtype) * schedule.thread_tile[REDUCED]

    def read(m: Int, r: Int, where: Bool) -> Partial:
        along = "m" if schedule.contiguous == KEPT else "r"
        partial = combiner.read(flat, scope.bind(m=m, r=r), along, schedule.vector, where)
        return partial if along == "m" else pairwise_tree(combiner.follow, lanes_of(partial))

    def batch(start: Value, patches: int, safe: int) -> list[Partial]:
        places = [(start + offset, offset < safe) for offset in schedule.offsets(REDUCED, patches, stride)]
        guarded = [(r, is_safe or r < length) for r, is_safe in places]
        return [pairwise_tree(combiner.follow, [read(m, r, where) for r, where in guarded]) for m in results]

    def whole_batch(step: Int) -> list[Partial]:
        return batch(first + step * (repeats * stride), repeats, repeats * stride)

    steps, rest = divmod(length, repeats * stride)
    parts = []
    if steps > 1:
        parts.append(combiner.accumulate(0, value_of(steps, dtype), steps, [lanes] * len(results), whole_batch))
    elif steps:
        parts.append(whole_batch(0))
    if rest:
        parts.append(batch(first + (length - rest), ceil_div(rest, stride), rest - rest % stride))
    if not parts:
        return [combiner.neutral(lanes)] * len(results)
    return [pairwise_tree(combiner.follow, each) for each in zip(*parts)]

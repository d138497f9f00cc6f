"""Chooses how the CPU reduces: along which axis its vectors lie, and how tasks and stages share the work."""

from collections.abc import Iterator
from dataclasses import replace

from ckiree.dialects.dtypes import I8
from ckiree.dialects.simd import LINE_BYTES
from ckiree.dialects.values import ceil_div
from ckiree.lowering.kernel.dispatch import Dispatch
from ckiree.lowering.schedules.cpu_reduce.kernel import CpuReduce, emit, joined, outer_and_run
from ckiree.lowering.schedules.plan import Plan
from ckiree.lowering.schedules.reduce import forms
from ckiree.lowering.schedules.reduce.forms import Form
from ckiree.lowering.spec.expressions import Apply, Digit, Sum, converted
from ckiree.lowering.spec.sizes import typical
from ckiree.lowering.spec.specs import Elements, Reduction
from ckiree.lowering.spec.strides import count, distance
from ckiree.lowering.targets import Target

# Work is counted in steps, of one operation on one vector.
_WAKING_STEPS = 1 << 16  # The calling thread does this much in the time that sharing it would lose to waking others.
_TASK_STEPS = 1 << 13
_TASKS_PER_CORE = 4  # So that any number of cores gets even shares.
_SHORTEST_SPLIT = 128
_LONG_ROW = 128  # In vectors. Beside so many, combining the lanes of one takes no time.
_SHORT_RUN = 16  # In vectors. The hardware does not prefetch shorter runs that lie apart.
_FOLDED_VECTORS = 8
_MOST_FOLDED_BYTES = 16 << 20
_LEAST_SHRINKAGE = 16  # A first stage must leave at most this part of its elements to a second.


def candidates(form: Form, target: Target) -> Iterator[Plan]:
    tile, form = form.bulk.tile, _with_merged_runs(replace(form, bulk=_with_narrow_extremes(form.bulk)))
    fold = _fold(form, target)
    schedule = _schedule(forms.folded(form, fold), target, may_split=True)
    if schedule.splits == fold == 1:
        plan = _plan("reduce", form, schedule)
    else:
        stages = forms.in_stages(form, schedule.splits, fold)
        finish = _plan("reduce_finish", stages.second, _schedule(stages.second, target, may_split=False))
        plan = replace(_plan("reduce", stages.first, schedule), scratch=stages.scratch).then(finish)
    note = f"a CPU has no warps; each task reads {schedule.vectors} vectors of {schedule.vector} elements in a step"
    yield replace(plan, tile=dict.fromkeys(tile.given() if tile else (), note))


def _with_narrow_extremes(spec: Reduction) -> Reduction:
    """An extreme of bytes needs no widening until it is found."""
    is_extreme = spec.combiners[0] in ("arith.minsi", "arith.maxsi") and not spec.position and count(spec.reduced)
    match spec.elements.values:
        case (Apply(op="convert", dtype=wide, arguments=(byte,)),) if is_extreme and byte.dtype == I8:
            total = {Sum(0, wide): converted(Sum(0, I8), wide)}
            return replace(spec, elements=Elements((byte,)), epilogue=spec.epilogue.rewrite(total))
    return spec


def _with_merged_runs(form: Form) -> Form:
    """With one name for the innermost reduced axes, so that a fold may span them."""
    _, run = outer_and_run(form.bulk, form.bulk.reduced)
    if len(run) < 2:
        return form
    spec = forms.merged(form.bulk, run)
    # Positions that count in another order than memory would leave divisions in the addresses.
    return form if spec.elements.find(Digit) else replace(form, bulk=spec)


def _vector(spec: Reduction, target: Target) -> int:
    return target.vector_bytes // spec.elements.widest_bytes


def _fold(form: Form, target: Target) -> int:
    """How many steps of the innermost reduced axis a first stage keeps apart, so that it reads long runs in order."""
    spec, load = form.bulk, forms.source(form.bulk)
    name, size = next(reversed(spec.reduced.items()), ("", 0))
    vector, kept_run = _vector(spec, target), outer_and_run(spec, spec.kept)[1]
    if not size or not kept_run:
        return 1
    nearest_kept = distance(load, next(reversed(kept_run)))
    if isinstance(size, int) and (distance(load, name), nearest_kept) == (1, size) and size < _SHORT_RUN * vector:
        fold = size  # Short rows, as of small images with channels first.
    elif (nearest_kept, distance(load, name)) == (1, count(kept_run)) and count(kept_run) < 4 * vector:
        fold = _power_of_two_up_to(2 * _FOLDED_VECTORS * vector // count(kept_run))  # Few columns, as of RGB pixels.
        # What is left over is read slowly.
        while (size % fold if isinstance(size, int) else fold - 1) * _LEAST_SHRINKAGE**2 > typical(size):
            fold //= 2
    else:
        return 1
    is_small = typical(count(spec.kept)) * fold * sum(each.bytes for each in form.dtypes) <= _MOST_FOLDED_BYTES
    return fold if is_small and typical(count(spec.reduced)) >= _LEAST_SHRINKAGE * fold else 1


def _schedule(form: Form, target: Target, *, may_split: bool) -> CpuReduce:
    spec = form.bulk
    results, length, vector = typical(count(spec.kept)), typical(count(spec.reduced)), _vector(spec, target)
    kept_run, reduced_run = (typical(count(outer_and_run(spec, sizes)[1])) for sizes in (spec.kept, spec.reduced))
    is_kept_innermost, rows = forms.is_kept_innermost(spec), 1
    is_short = 0 < length < vector and length == count(spec.reduced)
    if not is_kept_innermost and is_short and vector <= results and joined(spec):
        along_kept, vectors, rows, used_lanes = False, length, vector, vector // 2
    elif is_kept_innermost or reduced_run < vector <= kept_run and length < 2 * vector:
        registers = 32 if target.vector_bytes == 64 else 16  # Half of them hold partial results.
        along_kept, vectors = True, max(1, registers // 2 // len(form.dtypes)) if is_kept_innermost else 4
        used_lanes = min(vector, kept_run) if is_kept_innermost else 2
    else:
        along_kept, vectors = False, 4 if len(spec.combiners) <= 2 else 2
        vector = used_lanes = min(vector, _power_of_two_up_to(reduced_run))
        rows = min(vector, _power_of_two_up_to(results)) if length < _LONG_ROW * vector else 1

    pieces = results // kept_run * ceil_div(kept_run, vector * vectors) if along_kept else ceil_div(results, rows)
    operations = max(1, len(spec.elements.find(Apply))) + 3 * bool(spec.position)
    steps = results * (length * operations + 4) // used_lanes
    wanted = min(_TASKS_PER_CORE * target.processors, steps // _TASK_STEPS) if steps > _WAKING_STEPS else 1
    splits = max(1, min(wanted // pieces, length // _SHORTEST_SPLIT)) if may_split else 1
    return CpuReduce(
        along_kept=along_kept, vector=vector, vectors=vectors, rows=rows, tasks=min(wanted, pieces), splits=splits
    )


def _power_of_two_up_to(size: int) -> int:
    return 1 << max(1, size).bit_length() - 1


def _plan(name: str, form: Form, schedule: CpuReduce) -> Plan:
    dispatch = Dispatch(
        name=name,
        body=lambda block: emit(form, schedule, block),
        blocks=schedule.tasks * schedule.splits,
        shared_bytes=schedule.table_bytes * len(form.dtypes),
        shared_alignment=LINE_BYTES,
    )
    return Plan(schedules=(schedule,), dispatches=(dispatch,))

"""Reductions on the CPU: tasks that keep vectors of partial results in registers."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from ckiree.dialects.control import branch, loop
from ckiree.dialects.dtypes import I64
from ckiree.dialects.values import Int, Value, ceil_div, value_of
from ckiree.lowering.block import Block
from ckiree.lowering.plan import Dispatch, Plan
from ckiree.lowering.reduce import forms
from ckiree.lowering.reduce.forms import SPLIT, Form
from ckiree.lowering.reduce.partials import Combiner, Partial, pairwise_tree, write
from ckiree.lowering.scope import Scope
from ckiree.lowering.specs import Reduction
from ckiree.lowering.strides import count, innermost_run
from ckiree.lowering.targets import Target

_TASK_ELEMENTS = 1 << 17  # Enough to repay handing a task to a thread.
_SHORTEST_SPLIT = 256


@dataclass(frozen=True, kw_only=True)
class CpuReduce:
    """A step reads `vectors` vectors: along the kept axis, for a panel of results, or else along the reduced one."""

    along_kept: bool
    vector: int
    vectors: int
    tasks: int  # Over the results.
    splits: int  # Over the elements behind each result. A second dispatch combines them.


def candidates(form: Form, target: Target) -> Iterator[Plan]:
    spec = form.bulk
    schedule = _schedule(spec, target, may_split=True)
    if schedule.splits == 1:
        plan = _plan("reduce", form, schedule)
    else:
        stages = forms.in_stages(form, schedule.splits)
        finish = _plan("reduce_finish", stages.second, _schedule(stages.second.bulk, target, may_split=False))
        plan = replace(_plan("reduce", stages.first, schedule), scratch=stages.scratch).then(finish)
    note = f"a CPU has no warps; each task reads {schedule.vectors} vectors of {schedule.vector} elements in a step"
    yield replace(plan, tile=dict.fromkeys(spec.tile.given() if spec.tile else (), note))


def _schedule(spec: Reduction, target: Target, *, may_split: bool) -> CpuReduce:
    results, length = count(spec.kept), count(spec.reduced)
    vector = target.vector_bytes // spec.element.dtype.bytes
    kept_run, reduced_run = (count(innermost_run(sizes, forms.source(spec))) for sizes in (spec.kept, spec.reduced))
    along_kept = forms.is_kept_innermost(spec) or reduced_run < vector <= kept_run and length < 2 * vector
    if along_kept:
        vectors = 4 if spec.position or not forms.is_kept_innermost(spec) else target.vector_bytes // 4
        panels = results // kept_run * ceil_div(kept_run, vector * vectors)
    else:
        vector = min(vector, 1 << max(1, reduced_run).bit_length() - 1)
        vectors, panels = 4, results
    wanted = min(target.processors, ceil_div(results * max(1, length), _TASK_ELEMENTS))
    splits = max(1, min(wanted // panels, length // _SHORTEST_SPLIT)) if may_split else 1
    return CpuReduce(along_kept=along_kept, vector=vector, vectors=vectors, tasks=min(wanted, panels), splits=splits)


def _plan(name: str, form: Form, schedule: CpuReduce) -> Plan:
    emit = _reduce_columns if schedule.along_kept else _reduce_rows
    blocks = schedule.tasks * schedule.splits
    dispatch = Dispatch(
        name=name,
        body=lambda block: emit(form.bulk, Combiner.of(form.bulk, form.dtypes), schedule, block),
        blocks=blocks,
    )
    return Plan(schedules=(schedule,), dispatches=(dispatch,))


def _share(total: int, part: Int, parts: int) -> tuple[Value, Value]:
    """The range of one of `parts` even shares."""
    part = value_of(part, I64)
    return value_of(part * total // parts, I64), value_of((part + 1) * total // parts, I64)


def _enter(schedule: CpuReduce, block: Block) -> tuple[Int, Int, Scope]:
    task, split = block.index % schedule.tasks, block.index // schedule.tasks if schedule.splits > 1 else 0
    return task, split, block.scope.bind(**{SPLIT: split})


def _outer_and_run(spec: Reduction, sizes: Mapping[str, int]) -> tuple[dict[str, int], dict[str, int]]:
    run = innermost_run(sizes, forms.source(spec))
    return {name: size for name, size in sizes.items() if name not in run}, run


def _reduce_columns(spec: Reduction, combiner: Combiner, schedule: CpuReduce, block: Block) -> None:
    """Each panel of adjacent results is summed down its rows. A run's last panel ends in ever narrower vectors."""
    task, split, scope = _enter(schedule, block)
    outer, run = _outer_and_run(spec, spec.kept)
    flat = forms.flattened(spec, m_outer=outer, m=run, r=spec.reduced)
    width, length = schedule.vector * schedule.vectors, count(spec.reduced)
    whole, rest = divmod(count(run), width)
    panels = whole + (rest > 0)

    def reduce_panel(row: Int, first: Int, columns: int) -> None:
        lanes = _vectors_covering(columns, schedule.vector)
        scopes = [scope.bind(m_outer=row, m=first + sum(lanes[:index])) for index in range(len(lanes))]

        def batch(r: Value) -> list[Partial]:
            return [combiner.read(flat, each.bind(r=r), "m", size) for each, size in zip(scopes, lanes)]

        rows = _share(length, split, schedule.splits)
        for each, total in zip(scopes, combiner.accumulate(*rows, ceil_div(length, schedule.splits), lanes, batch)):
            write(flat, each, "m", total)

    for index in loop(*_share(count(outer) * panels, task, schedule.tasks)):
        row, panel = index // panels, index % panels
        branch(
            panel < whole if whole and rest else not rest,
            lambda: reduce_panel(row, panel * width, width),
            lambda: reduce_panel(row, whole * width, rest),
        )


def _reduce_rows(spec: Reduction, combiner: Combiner, schedule: CpuReduce, block: Block) -> None:
    """Each result takes its runs in steps of several vectors, and then the ends of the runs."""
    task, split, scope = _enter(schedule, block)
    outer, run = _outer_and_run(spec, spec.reduced)
    flat = forms.flattened(spec, m=spec.kept, r_outer=outer, r=run)
    width = schedule.vector * schedule.vectors
    whole, rest = divmod(count(run), width)

    def sweep(row: Scope, first: int, steps: int, lanes: list[int]) -> Partial:
        def batch(index: Value) -> list[Partial]:
            start, inside = first + index % steps * width, row.bind(r_outer=index // steps)
            return [combiner.read(flat, inside.bind(r=start + sum(lanes[:i])), "r", n) for i, n in enumerate(lanes)]

        total = count(outer) * steps
        totals = combiner.accumulate(
            *_share(total, split, schedule.splits), ceil_div(total, schedule.splits), lanes, batch
        )
        alike = ([each for each in totals if each[0].lanes == size] for size in dict.fromkeys(lanes))
        return pairwise_tree(
            combiner.merge, [combiner.across_lanes(pairwise_tree(combiner.merge, each)) for each in alike]
        )

    for m in loop(*_share(count(spec.kept), task, schedule.tasks)):
        row = scope.bind(m=m)
        parts = [sweep(row, 0, whole, [schedule.vector] * schedule.vectors)] if whole else []
        parts += [sweep(row, whole * width, 1, _vectors_covering(rest, schedule.vector))] if rest else []
        write(flat, row, "m", pairwise_tree(combiner.merge, parts or [combiner.neutral()]))


def _vectors_covering(size: int, widest: int) -> list[int]:
    """Widths that add up to `size`, so ordered that each vector starts at a multiple of its width."""
    return [widest] * (size // widest) + [
        1 << bit for bit in reversed(range(widest.bit_length() - 1)) if size >> bit & 1
    ]

"""Schedules for reductions."""

from collections.abc import Iterator

from ckiree.lowering.schedules.cpu import reduce_plans
from ckiree.lowering.schedules.plan import Dispatch, Plan
from ckiree.lowering.schedules.reduce import plans as gpu
from ckiree.lowering.schedules.reduce.forms import Form
from ckiree.lowering.spec.specs import Reduction
from ckiree.lowering.targets import Target


def candidates(spec: Reduction, target: Target) -> Iterator[Plan]:
    if 0 in spec.kept.values():
        nothing = Dispatch(name="reduce", body=lambda block: None, blocks=1, threads=target.lanes)
        notes = dict.fromkeys(spec.tile.given() if spec.tile else (), "the result is empty, so nothing runs")
        yield Plan(schedules=(), dispatches=(nothing,), tile=notes)
    else:
        yield from (reduce_plans if target.is_cpu else gpu).candidates(Form.of(spec), target)

"""Schedules for reductions."""

from collections.abc import Iterator

from ckiree.lowering.plan import Dispatch, Plan
from ckiree.lowering.reduce import cpu, gpu
from ckiree.lowering.reduce.forms import Form
from ckiree.lowering.specs import Reduction
from ckiree.lowering.targets import Target


def candidates(spec: Reduction, target: Target) -> Iterator[Plan]:
    if 0 in spec.kept.values():
        nothing = Dispatch(name="reduce", body=lambda block: None, blocks=1, threads=target.lanes)
        notes = dict.fromkeys(spec.tile.given() if spec.tile else (), "the result is empty, so nothing runs")
        yield Plan(schedules=(), dispatches=(nothing,), tile=notes)
    else:
        yield from (cpu if target.is_cpu else gpu).candidates(Form.of(spec), target)

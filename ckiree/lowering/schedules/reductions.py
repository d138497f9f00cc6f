"""The plans of a reduction, on any target."""

from collections.abc import Iterator

from ckiree.lowering.schedules.cpu_reduce import plans as on_cpu
from ckiree.lowering.schedules.plan import Plan, fastest
from ckiree.lowering.schedules.reduce import plans as on_gpu
from ckiree.lowering.schedules.reduce.forms import Form
from ckiree.lowering.spec.specs import Reduction
from ckiree.lowering.targets import Target


def candidates(spec: Reduction, target: Target, breadth: int = 0) -> Iterator[Plan]:
    if 0 in spec.kept.values():
        notes = dict.fromkeys(spec.tile.given() if spec.tile else (), "the result is empty, so nothing runs")
        yield Plan(schedules=(), dispatches=(), tile=notes)
    elif target.is_cpu:
        yield from on_cpu.candidates(Form.of(spec), target)
    else:
        yield from on_gpu.candidates(Form.of(spec), target, breadth)


def best(spec: Reduction, target: Target) -> Plan:
    return fastest(candidates(spec, target))

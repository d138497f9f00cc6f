"""Direct convolution, for groups too narrow for a matrix unit: plain multiply-adds on filters kept in registers."""

from collections.abc import Iterator
from dataclasses import replace

from ckiree.lowering.schedules.direct.plans import plan
from ckiree.lowering.schedules.direct.search import choices, covers
from ckiree.lowering.schedules.plan import Plan
from ckiree.lowering.spec.specs import Convolution
from ckiree.lowering.targets import Target

_PLANS = 4


def candidates(conv: Convolution, target: Target) -> Iterator[Plan]:
    if target.is_cpu or not covers(conv):
        return
    for choice in choices(conv, target)[: target.breadth or _PLANS]:
        found = plan(conv, choice.schedule, target, choice.resident_blocks)
        yield replace(found, microseconds=found.microseconds + choice.microseconds)

"""Direct convolution, for groups too narrow for a matrix unit: plain multiply-adds on filters kept in registers."""

from collections.abc import Iterator
from dataclasses import replace

from ckiree.lowering.direct.plans import plan
from ckiree.lowering.direct.search import choices
from ckiree.lowering.plan import Plan
from ckiree.lowering.specs import Conv
from ckiree.lowering.targets import Target


def candidates(conv: Conv, target: Target) -> Iterator[Plan]:
    if target.is_cpu or conv.options.tile is not None:
        return
    for choice in choices(conv, target):
        found = plan(conv, choice.schedule, target, choice.resident_blocks)
        yield replace(found, microseconds=found.microseconds + choice.microseconds)

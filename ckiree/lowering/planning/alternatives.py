"""The plans that a tuner tries beside the cost model's, and the way back from a plan's records to the plan."""

import heapq
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

from ckiree.lowering.planning.choice import plan_for
from ckiree.lowering.planning.families import families_of
from ckiree.lowering.schedules.plan import Plan
from ckiree.lowering.spec.specs import Spec
from ckiree.lowering.targets import TARGETS, Target

_BREADTH = 96
_DOUBT = 0.25  # What each rank adds to an estimate, so that families which look slower still get their turns.


def alternatives(spec: Spec, target: Target, favourite: Any = None) -> Iterator[Plan]:
    """Distinct plans: the cost model's, that with the `favourite` records, each family's best, and then the rest."""
    first, seen = [plan_for(spec, target), *([plan_with(favourite, spec, target)] if favourite else [])], set()
    families = (_with_priorities(each.plans) for each in families_of(spec, target, _BREADTH))
    for plan in itertools.chain(first, (plan for _, plan in heapq.merge(*families, key=lambda pair: pair[0]))):
        if (name := _name(plan.records)) not in seen:
            seen.add(name)
            yield plan


def plan_with(records: Any, spec: Spec, target: Target) -> Plan:
    """The plan that has these records, or the cost model's if there is none."""
    wanted = _name(records)
    # They may have been tuned for the usual count of processors. Such a plan is right on any other.
    plans = (plan for each in dict.fromkeys([target, TARGETS[target.name]]) for plan in alternatives(spec, each))
    found = next((plan for plan in plans if _name(plan.records) == wanted), None)
    return found or plan_for(spec, target)


def _name(records: Any) -> str:
    return json.dumps(records, sort_keys=True)


def _with_priorities(family: Iterable[Plan]) -> Iterator[tuple[tuple[bool, float], Plan]]:
    return (((rank > 0, plan.microseconds * (1 + _DOUBT * rank)), plan) for rank, plan in enumerate(family))

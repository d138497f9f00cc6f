"""The plans that a tuner tries beside the cost model's, and the way back from a plan's records to the plan."""

import contextlib
import heapq
import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from ckiree.dialects.tile import Tile
from ckiree.errors import TileError
from ckiree.lowering.planning import choice
from ckiree.lowering.rewrites import repack
from ckiree.lowering.rewrites.implicit import implicit_gemm
from ckiree.lowering.schedules.cpu import conv_plans as cpu_conv
from ckiree.lowering.schedules.cpu import gemm_plans as cpu_gemm
from ckiree.lowering.schedules.plan import Plan
from ckiree.lowering.spec.specs import Convolution, Gemm, Spec
from ckiree.lowering.targets import Target

_BREADTH = 96
_DOUBT = 0.25  # What each rank adds to an estimate, so that families which look slower still get their turns.
_CPU_TILES = list(itertools.product((384, 192, 48, 768), (128, 64, 256), (1024, 512, 256)))


def alternatives(spec: Spec, target: Target, favourite: Any = None) -> Iterator[Plan]:
    """Distinct plans: the cost model's, that with the `favourite` records, each family's best, and then the rest."""
    first, seen = [choice.plan_for(spec, target), *([plan_with(favourite, spec, target)] if favourite else [])], set()
    families = map(_with_priorities, _families(spec, replace(target, breadth=_BREADTH)))
    for plan in itertools.chain(first, (plan for _, plan in heapq.merge(*families, key=lambda pair: pair[0]))):
        if (name := _name(plan.records)) not in seen:
            seen.add(name)
            yield plan


def plan_with(records: Any, spec: Spec, target: Target) -> Plan:
    """The plan that has these records, or the cost model's if there is none."""
    wanted = _name(records)
    found = next((plan for plan in alternatives(spec, target) if _name(plan.records) == wanted), None)
    return found or choice.plan_for(spec, target)


def _name(records: Any) -> str:
    return json.dumps(records, sort_keys=True)


def _with_priorities(family: Iterable[Plan]) -> Iterator[tuple[tuple[bool, float], Plan]]:
    return (((rank > 0, plan.microseconds * (1 + _DOUBT * rank)), plan) for rank, plan in enumerate(family))


def _families(spec: Spec, target: Target) -> Iterator[Iterable[Plan]]:
    """Each family runs from its most promising plan, and makes a plan only when it is asked for it."""
    if isinstance(spec, Gemm):
        yield from [_cpu_tilings(spec, target)] if target.is_cpu else choice.gemm_families(spec, target)
    elif isinstance(spec, Convolution):
        for family in _conv_families(spec, target):
            yield map(choice.recognised(spec).then, family)
    else:
        kinds = defaultdict(list)
        for plan in sorted(choice.candidates(spec, target), key=lambda plan: plan.microseconds):
            kinds[len(plan.dispatches)].append(plan)
        yield from kinds.values()


def _conv_families(conv: Convolution, target: Target) -> Iterator[Iterable[Plan]]:
    if target.is_cpu:
        yield cpu_conv.candidates(conv, target)
    if target.is_cpu or not conv.batch:
        yield from _families(implicit_gemm(conv), target)
        return
    yield from choice.in_place_families(conv, target)
    for each in repack.repackings(conv, target):
        for family in choice.in_place_families(each.conv, target):
            yield _between(each.before, family, each.after, choice.workspace_bytes(conv))


def _between(before: Plan, family: Iterable[Plan], after: Plan, workspace: int) -> Iterator[Plan]:
    if before.then(after).scratch_bytes < workspace:
        plans = (before.then(plan).then(after) for plan in family)
        yield from (plan for plan in plans if plan.scratch_bytes <= workspace)


def _cpu_tilings(gemm: Gemm, target: Target) -> Iterator[Plan]:
    """A CPU's GEMM is sized by rule, so its other schedules come from pinned tiles."""
    for m, n, k in _CPU_TILES:
        options = replace(gemm.options, tile=Tile(m_per_block=m, n_per_block=n, k_per_block=k))
        with contextlib.suppress(TileError):  # It does not fit in scratch.
            yield from cpu_gemm.candidates(replace(gemm, options=options), target)

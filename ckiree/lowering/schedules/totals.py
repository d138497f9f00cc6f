"""Finishes an epilogue's totals: a reduction combines the tiles' parts, in a fixed order."""

import math
from dataclasses import dataclass, replace

from ckiree.lowering.schedules import reductions
from ckiree.lowering.schedules.costs import Costs
from ckiree.lowering.schedules.plan import NOTHING, Plan, scratch_for
from ckiree.lowering.spec.epilogues import LINE
from ckiree.lowering.spec.expressions import Load
from ckiree.lowering.spec.specs import Convolution, Gemm, Reduction, frozen
from ckiree.lowering.spec.strides import count
from ckiree.lowering.targets import Target

_MOST_FINISHES = 64

_finishes: dict[tuple[object, Target], Plan] = {}


@dataclass(frozen=True, kw_only=True)
class TotalsCosts:
    values_per_us: float  # That all tiles together combine,
    regrouped_values_per_us: float  # and if each thread has whole vectors.


def finish_totals(
    plan: Plan,
    spec: Gemm | Convolution,
    target: Target,
    *,
    row_tiles: int,
    column_tiles: int = 0,
    regroups: bool = False,
) -> Plan:
    """For a matrix schedule, with the time of its own part. One that `regroups` may take rounded sums as vectors."""
    if not (totals := spec.epilogue.totals):
        return plan
    elements = math.prod(spec.typical[:3]) if isinstance(spec, Gemm) else spec.elements(spec.direction)
    values = elements * sum(each.value.dtype.bytes / 4 for each in totals)
    is_quick = regroups and target.is_cuda and spec.epilogue.rounded is not None

    def microseconds(costs: Costs) -> float:
        fit = costs[TotalsCosts]
        return values / (fit.regrouped_values_per_us if is_quick else fit.values_per_us)

    plan = with_finishes(plan, spec, target, row_tiles=row_tiles, column_tiles=column_tiles)
    return plan.then(replace(NOTHING, estimates=(microseconds,)))


def with_finishes(
    plan: Plan, spec: Gemm | Convolution, target: Target, *, row_tiles: int, column_tiles: int = 0
) -> Plan:
    totals = {total.place.buffer: total for total in spec.epilogue.totals}
    for finish in spec.finishes:
        places = finish.elements.find(Load)
        lines = row_tiles if totals[places[0].buffer].over_rows else column_tiles
        for place in places:
            plan = plan.then(scratch_for(place, lines * count(finish.kept)))
        plan = plan.then(_best_finish(replace(finish, reduced={LINE: lines}), target))
    return plan


def _best_finish(finish: Reduction, target: Target) -> Plan:
    """A search would plan the same one for each of its candidates."""
    if (key := (frozen(finish), target)) not in _finishes:
        if len(_finishes) >= _MOST_FINISHES:
            _finishes.clear()
        _finishes[key] = reductions.best(finish, target)
    return _finishes[key]

"""Finishes an epilogue's totals: a reduction combines the tiles' parts, in a fixed order."""

import math
from dataclasses import dataclass, replace

from ckiree.lowering.schedules import reductions
from ckiree.lowering.schedules.plan import NOTHING, Plan, scratch_for
from ckiree.lowering.spec.epilogues import LINE
from ckiree.lowering.spec.expressions import Load
from ckiree.lowering.spec.specs import Convolution, Gemm
from ckiree.lowering.spec.strides import count
from ckiree.lowering.targets import Target


@dataclass(frozen=True, kw_only=True)
class TotalsCosts:
    values_per_us: float  # That all tiles together combine.


def finish_totals(
    plan: Plan, spec: Gemm | Convolution, target: Target, *, row_tiles: int, column_tiles: int = 0
) -> Plan:
    totals = {total.place.buffer: total for total in spec.epilogue.totals}
    for finish in spec.finishes:
        places = finish.elements.find(Load)
        lines = row_tiles if totals[places[0].buffer].over_rows else column_tiles
        for place in places:
            plan = plan.then(scratch_for(place, lines * count(finish.kept)))
        plan = plan.then(reductions.best(replace(finish, reduced={LINE: lines}), target))
    if not totals:
        return plan
    values = len(totals) * (math.prod(spec.typical[:3]) if isinstance(spec, Gemm) else spec.elements(spec.direction))
    return plan.then(replace(NOTHING, estimates=(lambda costs: values / costs[TotalsCosts].values_per_us,)))

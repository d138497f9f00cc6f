"""Picks the plan that the cost model ranks first, and accounts for a tile's fields."""

from dataclasses import replace

from ckiree.dialects.tile import GEMM_SPECIALIZATIONS, ReduceTile, Tile
from ckiree.errors import TileError
from ckiree.lowering.planning.families import best_of, families_of
from ckiree.lowering.planning.specialization import recognise
from ckiree.lowering.schedules.plan import Plan
from ckiree.lowering.spec.specs import Convolution, Gemm, Spec
from ckiree.lowering.targets import Target

_HOST_US = 5  # For a launch. The kernels of a class of sizes are launched from Python, one call at a time.


class NoPlan(Exception):
    """No schedule of this target takes all the work that has joined a spec. Every other spec has a plan."""


def plan_for(spec: Spec, target: Target) -> Plan:
    named = spec.options.tile.specialization if isinstance(spec, Gemm | Convolution) and spec.options.tile else None
    if isinstance(spec, Convolution):
        recognise(spec)
    elif named not in (None, *GEMM_SPECIALIZATIONS):
        raise TileError(f"tile specialization={named!r} is for convolutions")
    is_called_alone = isinstance(spec, Convolution) and spec.most_pixels and not target.is_cpu
    if not (plan := best_of(families_of(spec, target), host_us=_HOST_US if is_called_alone else 0)):
        raise NoPlan
    return replace(plan, tile=plan.tile | {"specialization": named}) if isinstance(spec, Convolution) else plan


def tile_notes(tile: Tile | ReduceTile, plan: Plan) -> dict[str, str]:
    """What became of each given field. A plan must account for all of them."""
    notes = {}
    for name, wanted in tile.given().items():
        actual = plan.tile[name]
        notes[name] = (
            "honoured" if actual == wanted else f"adapted: {actual if isinstance(actual, str) else f'{actual} is used'}"
        )
    return notes

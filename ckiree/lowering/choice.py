"""Lists the schedules that can run a spec on a target, and picks the one that the cost model ranks first."""

from collections.abc import Iterator

from ckiree.dialects.tile import ReduceTile, Tile
from ckiree.lowering import reduce
from ckiree.lowering.plan import Plan
from ckiree.lowering.specs import Conv, Gemm, Reduction, Spec
from ckiree.lowering.targets import Target


def plan_for(spec: Spec, target: Target) -> Plan:
    return min(candidates(spec, target), key=lambda plan: plan.microseconds)


def candidates(spec: Spec, target: Target) -> Iterator[Plan]:
    if isinstance(spec, Reduction):
        yield from reduce.candidates(spec, target)


def tile_of(spec: Spec) -> Tile | ReduceTile | None:
    return spec.tile if isinstance(spec, Reduction) else spec.options.tile


def tile_notes(tile: Tile | ReduceTile, plan: Plan) -> dict[str, str]:
    """What became of each given field. A plan must account for all of them."""
    notes = {}
    for name, wanted in tile.given().items():
        actual = plan.tile[name]
        notes[name] = (
            "honoured" if actual == wanted else f"adapted: {actual if isinstance(actual, str) else f'{actual} is used'}"
        )
    return notes

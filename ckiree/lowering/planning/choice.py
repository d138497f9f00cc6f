"""Lists the schedules that can run a spec on a target, and picks the one that the cost model ranks first."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ckiree.dialects.tile import GEMM_SPECIALIZATIONS, ReduceTile, Tile
from ckiree.errors import TileError
from ckiree.lowering.planning.specialization import recognise
from ckiree.lowering.rewrites import repack
from ckiree.lowering.rewrites.implicit import implicit_gemm
from ckiree.lowering.schedules import direct, reduce, vectors
from ckiree.lowering.schedules.cpu import conv_plans as cpu_conv
from ckiree.lowering.schedules.cpu import gemm_plans as cpu_gemm
from ckiree.lowering.schedules.halo import resident_plans, streamed_plans, weights_plans
from ckiree.lowering.schedules.hopper_gemm import plans as hopper_plans
from ckiree.lowering.schedules.partial_sums import WORKSPACE_BYTES
from ckiree.lowering.schedules.plan import Plan
from ckiree.lowering.schedules.tiled import plans as tiled_plans
from ckiree.lowering.spec.specs import Convolution, Elementwise, Gemm, Reduction, Spec
from ckiree.lowering.targets import Target

_SCATTERED = 3


def plan_for(spec: Spec, target: Target) -> Plan:
    return _best(candidates(spec, target))


def candidates(spec: Spec, target: Target) -> Iterator[Plan]:
    if isinstance(spec, Reduction):
        yield from reduce.candidates(spec, target)
        return
    if isinstance(spec, Elementwise):
        yield from vectors.candidates(spec, target)
        return
    named = spec.options.tile.specialization if spec.options.tile else None
    if isinstance(spec, Convolution):
        first = recognised(spec)
        for plan in _conv_candidates(spec, target):
            yield replace(first.then(plan), tile=plan.tile | {"specialization": named})
    elif named in (None, *GEMM_SPECIALIZATIONS):
        yield from _gemm_candidates(spec, target)
    else:
        raise TileError(f"tile specialization={named!r} is for convolutions")


def recognised(conv: Convolution) -> Plan:
    """What every plan of a convolution starts with."""
    return Plan(schedules=(recognise(conv),), dispatches=())


def gemm_families(gemm: Gemm, target: Target) -> Iterator[Iterator[Plan]]:
    yield (cpu_gemm if target.is_cpu else tiled_plans).candidates(gemm, target)
    if target.is_hopper and not gemm.options.tile:
        yield hopper_plans.candidates(gemm, target)


def _gemm_candidates(gemm: Gemm, target: Target) -> Iterator[Plan]:
    return itertools.chain.from_iterable(gemm_families(gemm, target))


def _conv_candidates(conv: Convolution, target: Target) -> Iterator[Plan]:
    if target.is_cpu and (plans := list(cpu_conv.candidates(conv, target))):
        yield from plans
        return
    if target.is_cpu or conv.options.tile or not conv.batch:
        yield from _gemm_candidates(implicit_gemm(conv), target)
        return
    in_place = list(_in_place(conv, target))
    yield from in_place
    yield from _repacked(conv, target, workspace_bytes(conv), _best(in_place).microseconds)


def workspace_bytes(conv: Convolution) -> int:
    """The most scratch that repacking may take."""
    tensors = {name: value.dtype for name, value in conv.inputs.items()} | {conv.direction: conv.output.place.dtype}
    return max(WORKSPACE_BYTES, sum(conv.elements(name) * dtype.bytes for name, dtype in tensors.items()))


def _in_place(conv: Convolution, target: Target) -> Iterator[Plan]:
    return itertools.chain.from_iterable(in_place_families(conv, target))


def in_place_families(conv: Convolution, target: Target) -> Iterator[Iterator[Plan]]:
    yield from gemm_families(implicit_gemm(conv), target)
    # Across channels-first images, the direct schedule's loads are scattered, and far slower than it expects.
    slowdown = 1 if repack.has_channels_last(conv) else _SCATTERED
    yield (replace(plan, microseconds=plan.microseconds * slowdown) for plan in direct.candidates(conv, target))
    if target.is_hopper:
        for schedule in [weights_plans] if conv.direction == "w" else [resident_plans, streamed_plans]:
            yield schedule.candidates(conv, target)


def _repacked(
    conv: Convolution, target: Target, workspace: int, to_beat: float = math.inf, halvings: int = 2
) -> Iterator[Plan]:
    """The best plan on each repacking that might win. If one needs too much scratch, the batch is run in halves."""
    for each in repack.repackings(conv, target):
        copies = each.before.then(each.after)
        if copies.microseconds + each.least_microseconds(target) >= to_beat:
            continue
        if copies.scratch_bytes < workspace:
            plan = each.before.then(_best(_in_place(each.conv, target))).then(each.after)
            if plan.scratch_bytes <= workspace:
                to_beat = min(to_beat, plan.microseconds)
                yield plan
                continue
        if conv.batch > 1 and halvings:
            first, second, carry = repack.halves(conv)
            room = workspace - carry.scratch_bytes
            parts = [
                list(_repacked(half, target, room, to_beat * half.batch / conv.batch, halvings - 1))
                for half in (first, second)
            ]
            if all(parts):
                yield carry.then(_best(parts[0])).then(_best(parts[1]))
            return


def _best(plans: Iterable[Plan]) -> Plan:
    return min(plans, key=lambda plan: plan.microseconds)


def tile_of(spec: Spec) -> Tile | ReduceTile | None:
    if isinstance(spec, Elementwise):
        return None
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

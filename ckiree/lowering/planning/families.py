"""The one list of the families of plans that can run a spec. The default choice and the tuner both draw on it."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import reduce

from ckiree.dialects.dtypes import I64
from ckiree.lowering.rewrites import operands, producers, repack
from ckiree.lowering.rewrites.detour import Detour
from ckiree.lowering.rewrites.implicit import image_by_image, implicit_gemm, keeps_totals
from ckiree.lowering.rewrites.integers import in_short_shares
from ckiree.lowering.rewrites.pieces import in_pieces
from ckiree.lowering.rewrites.tf32 import copies_for_tf32
from ckiree.lowering.rewrites.totals import in_short_runs
from ckiree.lowering.rewrites.transposed import transposed
from ckiree.lowering.schedules import copy, counting_sort, reductions, vectors
from ckiree.lowering.schedules.banded import plans as banded
from ckiree.lowering.schedules.cpu import conv_plans as cpu_conv
from ckiree.lowering.schedules.cpu import gemm_plans as cpu_gemm
from ckiree.lowering.schedules.direct import plans as direct
from ckiree.lowering.schedules.halo import resident_plans, streamed_plans, weights_plans
from ckiree.lowering.schedules.hopper_gemm import computed
from ckiree.lowering.schedules.hopper_gemm import plans as hopper_gemm
from ckiree.lowering.schedules.partial_sums import WORKSPACE_BYTES
from ckiree.lowering.schedules.plan import NOTHING, Plan, fastest
from ckiree.lowering.schedules.pointwise import plans as pointwise
from ckiree.lowering.schedules.thin_gemm import plans as thin_gemm
from ckiree.lowering.schedules.tiled import plans as tiled
from ckiree.lowering.spec.expressions import Apply, Poly, Span
from ckiree.lowering.spec.specs import (
    Convolution,
    Elementwise,
    Gemm,
    Reduction,
    Sort,
    Spec,
    buffers_of,
    frozen,
    typical,
)
from ckiree.lowering.targets import Target

_MOST_HALVINGS = 2
_LEAST_ROOM = 8  # If copies leave less than this part of the workspace, halves of the batch are tried too.
_MOST_GROWTH = 4  # Of operands that are written out, beside what they are computed from.
_LAUNCH_US, _UNCACHED_SHARE = 2, 0.8  # No kernel beats these, even with some of its images in L2.
_MOST_ALONE = 16

_alone: dict[tuple[object, Target], Plan | None] = {}


@dataclass(frozen=True)
class Family:
    """`plans` runs from the most promising, and makes each only when it is asked for."""

    plans: Iterable[Plan]
    least_microseconds: float = 0


def best_of(families: Iterable[Family], to_beat: float = math.inf, host_us: float = 0) -> Plan | None:
    """The plan with the lowest estimate, or the first of several. None runs faster than `host_us` for each launch."""
    best = None
    for family in families:
        for plan in family.plans if family.least_microseconds < to_beat else ():
            if (time := max(plan.microseconds, host_us * len(plan.dispatches))) < to_beat:
                best, to_beat = plan, time
    return best


def families_of(spec: Spec, target: Target, breadth: int = 0) -> Iterator[Family]:
    """Without a `breadth`, each has only its few best plans."""
    if isinstance(spec, Convolution) and spec.weights_gradient:
        yield from _both_gradients(spec, target, breadth)
        return
    if isinstance(spec, Convolution) and spec.operand_copy:
        yield from map(Family, _copying(spec, target, breadth))
        return
    yield from map(Family, _in_place(spec, target, breadth))
    if target.is_cpu or isinstance(spec, Reduction | Elementwise | Sort) or spec.options.tile:
        return
    if isinstance(spec, Gemm):
        workspace = max(WORKSPACE_BYTES, _MOST_GROWTH * producers.read_bytes(spec))
        for detour in producers.written_out(spec):
            yield from _by_way_of(detour, target, breadth, workspace)
    elif spec.batch:
        for conv in filter(None, (spec, in_pieces(spec) if target.has_wgmma else None)):
            yield from _repacked(conv, target, breadth, workspace_bytes(spec), _MOST_HALVINGS)


def _both_gradients(both: Convolution, target: Target, breadth: int) -> Iterator[Family]:
    """In one kernel; or in turn, with a computed y written by the first, or before both, or not at all."""
    if both.bias_gradient or both.recomputed_y:  # The planner weighs this against the steps that it would replace.
        if not target.is_cpu and _has_few_buffers(both, target):
            yield Family(direct.candidates(both, target, breadth))
        return
    schedules = (pointwise, direct) if not target.is_cpu and _has_few_buffers(both, target) else ()
    yield from map(Family, joint := [list(each.candidates(both, target, breadth)) for each in schedules])
    if detour := operands.written_once(both):
        yield Family(_by_way_of_the_first(both, detour, target), _least_in_turn(both, target))
        copied, _ = copies_of(detour, target)
        yield Family(_in_turn(copied, detour.main, target), copied.microseconds + _least_in_turn(detour.main, target))
    if not (detour and (target.is_cpu or any(joint))):  # Where one kernel can take both, it reads less than these.
        yield Family(_in_turn(NOTHING, both, target), _least_in_turn(both, target))


def _by_way_of_the_first(both: Convolution, detour: Detour[Convolution], target: Target) -> Iterator[Plan]:
    (data, _), (_, weights) = operands.apart(both), operands.apart(detour.main)
    first = _best_alone(replace(data, operand_copy=detour.before[0].store.place), target)
    if first and (second := _best_alone(weights, target)):
        yield replace(NOTHING, scratch=detour.scratch).then(first).then(second)


def _copying(conv: Convolution, target: Target, breadth: int) -> Iterator[Iterable[Plan]]:
    """The schedules that can write out the operand that they compute."""
    assert conv.operand_copy
    if conv.is_pointwise and target.has_wgmma and target.has_tma and _has_few_buffers(conv, target):
        yield pointwise.candidates(conv, target, breadth)
        on_copy = implicit_gemm(replace(conv, inputs=conv.inputs | {conv.image: conv.operand_copy}))
        yield computed.candidates(in_short_runs(implicit_gemm(conv)), target, breadth, on_copy.a.plain)


def _in_turn(before: Plan, both: Convolution, target: Target) -> Iterator[Plan]:
    data, weights = (_best_alone(each, target) for each in operands.apart(both))
    if data and weights:
        yield before.then(weights).then(data)


def _best_alone(conv: Convolution, target: Target) -> Plan | None:
    """The weights' gradient would be planned again for each total that joins the other."""
    if (key := (frozen(conv), target)) not in _alone:
        if len(_alone) >= _MOST_ALONE:
            _alone.clear()
        _alone[key] = best_of(families_of(conv, target))
    return _alone[key]


def _least_in_turn(both: Convolution, target: Target) -> float:
    moved = sum(producers.image_bytes(each) for each in operands.apart(both))
    return 0 if target.is_cpu else 2 * _LAUNCH_US + _UNCACHED_SHARE * moved / (target.memory_gb_per_s * 1e3)


def _has_few_buffers(conv: Convolution, target: Target) -> bool:
    return len(buffers_of(replace(conv, finishes=()))) <= target.most_buffers


def workspace_bytes(conv: Convolution) -> int:
    """The most scratch that repacking may take."""
    sizes = {name: value.dtype.bytes for name, value in conv.inputs.items()} | {
        conv.direction: conv.epilogue.stored_bytes
    }
    own = sum(conv.typical.elements(name) * size for name, size in sizes.items())
    is_computed = any(isinstance(each, Apply) for each in conv.inputs.values())
    return max(WORKSPACE_BYTES, own, producers.image_bytes(conv) * is_computed)


def _in_place(spec: Spec, target: Target, breadth: int) -> Iterator[Iterable[Plan]]:
    """The schedules that read the operands where they are."""
    match spec:
        case Elementwise():
            yield [_filled(spec, target)]
        case Sort():
            yield counting_sort.candidates(spec, target)
        case Reduction():
            plans = sorted(reductions.candidates(spec, target, breadth), key=lambda plan: plan.microseconds)
            for launches in dict.fromkeys(len(plan.dispatches) for plan in plans):
                yield [plan for plan in plans if len(plan.dispatches) == launches]
        case Gemm():
            gemm = in_short_runs(in_short_shares(spec))
            for each in filter(None, (gemm, None if target.is_cpu else transposed(gemm))):
                yield (cpu_gemm if target.is_cpu else tiled).candidates(each, target, breadth)
                if target.has_wgmma and target.has_tma and not gemm.options.tile:
                    yield hopper_gemm.candidates(each, target, breadth)
                    yield computed.candidates(each, target, breadth)
            yield thin_gemm.candidates(gemm, target, breadth)
        case Convolution() if _has_few_buffers(spec, target):
            yield from _convolutions(spec, target, breadth)


def _convolutions(conv: Convolution, target: Target, breadth: int) -> Iterator[Iterable[Plan]]:
    is_free = conv.batch and not conv.options.tile and conv.sum_type != I64
    tiled_conv = in_short_runs(conv)
    if is_free and target.is_cpu:
        yield cpu_conv.candidates(conv, target, breadth)
    if keeps_totals(conv) or not conv.epilogue.totals:
        yield from _in_place(implicit_gemm(conv), target, breadth)
    if is_free and target.has_wgmma and target.has_tma and (by_image := image_by_image(conv)):
        yield hopper_gemm.candidates(by_image, target, breadth)
    if is_free and not target.is_cpu:
        yield direct.candidates(conv, target, breadth)
        yield banded.candidates(conv, target, breadth)
        yield pointwise.candidates(conv, target, breadth)
    if conv.direction != "w" and not repack.is_channels_last(conv.epilogue.place, conv.sizes(conv.direction)):
        return  # A halo kernel would store such results one by one.
    if is_free and not target.is_cpu:
        yield (weights_plans if conv.direction == "w" else resident_plans).candidates(tiled_conv, target, breadth)
    if is_free and not target.is_cpu and conv.direction != "w":
        yield streamed_plans.candidates(tiled_conv, target, breadth)


def _filled(spec: Elementwise, target: Target) -> Plan:
    if spec.elements.static == 0:
        return NOTHING
    is_plain = (spec.elements.static or spec.most_elements) and not spec.store.find(Span) and not target.is_cpu
    return fastest((copy if is_plain else vectors).candidates(spec, target))


def copies_of(detour: Detour, target: Target) -> tuple[Plan, Plan]:
    """What runs before the main spec, and after it."""
    before, after = ([_filled(each, target) for each in copies] for copies in (detour.before, detour.after))
    if len(before) == 2 and _may_run_at_once(detour.before, target) and (both := copy.side_by_side(*before)):
        before = [both]
    return reduce(Plan.then, before, replace(NOTHING, scratch=detour.scratch)), reduce(Plan.then, after, NOTHING)


def _may_run_at_once(copies: tuple[Elementwise, ...], target: Target) -> bool:
    first, later = copies[0], buffers_of(copies[1])
    return first.store.place.buffer not in later and len({*buffers_of(first), *later}) <= target.most_buffers


def _by_way_of(detour: Detour, target: Target, breadth: int, workspace: int, least: float = 0) -> Iterator[Family]:
    """`least` bounds the main kernel's time."""
    room = workspace - _bytes(detour.scratch)
    if room <= 0:
        return
    before, after = copies_of(detour, target)
    for plans in _in_place(detour.main, target, breadth):
        fitting = (before.then(plan).then(after) for plan in plans if plan.scratch_bytes <= room)
        yield Family(fitting, before.microseconds + least + after.microseconds)


def _repacked(conv: Convolution, target: Target, breadth: int, workspace: int, halvings: int) -> Iterator[Family]:
    """If the copies need too much scratch, the batch is run in halves."""
    crowded = []
    for detour in (*repack.repackings(conv), *(copies_for_tf32(conv) if target.has_wgmma else ())):
        main = detour.main.typical
        read = sum(main.elements(name) * value.dtype.bytes for name, value in main.inputs.items())
        least = _LAUNCH_US + _UNCACHED_SHARE * read / (target.memory_gb_per_s * 1e3)
        yield from _by_way_of(detour, target, breadth, workspace, least)
        if workspace - _bytes(detour.scratch) < workspace // _LEAST_ROOM:
            crowded.append(least + 2 * _bytes(detour.scratch) / (target.memory_gb_per_s * 1e3))
    if crowded and halvings and typical(conv.batch) > 1 and not conv.epilogue.totals:
        yield Family(_in_halves(conv, target, workspace, halvings), min(crowded))


def _in_halves(conv: Convolution, target: Target, workspace: int, halvings: int) -> Iterator[Plan]:
    *halves, carried = repack.halves(conv)
    first, second = (best_of(_repacked(each, target, 0, workspace - _bytes(carried), halvings - 1)) for each in halves)
    if first and second:
        yield replace(NOTHING, scratch=carried).then(first).then(second)


def _bytes(scratch: dict[str, Poly]) -> int:
    return sum(map(typical, scratch.values()))

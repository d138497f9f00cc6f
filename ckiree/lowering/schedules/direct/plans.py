"""The dispatches of a direct schedule."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial, reduce

from ckiree.dialects.values import ceil_div, maximum, minimum
from ckiree.lowering.kernel.dispatch import Dispatch
from ckiree.lowering.rewrites.repack import has_channels_last
from ckiree.lowering.schedules.costs import Costs
from ckiree.lowering.schedules.direct import kernels
from ckiree.lowering.schedules.direct.cost import DirectCosts
from ckiree.lowering.schedules.direct.schedule import Direct, Division
from ckiree.lowering.schedules.direct.search import Choice, choices, covers
from ckiree.lowering.schedules.partial_sums import Partials
from ckiree.lowering.schedules.plan import Plan
from ckiree.lowering.spec.expressions import Extent
from ckiree.lowering.spec.specs import Convolution
from ckiree.lowering.targets import Target

_CANDIDATES = 4
_RUN_TIME_SIDES = 1.05  # What their masks and addresses cost.
_FILLS = (1, 2, 3)
_SETUP_STEPS = 2
_MOST_SEGMENTS = 1 << 20


def candidates(conv: Convolution, target: Target, breadth: int = 0) -> Iterator[Plan]:
    def estimate(choice: Choice, found: Plan, costs: Costs) -> float:
        slowdown = 1 if is_channels_last else costs[DirectCosts].channels_first
        slowdown *= 1 if conv.typical.axes == conv.axes else _RUN_TIME_SIDES
        return (choice.estimate(costs) + found.estimate(costs)) * slowdown

    is_channels_last = has_channels_last(conv)
    for choice in (
        choices(conv, target, breadth)[: breadth or _CANDIDATES] if covers(conv) and not conv.epilogue.totals else ()
    ):
        found = plan(conv, choice.schedule, target, choice.resident_blocks)
        yield replace(found, estimates=(partial(estimate, choice, found),))


def plan(conv: Convolution, schedule: Direct, target: Target, resident: int = 0) -> Plan:
    """On CUDA, registers are limited so that `resident` blocks fit. Only the second dispatch has its time."""
    conv = conv.for_kernel(adds_zeros=conv.direction == "w" and conv.taps > 1)
    segments = _run_time_segments(conv, schedule, target, resident) if conv.most_pixels else None
    work, partials = Division(conv, schedule, segments), Partials.of_weights(conv, schedule.partials)
    dispatch = Dispatch(
        name="direct",
        body=partial(kernels.sum_weights, work, partials.epilogue)
        if work.sums_weights
        else partial(kernels.sum_image, work),
        blocks=work.blocks,
        threads=schedule.threads,
        shared_bytes=work.shared_bytes,
        # On AMD, LLVM needs more registers than the model counts, and would spill to meet a limit.
        blocks_per_processor=resident if target.is_cuda else 0,
    )
    return partials.added_up(Plan(schedules=(schedule,), dispatches=(dispatch,)), target)


def _run_time_segments(conv: Convolution, schedule: Direct, target: Target, resident: int) -> Extent:
    """The host cuts the walks so that they fill the GPU as the typical ones do, once or a few times over."""
    typical, whole = Division(conv.typical, schedule), Division(conv, schedule, 1)
    # A turn is a block on each processor; or for sums of w, a tile for each thread.
    rows, columns = (schedule.partials, 1) if typical.sums_weights else (target.processors, typical.columns)

    def turns(tiles: Extent) -> Extent:
        return ceil_div(ceil_div(tiles, whole.tiles_per_block) * columns, rows)

    def rated(fill: int) -> Extent:
        wanted = fill * usual * rows // columns * whole.tiles_per_block // whole.tiles
        cut = Division(conv, schedule, whole.segments_near(minimum(maximum(wanted, 1), _MOST_SEGMENTS - 1)))
        return maximum(turns(cut.tiles), usual) * (cut.segment_steps + _SETUP_STEPS) * _MOST_SEGMENTS + cut.segments

    usual = turns(typical.tiles)
    if schedule.segments == 1:
        usual = minimum(usual, 1 if typical.sums_weights else max(resident, 1))
    return minimum(reduce(minimum, map(rated, _FILLS)) % _MOST_SEGMENTS, whole.walk.tiles * _MOST_SEGMENTS)

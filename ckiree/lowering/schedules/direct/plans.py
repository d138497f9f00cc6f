"""The dispatches of a direct schedule."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.dispatch import Dispatch
from ckiree.lowering.rewrites.repack import has_channels_last
from ckiree.lowering.schedules.costs import Costs
from ckiree.lowering.schedules.direct import kernels
from ckiree.lowering.schedules.direct.cost import DirectCosts
from ckiree.lowering.schedules.direct.schedule import Direct, Division
from ckiree.lowering.schedules.direct.search import Choice, choices, covers
from ckiree.lowering.schedules.direct.sizes import run_time_segments, with_whole_tiles
from ckiree.lowering.schedules.direct.traffic import computed_parts
from ckiree.lowering.schedules.partial_sums import Partials
from ckiree.lowering.schedules.plan import Plan
from ckiree.lowering.schedules.totals import with_finishes
from ckiree.lowering.spec.specs import Convolution
from ckiree.lowering.targets import Target

_CANDIDATES = 4
_RUN_TIME_SIDES = 1.05  # What their masks and addresses cost.


def candidates(conv: Convolution, target: Target, breadth: int = 0) -> Iterator[Plan]:
    def estimate(choice: Choice, found: Plan, costs: Costs) -> float:
        slowdown = 1 if is_channels_last else costs[DirectCosts].channels_first
        slowdown *= 1 if conv.typical.axes == conv.axes else _RUN_TIME_SIDES
        return (choice.estimate(costs) + found.estimate(costs)) * slowdown

    parts = conv.recomputed_y and computed_parts(conv, "y")
    is_channels_last = has_channels_last(replace(conv, inputs={"y": parts.streams[0]}) if parts else conv)
    for choice in choices(conv, target, breadth)[: breadth or _CANDIDATES] if covers(conv) else ():
        found = plan(conv, choice.schedule, target, choice.resident_blocks)
        yield replace(found, estimates=(partial(estimate, choice, found),))


def plan(conv: Convolution, schedule: Direct, target: Target, resident: int = 0) -> Plan:
    """On CUDA, registers are limited so that `resident` blocks fit. Only the second dispatch has its time."""
    conv = conv.for_kernel(adds_zeros=conv.direction == "w" and conv.taps > 1)
    segments = run_time_segments(conv, schedule, target, resident) if conv.most_pixels else None
    work = Division(conv, schedule, segments)
    other = conv.weights_gradient and conv.weights_gradient.for_kernel(adds_zeros=conv.taps > 1)
    partials = Partials.of_weights(other or conv, work.partials)

    def emit(work: Division, block: Block) -> None:
        if work.sums_weights:
            return kernels.sum_weights(work, partials.epilogue, block)
        return kernels.sum_image(work, partials.epilogue if other else None, block)

    dispatch = Dispatch(
        name="direct",
        body=partial(with_whole_tiles, emit, work) if target.is_cuda else partial(emit, work),
        blocks=work.blocks,
        threads=schedule.threads,
        shared_bytes=work.shared_bytes,
        # On AMD, LLVM needs more registers than the model counts, and would spill to meet a limit.
        blocks_per_processor=resident if target.is_cuda else 0,
    )
    alone = Plan(schedules=(schedule,), dispatches=(dispatch,))
    if conv.totals:
        summed = replace(conv, epilogue=replace(conv.epilogue, totals=conv.totals))
        alone = with_finishes(alone, summed, target, row_tiles=work.blocks // work.group_blocks)
    return partials.added_up(alone, target)

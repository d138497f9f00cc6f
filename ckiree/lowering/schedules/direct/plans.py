"""The dispatches of a direct schedule."""

from dataclasses import replace
from functools import partial

from ckiree.lowering.schedules.direct import kernels
from ckiree.lowering.schedules.direct.schedule import Direct, Division
from ckiree.lowering.schedules.partial_sums import PARTIALS, sum_partials
from ckiree.lowering.schedules.plan import Dispatch, Plan
from ckiree.lowering.spec.expressions import Load, Poly, Sum
from ckiree.lowering.spec.specs import Convolution, Output
from ckiree.lowering.spec.strides import row_major
from ckiree.lowering.targets import Target


def plan(conv: Convolution, schedule: Direct, target: Target, resident: int = 0) -> Plan:
    """On CUDA, registers are limited so that `resident` blocks fit. Only the second dispatch has its time."""
    work = Division(conv, schedule)
    second = _add_partials(conv, schedule.partials, target) if schedule.partials > 1 else None
    output = Output(_partial_sum(conv), Sum(0, conv.sum_type)) if second else conv.output
    dispatch = Dispatch(
        name="direct",
        body=partial(kernels.sum_weights, work, output) if work.sums_weights else partial(kernels.sum_image, work),
        blocks=work.blocks,
        threads=schedule.threads,
        shared_bytes=work.shared_bytes,
        # On AMD, LLVM needs more registers than the model counts, and would spill to meet a limit.
        blocks_per_processor=resident if target.is_cuda else 0,
    )
    scratch = {PARTIALS: Poly.of(work.scratch_bytes)} if second else {}
    first = Plan(schedules=(schedule,), dispatches=(dispatch,), scratch=scratch)
    return first.then(second) if second else first


def _partial_sum(conv: Convolution) -> Load:
    return Load(PARTIALS, conv.sum_type, row_major({"split": 0, **conv.sizes("w")}))


def _add_partials(conv: Convolution, partials: int, target: Target) -> Plan:
    return sum_partials(conv.sizes("w"), partials, _partial_sum(conv), conv.output, replace(target, breadth=0))

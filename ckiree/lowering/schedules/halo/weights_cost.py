"""How long a `HaloWeights` takes."""

import functools
import math
from dataclasses import dataclass

from ckiree.dialects.values import ceil_div
from ckiree.lowering.kernel.strips import STEP
from ckiree.lowering.schedules.costs import Costs
from ckiree.lowering.schedules.halo.cost import fill_clocks, overlapped
from ckiree.lowering.schedules.halo.weights import WeightsKernel
from ckiree.lowering.spec.expressions import Poly
from ckiree.lowering.targets import Target

_LINE_BYTES = 128
_FURTHEST_ROWS = 7  # Rows that lie further apart than so many of their lengths waste no more.


@dataclass(frozen=True, kw_only=True)
class WeightsCosts:
    """Times are in clocks, unless their names say otherwise. An exposed share is not hidden by other work."""

    launch_us: float
    start: float
    instruction_gaps: float  # The matrix instructions' time, over their least.
    batch: float
    step: float
    exposed_loading: float
    exposed_loading_in_three_stages: float
    exposed_loading_in_lockstep: float
    straddling_rows: float  # How much slower groups load that start inside cache lines.
    short_rows: float  # What a row shorter than a cache line wastes, for each length that it lies from the next.
    exchange: float  # For a pair of blocks to meet,
    sent_register: float  # and for a consumer to send one of its sums.
    written_bytes_per_clock: float
    scattered_bytes_per_clock: float
    exposed_memory: float
    exposed_memory_in_short_rows: float


def step_clocks(kernel: WeightsKernel) -> float:
    """Of the matrix instructions for 16 positions."""
    return kernel.schedule.consumers * sum(
        kernel.strips.clocks(kernel.columns(slot), transposed=(True, True)) for slot in kernel.slots
    )


def microseconds(kernel: WeightsKernel, target: Target, costs: Costs) -> float:
    conv, schedule, fit = kernel.conv.typical, kernel.schedule, costs[WeightsCosts]
    multiply = step_clocks(kernel) * schedule.positions / STEP * fit.instruction_gaps + fit.batch
    load, transform = fill_clocks([kernel.dy_plane, *kernel.x_planes], kernel.ring, costs)
    load *= fit.straddling_rows if conv.groups > 1 and conv.c % schedule.c_width and schedule.merged == 1 else 1
    exposed = fit.exposed_loading if schedule.stages > 3 else fit.exposed_loading_in_three_stages
    exposed = exposed if schedule.producers else fit.exposed_loading_in_lockstep
    waves = ceil_div(kernel.blocks, target.processors)
    # Over a class of sizes, the busiest share has half a step more than the mean.
    turns = kernel.steps / kernel.shares + 0.5 if kernel.positions.varies else ceil_div(kernel.steps, kernel.shares)
    steps = waves * turns * (overlapped(multiply, load, exposed) + transform + fit.step)

    row_bytes = 2 * schedule.sets * min(schedule.c_width, schedule.merged * conv.c)
    apart = min(2 * conv.groups * conv.c // row_bytes - 1, _FURTHEST_ROWS)
    scattered = 1 + max(1 - row_bytes / _LINE_BYTES, 0) * apart * fit.short_rows
    read_bytes = conv.elements("x") * kernel.x.element_bytes + conv.elements("y") * kernel.dy.element_bytes
    memory = read_bytes * scattered / target.bytes_per_clock / target.processors

    exposed = fit.exposed_memory if row_bytes >= _LINE_BYTES else fit.exposed_memory_in_short_rows
    ends = load * (schedule.producers or 1) + _write_clocks(kernel, fit) + fit.start
    clocks = max(steps, memory + multiply) + exposed * min(steps, memory) + waves * ends
    return fit.launch_us + clocks / target.clock_ghz / 1000


def _write_clocks(kernel: WeightsKernel, fit: WeightsCosts) -> float:
    conv, schedule, place = kernel.conv, kernel.schedule, kernel.partials.epilogue.place
    kept = schedule.sets * schedule.merged * min(conv.k, schedule.k_width) * min(conv.c, schedule.c_width)
    stored_bytes = kept * math.prod(kernel.filter[kernel.positions.outer :]) * place.dtype.bytes
    sent = (schedule.cluster - 1) * (fit.exchange + kernel.sum_registers * schedule.consumers * fit.sent_register)
    speed = fit.written_bytes_per_clock if _is_contiguous(place.offset) else fit.scattered_bytes_per_clock
    return sent + stored_bytes / schedule.cluster / speed


@functools.lru_cache(maxsize=16)
def _is_contiguous(offset: Poly) -> bool:
    return offset.stride("c").static == 1

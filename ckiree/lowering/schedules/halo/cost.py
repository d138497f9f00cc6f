"""The parts of a halo schedule's time that all three have: filling planes, and writing results."""

from collections.abc import Collection
from dataclasses import dataclass

from ckiree.dialects import wgmma
from ckiree.dialects.values import ceil_div
from ckiree.lowering.kernel.epilogue.regrouped import VECTOR
from ckiree.lowering.kernel.ring import SHARED_BYTES_PER_CLOCK
from ckiree.lowering.kernel.streams import RingStreams, Streams
from ckiree.lowering.schedules.costs import Costs, fused_instructions
from ckiree.lowering.schedules.halo.planes import Plane
from ckiree.lowering.schedules.halo.sweep import Sweep


@dataclass(frozen=True, kw_only=True)
class HaloCosts:
    """Times are in clocks."""

    addresses: float  # For a warpgroup to find 128 pixels.
    vector_copy: float
    l2_bytes_per_clock: float
    row_request_bytes: float  # Each row of a slab is a request of its own, however short.
    transform_start: float  # For a warpgroup to read a plane's parameters,
    transformed_vector: float  # to take a vector in each thread from shared memory and put it back,
    transform_instruction: float  # and to run one instruction on it.
    exposed_rereading: float
    landing: float  # From a copy's start until it can be transformed.
    locate: float  # For a warpgroup to find where its 64 positions go.
    staged_byte: float  # For each byte of a row of results: through shared memory,
    paired_byte: float  # in pairs from the registers,
    single_byte: float  # and one by one.


def copy_clocks(plane: Plane, producers: int, costs: Costs) -> float:
    """A producer's warps are slow to work out addresses; L2 limits what several of them can gain."""
    fit, rows = costs[HaloCosts], plane.rows * len(plane.image.tensors)
    issue = ceil_div(plane.rows, wgmma.THREADS) * fit.addresses + rows * plane.lanes * fit.vector_copy
    requested_bytes = rows * plane.slabs * (plane.row_bytes + fit.row_request_bytes)
    return max(issue / producers, requested_bytes / fit.l2_bytes_per_clock)


def transform_clocks(plane: Plane, costs: Costs) -> float:
    """Of one warpgroup alone. Each tensor's 16-bit elements are widened, and the results are rounded in pairs."""
    fit, image = costs[HaloCosts], plane.image
    if not image.transform:
        return 0
    conversions = (len(image.tensors) + 0.5) * (image.dtype.bits == 16)
    instructions = image.vector * (fused_instructions(image.transform.values[0]) + conversions)
    vectors = plane.rows * plane.lanes / wgmma.THREADS
    start = fit.transform_start + ceil_div(plane.rows, wgmma.THREADS) * fit.addresses
    return start + vectors * (fit.transformed_vector + instructions * fit.transform_instruction)


def rereading_clocks(plane: Plane, costs: Costs) -> float:
    """Those that the consumers lose while a producer's transform has shared memory."""
    moved_bytes = plane.bytes + plane.layer_bytes if plane.image.transform else 0
    return costs[HaloCosts].exposed_rereading * moved_bytes / SHARED_BYTES_PER_CLOCK


def fill_clocks(planes: Collection[Plane], streams: Streams, costs: Costs) -> tuple[float, float]:
    """For one step: the time that multiplying can hide, and the time that it must wait."""
    transform = sum(transform_clocks(plane, costs) for plane in planes)
    if not isinstance(streams, RingStreams):
        return sum(copy_clocks(plane, streams.consumers, costs) for plane in planes), transform / 2
    waiting = costs[HaloCosts].landing * (streams.transforms and streams.lag == 1)
    copy = sum(copy_clocks(plane, streams.producers, costs) for plane in planes)
    return copy + (transform + waiting) / streams.producers, sum(rereading_clocks(each, costs) for each in planes)


def write_clocks(sweep: Sweep, columns: int, lanes: int, costs: Costs) -> float:
    """Of a warpgroup, for 64 positions in all phases."""
    fit = costs[HaloCosts]
    is_staged = lanes == VECTOR and sweep.epilogue.place.dtype.bits == 16
    byte = fit.staged_byte if is_staged else fit.paired_byte if lanes > 1 else fit.single_byte
    return len(sweep.phases) * (fit.locate + columns * sweep.epilogue.stored_bytes * byte)


def overlapped(first: float, second: float, exposed: float) -> float:
    """Two things at once, of which the longer hides all but the `exposed` share of the shorter."""
    return max(first, second) + exposed * min(first, second)

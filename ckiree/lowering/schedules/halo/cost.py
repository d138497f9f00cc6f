"""The parts of a halo schedule's time that all three have: filling planes, and writing results."""

from dataclasses import dataclass

from ckiree.dialects import wgmma
from ckiree.dialects.values import ceil_div
from ckiree.lowering.schedules.costs import Costs
from ckiree.lowering.schedules.halo.layout import VECTOR, Plane
from ckiree.lowering.schedules.halo.sweep import Sweep


@dataclass(frozen=True, kw_only=True)
class HaloCosts:
    """Times are in clocks."""

    addresses: float  # For a warpgroup to find 128 pixels.
    vector_copy: float
    l2_bytes_per_clock: float
    row_request_bytes: float  # Each row of a slab is a request of its own, however short.
    locate: float  # For a warpgroup to find where its 64 positions go.
    staged_byte: float  # For each byte of a row of results: through shared memory,
    paired_byte: float  # in pairs from the registers,
    single_byte: float  # and one by one.


def copy_clocks(plane: Plane, producers: int, costs: Costs) -> float:
    """A producer's warps are slow to work out addresses; L2 limits what several of them can gain."""
    fit = costs[HaloCosts]
    issue = ceil_div(plane.rows, wgmma.THREADS) * fit.addresses + plane.rows * plane.lanes * fit.vector_copy
    requested_bytes = plane.rows * plane.slabs * (plane.row_bytes + fit.row_request_bytes)
    return max(issue / producers, requested_bytes / fit.l2_bytes_per_clock)


def write_clocks(sweep: Sweep, columns: int, lanes: int, costs: Costs) -> float:
    """Of a warpgroup, for 64 positions in all phases."""
    fit = costs[HaloCosts]
    is_staged = lanes == VECTOR and sweep.epilogue.place.dtype.bits == 16
    byte = fit.staged_byte if is_staged else fit.paired_byte if lanes > 1 else fit.single_byte
    return len(sweep.phases) * (fit.locate + columns * sweep.epilogue.stored_bytes * byte)


def overlapped(first: float, second: float, exposed: float) -> float:
    """Two things at once, of which the longer hides all but the `exposed` share of the shorter."""
    return max(first, second) + exposed * min(first, second)

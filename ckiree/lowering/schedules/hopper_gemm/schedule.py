"""The choices of Hopper's GEMM, and the panels that follow from them."""

from dataclasses import dataclass

from ckiree.dialects.dtypes import F32
from ckiree.dialects.values import round_up
from ckiree.lowering.kernel.panel import Panel
from ckiree.lowering.kernel.sides import Side
from ckiree.lowering.schedules.hopper_gemm.boxes import ROW_BYTES

CONSUMERS = 2
DEPTH_BYTES = ROW_BYTES


@dataclass(frozen=True, kw_only=True)
class HopperGemm:
    """The consumers take a block's 64-row strips in turn, and skip those past the group's end."""

    rows: int
    columns: int
    cluster: int  # Blocks with the same columns. Each loads its part of b for all of them.
    stages: int
    splits: int
    loads: tuple[str, ...]  # For a and b: "tma", "threads", "decoded" by threads, or "transposed" after TMA.
    producers: int
    tail: int = 0  # As in `Grid`.


def is_transposed(side: Side) -> bool:
    """wgmma itself transposes only 16 bits."""
    return not side.k_major and side.dtype == F32


def count_unit(side: Side) -> int:
    """The fewest rows of a, or columns of b, that a box can hold."""
    return 8 if side.k_major else ROW_BYTES // side.dtype.bytes


def panels_of(sides: tuple[Side, Side], rows: int, columns: int) -> list[Panel]:
    """That of a side which is not K-major is made of whole boxes, so it may be wider than its tile."""
    return [
        Panel(
            dtype=side.dtype,
            count=round_up(count, count_unit(side)),
            depth=DEPTH_BYTES // side.dtype.bytes,
            k_major=side.k_major or is_transposed(side),
        )
        for side, count in zip(sides, (rows, columns))
    ]

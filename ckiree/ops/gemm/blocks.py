"""Quantised matrices: two numbers to a byte, and scales that blocks of elements share."""

from dataclasses import replace

from ckiree.errors import ArgumentError, DTypeError
from ckiree.ops.problem import FP8, WIDE_FLOATS, ArrayType

PACKINGS = ("mxfp4", "int4", "uint4")
UINT4_ZERO = 8  # Unless each block has its own.
NARROW = (*FP8, "int8", "uint8")
SCALES = (*WIDE_FLOATS, "uint8")  # A byte is an exponent, in the format E8M0.
LONGEST_SHORT_BLOCK = 128  # Up to this power of two, a block need not divide its axis.
_MX_BLOCK = 32


class Blocks(dict[str, int]):
    """The elements that share a scale, along each named axis. The last block of an axis may be short."""

    @staticmethod
    def of(shape: tuple[int, ...], scales: tuple[int, ...], argument: str, axes: str) -> "Blocks":
        """The first axis has a scale for each index."""
        lengths = [_block_length(size, count) for size, count in zip(shape[1:], scales[1:])]
        if len(scales) != len(shape) or scales[0] != shape[0] or not all(lengths):
            blocked = ", ".join(f"{size} / block" for size in shape[1:])
            raise ArgumentError(
                f"{argument} has shape {scales}; it must be [{shape[0]}, {blocked}], rounded up if a block is a power "
                f"of two up to {LONGEST_SHORT_BLOCK}"
            )
        return Blocks(zip(axes, [1, *lengths]))


def _block_length(size: int, count: int) -> int:
    """0 if none gives so many blocks. No two powers of two give the same number, unless that is 1."""
    if count < 1:
        return int(size == count)
    power = 1 << (-(-size // count) - 1).bit_length()
    return (
        power if power <= LONGEST_SHORT_BLOCK and -(-size // power) == count else 0 if size % count else size // count
    )


def unpacked(stored: ArrayType, packing: str | None) -> tuple[int, ...]:
    """The shape [G, K, N] of a matrix's numbers."""
    return (stored.shape[0], 2 * stored.shape[1], stored.shape[2]) if packing else stored.shape


def check_packing(
    packing: str | None, stored: ArrayType, scale: ArrayType | None, name: str, scale_name: str
) -> ArrayType:
    """The weights' type, with the order in memory that kernels take."""
    if (stored.dtype == "uint8") != bool(packing):
        raise DTypeError(
            f"{name} is {stored.dtype} and packing={packing!r}; 4-bit weights are uint8, with a packing out of "
            f"{', '.join(PACKINGS)}"
        )
    if not packing:
        return stored
    if len(stored.shape) != 3:
        raise ArgumentError(f"{name} has shape {stored.shape}; with a packing it must be [G, K / 2, N]")
    groups, depth, columns = unpacked(stored, packing)
    shape = (groups, -(-depth // _MX_BLOCK), columns)
    if packing == "mxfp4" and (not scale or (scale.dtype, scale.shape) != ("uint8", shape)):
        given = f"{scale.dtype} {scale.shape}" if scale else None
        raise ArgumentError(f"{scale_name} is {given}; for packing='mxfp4' it must be uint8 {shape}")
    return replace(stored, order=(0, 2, 1))


def check_zero(packing: str | None, zero: ArrayType | None, scale: ArrayType | None, name: str) -> None:
    if zero and (packing != "uint4" or not scale or len(scale.shape) != 3 or scale.shape != zero.shape):
        raise ArgumentError(
            f"{name} has shape {zero.shape}, its scales {scale and scale.shape}, and packing={packing!r}; zero points "
            "need packing='uint4', and one for each block's scale"
        )

"""Fits register tiles to a row of run-time length.

A tile of few pixels waits for its weights and its own sums, so a row's last pixels would cost nearly a whole tile.
Instead the last tiles are each a little shorter. Only a row with too few tiles for that ends in half a tile.
"""

from ckiree.dialects.values import Bool, Int, ceil_div, maximum, minimum, select

LEAST_HALVED = 6  # Half of a shorter tile would wait for its own sums.
_SHORTENING = 7  # One pixel in so many.


def spared(length: int) -> int:
    """The pixels that a shortened tile lacks."""
    return max(length // _SHORTENING, 1)


def shortened(row: Int, length: int, start: Int) -> tuple[Int, Bool]:
    """For the tile that would `start` there among whole ones: how much earlier it does, and whether it is shortened."""
    tiles, each = ceil_div(row, length), spared(length)
    surplus = tiles * length - row
    ends_in_half = (surplus > tiles * each) & (surplus >= length // 2)
    tiles, surplus = select(ends_in_half, tiles - 1, tiles), select(ends_in_half, surplus - length // 2, surplus)
    before = start // length - (tiles - minimum(surplus // each, tiles))
    return maximum(before, 0) * each, before >= 0

"""Cuts a large depthwise kernel into small ones, whose results add up to its own.

XNNPACK has depthwise kernels for up to 25 taps, and runs a larger layer as one convolution for each channel, 20 to 70
times as slowly. A piece takes evenly spaced taps around the kernel's centre, so that SAME padding fits it too.
"""

from collections.abc import Iterator
from functools import cache

MOST_TAPS = 25
# XNNPACK rounds the number of taps up to one of these. A further piece also costs an ADD, about as much as three taps.
_KERNEL_SIZES, _TAPS_OF_AN_ADD = (4, 9, MOST_TAPS), 3

# The rows and the columns of a kernel that a piece takes.
Piece = tuple[range, range]


@cache
def pieces(rows: range, columns: range) -> tuple[Piece, ...]:
    """The cheapest pieces that hold each of these taps once."""
    if len(rows) * len(columns) <= MOST_TAPS:
        return ((rows, columns),)
    by_rows = (pieces(first, columns) + pieces(second, columns) for first, second in _halves(rows))
    by_columns = (pieces(rows, first) + pieces(rows, second) for first, second in _halves(columns))
    return min([*by_rows, *by_columns], key=_cost)


def _halves(taps: range) -> Iterator[tuple[range, range]]:
    """Two runs with the same centre: the outermost taps and the rest, or every other tap."""
    if len(taps) > 2:
        yield taps[:: len(taps) - 1], taps[1:-1]
    if len(taps) > 2 and len(taps) % 2:
        yield taps[::2], taps[1::2]


def _cost(chosen: tuple[Piece, ...]) -> int:
    counts = (len(rows) * len(columns) for rows, columns in chosen)
    return sum(min(size for size in _KERNEL_SIZES if size >= count) + _TAPS_OF_AN_ADD for count in counts)

"""Rounding of sizes, and their division into parts."""

from collections.abc import Sequence
from itertools import pairwise


def ceil_div(value: int, divisor: int) -> int:
    return (value + divisor - 1) // divisor


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def split(total: int, parts: int, multiple: int = 1) -> list[range]:
    """range(total) in at most `parts` pieces of nearly equal size, which start at multiples of `multiple`."""
    units = ceil_div(total, multiple)
    parts = min(parts, units)
    edges = [min(total, ceil_div(units * part, parts) * multiple) for part in range(parts + 1)]
    return [range(start, stop) for start, stop in pairwise(edges)]


def channel_shares(first_channels: Sequence[int], channels: int, parts: int) -> list[range]:
    """The channels in at most `parts` ranges of similar size, each of which starts at one of `first_channels`."""
    cuts = {min(first_channels, key=lambda first: abs(first - channels * part / parts)) for part in range(parts)}
    return [range(start, stop) for start, stop in pairwise([*sorted(cuts), channels])]

"""Parts of an output, and the elementwise steps that follow a convolution while its part is still in cache."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from quantkit.engine.kernels.plans.calls import Call


class Region(NamedTuple):
    """Pixels, counted through the whole batch, by channels."""

    pixels: range
    channels: range


RegionPlan = Callable[[Region], list[Call]]


def followed(followers: Sequence[RegionPlan], pixels: range, channels: range) -> list[Call]:
    """The followers' calls for one region, in order."""
    return [call for follower in followers for call in follower(Region(pixels, channels))]


def channel_shares(first_channels: Sequence[int], channels: int, parts: int) -> list[range]:
    """The channels in at most `parts` ranges of similar size, each of which starts at one of `first_channels`."""
    cuts = {min(first_channels, key=lambda first: abs(first - channels * part / parts)) for part in range(parts)}
    return [range(start, stop) for start, stop in pairwise([*sorted(cuts), channels])]

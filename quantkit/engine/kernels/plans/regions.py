"""Parts of an output, and the elementwise steps that follow a convolution while its part is still in cache."""

from collections.abc import Callable, Sequence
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

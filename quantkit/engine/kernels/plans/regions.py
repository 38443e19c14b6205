"""Parts of an output, and the elementwise steps that follow a convolution while its part is still in cache."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from quantkit.engine.kernels.plans.calls import Call
from quantkit.engine.kernels.steps import Step


class Region(NamedTuple):
    """Pixels, counted through the whole batch, by channels."""

    pixels: range
    channels: range


RegionPlan = Callable[[Region], list[Call]]


def by_image(step: Step, within_image: RegionPlan) -> RegionPlan:
    """If an operand is broadcast, regions are cut where one image ends and the next begins."""
    size = step.output.shape[1] * step.output.shape[2]

    def calls(region: Region) -> list[Call]:
        pixels, channels = region
        starts = range(pixels.start // size * size, pixels.stop, size)
        parts = (range(max(start, pixels.start), min(start + size, pixels.stop)) for start in starts)
        return [call for part in parts for call in within_image(Region(part, channels))]

    return within_image if all(x.shape == step.output.shape for x in step.inputs) else calls


def epilogue_calls(epilogue: Sequence[RegionPlan], pixels: range, channels: range) -> list[Call]:
    """The epilogue's calls for one region, in order."""
    return [call for part in epilogue for call in part(Region(pixels, channels))]

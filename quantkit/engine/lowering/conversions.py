"""Steps between float32 and levels. Each can change the layout on the way at no cost."""

from dataclasses import replace
from math import prod

from quantkit.engine.ops.conversion import Dequantize, Quantize
from quantkit.engine.ops.operator import Shape
from quantkit.engine.plan import NEEDS_NHWC, NEEDS_ORIGINAL, TAKES_EITHER, Kernel, Layout, Layouts, Operation
from quantkit.numerics.affine import Affine

_PACKING = {(Layout.ORIGINAL, Layout.NHWC): 0}
_UNPACKING = {(Layout.NHWC, Layout.ORIGINAL): 0}


def _both_layouts(shape: Shape) -> tuple[Shape, Shape]:
    """The channel-first and channel-last shape, with four axes."""
    batch, channels, *image = shape
    return (batch, channels, prod(image[:-1]), image[-1]), (batch, prod(image[:-1]), image[-1], channels)


def quantization(operator: Quantize, shape: Shape, channel_axis: int | None) -> Operation:
    """`channel_axis` is the one along which the operator's gain and offset differ, if any."""

    def build(layouts: Layouts) -> Kernel:
        if layouts in _PACKING:
            return Kernel(replace(operator, channels_first=True), _both_layouts(shape))
        return Kernel(operator)

    if len(shape) < 3 or channel_axis not in (None, 1):
        return Operation(NEEDS_ORIGINAL, build)
    return Operation({**(TAKES_EITHER if channel_axis is None else NEEDS_NHWC), **_PACKING}, build)


def dequantization(affine: Affine, shape: Shape) -> Operation:
    def build(layouts: Layouts) -> Kernel:
        if layouts in _UNPACKING:
            return Kernel(Dequantize(affine, channels_first=True), _both_layouts(shape)[::-1])
        return Kernel(Dequantize(affine))

    return Operation({**TAKES_EITHER, **_UNPACKING} if len(shape) > 2 else NEEDS_ORIGINAL, build)

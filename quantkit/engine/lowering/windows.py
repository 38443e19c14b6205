"""The window of a convolution or pool node. One image axis is the same as two with a height of 1."""

import onnx_ir as ir

from quantkit.engine.ops.operator import Shape, require, supported
from quantkit.engine.ops.window import Window
from quantkit.graph.edit import attribute


def window_of(node: ir.Node, kernel: Shape, shape: Shape) -> Window:
    """The window on an input of this shape, with `auto_pad` worked out."""
    axes = len(kernel)
    supported(axes in (1, 2) and len(shape) == axes + 2, "Only one or two image axes run in integers.")
    strides, dilations = (attribute(node, name) or (1,) * axes for name in ("strides", "dilations"))
    pads, mode = attribute(node, "pads") or (0,) * 2 * axes, attribute(node, "auto_pad", "NOTSET")
    require(len(strides) == len(dilations) == len(pads) / 2 == axes and min(strides) > 0, "Its window is not valid.")
    if mode.startswith("SAME"):
        totals = [
            max((size - 1) // stride * stride + (taps - 1) * dilation + 1 - size, 0)
            for size, taps, stride, dilation in zip(shape[2:], kernel, strides, dilations, strict=True)
        ]
        before = [(total + (mode == "SAME_LOWER")) // 2 for total in totals]
        pads = (*before, *(total - part for total, part in zip(totals, before, strict=True)))
    elif mode == "VALID":
        pads = (0,) * 2 * axes
    if axes == 1:
        kernel, strides, dilations, pads = (1, *kernel), (1, *strides), (1, *dilations), (0, pads[0], 0, pads[1])
    return Window(tuple(kernel), strides, pads, dilations, bool(attribute(node, "ceil_mode", 0)))


def pool_window(node: ir.Node, shape: Shape) -> Window:
    """A global pool's window is the whole image."""
    return window_of(node, attribute(node, "kernel_shape") or shape[2:], shape)

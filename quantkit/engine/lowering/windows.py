"""The window of a convolution or pool node. One image axis is the same as two with a height of 1."""

from functools import lru_cache

import onnx_ir as ir

from quantkit.engine.ops.operator import Shape, require, supported
from quantkit.engine.ops.window import Window
from quantkit.graph.edit import attribute
from quantkit.graph.windows import pads_of

# The same few windows come up in the plan for every shape.
_checked_window = lru_cache(1024)(Window)


def window_of(node: ir.Node, kernel: Shape, shape: Shape) -> Window:
    """The window on an input of this shape, with `auto_pad` worked out."""
    axes = len(kernel)
    supported(axes in (1, 2) and len(shape) == axes + 2, "The engine takes only one or two image axes.")
    strides, dilations = (attribute(node, name) or (1,) * axes for name in ("strides", "dilations"))
    require(len(strides) == len(dilations) == axes and min(strides) > 0, "Its window is not valid.")
    pads = pads_of(node, kernel, shape[2:])
    require(len(pads) == 2 * axes, "It needs two pads for each image axis.")
    supported(min(pads) >= 0, "Its padding is negative, which skips a part of its input.")
    if axes == 1:
        kernel, strides, dilations, pads = (1, *kernel), (1, *strides), (1, *dilations), (0, pads[0], 0, pads[1])
    return _checked_window(tuple(kernel), tuple(strides), pads, tuple(dilations), bool(attribute(node, "ceil_mode", 0)))


def pool_window(node: ir.Node, shape: Shape) -> Window:
    """A global pool's window is the whole image."""
    return window_of(node, attribute(node, "kernel_shape") or shape[2:], shape)

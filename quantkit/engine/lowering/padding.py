"""Constant padding of levels, remapped to the layout that it ends up in."""

from typing import cast

import onnx_ir as ir

from quantkit.engine.lowering.look_ups import channel_choices
from quantkit.engine.lowering.state import Lowering
from quantkit.engine.ops.movement import Pad
from quantkit.engine.ops.operator import UnsupportedError, supported
from quantkit.engine.plan import Kernel, Layouts, Operation, Tensor
from quantkit.graph.edit import attribute, optional_input
from quantkit.numerics.affine import Array, LevelType

Widths = list[tuple[int, int]]


def pad_widths(state: Lowering, node: ir.Node) -> tuple[Widths, float]:
    """What a Pad node adds before and after each axis, and its constant."""
    rank, pads = len(state.shape(node.inputs[0])), state.integers(node, 1, "pads") or ()
    axes = state.integers(node, 3) or range(rank)
    supported(len(pads) == 2 * len(axes) and min(pads) >= 0, "It crops.")
    widths = [(0, 0)] * rank
    for index, axis in enumerate(axes):
        widths[axis % rank] = pads[index], pads[index + len(axes)]
    supported(rank in (3, 4) and widths[0] == (0, 0), "It pads the batch, or a tensor that is no image.")
    if (value := optional_input(node, 2)) is None:
        return widths, attribute(node, "value", 0.0)
    fill = state.constants.array(value)
    if fill is None or fill.size != 1:
        raise UnsupportedError("Its value is computed at run time.")
    return widths, fill.item()


def add_padding(state: Lowering, name: str, x: Tensor, widths: Widths, level: Array, axis: int | None) -> Tensor:
    """`level` has one entry, or one for each index of `axis`."""
    fill = tuple(level.ravel().tolist()) if level.size > 1 else level.item()

    def build(layouts: Layouts) -> Kernel:
        height, width, channels = [(0, 0), *(widths[axis] for axis in layouts[0].order(len(widths))[1:])][-3:]
        before, after = zip(height, width, channels, strict=True)
        return Kernel(Pad(cast(LevelType, x.dtype), before, after, fill))

    shape = tuple(size + sum(width) for size, width in zip(x.shape, widths, strict=True))
    action = Operation(channel_choices(axis if level.size > 1 else None), build)
    return state.add(name, action, [x], shape, str(x.dtype))

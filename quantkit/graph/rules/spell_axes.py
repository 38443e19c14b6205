"""A Resize or Pad that names its `axes` is one that gives a number for every axis.

ONNX Runtime moves Transposes across these ops in a quantized model, and overlooks their `axes` as it does.
"""

import numpy as np
import onnx_ir as ir

from quantkit.graph.builder import Builder, Operand
from quantkit.graph.edit import attribute, dims, optional_input, rank, required_input
from quantkit.graph.patterns import integers
from quantkit.graph.registry import Replacement, rewrite_rule


@rewrite_rule("Pad", "Resize")
def spell_axes(node: ir.Node, build: Builder) -> Replacement:
    x, given = required_input(node), integers(node, 3) if node.op_type == "Pad" else attribute(node, "axes")
    if not given or not (count := rank(x)):
        return None
    axes = [axis % count for axis in given]
    both_ends = [*axes, *(axis + count for axis in axes)]

    def filled(index: int, places: list[int], neutral: Operand) -> Operand:
        value = optional_input(node, index)
        return None if value is None or dims(value) == (0,) else build.op("ScatterElements", neutral, places, value)

    if node.op_type == "Pad":
        return build.like(node, x, filled(1, both_ends, [0] * 2 * count), optional_input(node, 2))
    if attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch":
        return _on_a_stack_of_maps(node, axes, build) if count == 4 and min(axes) >= 2 else None
    region: Operand = None
    if attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize":
        region = filled(1, both_ends, build.op("CastLike", np.repeat(np.arange(2, dtype="f"), count), node.inputs[1]))
    scales, sizes = filled(2, axes, np.ones(count, np.float32)), filled(3, axes, build.op("Shape", x))
    return build.like(node, x, region, scales, sizes, axes=None)


def _on_a_stack_of_maps(node: ir.Node, axes: list[int], build: Builder) -> Replacement:
    """A kept aspect ratio needs its `axes`, so the node goes between two Reshapes, which no Transpose crosses."""
    if attribute(node, "mode") == "cubic":
        return None  # It has no kernel for three axes.
    x = node.inputs[0]
    stack = build.op("Reshape", x, build.op("Concat", [-1], build.op("Shape", x, start=2), axis=0))
    (resized,) = build.like(node, stack, *node.inputs[1:], axes=[axis - 1 for axis in axes])
    sizes = build.op("Concat", build.op("Shape", x, end=2), build.op("Shape", resized, start=1), axis=0)
    return build.op("Reshape", resized, sizes)

"""Joins x / max(|x|, epsilon), which torch's `normalize` spells out. The NPU has it in integers, but not its parts."""

import math
from collections.abc import Collection

import onnx_ir as ir

from quantkit.graph.edit import attribute, become, dims, is_float, is_op, producer, rank, remove_unused
from quantkit.graph.patterns import clip_bounds, integers

# An epsilon up to this only guards against zero, as the op does by itself.
_NEGLIGIBLE = 1e-6


def fuse_unit_vectors(model: ir.Model, excluded: Collection[str]) -> None:
    """In place."""
    for node in model.graph:
        if is_op(node, "Div") and node.name not in excluded and (axis := _normalized_axis(node)) is not None:
            become(node, "LpNormalization", node.inputs[:1], {"axis": ir.AttrInt64("axis", axis)})
    remove_unused(model.graph)


def _normalized_axis(division: ir.Node) -> int | None:
    x, length = division.inputs
    if expand := producer(length, "Expand"):
        shape = producer(expand.inputs[1], "Shape")
        if dims(length) != dims(x) and not (shape and shape.inputs[0] is x and rank(length) in (None, rank(x))):
            return None
        length = expand.inputs[0]
    if (clip := producer(length, "Clip")) and (bounds := clip_bounds(clip)):
        length = clip.inputs[0] if bounds[0] <= _NEGLIGIBLE and bounds[1] == math.inf else None
    norm = producer(length, "ReduceL2")
    if norm is None or norm.inputs[0] is not x or not is_float(x) or not attribute(norm, "keepdims", 1):
        return None
    axes = integers(norm, 1, "axes") or ()
    return axes[0] if len(axes) == 1 else None

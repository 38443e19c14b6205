"""The 8-bit tensors of a quantized graph, in QDQ or operator form, and the real values that they stand for."""

from typing import Literal

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import constant, optional_input, scalar
from quantkit.numerics.affine import Affine

_LEVEL_TYPES: dict[ir.DataType | None, Literal["uint8", "int8"]] = {
    ir.DataType.UINT8: "uint8",
    ir.DataType.INT8: "int8",
}
_MOVING_OPS = (
    *("DepthToSpace", "Flatten", "Gather", "Identity", "MaxPool", "Pad", "Reshape", "Resize", "Slice", "SpaceToDepth"),
    *("Split", "Squeeze", "Transpose", "Unsqueeze"),
)


def reads_levels(node: ir.Node) -> bool:
    """Whether each 8-bit input of the node is followed by its scale and zero point."""
    return node.op_type in ("DequantizeLinear", "QGemm") or node.op_type.startswith("QLinear")


def affine_at(node: ir.Node, index: int, dtype: ir.DataType | None) -> Affine | None:
    """The scale at input `index` and the zero point after it, if they are constants for a whole 8-bit tensor."""
    scale, zero = scalar(optional_input(node, index)), optional_input(node, index + 1)
    zero_point = 0.0 if zero is None else scalar(zero)
    level_type = _LEVEL_TYPES.get(dtype if zero is None else zero.dtype)
    if scale is None or zero_point is None or level_type is None or not 0 < scale < np.inf:
        return None
    return Affine(scale, int(zero_point), level_type)


def level_tensors(graph: ir.Graph) -> dict[ir.Value, Affine]:
    """Each computed 8-bit tensor with the map by which it is read, since that is what decides its meaning."""
    found: dict[ir.Value, Affine] = {}
    for node in reversed(graph):
        for index, value in enumerate(node.inputs):
            if value is None or not _is_computed(value):
                continue
            if reads_levels(node) and (affine := affine_at(node, index + 1, value.dtype)):
                found[value] = affine
            elif node.op_type in _MOVING_OPS and index == 0 and node.outputs[0] in found:
                found.setdefault(value, found[node.outputs[0]])
    return found


def _is_computed(value: ir.Value) -> bool:
    """False for inputs and for weights, which some tools store as floats behind a QuantizeLinear."""
    node = value.producer()
    return node is not None and not (node.op_type == "QuantizeLinear" and constant(node.inputs[0]) is not None)

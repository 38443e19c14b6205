"""Finds, for each float tensor, the quantizer that alone decides what becomes of it.

Quantizing is monotonic and works on each element, so it commutes exactly with Relu, Clip, MaxPool and every op that
only moves values. A convolution can therefore write the levels of a QuantizeLinear that stands far behind it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf

import numpy as np
import onnx_ir as ir

from quantkit.engine.lowering.constants import Constants
from quantkit.engine.ops.activation import NO_CLAMP, Clamp
from quantkit.graph.edit import attribute, is_op, values_read
from quantkit.graph.qdq import affine_at, is_qdq, quantizer_of
from quantkit.graph.traits import REARRANGING_OPS
from quantkit.numerics.affine import Affine


@dataclass(frozen=True)
class OutputQuantizer:
    """The tensor is clamped and then quantized, whatever else happens on the way."""

    affine: Affine
    clamp: Clamp = NO_CLAMP


def affine_of(node: ir.Node, constants: Constants, dtype: str | None = None) -> Affine | None:
    """The map of a QuantizeLinear, or of a DequantizeLinear of this type, if it has 8 bits and one float32 scale."""
    affine = affine_at(node, 1, dtype, constants.array) if dtype else quantizer_of(node, constants.array)
    plain = np.asarray(constants.array(node.inputs[1])).dtype == np.float32
    plain &= attribute(node, "precision", 0) in (0, ir.DataType.FLOAT)
    return affine if affine and plain and 1e-37 < affine.scale < 1e37 else None


def clamp_of(node: ir.Node, constants: Constants) -> Clamp | None:
    """The bounds of a Relu, or of a Clip whose bounds are constant."""
    if not is_op(node, "Clip"):
        return Clamp(0.0) if is_op(node, "Relu") else None
    bounds = [attribute(node, "min", -inf), attribute(node, "max", inf)]
    for index, value in enumerate(node.inputs[1:3]):
        if value is not None:
            array = constants.array(value)
            if array is None or array.size != 1:
                return None
            bounds[index] = float(array.item())
    return Clamp(*bounds) if bounds[0] <= bounds[1] else None


def find_output_quantizers(
    nodes: Sequence[ir.Node], outputs: Sequence[ir.Value], constants: Constants
) -> dict[ir.Value, OutputQuantizer]:
    """The quantizer of each tensor whose readers all agree on one."""
    asked: dict[ir.Value, OutputQuantizer | None] = dict.fromkeys(outputs)
    for node in reversed(nodes):
        if node in constants.nodes or is_op(node, "Shape", "Size"):
            continue
        quantizer = _passed_back(node, {asked[value] for value in node.outputs if value in asked}, constants)
        for index, value in enumerate(values_read(node)):
            wish = quantizer if index == 0 or is_op(node, "Concat") else None
            asked[value] = wish if asked.get(value, wish) == wish else None
    return {value: quantizer for value, quantizer in asked.items() if quantizer is not None}


def _passed_back(node: ir.Node, later: set[OutputQuantizer | None], constants: Constants) -> OutputQuantizer | None:
    if is_qdq(node, "QuantizeLinear"):
        affine = affine_of(node, constants)
        return None if affine is None else OutputQuantizer(affine)
    quantizer = later.pop() if len(later) == 1 else None
    if quantizer is None:
        return None
    if (clamp := clamp_of(node, constants)) is not None:
        low, high = (min(max(bound, quantizer.clamp.low), quantizer.clamp.high) for bound in (clamp.low, clamp.high))
        return OutputQuantizer(quantizer.affine, Clamp(low, high))
    if is_op(node, "Pad"):
        return OutputQuantizer(quantizer.affine)
    nearest = is_op(node, "Resize") and attribute(node, "mode", "nearest") == "nearest"
    pools = is_op(node, "MaxPool", "GlobalMaxPool") and len(node.outputs) == 1
    return quantizer if nearest or pools or is_op(node, "Concat", *REARRANGING_OPS) else None

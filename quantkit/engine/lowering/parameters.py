"""Model inputs that are weights, scales or zero points. A plan takes their contents as constants."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from quantkit.engine.ops.operator import Shape
from quantkit.graph.edit import is_op, name_of
from quantkit.graph.qdq import is_qdq
from quantkit.graph.traits import INTEGER_LAYER_OPS, LAYER_OPS
from quantkit.numerics.affine import Array


def find_parameters(graph: ir.Graph) -> list[ir.Value]:
    """The inputs that only configure integer layers."""
    return [value for value in graph.inputs if _configures(value)]


def weight_stand_ins(parameters: Sequence[ir.Value], shapes: Mapping[str, Shape]) -> dict[ir.Value, Array]:
    """Ones for the weights among the parameters. A layer's offsets, multiplier and clamp do not depend on those."""
    weights = [value for value in parameters if len(shapes[name_of(value)]) > 1]
    return {value: np.ones(shapes[name_of(value)], value.dtype.numpy()) for value in weights if value.dtype is not None}


def _configures(value: ir.Value, quantized: bool = False, depth: int = 4) -> bool:
    """Whether every use of the value ends in a parameter within a few nodes."""
    uses = value.uses()
    return bool(uses) and depth > 0 and all(_is_parameter(use.node, use.idx, quantized, depth) for use in uses)


def _is_parameter(node: ir.Node, index: int, quantized: bool, depth: int) -> bool:
    if is_qdq(node):
        return index > 0 or _configures(node.outputs[0], True, depth - 1)
    if is_op(node, "Cast", "Mul"):
        return not quantized and _configures(node.outputs[0], False, depth - 1)
    return index > 0 and (is_op(node, *INTEGER_LAYER_OPS) or (quantized and is_op(node, *LAYER_OPS)))

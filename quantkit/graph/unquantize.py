"""A stand-in for the float model, to time where only the quantized one is at hand."""

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import (
    attribute,
    become,
    constant,
    dims,
    is_op,
    name_of,
    new_constant,
    optional_input,
    remove_unused,
    required_input,
)
from quantkit.graph.load import load
from quantkit.graph.normalize import normalize
from quantkit.graph.qdq import dequantize, is_qdq
from quantkit.numerics.affine import Array

_FLOAT_FORMS = {"ConvInteger": "Conv", "MatMulInteger": "MatMul"}


def float_stand_in(model: ir.Model) -> ir.Model:
    """A copy of a QDQ model with the work of its float model, but not the values.

    Quantizers go, and so do scalings by constants, most of which are written for their sake.
    """
    model = model.clone()
    for node in list(model.graph):
        if is_qdq(node, "DequantizeLinear") and (weights := _weights(node)) is not None:
            _fix(node.outputs[0], weights, model.graph)
        elif is_qdq(node):
            node.domain = ""
            become(node, "Cast", node.inputs[:1], {"to": ir.AttrInt64("to", ir.DataType.FLOAT)})
        elif is_op(node, "DynamicQuantizeLinear"):
            node.outputs[0].replace_all_uses_with(required_input(node))
            _fix(node.outputs[1], np.ones((), np.float32), model.graph)
        elif is_op(node, *_FLOAT_FORMS):
            if (levels := constant(node.inputs[1])) is not None:
                _fix(required_input(node, 1), levels.astype(np.float32), model.graph)
            become(node, _FLOAT_FORMS[node.op_type], node.inputs[:2], dict(node.attributes))
        elif _only_scales(node):
            become(node, "Identity", node.inputs[:1])
        for value in node.outputs:
            value.type = None
    remove_unused(model.graph)
    return normalize(load(model))


def _weights(node: ir.Node) -> Array | None:
    levels, scale, zero_point = (constant(optional_input(node, index)) for index in range(3))
    if levels is None or scale is None:
        return None
    return dequantize(levels, scale, zero_point, attribute(node, "axis", 1), attribute(node, "block_size", 0))


def _fix(value: ir.Value, array: Array, graph: ir.Graph) -> None:
    fixed = new_constant(f"{name_of(value)}/float", array)
    graph.register_initializer(fixed)
    value.replace_all_uses_with(fixed)


def _only_scales(node: ir.Node) -> bool:
    factors = constant(optional_input(node, 1)) if is_op(node, "Mul") else None
    same_shape = dims(optional_input(node, 0)) == dims(node.outputs[0]) is not None
    return factors is not None and factors.dtype == np.float32 and same_shape

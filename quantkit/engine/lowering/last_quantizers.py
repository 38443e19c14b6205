"""A QuantizeLinear or DequantizeLinear with many scales that ends a model. numpy spares it a session of its own."""

from functools import partial

import numpy as np
import onnx_ir as ir

from quantkit.engine.lowering.constants import scales_fit
from quantkit.engine.lowering.state import Lowering
from quantkit.engine.plan import HostCall, HostNode
from quantkit.graph.edit import attribute, name_of, optional_input, required_input
from quantkit.graph.qdq import spread
from quantkit.numerics.affine import Array


def convert_with_numpy(state: Lowering, node: ir.Node) -> bool:
    """Add the step, if this is such a node."""
    (output,), shape = node.outputs, state.shape(node.inputs[0])
    x = state.tensors[required_input(node)]
    if output.uses() or x in state.floating:
        return False
    scale, zero_point = (state.constants.array(optional_input(node, index)) for index in (1, 2))
    if scale is None or zero_point is None or scale.size == 1:
        return False
    axis, block = attribute(node, "axis", 1) % len(shape), attribute(node, "block_size", 0)
    quantizes = node.op_type == "QuantizeLinear"
    types = x.dtype, zero_point.dtype.name if quantizes else "float32"
    plain = set(types) in ({"float32", "uint8"}, {"float32", "int8"}) and scale.dtype == np.float32
    stated = not attribute(node, "precision") and not attribute(node, "output_dtype")
    if not (plain and stated and scale.shape == zero_point.shape and scales_fit(scale, shape, axis, block)):
        return False
    terms = (spread(values, shape, axis, block) for values in (scale, zero_point))
    call = HostCall(partial(_quantize if quantizes else _dequantize, types[1], *terms), node.op_type)
    state.tensors[output] = state.add(name_of(node), HostNode(node, call), [x], shape, types[1])
    return True


def _quantize(dtype: str, scale: Array, zero_point: Array, x: Array) -> Array:
    limits = np.iinfo(dtype)
    return np.asarray(np.fmin(np.fmax(np.rint(x / scale) + zero_point, limits.min), limits.max), dtype)


def _dequantize(dtype: str, scale: Array, zero_point: Array, levels: Array) -> Array:
    return np.asarray((levels - zero_point) * scale, dtype)

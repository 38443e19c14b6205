"""The range of each output channel's weights, before and after quantization."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from quantkit.analysis.results import WeightRanges
from quantkit.graph.edit import attribute, constant, optional_input, producer
from quantkit.graph.layers import output_axis, weights_index
from quantkit.graph.qdq import dequantize, is_qdq, qoperator_of, spread
from quantkit.graph.traits import LAYER_OPS
from quantkit.numerics.affine import Array, level_range

_SAME_WITHIN = 0.1


def has_weights(node: ir.Node) -> bool:
    """Whether this is a convolution or matrix product, in float or in operator form."""
    return (qoperator_of(node) or node).op_type in LAYER_OPS


def weight_ranges(float_node: ir.Node, file_nodes: Sequence[ir.Node]) -> WeightRanges | None:
    """None unless the float node has constant weights. The file's nodes share out its output channels, in order."""
    exact = _by_channel(float_node) if has_weights(float_node) else None
    if exact is None:
        return None
    parts = [part for part in map(_by_channel, file_nodes) if part is not None]
    if sum(map(len, parts)) != len(exact):
        return WeightRanges(exact.min(axis=1), exact.max(axis=1), None, None)
    stored = np.concatenate(parts)
    return WeightRanges(exact.min(axis=1), exact.max(axis=1), stored.min(axis=1), stored.max(axis=1))


def expects_other_input_scale(float_node: ir.Node, file_node: ir.Node) -> bool:
    """Whether an operator-form layer has the right weights, but a bias that is one multiple of the right one.

    Such a bias has no scale of its own: it takes the input's times the weights'. So the input's has been changed.
    """
    form = qoperator_of(file_node)
    if form is None or form.bias is None or not has_weights(float_node):
        return False
    levels = constant(optional_input(file_node, form.bias))
    bias, input_scale, weight_scale = map(constant, (optional_input(float_node, 2), *file_node.inputs[1:5:3]))
    if levels is None or input_scale is None or weight_scale is None:
        return False
    bias_gain = _gain(bias, levels * input_scale * weight_scale)
    weight_gain = _gain(_by_channel(float_node), _by_channel(file_node))
    return abs(weight_gain - 1) < _SAME_WITHIN < abs(bias_gain - 1)


def _gain(exact: Array | None, stored: Array | None) -> float:
    """The one factor that turns the first array into the second, or NaN if there is none."""
    if exact is None or stored is None or exact.shape != stored.shape or not exact.any():
        return np.nan
    gain = float(np.vdot(exact, stored) / np.vdot(exact, exact))
    return gain if np.linalg.norm(stored - gain * exact) <= _SAME_WITHIN * np.linalg.norm(stored) else np.nan


def _by_channel(node: ir.Node) -> Array | None:
    index = weights_index(node)
    weights = _dequantized(node, index, output_axis(node)) if qoperator_of(node) else _real(node.inputs[index])
    if weights is None or weights.ndim < 2 or not weights.size or not np.isfinite(weights).all():
        return None
    weights = np.moveaxis(weights, output_axis(node, weights.ndim), 0)
    return weights.reshape(len(weights), -1)


def _real(value: ir.Value | None) -> Array | None:
    """Constant weights as their layer meets them. Those in blocks are stored as a matrix, and reshaped."""
    if source := _qdq_source(value, "DequantizeLinear"):
        return _dequantized(source, 0, attribute(source, "axis", 1))
    if source := producer(value, "Reshape"):
        matrix, shape = _real(source.inputs[0]), constant(source.inputs[1])
        return None if matrix is None or shape is None or not shape.all() else matrix.reshape(shape)
    return constant(value)


def _qdq_source(value: ir.Value | None, op_type: str) -> ir.Node | None:
    return value.producer() if value and is_qdq(value.producer(), op_type) else None


def _dequantized(node: ir.Node, index: int, axis: int) -> Array | None:
    """The real values of the levels at input `index`. Some tools store floats, and quantize those in the graph."""
    quantizer = _qdq_source(node.inputs[index], "QuantizeLinear")
    levels = constant(quantizer.inputs[0] if quantizer else node.inputs[index])
    scale, zero = (constant(optional_input(node, index + step)) for step in (1, 2))
    if levels is None or scale is None:
        return None
    block = attribute(node, "block_size", 0)
    if quantizer:
        offset = 0 if zero is None else spread(zero, levels.shape, axis, block)
        limits = level_range("int8" if zero is not None and zero.dtype == np.int8 else "uint8")
        levels = np.clip(np.rint(levels / spread(scale, levels.shape, axis, block)) + offset, *limits)
    return dequantize(levels, scale, zero, axis, block)

"""The range of each output channel's weights, before and after quantization."""

import numpy as np
import onnx_ir as ir

from quantkit.analysis.results import WeightRanges
from quantkit.graph.edit import attribute, constant, optional_input, producer
from quantkit.numerics.affine import Array
from quantkit.quantization.layers import LAYER_OPS

_OPERATOR_FORMS = ("QGemm", "QLinearConv", "QLinearMatMul")


def has_weights(node: ir.Node) -> bool:
    """Whether this is a convolution or matrix product, in float or in operator form."""
    return node.op_type in (*LAYER_OPS, *_OPERATOR_FORMS)


def weight_ranges(float_node: ir.Node, file_node: ir.Node | None) -> WeightRanges | None:
    """None unless the float node has constant weights."""
    exact = _by_channel(float_node) if has_weights(float_node) else None
    if exact is None:
        return None
    stored = _by_channel(file_node) if file_node else None
    if stored is None or len(stored) != len(exact):
        return WeightRanges(exact.min(axis=1), exact.max(axis=1), None, None)
    return WeightRanges(exact.min(axis=1), exact.max(axis=1), stored.min(axis=1), stored.max(axis=1))


def _by_channel(node: ir.Node) -> Array | None:
    if node.op_type in _OPERATOR_FORMS:
        weights = _dequantized(node, 3, axis=_output_axis(node))
    elif source := producer(node.inputs[1], "DequantizeLinear"):
        weights = _dequantized(source, 0, axis=attribute(source, "axis", 1))
    else:
        weights = constant(node.inputs[1])
    if weights is None or weights.ndim < 2 or not weights.size or not np.isfinite(weights).all():
        return None
    weights = np.moveaxis(weights, _output_axis(node), 0)
    return weights.reshape(len(weights), -1)


def _output_axis(node: ir.Node) -> int:
    if "MatMul" in node.op_type or ("Gemm" in node.op_type and not attribute(node, "transB")):
        return -1
    return 1 if node.op_type == "ConvTranspose" else 0


def _dequantized(node: ir.Node, index: int, axis: int) -> Array | None:
    """The real values of the levels at input `index`, whose scale is for the tensor, each channel or each block."""
    levels, scale, zero = (constant(optional_input(node, index + step)) for step in range(3))
    if levels is None or scale is None:
        return None

    def spread(figures: Array) -> Array:
        if block := attribute(node, "block_size"):
            return figures.astype(np.float32).take(np.arange(levels.shape[axis]) // block, axis)
        return np.moveaxis(figures.astype(np.float32).reshape(-1, *[1] * (levels.ndim - 1)), 0, axis)

    return np.asarray((levels.astype(np.float32) - (0 if zero is None else spread(zero))) * spread(scale))

"""Quantized constants. A layer's weights become symmetric int8, with a scale for each output channel or one in all."""

import numpy as np
import onnx_ir as ir

from quantkit.graph.builder import Builder
from quantkit.graph.edit import (
    attribute,
    constant,
    dims,
    is_op,
    name_of,
    optional_input,
    producer,
    rank,
    required_input,
    sole_consumer,
)
from quantkit.graph.imported.qoperators import dequantized
from quantkit.graph.layers import output_axis
from quantkit.graph.levels import signed
from quantkit.graph.patterns import per_channel, permutation, with_constant
from quantkit.graph.qdq import affine_at, dequantize, is_qdq, spread
from quantkit.graph.registry import Replacement
from quantkit.graph.session import Session
from quantkit.graph.traits import LAYER_OPS, MOVING_OPS, RESHAPING_OPS
from quantkit.numerics.affine import Array

# Marks a layer whose weights had to be rounded anew.
ROUNDED_AGAIN = "quantkit.rounded_again"
# A bias counts in steps of the input's scale times the weights', and must leave room in int32 for the products.
_LARGEST_BIAS = 2**30


def _result(node: ir.Node) -> Array:
    (array,) = Session.of_nodes([node], [name_of(node.outputs[0])]).run({}).values()
    return array


def _is_stored(node: ir.Node | None, op_type: str) -> bool:
    return node is not None and is_qdq(node, op_type) and constant(node.inputs[0]) is not None


def fold_quantizer(node: ir.Node, build: Builder) -> Replacement:
    """Quantization-aware training leaves float weights behind a QuantizeLinear."""
    return build.constant(_result(node)) if _is_stored(node, "QuantizeLinear") else None


def _stored_weights(value: ir.Value | None) -> tuple[Array, Array] | None:
    """The real values of quantized weights, which may be turned or reshaped on their way, and their scales."""
    node = value.producer() if value is not None else None
    if node is not None and _is_stored(node, "DequantizeLinear") and (scale := constant(node.inputs[1])) is not None:
        return _result(node).astype(np.float32), scale.ravel().astype(np.float32)
    if node is None or not is_op(node, "Transpose", *RESHAPING_OPS) or not (found := _stored_weights(node.inputs[0])):
        return None
    shape = node.outputs[0].shape
    if is_op(node, "Transpose"):
        return found[0].transpose(permutation(node)), found[1]
    return (found[0].reshape(shape.numpy()), found[1]) if shape is not None and shape.is_static() else None


def _int8_weights(build: Builder, layer: ir.Node, real: Array, scale: Array) -> ir.Value:
    axis = output_axis(layer, real.ndim)
    levels = np.clip(np.rint(real / spread(scale, real.shape, axis)), -128, 127).astype(np.int8)
    scale = scale if scale.size > 1 else scale.reshape(())
    return build.op("DequantizeLinear", levels, scale, np.zeros(scale.shape, np.int8), axis=axis)


def _largest(real: Array, axis: int) -> Array:
    return np.asarray(np.abs(np.moveaxis(real, axis, 0)).reshape(real.shape[axis], -1).max(axis=1))


def symmetric_weights(node: ir.Node, build: Builder) -> Replacement:
    """The levels stay as they are wherever LiteRT can hold them. It takes no zero point."""
    if not is_op(node, *LAYER_OPS) or (found := _stored_weights(node.inputs[1])) is None:
        return None
    (real, scale), axis = found, output_axis(node, found[0].ndim)
    # The stored weights of a ConvTranspose with groups have no axis that runs over all its outputs.
    by_channel = not is_op(node, "ConvTranspose") or attribute(node, "group", 1) == 1
    if scale.size in (1, real.shape[axis] if by_channel else 1) and scale.min() > 0:
        levels = real / spread(scale, real.shape, axis)
        if np.allclose(levels, np.clip(np.rint(levels), -128, 127), 0, 1e-3):
            return build.like(node, node.inputs[0], _int8_weights(build, node, real, scale), *node.inputs[2:])
    largest = _largest(real, axis) if by_channel else np.abs(real).max(keepdims=True).ravel()
    scale = np.where(largest > 0, largest / 127, 1).astype(np.float32)
    results = build.like(node, node.inputs[0], _int8_weights(build, node, real, scale), *node.inputs[2:])
    build.nodes[-1].metadata_props[ROUNDED_AGAIN] = "1"
    return results


def restate_constant(node: ir.Node, build: Builder) -> Replacement:
    """An operand of integer arithmetic becomes int8. Biases, slopes and all else that is no weight become float."""
    uses = node.outputs[0].uses() if _is_stored(node, "DequantizeLinear") else ()
    if not uses or any(is_op(reader, *LAYER_OPS) and index == 1 for reader, index in uses):
        return None
    affine = affine_at(node, 1, np.asarray(constant(node.inputs[0])).dtype.name)
    if affine and all(is_op(reader, "Add", "Concat", "Mul", "Sub") and not _adds_bias(reader) for reader, _ in uses):
        return dequantized(build, signed(affine).quantize(_result(node)), signed(affine))
    return build.constant(_result(node))


def _adds_bias(node: ir.Node) -> bool:
    return is_op(node, "Add") and any(producer(value, *LAYER_OPS) for value in node.inputs)


def _parts(layer: ir.Node | None) -> tuple[Array, Array, Array] | None:
    """The real weights of a quantized Conv or Gemm, and the scale and the bias of each output channel."""
    source = (
        producer(layer.inputs[1], "DequantizeLinear") if layer is not None and is_op(layer, "Conv", "Gemm") else None
    )
    if layer is None or source is None or (levels := constant(source.inputs[0])) is None:
        return None
    axis, scale, given = output_axis(layer), np.asarray(constant(source.inputs[1])), optional_input(layer, 2)
    bias = np.zeros(1, np.float32) if given is None else constant(given)
    if bias is None or bias.size not in (1, levels.shape[axis]):
        return None
    count = levels.shape[axis]
    return dequantize(levels, scale, None, axis), np.resize(scale, count), np.resize(bias, count)


def fold_into_scales(node: ir.Node, build: Builder) -> Replacement:
    """The Mul and the Add of a batch norm that training has left after a layer go into its scales and its bias."""
    operands = with_constant(node) if is_op(node, "Add", "Mul") else None
    layer = operands[0].producer() if operands and sole_consumer(operands[0]) is node else None
    if operands is None or layer is None or (parts := _parts(layer)) is None:
        return None
    real, scale, bias = parts
    if (vector := per_channel(operands[1], rank(operands[0]) or 0, len(bias))) is None:
        return None
    if is_op(node, "Add"):
        return build.like(layer, *layer.inputs[:2], bias + vector)
    return build.like(layer, layer.inputs[0], _scaled(build, layer, real, scale, vector), bias * vector)


def fold_before_depthwise(node: ir.Node, build: Builder) -> Replacement:
    """So does a Mul before a layer in which each output reads one channel."""
    operands = with_constant(producer(node.inputs[0], "Mul")) if is_op(node, "Conv") else None
    if operands is None or (parts := _parts(node)) is None or parts[0].shape[1] > 1:
        return None
    (real, scale, bias), groups = parts, attribute(node, "group", 1)
    if dims(operands[0]) != dims(node.inputs[0]) or (vector := per_channel(operands[1], real.ndim, groups)) is None:
        return None
    return build.like(node, operands[0], _scaled(build, node, real, scale, vector.repeat(len(real) // groups)), bias)


def _scaled(build: Builder, layer: ir.Node, real: Array, scale: Array, gains: Array) -> ir.Value:
    real = real * spread(gains, real.shape, output_axis(layer))
    return _int8_weights(build, layer, real, scale * np.where(gains, np.abs(gains), 1))


def make_room_for_bias(node: ir.Node, build: Builder) -> Replacement:
    """Where a channel's weights are next to nothing, a bias that was float would pass int32 in their steps."""
    if (parts := _parts(node)) is None:
        return None
    x = required_input(node)
    while (before := producer(x, *MOVING_OPS)) is not None:
        x = required_input(before)
    source = producer(x, "DequantizeLinear")
    if source is None or (affine := affine_at(source, 1, None)) is None:
        return None
    real, scale, bias = parts
    if (scale >= (least := np.abs(bias) / np.float32(affine.scale * _LARGEST_BIAS))).all():
        return None
    return build.like(node, node.inputs[0], _int8_weights(build, node, real, np.maximum(scale, least)), bias)

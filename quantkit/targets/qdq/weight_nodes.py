"""The constants and DequantizeLinear nodes that hold a layer's weights and bias."""

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import name_of
from quantkit.graph.editor import Editor
from quantkit.graph.layers import Layer
from quantkit.numerics.affine import Affine, Array, LevelType
from quantkit.plan.weights import INT8, Encoding, QuantizedWeights

_GATE_LEVEL = 64
_LARGEST_BIAS = 2**31 - 2**24


def give_weights(
    editor: Editor,
    node: ir.Node,
    layer: Layer,
    encoding: Encoding,
    weights: QuantizedWeights,
    source: Affine | None,
) -> None:
    """Make `node`, the copy of a layer, read these weights. Its bias is int32 where its input has a scale."""
    name, grid = name_of(node), weights.grid
    scale = grid.scale.ravel() if encoding.per_channel else grid.scale.ravel()[0]
    if encoding.block:
        node.replace_input_with(1, _blocked(editor, node, layer, weights))
    else:
        offset = grid.zero_point + (128 if encoding.levels.dtype == "uint8" else 0)
        levels = layer.as_stored((weights.levels + offset).astype(encoding.levels.dtype))
        node.replace_input_with(
            1, dequantized(editor, f"{name}_weight", levels, scale, offset, layer.output_axis, node)
        )
    if weights.bias is not None and (source is None or encoding.float_bias):
        node.replace_input_with(2, editor.constant(f"{name}_bias", weights.bias.astype(np.float32)))
    elif weights.bias is not None and source is not None:
        node.replace_input_with(2, int32_bias(editor, name, weights.bias, np.float32(source.scale) * scale, node))


def depthwise_weights(
    editor: Editor, name: str, slope: Array, offset: Array | float, rank: int, source: Affine, per_channel: bool
) -> list[ir.Value]:
    """The weights and bias of a 1x1 depthwise Conv that computes `slope * x + offset`. By channel, that is exact."""
    levels, scale = pointwise_levels(slope, offset, source, per_channel)
    bias = int32_bias(editor, name, np.broadcast_to(offset, len(slope)), np.float32(source.scale) * scale, None)
    return [dequantized(editor, f"{name}_weight", levels.reshape(-1, *(1,) * (rank - 1)), scale, 0, 0, None), bias]


def pointwise_levels(slope: Array, offset: Array | float, source: Affine, per_channel: bool) -> tuple[Array, Array]:
    """Levels and scales for the slopes, which are coarse enough for an int32 to count the offset."""
    finest = np.abs(slope) / (_GATE_LEVEL if per_channel else INT8.limit)
    scale = np.maximum(finest, np.abs(offset) / source.scale / 2**30 + 1e-20).astype(np.float32)
    scale = scale if per_channel else scale.max()
    return np.rint(slope / scale).astype(np.int8), scale


def averaging_weights(editor: Editor, name: str, shape: tuple[int, ...], weight: float) -> ir.Value:
    """Filters that have this weight everywhere."""
    scale = np.array(weight / _GATE_LEVEL, np.float32)
    return dequantized(editor, f"{name}_weight", np.full(shape, _GATE_LEVEL, np.int8), scale, 0, 0, None)


def quantized_constant(editor: Editor, name: str, array: Array, dtype: LevelType) -> ir.Value:
    """A constant operand, under one scale."""
    affine = Affine.covering(array.min(), array.max(), dtype)
    return dequantized(
        editor, name, affine.quantize(array), np.array(affine.scale, np.float32), affine.zero_point, 0, None
    )


def round_trip(editor: Editor, value: ir.Value, affine: Affine, name: str) -> tuple[ir.Value, ir.Value]:
    """A tensor's levels, and the real values that they stand for."""
    scale = editor.constant(f"{name}_scale", np.float32(affine.scale))
    zero_point = editor.constant(f"{name}_zero_point", np.array(affine.zero_point, affine.dtype))
    levels = editor.add("QuantizeLinear", f"{name}_quantized", [value, scale, zero_point])
    levels.type = zero_point.type
    return levels, editor.add("DequantizeLinear", f"{name}_dequantized", [levels, scale, zero_point])


def int32_bias(editor: Editor, name: str, bias: Array, scale: Array, before: ir.Node | None) -> ir.Value:
    """A bias in steps of `scale`."""
    levels = np.clip(np.rint(bias.astype(float) / scale), -_LARGEST_BIAS, _LARGEST_BIAS).astype(np.int32)
    return dequantized(editor, f"{name}_bias", levels, scale, None, 0, before)


def dequantized(
    editor: Editor, name: str, levels: Array, scale: Array, zero_point: int | None, axis: int, before: ir.Node | None
) -> ir.Value:
    """A constant, as levels behind a DequantizeLinear."""
    inputs = [editor.constant(f"{name}_quantized", levels), editor.constant(f"{name}_scale", scale)]
    if zero_point is not None:
        inputs.append(editor.constant(f"{name}_zero_point", np.full(scale.shape, zero_point, levels.dtype)))
    return editor.add("DequantizeLinear", name, inputs, {"axis": axis} if scale.ndim else {}, before)


def _blocked(editor: Editor, node: ir.Node, layer: Layer, weights: QuantizedWeights) -> ir.Value:
    """Blocks run along one axis, so a Conv's weights are stored as a matrix and reshaped."""
    name = f"{node.name}_weight"
    levels, scale = (array.reshape(-1, array.shape[2]) for array in (weights.levels, weights.grid.scale))
    if layer.output_axis:
        levels, scale = levels.T, scale.T
    nibbles = levels.astype(np.int8).astype(ir.DataType.INT4.numpy())
    inputs = [editor.constant(f"{name}_quantized", nibbles), editor.constant(f"{name}_scale", scale)]
    attributes = {"axis": 1 - layer.output_axis, "block_size": weights.grid.block}
    matrix = editor.add("DequantizeLinear", name, inputs, attributes, node)
    if layer.stored.ndim == 2:
        return matrix
    shape = editor.constant(f"{name}_shape", np.array(layer.stored.shape, np.int64))
    return editor.add("Reshape", f"{name}_shaped", [matrix, shape], {}, node)

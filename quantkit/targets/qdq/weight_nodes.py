"""The constants and DequantizeLinear nodes that hold a layer's weights and bias."""

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import name_of
from quantkit.graph.editor import Editor
from quantkit.graph.layers import Layer
from quantkit.numerics.affine import Affine, Array
from quantkit.plan.weights import Encoding, QuantizedWeights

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
            1, _dequantized(editor, f"{name}_weight", levels, scale, offset, layer.output_axis, node)
        )
    if weights.bias is not None and (source is None or encoding.float_bias):
        node.replace_input_with(2, editor.constant(f"{name}_bias", weights.bias.astype(np.float32)))
    elif weights.bias is not None and source is not None:
        node.replace_input_with(2, _bias(editor, name, weights.bias, np.float32(source.scale) * scale, node))


def gate_weights(editor: Editor, name: str, factors: Array, rank: int, input_scale: float) -> list[ir.Value]:
    """The weights and bias of a depthwise Conv that computes x / 6 + 1/2 from x times `factors`."""
    scale = (1 / (6 * _GATE_LEVEL * factors)).astype(np.float32)
    levels = np.full((len(factors), *(1,) * (rank - 1)), _GATE_LEVEL, np.int8)
    bias = _bias(editor, name, np.full(len(factors), 0.5), np.float32(input_scale) * scale, None)
    return [_dequantized(editor, f"{name}_weight", levels, scale, 0, 0, None), bias]


def _bias(editor: Editor, name: str, bias: Array, scale: Array, before: ir.Node | None) -> ir.Value:
    levels = np.clip(np.rint(bias.astype(float) / scale), -_LARGEST_BIAS, _LARGEST_BIAS).astype(np.int32)
    return _dequantized(editor, f"{name}_bias", levels, scale, None, 0, before)


def _dequantized(
    editor: Editor, name: str, levels: Array, scale: Array, zero_point: int | None, axis: int, before: ir.Node | None
) -> ir.Value:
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

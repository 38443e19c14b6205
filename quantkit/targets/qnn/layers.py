"""Restates the layers that the NPU takes but computes wrongly. Each limit was found on its simulator."""

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import attribute, constant, is_op, name_of, optional_input, producer
from quantkit.graph.editor import Editor
from quantkit.graph.qdq import dequantize, spread
from quantkit.graph.traits import LAYER_OPS
from quantkit.numerics.affine import Affine, Array
from quantkit.targets.qdq.units import units

# A channel comes out as garbage if input scale * weight scale / output scale is below about 2^-23, or if an 8-bit
# layer's bias is above about 2^26. Only channels whose weights do next to nothing come near these limits.
_LEAST_MULTIPLIER = 2.0**-18
_LARGEST_BIAS = {"uint8": 2.0**24, "uint16": 2.0**30}
# Up to the Snapdragon 8 Gen 1, an 8-bit layer's results are this much of a step too low. Half of that is cancelled, so
# that the file is as accurate on those chips as on later ones.
_SHORTFALL = {"uint8": 0.045, "uint16": 0.0}
# Those chips also keep only so many bits of a multiplier. Times a 16-bit zero point, the rest shifts a whole channel.
_MULTIPLIER_BITS = 11


def restate_layers(graph: ir.Graph, editor: Editor) -> None:
    """In place, once each layer has its width."""
    for unit in units(graph):
        node = unit.node
        weights = producer(node.inputs[1], "DequantizeLinear") if is_op(node, *LAYER_OPS) else None
        if weights is not None and constant(weights.inputs[0]) is not None:
            _keep_within_limits(editor, node, weights, unit.operands[0], *unit.results.values())


def _keep_within_limits(editor: Editor, node: ir.Node, weights: ir.Node, source: Affine, result: Affine) -> None:
    """Choose weight scales that the NPU can hold, and count the bias in steps of the input that the layer now reads."""
    levels, scale, zero_point = _constants(weights)
    bias = producer(optional_input(node, 2), "DequantizeLinear")
    offsets = np.zeros(1) if bias is None else np.multiply(*_constants(bias)[:2], dtype=float)
    least = np.maximum(_LEAST_MULTIPLIER * result.scale, np.abs(offsets) / _LARGEST_BIAS[source.dtype]) / source.scale
    held = np.maximum(scale, least if scale.ndim else least.max()).astype(np.float32)
    if source.bits == 16:
        mantissa, exponent = np.frexp(held.astype(float) * source.scale / result.scale)
        multiplier = np.ldexp(np.rint(np.ldexp(mantissa, _MULTIPLIER_BITS)), exponent - _MULTIPLIER_BITS)
        held = np.asarray(multiplier * result.scale / source.scale, np.float32)
    if (held != scale).any():
        axis = attribute(weights, "axis", 0)
        steps = np.rint(dequantize(levels, scale, zero_point, axis) / spread(held, levels.shape, axis))
        _set(editor, weights, (steps + spread(zero_point, levels.shape, axis)).astype(levels.dtype), held)
    if bias is not None:
        step = np.float32(source.scale) * held
        _set(
            editor, bias, np.rint((offsets + _SHORTFALL[source.dtype] / 2 * result.scale) / step).astype(np.int32), step
        )


def _constants(dequantizer: ir.Node) -> list[Array]:
    return [np.asarray(constant(value)) for value in dequantizer.inputs]


def _set(editor: Editor, dequantizer: ir.Node, *arrays: Array) -> None:
    for index, (array, kind) in enumerate(zip(arrays, ("levels", "step"), strict=False)):
        dequantizer.replace_input_with(index, editor.constant(f"{name_of(dequantizer)}_{kind}", array))
    dequantizer.outputs[0].shape = None

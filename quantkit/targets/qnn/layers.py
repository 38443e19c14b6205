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
# An 8-bit layer's results are this much of a step too low. Half of that is cancelled, so that the file is as accurate
# on the NPU as in the runtimes that check it.
_SHORTFALL = {"uint8": 0.045, "uint16": 0.0}


def restate_layers(graph: ir.Graph, editor: Editor) -> None:
    """In place, once each layer has its width."""
    for unit in units(graph):
        node = unit.node
        weights = producer(node.inputs[1], "DequantizeLinear") if is_op(node, *LAYER_OPS) else None
        if weights is not None and constant(weights.inputs[0]) is not None:
            _keep_within_limits(editor, node, weights, unit.operands[0], *unit.results.values())
            if is_op(node, "Conv"):
                _pad_single_taps(editor, node, weights)
            if is_op(node, "Conv") and unit.operands[0].bits == 16:
                _spread_taps(editor, node, weights)


def _keep_within_limits(editor: Editor, node: ir.Node, weights: ir.Node, source: Affine, result: Affine) -> None:
    """Coarsen the weights of such channels, and count the bias in steps of the input that the layer now reads."""
    levels, scale, zero_point = _constants(weights)
    bias = producer(optional_input(node, 2), "DequantizeLinear")
    offsets = np.zeros(1) if bias is None else np.multiply(*_constants(bias)[:2], dtype=float)
    least = np.maximum(_LEAST_MULTIPLIER * result.scale, np.abs(offsets) / _LARGEST_BIAS[source.dtype]) / source.scale
    coarser = np.maximum(scale, least if scale.ndim else least.max()).astype(np.float32)
    if (coarser != scale).any():
        axis = attribute(weights, "axis", 0)
        steps = np.rint(dequantize(levels, scale, zero_point, axis) / spread(coarser, levels.shape, axis))
        _set(editor, weights, (steps + spread(zero_point, levels.shape, axis)).astype(levels.dtype), coarser)
    if bias is not None:
        step = np.float32(source.scale) * coarser
        _set(
            editor, bias, np.rint((offsets + _SHORTFALL[source.dtype] / 2 * result.scale) / step).astype(np.int32), step
        )


def _pad_single_taps(editor: Editor, node: ir.Node, weights: ir.Node) -> None:
    """The NPU fails on a 1x1 depthwise filter, but not on the same in the middle of a 3x3 one."""
    levels, _, zero_point = _constants(weights)
    if levels.size == len(levels) == attribute(node, "group", 1):
        axes = levels.ndim - 2
        margins = [(0, 0), (0, 0), *[(1, 1)] * axes]
        _set(editor, weights, np.pad(levels, margins, constant_values=zero_point.flat[0]))
        pads = [pad + 1 for pad in attribute(node, "pads", (0,) * 2 * axes)]
        for name in ("auto_pad", "dilations"):
            node.attributes.pop(name, None)
        node.attributes.add(ir.AttrInt64s("kernel_shape", [3] * axes))
        node.attributes.add(ir.AttrInt64s("pads", pads))


def _spread_taps(editor: Editor, node: ir.Node, weights: ir.Node) -> None:
    """At 16 bits the NPU fails on a filter with both a stride and a dilation, so the gaps become zero weights."""
    dilations = attribute(node, "dilations", (1,))
    if max(dilations) > 1 and max(attribute(node, "strides", (1,))) > 1:
        levels, _, zero_point = _constants(weights)
        kernel = [(size - 1) * dilation + 1 for size, dilation in zip(levels.shape[2:], dilations, strict=True)]
        spread_out = np.full((*levels.shape[:2], *kernel), zero_point.flat[0])
        spread_out[tuple(slice(None, None, step) for step in (1, 1, *dilations))] = levels
        _set(editor, weights, spread_out)
        node.attributes.add(ir.AttrInt64s("kernel_shape", kernel))
        del node.attributes["dilations"]


def _constants(dequantizer: ir.Node) -> list[Array]:
    return [np.asarray(constant(value)) for value in dequantizer.inputs]


def _set(editor: Editor, dequantizer: ir.Node, *arrays: Array) -> None:
    for index, (array, kind) in enumerate(zip(arrays, ("levels", "step"), strict=False)):
        dequantizer.replace_input_with(index, editor.constant(f"{name_of(dequantizer)}_{kind}", array))
    dequantizer.outputs[0].shape = None

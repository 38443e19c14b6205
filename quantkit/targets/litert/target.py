"""What is fast in LiteRT's default delegate, XNNPACK.

A dense layer that rounds its float input at run time is about as fast there as one between static quantizers. So it
does that wherever it would otherwise need a conversion on either side, and elsewhere if that is worth its time.
"""

from types import MappingProxyType

import onnx_ir as ir

from quantkit.graph.activations import variables
from quantkit.graph.edit import is_op
from quantkit.graph.layers import Layer, why_not_a_layer
from quantkit.graph.traits import LAYER_OPS, REARRANGING_OPS
from quantkit.plan.activations import IntegerActivation
from quantkit.plan.upgrades import FREE, RUN_TIME_SCALES, Cost, Kind
from quantkit.targets.tflite.pieces import MOST_TAPS
from quantkit.targets.tflite.runtimes import LITERT
from quantkit.targets.tflite.target import Tflite, readers_past_moves

# XNNPACK has these only in float, or 8 bits would ruin them.
_FLOAT_OPS = ("Gelu", "InstanceNormalization", "LayerNormalization", "RMSNormalization", "Softmax")
# Floats are four times the bytes to move. A float multiply-add takes four times as long, but not in a depthwise layer.
_MOVING_FLOATS, _FLOAT_LAYER = Cost(0, 10), Cost(3, 10)


class Litert(Tflite):
    name = "litert"
    runtimes = (LITERT,)
    costs = MappingProxyType(dict.fromkeys((*RUN_TIME_SCALES, Kind.FLOAT), _MOVING_FLOATS))

    def refusal(self, node: ir.Node) -> str | None:
        return f"XNNPACK is slow on int8 depthwise layers of over {MOST_TAPS} taps" if is_past_the_cliff(node) else None

    def integer_activation(self, node: ir.Node) -> IntegerActivation | None:
        return None if is_op(node, *_FLOAT_OPS) else super().integer_activation(node)

    def cost(self, kind: Kind, node: ir.Node) -> Cost | None:
        layer = _layer(node)
        if kind in RUN_TIME_SCALES:
            if layer is None or kind is not _run_time_scale(layer):
                return None
            return FREE if _is_among_floats(layer) else self.costs[kind]
        if kind is Kind.FLOAT and layer is not None:
            return _FLOAT_LAYER if not layer.is_depthwise else FREE if _ends_among_floats(layer) else _MOVING_FLOATS
        return super().cost(kind, node)


def is_past_the_cliff(node: ir.Node) -> bool:
    """Whether a node is a depthwise layer that XNNPACK would run one channel at a time."""
    layer = _layer(node)
    return layer is not None and _filters_each_channel(layer) and layer.weights.shape[3] > MOST_TAPS


def _layer(node: ir.Node) -> Layer | None:
    return Layer(node) if is_op(node, *LAYER_OPS) and why_not_a_layer(node) is None else None


def _filters_each_channel(layer: Layer) -> bool:
    return is_op(layer.node, "Conv") and layer.groups > 1 and layer.weights.shape[2] == 1


def _run_time_scale(layer: Layer) -> Kind | None:
    """A FULLY_CONNECTED scales each row, and a CONV_2D each image."""
    if _filters_each_channel(layer) or is_op(layer.node, "ConvTranspose"):
        return None
    strides, pads = (layer.node.attributes.get_ints(name, ()) for name in ("strides", "pads"))
    by_rows = (layer.groups, layer.weights.shape[3], *strides) == (1,) * (2 + len(strides)) and not any(pads)
    return Kind.TOKEN_SCALE if by_rows else Kind.CALL_SCALE


def _is_float(node: ir.Node | None) -> bool:
    """Whether a node computes in float whatever its neighbours do."""
    if node is None:
        return False
    return is_op(node, *_FLOAT_OPS) or is_past_the_cliff(node) or (is_op(node, "MatMul") and len(variables(node)) == 2)


def _is_among_floats(layer: Layer) -> bool:
    source = layer.input.producer()
    while source is not None and is_op(source, *REARRANGING_OPS):
        source = variables(source)[0].producer()
    readers = list(readers_past_moves(layer.output))
    return layer.is_on_tokens or _is_float(source) or (bool(readers) and all(map(_is_float, readers)))


def _ends_among_floats(layer: Layer) -> bool:
    """Whether all that read a depthwise layer take floats, so that rounding its result would only lose."""

    def takes_floats(node: ir.Node) -> bool:
        dense = _layer(node)
        return _is_float(node) or (dense is not None and bool(_run_time_scale(dense)) and _is_among_floats(dense))

    readers = list(readers_past_moves(layer.output))
    return bool(readers) and all(map(takes_floats, readers))

"""What is fast in LiteRT's default delegate, XNNPACK.

A dense layer that rounds its float input at run time is about as fast there as one between static quantizers. So it
does that wherever it would otherwise need a conversion on either side, and elsewhere if that is worth its time.
"""

import onnx_ir as ir

from quantkit.graph.activations import variables
from quantkit.graph.edit import is_op
from quantkit.graph.layers import Layer, why_not_a_layer
from quantkit.graph.traits import LAYER_OPS, REARRANGING_OPS
from quantkit.plan.activations import IntegerActivation
from quantkit.plan.upgrades import FREE, Cost, Kind
from quantkit.targets.tflite.pieces import MOST_TAPS
from quantkit.targets.tflite.runtimes import LITERT
from quantkit.targets.tflite.target import NORMS, Tflite, is_product, readers_past_moves

# XNNPACK has these only in float, or 8 bits would ruin them.
_FLOAT_OPS = ("Gelu", "Softmax", *NORMS)
# From profiles of XNNPACK on a Cortex-A76, which does 32 int8 multiply-adds a cycle. A conversion takes 20 for each
# value, finding the range 10 more, and the scale of a row 1750. Float weights also crowd the caches.
_CONVERSION, _RANGE, _ROW = 20, 10, 1750
_FLOAT_DEPTHWISE, _FLOAT_LAYER = Cost(1, _CONVERSION), Cost(12, _CONVERSION)


class Litert(Tflite):
    name = "litert"
    runtimes = (LITERT,)

    def refusal(self, node: ir.Node) -> str | None:
        return f"XNNPACK is slow on int8 depthwise layers of over {MOST_TAPS} taps" if is_past_the_cliff(node) else None

    def integer_activation(self, node: ir.Node) -> IntegerActivation | None:
        return None if is_op(node, *_FLOAT_OPS) else super().integer_activation(node)

    def ends_in_float(self, layer: Layer, is_last: bool) -> bool:
        """An integer input keeps its layer from a scale at run time, but need not have that layer's result rounded."""
        reads_levels = self.io_type != "float32" and _reads_an_input(layer.node)
        return reads_levels and not is_last and bool(_run_time_scale(layer)) and _leads_to_floats(layer.output)

    def cost(self, kind: Kind, node: ir.Node) -> Cost | None:
        layer = _layer(node)
        # Any upgrade would make that end float.
        if self.io_type != "float32" and (_reads_an_input(node) or _gives_an_output(node)):
            return None
        if kind is Kind.FLOAT and layer is None:
            return Cost(0, _CONVERSION)
        if kind is Kind.FLOAT and layer is not None:
            return _FLOAT_LAYER if not layer.is_depthwise else FREE if _ends_among_floats(layer) else _FLOAT_DEPTHWISE
        if layer is None or kind is not _run_time_scale(layer):
            return None
        by_row = _ROW / sum(layer.weights.shape[1:3]) if kind is Kind.TOKEN_SCALE else 0
        return FREE if _is_among_floats(layer) else Cost(0, _CONVERSION + _RANGE + by_row)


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
    return is_op(node, *_FLOAT_OPS) or is_past_the_cliff(node) or is_product(node)


def _before_moves(value: ir.Value) -> ir.Value:
    source = value.producer()
    moved = variables(source) if source and is_op(source, *REARRANGING_OPS) else ()
    return _before_moves(moved[0]) if moved else value


def _reads_an_input(node: ir.Node) -> bool:
    return any(_before_moves(x).is_graph_input() for x in variables(node))


def _gives_an_output(node: ir.Node) -> bool:
    return any(_before_moves(y).producer() is node for y in (node.graph.outputs if node.graph else ()))


def _leads_to_floats(value: ir.Value) -> bool:
    """Whether a float node comes next, past any joins and sums, such as those with a class token and positions."""
    readers = list(readers_past_moves(value))
    joined = (node.outputs[0] for node in readers if is_op(node, "Add", "Concat"))
    return any(map(_is_float, readers)) or any(map(_leads_to_floats, joined))


def _is_among_floats(layer: Layer) -> bool:
    source, readers = _before_moves(layer.input).producer(), list(readers_past_moves(layer.output))
    return layer.is_on_tokens or _is_float(source) or (bool(readers) and all(map(_is_float, readers)))


def _ends_among_floats(layer: Layer) -> bool:
    """Whether all that read a depthwise layer take floats, so that rounding its result would only lose."""

    def takes_floats(node: ir.Node) -> bool:
        dense = _layer(node)
        return _is_float(node) or (dense is not None and bool(_run_time_scale(dense)) and _is_among_floats(dense))

    readers = list(readers_past_moves(layer.output))
    return bool(readers) and all(map(takes_floats, readers))

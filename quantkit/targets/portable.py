"""ONNX Runtime with its default options, on any CPU."""

from dataclasses import replace
from types import MappingProxyType

import numpy as np
import onnx_ir as ir

from quantkit.graph.activations import Activation
from quantkit.graph.edit import attribute, dims, is_op, name_of, required_input
from quantkit.graph.layers import Layer, why_not_a_layer
from quantkit.graph.layout import is_preprocessed_input
from quantkit.graph.norms import follows_norm, is_only_normalized
from quantkit.numerics.affine import Array
from quantkit.options.quantization import QuantizationOptions
from quantkit.plan.placement import Role
from quantkit.plan.upgrades import FREE, RUN_TIME_SCALES, Cost, Kind
from quantkit.plan.weights import UINT8, Encoding, QuantizedWeights, WeightLevels
from quantkit.targets.ort_writer import OrtWriter, is_implied, is_odd_pool
from quantkit.targets.qdq.token_layers import TokenLayer, Tokens
from quantkit.targets.target import Target

# x86 without VNNI adds two uint8 x int8 products in 16 bits, and 2 * 255 * 64 still fits.
_SEVEN_BIT = WeightLevels(64, "int8")
_FEW_CHANNELS = 256
# A longer sum could overflow int32, with no static scale to bound it by.
_DEEPEST = 60_000


class PortableWriter(OrtWriter):
    """Keeps the layers in ONNX Runtime's integer kernels, and the float nodes between them fast."""

    def _adapt(self) -> None:
        super()._adapt()
        # A Relu or Clip would be merged into a layer that ends in float, which then has no integer kernel.
        placement = self._plan.placement
        for node in (node for layer in placement.layers for node in layer.output.consumers()):
            if is_op(node, "Relu", "Clip") and node not in placement.roles:
                self._keep_apart(node)
        for activation in placement.activations.values():
            self._read_once(activation)
        scales, ranks = placement.run_time_scales, {value: len(shape) for value, shape in self._plan.shapes.items()}
        self._tokens = {
            x: Tokens.at_run_time(self._editor, self._real[x], name_of(x), ranks[x], scales[x]) for x in scales
        }
        found = ((layer, self._tokens_of(layer)) for layer in placement.layers)
        self._token_layers = {layer: TokenLayer(self._editor, self._nodes[layer.name], x) for layer, x in found if x}

    def stored_input(self, layer: Layer) -> ir.Value:
        tokens = self._tokens.get(layer.input)
        return tokens.rounded(self._editor) if tokens else super().stored_input(layer)

    def set_weights(self, layer: Layer, weights: QuantizedWeights) -> None:
        if layer in self._token_layers:
            self._token_layers[layer].set_weights(self._plan.encodings[layer], weights)
        else:
            super().set_weights(layer, weights)

    def _read_once(self, activation: Activation) -> None:
        """Each reader of a DequantizeLinear gets its own copy, and SiLU is then not fused into one kernel."""
        real, names = self._real[activation.input], {node.name for node in activation.nodes}
        uses = [use for use in real.uses() if use.node.name in names]
        if len(uses) > 1 and activation.output not in self._plan.activations:
            once = self._editor.add("Sum", f"{real.name}_once", [real])
            for node, index in uses:
                node.replace_input_with(index, once)

    def _tokens_of(self, layer: Layer) -> Tokens | None:
        """An integer Conv cannot end in float, but the matrix product that it stands for can."""
        if is_op(layer.node, "Conv") and layer.is_on_tokens and layer.input in self._levels:
            return Tokens.static(self._editor, self._levels[layer.input], layer.stored.ndim)
        return self._tokens.get(layer.input)

    def _settle_clamp(self, original: ir.Value, clamp: ir.Node) -> None:
        """A clamp that its quantizer's range does not imply would push its layer back into float."""
        super()._settle_clamp(original, clamp)
        if not is_implied(clamp, affine := self._plan.affines[original]):
            unclamped = required_input(clamp)
            clamp.replace_input_with(0, self._round_trip(unclamped, affine, name_of(unclamped))[1])

    def _shaped_factors(self, name: str, factors: Array, original: ir.Value, rank: int) -> ir.Value:
        """Between integer layers channels go last, and a Mul would start anew for each pixel's few channels."""
        shaped, shape = super()._shaped_factors(name, factors, original, rank), dims(original) or ()
        inner = (a for a in self._plan.placement.activations.values() if a.output in self._plan.affines)
        is_map = len(shape) == 4 and isinstance(shape[3], int) and shape[3] > 1 and len(factors) < _FEW_CHANNELS
        if not (is_map and any(original in (a.input, a.output) for a in inner)):
            return shaped
        row = self._editor.constant(f"{name}_row", np.array([1, 1, 1, shape[3]], np.int64))
        return self._editor.add("Expand", f"{name}_row_factors", [shaped, row])


class Portable(Target):
    name = "portable"
    writer = PortableWriter
    activations = "uint8"
    precise_weights = UINT8
    stored_bits = (8, 16)
    # As on a CPU with dot-product instructions, where the plain int8 nodes are fastest and upgrades therefore dearest.
    costs = MappingProxyType(
        {
            Kind.FINER_WEIGHTS: Cost(1, 20),
            Kind.CALL_SCALE: FREE,
            Kind.TOKEN_SCALE: Cost(0, 80),
            Kind.FLOAT: Cost(4, 150),
        }
    )

    def refusal(self, node: ir.Node) -> str | None:
        if is_op(node, "ConvTranspose"):
            return "ONNX Runtime multiplies it in float anyway"
        if is_op(node, "Conv") and not why_not_a_layer(node) and _is_cheap_before_a_norm(Layer(node)):
            return "it costs little, and the norm after it would magnify its rounding"
        return None

    def role(self, node: ir.Node) -> Role | None:
        return None if is_odd_pool(node) else super().role(node)

    def ends_in_float(self, layer: Layer, is_last: bool) -> bool:
        return layer.is_on_tokens or (is_last and not is_op(layer.node, "Conv"))

    def cost(self, kind: Kind, node: ir.Node) -> Cost | None:
        if kind in RUN_TIME_SCALES and not (Layer(node).is_on_tokens and Layer(node).stored.shape[1] < _DEEPEST):
            return None
        # A Conv loses its direct kernel with uint8 weights, where a matrix product only multiplies more slowly.
        cost = super().cost(kind, node)
        return cost._replace(per_value=0) if cost and kind is Kind.FINER_WEIGHTS and not is_op(node, "Conv") else cost

    def runs_as_gate(self, activation: Activation) -> bool:
        return len(activation.nodes) == 1 and is_op(activation.nodes[0], "HardSwish")

    def encoding(self, layer: Layer, options: QuantizationOptions, ends_in_float: bool) -> Encoding:
        usual = super().encoding(layer, options, ends_in_float)
        if not usual.symmetric:
            return replace(usual, levels=UINT8)
        # The depthwise kernels widen before they multiply.
        return usual if layer.is_depthwise else replace(usual, levels=_SEVEN_BIT)


def _is_cheap_before_a_norm(layer: Layer) -> bool:
    """A norm scales a flat region up to full size. ConvNeXt has depthwise layers there, and transformers their stem."""
    cuts_patches = attribute(layer.node, "strides") == layer.stored.shape[2:] and layer.weights.shape[3] > 4
    if cuts_patches and is_preprocessed_input(layer.input):
        return any(follows_norm(node.outputs[0]) for node in layer.node.graph or ())
    return layer.is_depthwise and is_only_normalized(layer.output)

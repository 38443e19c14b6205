"""Small files for any runtime: integer weights, and float activations."""

from quantkit.graph.layers import Layer
from quantkit.options.quantization import QuantizationOptions
from quantkit.plan.weights import INT4, Encoding
from quantkit.targets.target import Target

_INT4_BLOCK = 32


class WeightsOnly(Target):
    name = "weights-only"
    activations = None

    def encoding(self, layer: Layer, options: QuantizationOptions, ends_in_float: bool) -> Encoding:
        # Rows of few weights would save few bytes, and are the ones that suffer most.
        long_rows = layer.weights[0, 0].size >= 2 * _INT4_BLOCK and layer.node.op_type != "ConvTranspose"
        if options.weight_bits == 4 and long_rows:
            return Encoding(INT4, per_channel=True, block=_INT4_BLOCK)
        return super().encoding(layer, options, ends_in_float)

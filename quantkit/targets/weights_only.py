"""Small files for any runtime: integer weights, and float activations."""

from types import MappingProxyType

from quantkit.graph.layers import Layer
from quantkit.options.quantization import QuantizationOptions
from quantkit.plan.upgrades import Cost, Kind
from quantkit.plan.weights import INT4, Encoding
from quantkit.targets.ort_writer import OrtWriter
from quantkit.targets.target import Target

_INT4_BLOCK = 32


class WeightsOnly(Target):
    name = "weights-only"
    writer = OrtWriter
    activations = None
    stored_bits = (8, 16)
    # A float layer takes no longer here, and so pays only in bytes.
    costs = MappingProxyType({Kind.FLOAT: Cost(0, 1)})
    last_resorts = (Kind.FLOAT,)

    def encoding(self, layer: Layer, options: QuantizationOptions, ends_in_float: bool) -> Encoding:
        # Rows of few weights would save few bytes, and are the ones that suffer most.
        long_rows = layer.weights[0, 0].size >= 2 * _INT4_BLOCK and layer.node.op_type != "ConvTranspose"
        if options.weight_bits == 4 and long_rows:
            return Encoding(INT4, per_channel=True, block=_INT4_BLOCK)
        return super().encoding(layer, options, ends_in_float)

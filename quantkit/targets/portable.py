"""ONNX Runtime with its default options, on any CPU."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantkit.graph.activations import Activation, clamp_bounds
from quantkit.graph.edit import dims, is_op, name_of, required_input
from quantkit.graph.layers import Layer
from quantkit.numerics.affine import Array
from quantkit.options.quantization import QuantizationOptions
from quantkit.plan.weights import UINT8, Encoding, WeightLevels
from quantkit.targets.ort_writer import OrtWriter, is_odd_pool
from quantkit.targets.target import Target

# x86 without VNNI adds two uint8 x int8 products in 16 bits, and 2 * 255 * 64 still fits.
_SEVEN_BIT = WeightLevels(64, "int8")
_FEW_CHANNELS = 256


class PortableWriter(OrtWriter):
    """Keeps the layers in ONNX Runtime's integer kernels, and the float nodes between them fast."""

    def _adapt(self) -> None:
        super()._adapt()
        # A Relu or Clip would be merged into a layer that ends in float, which then has no integer kernel.
        placement = self._plan.placement
        for node in (node for layer in placement.layers for node in layer.output.consumers()):
            if is_op(node, "Relu", "Clip") and node not in placement.roles:
                self._keep_apart(node)

    def _settle_clamp(self, original: ir.Value, clamp: ir.Node) -> None:
        """A clamp that its quantizer's range does not imply would push its layer back into float."""
        super()._settle_clamp(original, clamp)
        affine, bounds = self._plan.affines[original], clamp_bounds(clamp)
        low, high = np.array(affine.bounds, np.float32)
        if bounds and not (bounds[0] <= low and high <= bounds[1]):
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

    def refusal(self, node: ir.Node) -> str | None:
        return "ONNX Runtime multiplies it in float anyway" if is_op(node, "ConvTranspose") else None

    def has_kernel(self, node: ir.Node) -> bool:
        return not is_odd_pool(node)

    def may_end_in_float(self, layer: Layer) -> bool:
        return not is_op(layer.node, "Conv")

    def runs_as_gate(self, activation: Activation) -> bool:
        return len(activation.nodes) == 1 and is_op(activation.nodes[0], "HardSwish")

    def encoding(self, layer: Layer, options: QuantizationOptions, ends_in_float: bool) -> Encoding:
        usual = super().encoding(layer, options, ends_in_float)
        if not usual.symmetric:
            return replace(usual, levels=UINT8)
        # The depthwise kernels widen before they multiply.
        return usual if layer.is_depthwise else replace(usual, levels=_SEVEN_BIT)

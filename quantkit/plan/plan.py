"""The plan of a quantized model: every scale, factor and encoding, before any weight is rounded."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import onnx_ir as ir

from quantkit.graph.layers import Layer
from quantkit.numerics.affine import Affine, Array
from quantkit.plan.activations import IntegerActivation
from quantkit.plan.placement import Placement
from quantkit.plan.weights import Encoding

RunTimeScale = Literal["call", "token"]


@dataclass(frozen=True)
class Plan:
    """`factors` holds only the tensors that are rescaled, and `activations` those that run in integers, by output."""

    placement: Placement
    encodings: dict[Layer, Encoding]
    affines: dict[ir.Value, Affine] = field(default_factory=dict)
    factors: dict[ir.Value, Array] = field(default_factory=dict)
    shapes: dict[ir.Value, tuple[int, ...]] = field(default_factory=dict)
    activations: dict[ir.Value, IntegerActivation] = field(default_factory=dict)
    # Whether the Convs of those activations may have a scale for each channel, and their gates a zero point.
    per_channel: bool = True
    symmetric: bool = False
    # The tensors whose scale is computed at run time. Their entries in `affines` are not used.
    run_time_scales: dict[ir.Value, RunTimeScale] = field(default_factory=dict)
    # By name, the layers that compute in float but store their weights in so many bits.
    stored_bits: dict[str, int] = field(default_factory=dict)
    # The output noise that each rounding is estimated to cause, as a share of the output's energy.
    tensor_noise: dict[ir.Value, float] = field(default_factory=dict)
    channel_noise: dict[ir.Value, Array] = field(default_factory=dict)
    weight_noise: dict[Layer, float] = field(default_factory=dict)
    # By layer name: what is added to each output channel before it is rounded, in steps.
    dither: dict[str, Array] = field(default_factory=dict)

    @property
    def noise(self) -> float:
        """All of the estimated noise."""
        return sum(self.tensor_noise.values()) + sum(self.weight_noise.values())

    def source(self, layer: Layer) -> Affine | None:
        """The quantizer of the layer's input, if it has a static one."""
        return None if layer.input in self.run_time_scales else self.affines.get(layer.input)

    def output_factors(self, layer: Layer) -> Array:
        """[groups, outputs, 1]: what the layer's output channels are multiplied by."""
        return self._factors(self.placement.result(layer.output), layer.weights.shape[:2])[..., None]

    def input_factors(self, layer: Layer) -> Array:
        """[groups, inputs]: what the layer's input channels were multiplied by."""
        return self._factors(layer.input, (layer.groups, layer.weights.shape[2]))

    def rescaled(self, layer: Layer) -> tuple[Array, Array | None]:
        """The float weights, as [groups, outputs, depth], and the bias that map rescaled inputs to rescaled outputs."""
        after, before = self.output_factors(layer), self.input_factors(layer).repeat(layer.weights.shape[3], axis=1)
        weights = layer.weights.reshape(*after.shape[:2], -1) * after
        weights /= before[:, None]
        return weights, None if layer.bias is None else layer.bias * after.ravel()

    def _factors(self, value: ir.Value, shape: tuple[int, ...]) -> Array:
        return self.factors[value].reshape(shape) if value in self.factors else np.ones(shape, np.float32)

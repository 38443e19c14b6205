"""The plan of a quantized model: every scale, factor and encoding, before any weight is rounded."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import onnx_ir as ir

from quantkit.graph.layers import Layer
from quantkit.numerics.affine import Affine, Array
from quantkit.plan.activations import IntegerActivation
from quantkit.plan.placement import Placement
from quantkit.plan.upgrades import Upgrades
from quantkit.plan.weights import Encoding


@dataclass(frozen=True)
class Plan:
    """`factors` holds only the tensors that are rescaled, and `activations` those that run in integers, by output."""

    # The float model that the plan is for. With copied channels, that is not the user's.
    model: ir.Model
    upgrades: Upgrades
    placement: Placement
    encodings: dict[Layer, Encoding]
    affines: dict[ir.Value, Affine] = field(default_factory=dict)
    factors: dict[ir.Value, Array] = field(default_factory=dict)
    shapes: dict[ir.Value, tuple[int, ...]] = field(default_factory=dict)
    activations: dict[ir.Value, IntegerActivation] = field(default_factory=dict)
    # Whether the Convs of those activations may have a scale for each channel, and their gates a zero point.
    per_channel: bool = True
    symmetric: bool = False
    # By name, the nodes that compute in float but store their weights in so many bits.
    stored_bits: dict[str, int] = field(default_factory=dict)
    # The output noise that each rounding is estimated to cause, as a share of the output's energy.
    channel_noise: dict[ir.Value, Array] = field(default_factory=dict)
    weight_noise: dict[Layer, float] = field(default_factory=dict)
    # By the name of a layer with copied channels: how often it computes each of the original ones.
    copies: dict[str, Array] = field(default_factory=dict)

    @cached_property
    def tensor_noise(self) -> dict[ir.Value, float]:
        """That of each tensor's channels together."""
        return {value: float(own.sum()) for value, own in self.channel_noise.items()}

    @property
    def noise(self) -> float:
        """All of the estimated noise."""
        return sum(self.tensor_noise.values()) + sum(self.weight_noise.values())

    def source(self, layer: Layer) -> Affine | None:
        """The quantizer of the layer's input, if it has a static one."""
        at_run_time = layer.input in self.placement.run_time_scales or layer.node in self.placement.rescaling
        return None if at_run_time else self.affines.get(layer.input)

    def dither(self, layer: Layer) -> Array | None:
        """What is added to the copies of each output channel, so that they round at different places."""
        counts, result = self.copies.get(layer.name), self.affines.get(self.placement.result(layer.output))
        if counts is None or result is None:
            return None
        return np.concatenate([((np.arange(count) + 0.5) / count - 0.5) * result.scale for count in counts])

    def output_factors(self, layer: Layer) -> Array:
        """[groups, outputs, 1]: what the layer's output channels are multiplied by."""
        return self._factors(self.placement.result(layer.output), layer.weights.shape[:2])[..., None]

    def input_factors(self, layer: Layer) -> Array:
        """[groups, inputs]: what the layer's input channels were multiplied by."""
        return self._factors(
            layer.input if self.placement.operands(layer.node) else None, (layer.groups, layer.weights.shape[2])
        )

    def rescaled(self, layer: Layer) -> tuple[Array, Array | None]:
        """The float weights, as [groups, outputs, depth], and the bias that map rescaled inputs to rescaled outputs."""
        after, before = self.output_factors(layer), self.input_factors(layer).repeat(layer.weights.shape[3], axis=1)
        weights = layer.weights.reshape(*after.shape[:2], -1) * after
        weights /= before[:, None]
        return weights, None if layer.bias is None else layer.bias * after.ravel()

    def _factors(self, value: ir.Value | None, shape: tuple[int, ...]) -> Array:
        return self.factors[value].reshape(shape) if value and value in self.factors else np.ones(shape, np.float32)

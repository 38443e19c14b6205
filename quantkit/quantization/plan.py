"""The plan of a quantized model: every scale, factor and encoding, before any weight is rounded."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from quantkit.calibration.table import CalibrationTable
from quantkit.graph.edit import name_of
from quantkit.numerics.affine import Affine, Array
from quantkit.options.quantization import QuantizationOptions
from quantkit.quantization.channels import Channels, trace_channels, upper_bound
from quantkit.quantization.equalization import equalize, filling_factors
from quantkit.quantization.knobs import knob
from quantkit.quantization.layers import Layer
from quantkit.quantization.noise import ActivationNoise, WeightNoise
from quantkit.quantization.placement import Placement
from quantkit.quantization.reach import Reach, gain_of, reaches
from quantkit.quantization.sensitivity import Gains
from quantkit.quantization.targets import TARGETS, Target
from quantkit.quantization.weights import Encoding, choose_encoding


@dataclass(frozen=True)
class Plan:
    """`factors` holds only the tensors that are rescaled. The noises are estimates, as shares of the output's energy."""

    target: Target
    placement: Placement
    affines: dict[ir.Value, Affine]
    factors: dict[ir.Value, Array]
    encodings: dict[Layer, Encoding]
    tensor_noise: dict[ir.Value, float]
    weight_noise: dict[Layer, float]

    def input_scale(self, layer: Layer) -> float | None:
        """The scale of the layer's input, if that is quantized."""
        return self.affines[layer.input].scale if layer.input in self.affines else None

    def output_factors(self, layer: Layer) -> Array:
        """[groups, outputs, 1]: what the layer's output channels are multiplied by."""
        return self._factors(self.placement.result(layer.output), layer.weights.shape[:2])[..., None]

    def input_factors(self, layer: Layer) -> Array:
        """[groups, inputs]: what the layer's input channels were multiplied by."""
        return self._factors(layer.input, (layer.groups, layer.weights.shape[2]))

    def rescaled(self, layer: Layer) -> tuple[Array, Array | None]:
        """The float weights, as [groups, outputs, depth], and the bias that map rescaled inputs to rescaled outputs."""
        after = self.output_factors(layer)
        weights = layer.weights * (after / self.input_factors(layer)[:, None])[..., None]
        return weights.reshape(*weights.shape[:2], -1), None if layer.bias is None else layer.bias * after.ravel()

    def _factors(self, value: ir.Value, shape: tuple[int, ...]) -> Array:
        return self.factors[value].reshape(shape) if value in self.factors else np.ones(shape, np.float32)


def make_plan(placement: Placement, table: CalibrationTable, gains: Gains, options: QuantizationOptions) -> Plan:
    """Choose the factors and then the scales that make the estimated output noise least."""
    target = TARGETS[options.target]
    table.require(map(name_of, placement.tensors))
    reach = reaches(placement, table, gains)
    encodings = {
        layer: choose_encoding(layer, target, options, placement.result(layer.output) not in placement.tensors)
        for layer in placement.layers
    }
    channels = trace_channels(placement, table.tensors, placement.tensors if not knob("eq", 1) else ())
    rounded = {value: own for value, own in reach.items() if placement.rounds(value)}
    activations = ActivationNoise(channels, rounded, options.symmetric_activations)
    start = filling_factors(channels, activations)
    layers = {
        layer: _weight_noise(layer, encodings[layer], placement, channels, reach, gains, start) for layer in encodings
    }
    bounds = {value: bound for value in placement.tensors if np.isfinite(bound := upper_bound(placement, value))}
    factors = equalize(start, channels, activations, list(layers.values()), bounds, knob("rounds", 24))

    affines, dtype = {}, options.activations or target.activations
    for grid, (below, above) in zip(channels.grids, activations.ends(factors).T, strict=True):
        rescaled_clips = [v for v in grid if v in bounds and channels.factor_numbers[v].any()]
        above = min([above, *(bounds[v] * factors[channels.factor_numbers[v]].min() for v in rescaled_clips)])
        affines |= dict.fromkeys(grid, Affine.covering(-below, above, dtype, options.symmetric_activations))
    return Plan(
        target,
        placement,
        affines,
        {v: factors[numbers].astype(np.float32) for v, numbers in channels.factor_numbers.items() if numbers.any()},
        encodings,
        {grid[0]: float(noise) for grid, noise in zip(channels.grids, activations.by_grid(factors), strict=True)},
        {layer: noise.total(factors) for layer, noise in layers.items()},
    )


def _weight_noise(
    layer: Layer,
    encoding: Encoding,
    placement: Placement,
    channels: Channels,
    reach: dict[ir.Value, Reach],
    gains: Gains,
    start: Array,
) -> WeightNoise:
    groups, outputs, inputs, _ = layer.weights.shape
    fixed, result = np.zeros(1, np.int64), placement.result(layer.output)
    numbers = [channels.factor_numbers.get(value, fixed) for value in (layer.input, result)]
    variance = reach[layer.input].variance
    if layer.channels_last or len(variance) != groups * inputs:
        variance = variance.mean(keepdims=True)
    if result in reach:
        gain = reach[result].gain
    else:
        spread = np.square(layer.weights).sum(axis=(2, 3)).mean() * variance.mean()
        gain = gain_of(name_of(layer.output), np.full(groups * outputs, spread, float), gains)
    inputs_and_outputs = (numbers[0] if numbers[0].any() else fixed, numbers[1] if numbers[1].any() else fixed)
    return WeightNoise(layer, encoding, inputs_and_outputs, variance, gain, start)

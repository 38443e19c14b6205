"""Makes the plan whose estimated output noise is least."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from quantkit.calibration.table import CalibrationTable
from quantkit.graph.edit import is_op, name_of
from quantkit.numerics.affine import Affine, Array
from quantkit.options.quantization import QuantizationOptions
from quantkit.quantization.channels import Channels, trace_channels, upper_bound
from quantkit.quantization.effort import Effort
from quantkit.quantization.equalization import equalize, filling_factors
from quantkit.quantization.knobs import knob
from quantkit.quantization.layers import Layer
from quantkit.quantization.noise import ActivationNoise, WeightNoise
from quantkit.quantization.placement import Placement
from quantkit.quantization.plan import Plan
from quantkit.quantization.pointwise import Activation
from quantkit.quantization.reach import Reach, gain_of, reaches
from quantkit.quantization.sensitivity import Gains
from quantkit.quantization.targets import Target
from quantkit.quantization.weights import Encoding, choose_encoding

# A change that removes less than this share of the noise is not worth a node or a slower kernel.
_NEGLIGIBLE = 0.002
# A gate's integer bias is half of its range in input steps, and must fit in 32 bits.
_SMALLEST_GATED_RANGE = 0.1


@dataclass(frozen=True)
class Planner:
    """All that is known of a model's tensors. `work` is each layer's share of the multiply-adds."""

    target: Target
    options: QuantizationOptions
    effort: Effort
    table: CalibrationTable | None
    gains: Gains
    work: Mapping[Layer, float]

    def plan(self, placement: Placement) -> Plan:
        """Choose the factors, then the scales, then the layers that get finer weights."""
        encodings = {
            layer: choose_encoding(
                layer, self.target, self.options, placement.result(layer.output) not in placement.tensors
            )
            for layer in placement.layers
        }
        if self.table is None or not placement.tensors:
            return Plan(self.target, placement, encodings)
        self.table.require(map(name_of, placement.tensors))
        shapes = {value: self.table.tensors[name_of(value)].shape for value in placement.tensors}
        reach = reaches(placement, self.table, self.gains, self.effort)
        gates = [
            a
            for a in placement.activations.values()
            if self.target.integer_gates and knob("gates", 1) and _can_gate(a, reach, shapes)
        ]
        channels = trace_channels(placement, self.table.tensors, gates)
        if not self.effort.equalizing_rounds:
            channels = channels.without(channels.families)

        rounded = {value: own for value, own in reach.items() if placement.rounds(value)}
        activations = ActivationNoise(channels, rounded, self.options.symmetric_activations)
        start = filling_factors(channels, activations)
        layers = {
            layer: self._weight_noise(layer, encodings[layer], placement, channels, reach, start) for layer in encodings
        }
        bounds = {value: bound for value in placement.tensors if np.isfinite(bound := upper_bound(placement, value))}
        factors = equalize(start, channels, activations, list(layers.values()), bounds, self.effort.equalizing_rounds)
        if all(encoding.per_channel for encoding in encodings.values()):
            channels, factors = _without_idle_families(channels, activations, factors, placement, gates)

        tensor_noise = activations.by_tensor(factors)
        weight_noise = {layer: noise.total(factors) for layer, noise in layers.items()}
        for layer in self._worth_finer_weights(encodings, weight_noise, sum(tensor_noise.values())):
            weight_noise[layer] *= (encodings[layer].levels.limit / self.target.precise_weights.limit) ** 2
            encodings[layer] = replace(encodings[layer], levels=self.target.precise_weights)
        rescaled = {value: factors[numbers] for value, numbers in channels.factor_numbers.items() if numbers.any()}
        affines = self._affines(
            channels, activations.ends(factors), {v: bounds[v] * rescaled[v].min() for v in bounds if v in rescaled}
        )
        rescaled = {value: own.astype(np.float32) for value, own in rescaled.items()}
        return Plan(self.target, placement, encodings, affines, rescaled, shapes, gates, tensor_noise, weight_noise)

    def _affines(self, channels: Channels, ends: Array, ceilings: Mapping[ir.Value, float]) -> dict[ir.Value, Affine]:
        dtype = self.options.activations or self.target.activations
        assert dtype is not None
        affines = {}
        for grid, (below, above) in zip(channels.grids, ends.T, strict=True):
            above = min(above, *(ceilings.get(value, above) for value in grid))
            affines |= dict.fromkeys(grid, Affine.covering(-below, above, dtype, self.options.symmetric_activations))
        return affines

    def _weight_noise(
        self,
        layer: Layer,
        encoding: Encoding,
        placement: Placement,
        channels: Channels,
        reach: Mapping[ir.Value, Reach],
        start: Array,
    ) -> WeightNoise:
        groups, outputs, inputs, _ = layer.weights.shape
        result = placement.result(layer.output)
        numbers = []
        for value, count in ((layer.input, inputs), (result, outputs)):
            own = channels.factor_numbers.get(value)
            numbers.append(
                own.reshape(groups, count) if own is not None and own.any() else np.zeros((groups, count), int)
            )
        variance = reach[layer.input].variance
        if layer.channels_last or len(variance) != groups * inputs:
            variance = np.full(groups * inputs, variance.mean())
        if result in reach and not layer.channels_last and len(reach[result].gain) == groups * outputs:
            gain = reach[result].gain
        else:
            spread = float(np.einsum("goit,goit", layer.weights, layer.weights)) / (groups * outputs) * variance.mean()
            gain = gain_of(name_of(layer.output), np.full(groups * outputs, spread), self.gains)
        return WeightNoise(layer, encoding, numbers, variance.reshape(groups, -1), gain.reshape(groups, -1), start)

    def _worth_finer_weights(
        self, encodings: Mapping[Layer, Encoding], noise: Mapping[Layer, float], other_noise: float
    ) -> list[Layer]:
        """The layers whose share of the noise is well above their share of the work."""
        total, chosen, spent = other_noise + sum(noise.values()), [], 0.0
        coarse = [layer for layer in noise if encodings[layer].levels.limit < self.target.precise_weights.limit]
        for layer in sorted(coarse, key=lambda layer: -noise[layer] / (self.work[layer] + 1e-12)):
            share = self.work[layer]
            if (
                noise[layer] > total * max(knob("worth", 1.5) * share, _NEGLIGIBLE)
                and spent + share <= self.effort.precise_share
            ):
                chosen.append(layer)
                spent += share
        return chosen


def _can_gate(
    activation: Activation, reach: Mapping[ir.Value, Reach], shapes: Mapping[ir.Value, tuple[int, ...]]
) -> bool:
    shape, ends = shapes[activation.input], (activation.input, activation.output)
    return (
        len(activation.nodes) == 1
        and is_op(activation.nodes[0], "HardSwish")
        and len(shape) in (3, 4)
        and math.prod(shape[2:]) > 1
        and activation.input.shape is not None
        and activation.input.shape[1] == shape[1]
        and all(end in reach and len(reach[end].gain) == shape[1] for end in ends)
        and reach[activation.input].extent.sum(axis=0).max() > _SMALLEST_GATED_RANGE
    )


def _without_idle_families(
    channels: Channels, activations: ActivationNoise, factors: Array, placement: Placement, gates: list[Activation]
) -> tuple[Channels, Array]:
    """Next to float nodes, factors cost a Mul. Those that gain nearly nothing for it are dropped."""
    plain, equalized = activations.by_tensor(np.ones_like(factors)), activations.by_tensor(factors)
    gated = {end for gate in gates for end in (gate.input, gate.output)}

    def needs_mul(value: ir.Value) -> bool:
        float_readers = value.is_graph_output() or any(node not in placement.roles for node in value.consumers())
        return value not in gated and (float_readers or not placement.comes_as_levels(value))

    idle = [
        family
        for family in channels.families
        if any(map(needs_mul, family))
        and sum(plain.get(v, 0) - equalized.get(v, 0) for v in family)
        < knob("idle", _NEGLIGIBLE) * sum(equalized.values())
    ]
    factors = factors.copy()
    for family in idle:
        factors[np.concatenate([channels.factor_numbers[value] for value in family])] = 1
    return channels.without(idle), factors

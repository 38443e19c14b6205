"""Makes the plan whose estimated output noise is least."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from quantkit.calibration.table import CalibrationTable
from quantkit.graph.edit import name_of
from quantkit.graph.layers import Layer
from quantkit.graph.rescaling import recordable
from quantkit.numerics.affine import Affine, Array, LevelType, steps_of
from quantkit.options.quantization import QuantizationOptions
from quantkit.plan.placement import Placement
from quantkit.plan.plan import Plan
from quantkit.quantization import tuning
from quantkit.quantization.activation_forms import activation_forms, without_depthwise_factors, without_idle_families
from quantkit.quantization.effort import Effort
from quantkit.quantization.equalization.channels import Channels, trace_channels, upper_bound
from quantkit.quantization.equalization.factors import equalize, filling_factors
from quantkit.quantization.equalization.gates import gate_factors, stretched
from quantkit.quantization.equalization.noise import ActivationNoise, WeightNoise
from quantkit.quantization.equalization.signs import turned, upright_signs
from quantkit.quantization.ranges import Seen, clipping_ranges
from quantkit.quantization.run_time import TokenRanges, token_inputs, with_run_time_scales
from quantkit.quantization.sensitivity.measure import Sensitivities, sensitivity_of
from quantkit.targets.target import Target


@dataclass(frozen=True)
class Planner:
    """All that is known of a model's tensors. `work` is each layer's share of the multiply-adds."""

    target: Target
    options: QuantizationOptions
    effort: Effort
    table: CalibrationTable | None
    sensitivities: Sensitivities
    work: Mapping[Layer, float]
    token_ranges: TokenRanges | None = None
    # The tensors that get the target's wider type.
    wide: Collection[ir.Value] = ()

    def plan(self, placement: Placement) -> Plan:
        """Choose the factors, then the scales, then the layers that get finer weights."""
        ends_in_float = {layer: placement.result(layer.output) not in placement.tensors for layer in placement.layers}
        encodings = {layer: self.target.encoding(layer, self.options, end) for layer, end in ends_in_float.items()}
        plan = Plan(placement, encodings)
        if self.table is None:
            return plan
        if not placement.tensors:
            noises = self._weight_noises(plan, self.table, {}, np.ones(1))
            return replace(plan, weight_noise={layer: noise.total(np.ones(1)) for layer, noise in noises.items()})
        plan = self._with_activations(plan, self.table)
        if self.token_ranges:
            plan = with_run_time_scales(plan, self.token_ranges, self.work, self.effort.speed_price)
        return self._with_finer_weights(_with_level_rows(plan))

    def _with_activations(self, plan: Plan, table: CalibrationTable) -> Plan:
        placement = plan.placement
        table.require(map(name_of, placement.tensors))
        wide_type = self.target.wide_activations
        wide = {value for value in placement.tensors if self._dtype(value, placement) == wide_type}
        shapes = {value: table.tensors[name_of(value)].shape for value in placement.tensors}
        ranges = clipping_ranges(placement, table, self.sensitivities, self.effort, wide if wide_type else None)
        for value in token_inputs(placement) if self.token_ranges else ():
            left = self.token_ranges.left(value, "call") if self.token_ranges else 1
            ranges[value] = replace(ranges[value], sensitivity=ranges[value].sensitivity * left)
        forms = activation_forms(placement, self.target, self.options, ranges, shapes)
        channels = trace_channels(placement, table.tensors, forms.values())
        if not self._per_channel:
            channels = without_depthwise_factors(channels, forms.values())
        if not self.effort.equalizing_rounds:
            channels = channels.without(channels.families)
        stretches_gates = self.target.all_integer and self._per_channel and self.effort.equalizing_rounds
        gated = gate_factors(placement, ranges, channels.factor_numbers) if stretches_gates else {}

        rounded = {v: stretched(own, gated.get(v, 1)) for v, own in ranges.items() if placement.rounds(v)}
        signs = upright_signs(channels, rounded, placement)
        rounded = turned(rounded, channels, signs)
        steps = np.array([steps_of(self._dtype(grid[0], placement)) for grid in channels.grids])
        activations = ActivationNoise(channels, rounded, steps, self.options.symmetric_activations)
        start = filling_factors(channels, activations)
        layers = self._weight_noises(plan, table, channels.factor_numbers, start)
        bounds = {value: bound for value in placement.tensors if np.isfinite(bound := upper_bound(placement, value))}
        factors = equalize(start, channels, activations, list(layers.values()), bounds, self.effort.equalizing_rounds)
        if self._per_channel:
            channels, factors = without_idle_families(channels, activations, factors, placement, forms.values())

        rescaled = {
            value: (signs * factors)[numbers] for value, numbers in channels.factor_numbers.items() if numbers.any()
        }
        ceilings = {value: bound * rescaled[value].min() for value, bound in bounds.items() if value in rescaled}
        rescaled |= {value: own * rescaled.get(value, 1) for value, own in gated.items()}
        return replace(
            plan,
            affines=self._affines(placement, channels, activations.ends(factors), ceilings),
            factors={value: own.astype(np.float32) for value, own in rescaled.items()},
            shapes=shapes,
            activations=forms,
            per_channel=self._per_channel,
            symmetric=self.options.symmetric_activations,
            tensor_noise=activations.by_tensor(factors),
            channel_noise=activations.by_tensor_and_channel(factors),
            weight_noise={layer: noise.total(factors) for layer, noise in layers.items()},
        )

    def _dtype(self, value: ir.Value, placement: Placement) -> LevelType:
        if placement.stays_narrow(value):
            return self.target.activations or "uint8"
        wide = self.target.wide_activations if value in self.wide else None
        return wide or self.options.activations or self.target.activations or "uint8"

    @property
    def _per_channel(self) -> bool:
        return self.options.symmetric_weights and self.options.per_channel is not False

    def _affines(
        self, placement: Placement, channels: Channels, ends: Array, ceilings: Mapping[ir.Value, float]
    ) -> dict[ir.Value, Affine]:
        affines: dict[ir.Value, Affine] = {}
        for grid, (below, above) in zip(channels.grids, ends.T, strict=True):
            above = min(above, *(ceilings.get(value, above) for value in grid))
            covering = Affine.covering(
                -below, above, self._dtype(grid[0], placement), self.options.symmetric_activations
            )
            rounded = [value for value in grid if placement.rounds(value)]
            affines |= dict.fromkeys(grid, self.target.affine(rounded, covering, placement, affines))
        return affines

    def _weight_noises(
        self, plan: Plan, table: CalibrationTable, factor_numbers: Mapping[ir.Value, Array], start: Array
    ) -> dict[Layer, WeightNoise]:
        table.require(name_of(layer.input) for layer in plan.encodings)
        noises = {}
        for layer, encoding in plan.encodings.items():
            groups, outputs, inputs, _ = layer.weights.shape
            numbers = [
                own.reshape(groups, count) if own is not None and own.any() else np.zeros((groups, count), int)
                for own, count in (
                    (factor_numbers.get(layer.input), inputs),
                    (factor_numbers.get(plan.placement.result(layer.output)), outputs),
                )
            ]
            variance = Seen.of(table.tensors[name_of(layer.input)]).variance
            if layer.channels_last or len(variance) != groups * inputs:
                variance = np.full(groups * inputs, variance.mean())
            spread = float(np.einsum("goit,goit", layer.weights, layer.weights)) / (groups * outputs) * variance.mean()
            sensitivity = sensitivity_of(layer.output, np.full(groups * outputs, spread), self.sensitivities)
            noises[layer] = WeightNoise(
                layer, encoding, numbers, variance.reshape(groups, -1), sensitivity.reshape(groups, -1), start
            )
        return noises

    def _with_finer_weights(self, plan: Plan) -> Plan:
        encodings, noise, finer = dict(plan.encodings), dict(plan.weight_noise), self.target.precise_weights
        total, spent = plan.noise, 0.0
        coarse = [layer for layer, encoding in encodings.items() if encoding.levels.limit < finer.limit]
        for layer in sorted(coarse, key=lambda layer: -noise[layer] / (self.work[layer] + 1e-12)):
            share = self.work[layer]
            if (
                noise[layer] > total * self.effort.speed_price * max(tuning.NOISE_FOR_WORK * share, tuning.NEGLIGIBLE)
                and spent + share <= self.effort.precise_share
            ):
                noise[layer] *= (encodings[layer].levels.limit / finer.limit) ** 2
                encodings[layer] = replace(encodings[layer], levels=finer)
                spent += share
        return replace(plan, encodings=encodings, weight_noise=noise)


def _with_level_rows(plan: Plan) -> Plan:
    """A layer that ends in float under one weight scale can have its rows levelled, at the price of a Mul after it."""
    factors, noise = dict(plan.factors), dict(plan.weight_noise)
    for layer, encoding in plan.encodings.items():
        if encoding.per_channel or layer.channels_last or plan.placement.result(layer.output) in plan.affines:
            continue
        largest = np.abs(plan.rescaled(layer)[0]).max(axis=2).ravel() + 1e-30
        levelling = recordable(largest.max() / largest)
        left = noise[layer] * float(np.mean(levelling**-2.0))
        if noise[layer] - left > tuning.WORTH_A_LAST_MUL * plan.noise:
            factors[layer.output], noise[layer] = levelling, left
    return replace(plan, factors=factors, weight_noise=noise)

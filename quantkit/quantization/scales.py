"""Gives a plan its channel factors and its scales, and estimates the noise that each rounding then causes."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantkit.calibration.table import CalibrationTable
from quantkit.graph.edit import dims, name_of
from quantkit.graph.layers import Layer
from quantkit.graph.levels import signed
from quantkit.graph.pixels import pixel_tensors
from quantkit.graph.rescaling import recordable
from quantkit.numerics.affine import Affine, Array, LevelType, steps_of
from quantkit.options.quantization import QuantizationOptions
from quantkit.plan.placement import Placement
from quantkit.plan.plan import Plan
from quantkit.plan.upgrades import Kind, nodes_with
from quantkit.quantization import tuning
from quantkit.quantization.activation_forms import activation_forms, without_depthwise_factors, without_idle_families
from quantkit.quantization.equalization.channels import Channels, trace_channels, upper_bound
from quantkit.quantization.equalization.factors import equalize, filling_factors
from quantkit.quantization.equalization.gates import gate_factors, stretched
from quantkit.quantization.equalization.noise import ActivationNoise, WeightNoise
from quantkit.quantization.job import Job
from quantkit.quantization.ranges import Seen, clipping_ranges
from quantkit.quantization.sensitivity.measure import Sensitivities, sensitivity_of
from quantkit.quantization.sensitivity.model import Sensitivity
from quantkit.quantization.upgrades.groups import wide_tensors
from quantkit.targets.target import Target


def with_scales(
    plan: Plan, target: Target, table: CalibrationTable, sensitivity: Sensitivity, job: Job, earlier: Plan | None
) -> Plan:
    """The plan has its placement and encodings. What is as it was in an `earlier` plan keeps that one's factors."""
    placement, options, effort = plan.placement, job.options, job.effort
    if not placement.tensors:
        noises = _weight_noises(plan, table, sensitivity.channels, {}, np.ones(1))
        return replace(plan, weight_noise={layer: noise.total(np.ones(1)) for layer, noise in noises.items()})
    types, pixels = _types(plan, target, options), pixel_tensors(plan.model)
    shapes = {value: table.tensors[name_of(value)].shape for value in placement.tensors}
    wide = {value for value, dtype in types.items() if dtype == target.wide_activations}
    ranges = clipping_ranges(placement, table, sensitivity.channels, effort, wide if target.wide_activations else None)
    for value, kind in placement.run_time_scales.items():
        left = sensitivity.run_time_shares.get((name_of(value), kind), 1)
        ranges[value] = replace(ranges[value], sensitivity=ranges[value].sensitivity * left)
    forms = activation_forms(placement, target, options, ranges, shapes)

    channels = trace_channels(placement, table.tensors, forms.values())
    channels = channels.without(f for f in channels.families if not effort.equalizing_rounds or pixels.keys() & f)
    channels = channels if options.has_channel_scales else without_depthwise_factors(channels, forms.values())
    stretches = target.all_integer and options.has_channel_scales and effort.stretches_gates
    gated = gate_factors(placement, ranges, channels.factor_numbers) if stretches and effort.equalizing_rounds else {}
    rounded = {v: stretched(own, gated.get(v, 1)) for v, own in ranges.items() if placement.rounds(v)}
    steps = np.array([steps_of(types[grid[0]]) for grid in channels.grids])
    activations = ActivationNoise(channels, rounded, steps, options.symmetric_activations)
    kept = _kept_factors(plan, earlier, types, channels, gated)
    start = np.where(kept > 0, kept, filling_factors(channels, activations))
    layers = _weight_noises(plan, table, sensitivity.channels, channels.factor_numbers, start)
    bounds = {value: bound for value in placement.tensors if np.isfinite(bound := upper_bound(placement, value))}
    factors = equalize(start, kept > 0, channels, activations, list(layers.values()), bounds, effort.equalizing_rounds)
    if options.has_channel_scales:
        channels, factors = without_idle_families(channels, activations, factors, placement, forms.values())

    rescaled = {value: factors[own] for value, own in channels.factor_numbers.items() if own.any()}
    affines: dict[ir.Value, Affine] = {}
    for grid, (below, above) in zip(channels.grids, activations.ends(factors).T, strict=True):
        # The quantizer stands in for a Clip on rescaled channels.
        above = min([above, *(bounds[v] * rescaled[v].min() for v in grid if v in bounds and v in rescaled)])
        covering = Affine.covering(-below, above, types[grid[0]], options.symmetric_activations)
        affine = target.affine(list(filter(placement.rounds, grid)), covering, placement, affines)
        if pixels.keys() >= set(grid):
            affine = signed(pixels[grid[0]]) if affine.dtype == "int8" else affine
        affines |= dict.fromkeys(grid, affine)
    rescaled |= {value: own * rescaled.get(value, 1) for value, own in gated.items()}
    plan = replace(
        plan,
        affines=affines,
        factors={value: own.astype(np.float32) for value, own in rescaled.items()},
        shapes=shapes,
        activations=forms,
        per_channel=options.has_channel_scales,
        symmetric=options.symmetric_activations,
        channel_noise={value: own for value, own in activations.by_tensor(factors).items() if value not in pixels},
        weight_noise={layer: noise.total(factors) for layer, noise in layers.items()},
    )
    return _with_level_rows(plan)


def _types(plan: Plan, target: Target, options: QuantizationOptions) -> dict[ir.Value, LevelType]:
    placement, usual = plan.placement, target.activations or "uint8"
    if options.activations and not options.has_wide_activations:
        return dict.fromkeys(placement.tensors, options.activations)
    nodes = {node.name for node in plan.model.graph} if options.activations else nodes_with(plan.upgrades, Kind.WIDE)
    wide = wide_tensors(placement, nodes) if nodes else ()
    return {value: (target.wide_activations or usual) if value in wide else usual for value in placement.tensors}


def _kept_factors(
    plan: Plan,
    earlier: Plan | None,
    types: Mapping[ir.Value, LevelType],
    channels: Channels,
    gated: Mapping[ir.Value, Array],
) -> Array:
    """By number, the earlier plan's factors of the families whose tensors and nodes are all as they were; else 0."""
    kept = np.eye(1, channels.count).ravel()
    if earlier is None:
        return kept
    before = {_setting(value, affine.dtype, earlier.placement): value for value, affine in earlier.affines.items()}
    for family in channels.families:
        twins = [before.get(_setting(value, types[value], plan.placement)) for value in family]
        # A family whose factors were not worth their nodes may be so now that other noise is gone.
        is_kept = all(twins) and any(twin in earlier.factors for twin in twins)
        for value, twin in zip(family, twins, strict=True) if is_kept else ():
            kept[channels.factor_numbers[value]] = earlier.factors.get(twin or value, 1) / gated.get(value, 1)
    kept[0] = 1
    return kept


def _setting(value: ir.Value, dtype: LevelType, placement: Placement) -> tuple[object, ...]:
    nodes = (node for node in (placement.before_clamp(value).producer(), *value.consumers()) if node in placement.roles)
    return value.name, dims(value), dtype, placement.run_time_scales.get(value), frozenset(n.name for n in nodes if n)


def _weight_noises(
    plan: Plan,
    table: CalibrationTable,
    sensitivities: Sensitivities,
    factor_numbers: Mapping[ir.Value, Array],
    start: Array,
) -> dict[Layer, WeightNoise]:
    noises = {}
    for layer, encoding in plan.encodings.items():
        groups, outputs, inputs, _ = layer.weights.shape
        numbers = [
            own.reshape(groups, count) if own is not None and own.any() else np.zeros((groups, count), int)
            for own, count in (
                (factor_numbers.get(layer.input) if plan.placement.operands(layer.node) else None, inputs),
                (factor_numbers.get(plan.placement.result(layer.output)), outputs),
            )
        ]
        variance = Seen.of(table.tensors[name_of(layer.input)]).variance
        if layer.channels_last or len(variance) != groups * inputs:
            variance = np.full(groups * inputs, variance.mean())
        spread = float(np.einsum("goit,goit", layer.weights, layer.weights)) / (groups * outputs) * variance.mean()
        sensitivity = sensitivity_of(layer.output, np.full(groups * outputs, spread), sensitivities)
        noises[layer] = WeightNoise(
            layer, encoding, numbers, variance.reshape(groups, -1), sensitivity.reshape(groups, -1), start
        )
    return noises


def _with_level_rows(plan: Plan) -> Plan:
    """A layer that ends in float under one weight scale can have its rows levelled, if that is worth a Mul after it."""
    factors, noise = dict(plan.factors), dict(plan.weight_noise)
    for layer, encoding in plan.encodings.items():
        if encoding.per_channel or layer.channels_last or plan.placement.result(layer.output) in plan.affines:
            continue
        largest = np.abs(plan.rescaled(layer)[0]).max(axis=2).ravel() + 1e-30
        levelling = recordable(largest.max() / largest)
        left = noise[layer] * float(np.mean(levelling**-2.0))
        if noise[layer] - left > tuning.WORTH_A_NODE * plan.noise:
            factors[layer.output], noise[layer] = levelling, left
    return replace(plan, factors=factors, weight_noise=noise)

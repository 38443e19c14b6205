"""Chooses a factor for each channel, so that one scale for a whole tensor serves all its channels well.

A factor multiplies a channel where it is made and divides it where it is used, so the float function is unchanged.
The factors minimize the output noise of `noise.py`, which is convex in their logarithms.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from quantkit.graph.rescaling import STEPS_PER_OCTAVE, recordable
from quantkit.numerics.affine import Array
from quantkit.quantization.equalization.channels import Channels
from quantkit.quantization.equalization.noise import RANGE_POWER, ActivationNoise, GradientTerms, WeightNoise

_LARGEST = 2.0**7


def filling_factors(channels: Channels, activations: ActivationNoise) -> Array:
    """Factors that make each channel about fill its grid: a good start, since most tensors want nearly that."""
    ones = np.ones(channels.count)
    size = activations.extent.sum(axis=0) + 1e-30
    fill = np.zeros(channels.count)
    np.maximum.at(
        fill, activations.numbers, size / (activations.ends(ones).sum(axis=0) + 1e-30)[activations.grid_numbers]
    )
    return _centred(np.where(fill > 0, np.maximum(fill, _LARGEST**-2) ** -0.75, 1), channels)


def equalize(
    start: Array,
    kept: Array,
    channels: Channels,
    activations: ActivationNoise,
    layers: Sequence[WeightNoise],
    bounds: Mapping[ir.Value, float],
    rounds: int,
) -> Array:
    """The factors, of which the `kept` ones stay at their start.

    `bounds` holds the tops of the Clips that a saturating quantizer has to stand in for.
    """
    factors, layers = start, [layer for layer in layers if not all(kept[own].all() for own in layer.numbers)]
    # A low power moves the factors fast, and a high one then fills each grid to its ends.
    for power in np.geomspace(RANGE_POWER / 2, RANGE_POWER * 6, rounds):
        terms = GradientTerms(np.zeros(channels.count), np.zeros(channels.count))
        activations.add_gradient(factors, terms, power)
        for layer in layers:
            layer.add_gradient(factors, terms)
        slight = 1e-9 * (terms.raised + terms.lowered) + 1e-300
        # Each factor moves to where the two terms of its gradient would balance if the others stood still.
        factors = factors * ((terms.lowered + slight) / (terms.raised + slight)) ** (1 / (max(power, RANGE_POWER) + 2))
        factors[kept] = start[kept]
        factors = _saturating_in_time(factors, channels, activations, bounds)
    factors = recordable(np.clip(_centred(factors, channels), 1 / _LARGEST, _LARGEST)).astype(float)
    return _saturating_in_time(np.where(kept, recordable(start), factors), channels, activations, bounds, exact=True)


def _centred(factors: Array, channels: Channels) -> Array:
    """Only the ratios within a family matter, so its factors may as well lie around 1."""
    factors = factors.copy()
    for family in channels.families:
        numbers = np.concatenate([channels.factor_numbers[value] for value in family])
        factors[numbers] /= np.sqrt(factors[numbers].min() * factors[numbers].max())
    factors[0] = 1
    return factors


def _saturating_in_time(
    factors: Array,
    channels: Channels,
    activations: ActivationNoise,
    bounds: Mapping[ir.Value, float],
    exact: bool = False,
) -> Array:
    """ReLU6 on a rescaled channel is a ReLU, provided that the grid ends no later than 6 times the channel's factor."""
    tops = activations.ends(factors)[1]
    for top, grid in zip(tops, channels.grids, strict=True):
        for value in grid:
            numbers = channels.factor_numbers[value]
            if value in bounds and numbers.any():
                least = top / bounds[value]
                if exact:
                    least = np.exp2(np.ceil(np.log2(least + 1e-30) * STEPS_PER_OCTAVE - 1e-3) / STEPS_PER_OCTAVE)
                factors[numbers] = np.maximum(factors[numbers], least)
    return factors

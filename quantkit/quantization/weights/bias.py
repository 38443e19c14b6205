"""Bias correction: what is left of a layer's mean error goes into its bias."""

from collections.abc import Sequence
from concurrent.futures import Executor

import numpy as np

from quantkit.graph.activations import clamp_bounds
from quantkit.graph.layers import Layer
from quantkit.numerics.affine import Array
from quantkit.plan.plan import Plan
from quantkit.quantization.weights.im2col import Patches


def corrected_bias(
    layer: Layer, plan: Plan, weights: Array, mean: Patches, patches: Sequence[Patches], pool: Executor
) -> Array:
    """The mean over the positions that the clamp after the layer lets through, if there is one.

    The errors that a ReLU discards can be far larger than the others. To correct for them would shift those that count.
    """
    bias, result = mean.residual(weights), plan.placement.result(layer.output)
    bounds = None if result is layer.output else clamp_bounds(result.producer())
    if bounds is None:
        return bias.ravel()
    low, high = (bound * plan.output_factors(layer) - mean.outputs for bound in bounds)

    def sums(rows: Patches) -> Array:
        errors = rows.residual(weights)
        # Halfway between the float and the quantized value, so that the choice favours neither sign of error.
        halfway = rows.outputs - errors / 2
        passed = (halfway > low) & (halfway < high)
        errors *= passed
        return np.array([passed.sum(axis=2), errors.sum(axis=2), np.square(errors).sum(axis=2)])

    count, total, energy = np.sum(list(pool.map(sums, patches)), axis=0)
    shift, variance = total / (count + 1), energy / np.square(count + 1)
    # The overall mean is exact, but this shift rests on a few rows. Only the share of it that is not chance is kept.
    trust = max(1 - variance.mean() / (np.square(shift).mean() + 1e-30), 0)
    return np.asarray(bias.ravel() + trust * shift.ravel(), np.float32)

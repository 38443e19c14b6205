"""Rounds weights without samples, from what images have in common and from the calibration table."""

from dataclasses import replace
from functools import reduce

import numpy as np

from quantkit.calibration.table import CalibrationTable
from quantkit.graph.edit import name_of
from quantkit.graph.layers import Layer
from quantkit.numerics.affine import Array
from quantkit.numerics.error_feedback import Hessian
from quantkit.plan.plan import Plan
from quantkit.plan.weights import Grid, QuantizedWeights, covering_grid
from quantkit.quantization import tuning
from quantkit.quantization.effort import Effort

_MOST_TAPS = 1024


def round_data_free(layer: Layer, plan: Plan, table: CalibrationTable | None, effort: Effort) -> QuantizedWeights:
    """Let the errors of each kernel cancel, and take what is left of their mean out of the bias."""
    weights, bias = plan.rescaled(layer)
    grid = covering_grid(weights, bias, plan.encodings[layer], plan.source(layer))
    feeds_on = effort.feeds_errors_on and not layer.is_pruned
    by_kernel = feeds_on and layer.node.op_type == "Conv" and 1 < layer.weights.shape[3] <= _MOST_TAPS
    rounded = QuantizedWeights(grid, _by_kernel(layer, weights, grid) if by_kernel else grid.nearest(weights), bias)
    entry = table.tensors.get(name_of(layer.input)) if table and effort.corrects_bias else None
    if bias is None or entry is None or entry.channel_mean is None or layer.node.op_type == "ConvTranspose":
        return rounded
    mean = entry.channel_mean.reshape(layer.groups, -1) * plan.input_factors(layer)
    drift = (rounded.real - weights) @ np.repeat(mean, layer.weights.shape[3], axis=1)[..., None]
    return replace(rounded, bias=bias - drift.ravel())


def _by_kernel(layer: Layer, weights: Array, grid: Grid) -> Array:
    """Neighbouring pixels are alike, so a kernel's errors do least harm where they sum to nearly nothing."""
    offsets = (np.arange(size) for size in layer.stored.shape[2:])
    covariance = reduce(
        np.kron, (tuning.NEIGHBOUR_CORRELATION ** np.abs(offset[:, None] - offset) for offset in offsets)
    )
    taps = len(covariance)
    hessian = Hessian(np.linalg.cholesky(covariance, upper=True).astype(np.float32)[None], np.arange(taps))
    kernels, steps = (array.reshape(1, -1, taps) for array in (weights, grid.steps(weights.shape[2])))
    return hessian.round(kernels, steps, grid.low, grid.high)[0].reshape(weights.shape)

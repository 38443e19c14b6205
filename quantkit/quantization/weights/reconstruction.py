"""Layer reconstruction: integer weights and a bias that, on the quantized inputs, do what the float layer did."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from itertools import chain, pairwise

import numpy as np

from quantkit.graph.layers import Layer
from quantkit.numerics.affine import Array
from quantkit.numerics.error_feedback import Hessian
from quantkit.plan.plan import Plan
from quantkit.plan.weights import Grid, QuantizedWeights, covering_grid
from quantkit.quantization.effort import Effort
from quantkit.quantization.weights.bias import corrected_bias
from quantkit.quantization.weights.hessian import factor, solve, solve_within
from quantkit.quantization.weights.im2col import Im2col, Pair, Patches

# Fixed, so that sums are taken in the same order however many cores there are.
_TASKS = 2
# Under one scale for a whole layer, clipping a few large weights may cost less than coarse steps for all the others.
_NARROWINGS = 0.8 ** np.arange(1, 8, dtype=np.float32)[:, None]


def reconstruct_layer(
    layer: Layer, plan: Plan, fitted: Sequence[Pair], held: Sequence[Pair], effort: Effort, pool: Executor
) -> QuantizedWeights:
    """Refit by least squares, round with error feedback, and put what is left of the mean into the bias."""
    weights, bias = plan.rescaled(layer)
    kept = layer.weights.reshape(weights.shape) != 0
    reader = Im2col(layer, plan, [*fitted, *held])
    parts = [part for task in range(_TASKS) if (part := fitted[task::_TASKS])]
    inputs, outputs, counts = zip(*pool.map(reader.sums, [*parts, held]), strict=True)
    mean = Patches(*((np.sum(sums, axis=0) / sum(counts)).astype(np.float32) for sums in (inputs, outputs)))

    # The cost grows with the square of the depth, so a deep layer is taken in spans that ignore each other.
    depth = weights.shape[2]
    spans = [slice(*ends) for ends in pairwise(np.linspace(0, depth, -(-depth // effort.block) + 1).astype(int))]
    refits = effort.refits and len(spans) == 1
    patches = list(pool.map(lambda part: reader.rows(part, mean), parts))
    moments = list(pool.map(lambda own: _moments(own, spans, weights if refits else None), patches))
    rows = sum(len(target.places) for _, target in fitted)
    by_span = zip(*(covariances for covariances, _ in moments), strict=True)
    hessians = list(pool.map(lambda sums: factor(sum(sums[1:], sums[0]), rows), by_span))
    if refits:
        gradient = np.sum([gradient for _, gradient in moments], axis=0)
        change = solve_within(hessians[0], gradient, kept) if layer.is_pruned else solve(hessians[0], gradient)
        weights = weights + _trust(weights, change, reader.rows(held, mean)) * change

    encoding = plan.encodings[layer]
    grid = covering_grid(weights, bias, encoding, plan.source(layer))
    if not effort.feeds_errors_on:
        result = QuantizedWeights(grid, grid.nearest(weights), bias)
    elif layer.is_pruned:
        steps = grid.steps(depth)
        rounded = (
            own.round_within(kept[..., at], weights[..., at], steps[..., at], grid.low, grid.high)
            for own, at in zip(hessians, spans, strict=True)
        )
        result = QuantizedWeights(grid, np.concatenate(list(rounded), axis=2), bias)
    else:
        narrower = (
            covering_grid(weights.clip(*ends), bias, encoding, plan.source(layer))
            for ends in (() if encoding.per_channel else _NARROWINGS * np.array([weights.min(), weights.max()]))
        )
        result = QuantizedWeights(*_on_best_grid(weights, chain([grid], narrower), hessians, spans, pool), bias)
    if bias is None or not effort.corrects_bias:
        return result
    if not effort.follows_clamps:
        return replace(result, bias=mean.residual(result.real).ravel())
    return replace(result, bias=corrected_bias(layer, plan, result.real, mean, patches, pool))


def _moments(rows: Patches, blocks: list[slice], weights: Array | None) -> tuple[list[Array], Array]:
    """The inputs' covariance in each block and, given weights, the inputs' covariance with the weights' error."""
    covariances = [rows.inputs[:, block] @ rows.inputs[:, block].swapaxes(1, 2) for block in blocks]
    return covariances, np.zeros(0) if weights is None else rows.residual(weights) @ rows.inputs.swapaxes(1, 2)


def _trust(weights: Array, change: Array, held: Patches) -> np.float32:
    """The share of a change that serves samples which it was not fitted on best. An overfitted one gets none."""
    effect = change @ held.inputs
    return np.float32(np.clip((effect * held.residual(weights)).sum() / (np.square(effect).sum() + 1e-30), 0, 1))


def _on_best_grid(
    weights: Array, grids: Iterable[Grid], hessians: list[Hessian], spans: list[slice], pool: Executor
) -> tuple[Grid, Array]:
    """Try the grids in turn, for as long as each causes less error than the one before."""
    best, least = None, np.inf
    for grid in grids:
        levels, costs = zip(*pool.map(partial(_rounded_span, weights, grid), hessians, spans), strict=True)
        if best and np.sum(costs) >= least:
            break
        best, least = (grid, np.concatenate(levels, axis=2)), np.sum(costs)
    assert best is not None
    return best


def _rounded_span(weights: Array, grid: Grid, hessian: Hessian, span: slice) -> tuple[Array, Array]:
    return hessian.round(weights[..., span], grid.steps(weights.shape[2])[..., span], grid.low, grid.high)

"""Rounding with error feedback, against nearest rounding and an exhaustive search."""

from itertools import product

import numpy as np
import pytest

from quantkit.quantization.weights.hessian import factor, solve

ROWS = 4000


def problem(depth, groups=2, outputs=16):
    """Weights, and the covariance of inputs that have much in common."""
    rng = np.random.default_rng(depth)
    inputs = rng.normal(0, 1, (groups, depth, 3)) @ rng.normal(0, 1, (groups, 3, ROWS))
    inputs += rng.normal(0, 0.5, inputs.shape)
    weights = rng.uniform(-5, 5, (groups, outputs, depth))
    return weights.astype(np.float32), (inputs @ inputs.swapaxes(1, 2)).astype(np.float32)


def cost(errors, covariance):
    return np.einsum("g...i,gij,g...j->g...", errors, covariance, errors, optimize=True)


@pytest.mark.parametrize("depth", [9, 63, 64, 150])
def test_feedback_beats_nearest_and_knows_its_cost(depth):
    weights, covariance = problem(depth)
    steps = np.broadcast_to(np.linspace(0.5, 1, 16, dtype=np.float32)[:, None], weights.shape)
    levels, stated = factor(covariance, ROWS).round(weights, steps, -64, 64)
    np.testing.assert_array_equal(levels, np.rint(levels))
    found, nearest = (cost(weights - steps * side, covariance) for side in (levels, np.rint(weights / steps)))
    assert found.sum() < nearest.sum() / 2
    # The stated cost includes the damping, which only adds.
    assert np.all((found <= stated) & (stated < 2 * found))


def test_feedback_comes_near_the_best_of_all_roundings():
    weights, covariance = problem(5, outputs=64)
    levels, _ = factor(covariance, ROWS).round(weights, np.ones_like(weights), -64, 64)
    nearby = np.rint(weights)[:, :, None] + np.array(list(product(range(-2, 3), repeat=5)), np.float32)
    best = cost(weights[:, :, None] - nearby, covariance).min(axis=2)
    assert cost(weights - levels, covariance).sum() < 1.4 * best.sum()


def test_levels_keep_to_their_limits():
    weights, covariance = problem(20)
    levels, _ = factor(covariance, ROWS).round(weights, np.ones_like(weights), -2, 3)
    assert (levels.min(), levels.max()) == (-2, 3)


def test_inputs_that_never_vary_leave_nearest_rounding():
    weights, covariance = problem(70)
    levels, _ = factor(0 * covariance, ROWS).round(weights, np.ones_like(weights), -64, 64)
    np.testing.assert_array_equal(levels, np.rint(weights))


@pytest.mark.parametrize("depth", [9, 100])
def test_solving_finds_the_least_squares_weights(depth):
    weights, covariance = problem(depth)
    solved = solve(factor(covariance, ROWS), weights @ covariance)
    assert cost(solved - weights, covariance).sum() < 0.01 * cost(weights, covariance).sum()

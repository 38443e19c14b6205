"""Factors the covariance of a layer's inputs, and solves the least-squares problem that it poses."""

import numpy as np
from scipy.linalg import cho_solve, cholesky

from quantkit.numerics.affine import Array
from quantkit.numerics.error_feedback import Hessian
from quantkit.quantization import tuning

# numpy is quicker for a stack of small matrices, and scipy, which stays in float32, for large ones.
_LARGE = 64
_CONJUGATE_STEPS = 4


def factor(covariance: Array, rows: int) -> Hessian:
    """Factor [groups, depth, depth] sums over some rows. The fewer rows, the more is chance and is damped."""
    diagonal = np.einsum("gii->gi", covariance)
    # The inputs that vary most are rounded first, while the most others are left to make up for them.
    order = np.argsort(diagonal.sum(axis=0), kind="stable")
    chance, mean = len(order) / rows, diagonal.mean(axis=1, keepdims=True)
    damping = (tuning.DAMPING + tuning.CHANCE_DAMPING * chance) * mean + tuning.OWN_DAMPING * chance * diagonal
    damping = damping + 1e-6 * mean.mean() + 1e-30
    ordered = covariance.take(order, axis=1).take(order, axis=2)
    np.einsum("gii->gi", ordered)[:] += damping[:, order]
    if len(order) < _LARGE:
        return Hessian(np.linalg.cholesky(ordered, upper=True), order)
    uppers = [cholesky(matrix.T, lower=True, overwrite_a=True, check_finite=False).T for matrix in ordered]
    return Hessian(np.stack(uppers), order)


def solve(hessian: Hessian, right: Array) -> Array:
    """right @ inverse(H), for [groups, outputs, depth]."""
    ordered = hessian.ordered(right)
    if len(hessian.order) < _LARGE:
        return hessian.restored(np.linalg.solve(hessian.upper.swapaxes(1, 2) @ hessian.upper, ordered))
    pairs = zip(hessian.upper, ordered, strict=True)
    return hessian.restored(np.stack([cho_solve((upper.T, True), part, check_finite=False) for upper, part in pairs]))


def solve_within(hessian: Hessian, right: Array, kept: Array) -> Array:
    """Like `solve`, but zero except where `kept`. Each output then has a system of its own, for conjugate gradients."""
    solution, residual = np.zeros_like(right), right * kept
    direction, size = residual, np.square(residual).sum(axis=2, keepdims=True)
    for _ in range(_CONJUGATE_STEPS):
        product = hessian.restored(hessian.upper.swapaxes(1, 2) @ (hessian.upper @ hessian.ordered(direction))) * kept
        step = size / ((direction * product).sum(axis=2, keepdims=True) + np.float32(1e-30))
        solution, residual = solution + step * direction, residual - step * product
        size, before = np.square(residual).sum(axis=2, keepdims=True), size
        direction = residual + size / (before + np.float32(1e-30)) * direction
    return solution

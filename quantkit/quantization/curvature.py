"""Factors the covariance of a layer's inputs, and solves the least-squares problem that it poses."""

import numpy as np
from scipy.linalg import cho_solve, cholesky

from quantkit.numerics.affine import Array
from quantkit.quantization.rounding import Curvature

# numpy is quicker for a stack of small matrices, and scipy, which stays in float32, for large ones.
_LARGE = 64


def factor(covariance: Array, rows: int) -> Curvature:
    """Factor [groups, depth, depth] sums over some rows. The fewer rows, the more is chance and is damped."""
    diagonal = np.einsum("gii->gi", covariance)
    # The inputs that vary most are rounded first, while the most others are left to make up for them.
    order = np.argsort(diagonal.sum(axis=0), kind="stable")
    chance, mean = len(order) / rows, diagonal.mean(axis=1, keepdims=True)
    damping = (0.003 + 0.6 * chance) * mean + 0.4 * chance * diagonal + 1e-6 * mean.mean() + 1e-30
    ordered = covariance.take(order, axis=1).take(order, axis=2)
    np.einsum("gii->gi", ordered)[:] += damping[:, order]
    if len(order) < _LARGE:
        return Curvature(np.linalg.cholesky(ordered, upper=True), order)
    uppers = [cholesky(matrix.T, lower=True, overwrite_a=True, check_finite=False).T for matrix in ordered]
    return Curvature(np.stack(uppers), order)


def solve(curvature: Curvature, right: Array) -> Array:
    """right @ inverse(H), for [groups, outputs, depth]."""
    ordered = curvature.ordered(right)
    if len(curvature.order) < _LARGE:
        return curvature.restored(np.linalg.solve(curvature.upper.swapaxes(1, 2) @ curvature.upper, ordered))
    pairs = zip(curvature.upper, ordered, strict=True)
    return curvature.restored(np.stack([cho_solve((upper.T, True), part, check_finite=False) for upper, part in pairs]))

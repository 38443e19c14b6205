"""Fits a layer's weights to the inputs that it really gets, and rounds them so that their errors cancel."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import lapack

from quantkit.numerics.affine import Array
from quantkit.quantization.knobs import knob
from quantkit.quantization.weights import Grid

_LAPACK_FROM = 64
_PANEL = 64


@dataclass(frozen=True)
class Curvature:
    """The damped covariance H of [groups, depth, rows] inputs, as H[order][:, order] = upper.T @ upper."""

    upper: Array
    order: Array

    @classmethod
    def of(cls, inputs: Array) -> "Curvature":
        """With few rows for their depth, most of what the covariance shows is chance, so it is damped more."""
        groups, depth, rows = inputs.shape
        covariance = inputs @ inputs.swapaxes(1, 2) if groups > 1 else (inputs[0] @ inputs[0].T)[None]
        diagonal = np.einsum("gii->gi", covariance)
        # The inputs that vary most are rounded first, while the most others are left to make up for them.
        order = np.argsort(diagonal.sum(axis=0), kind="stable")
        mean = diagonal.mean(axis=1, keepdims=True)
        diagonal += (knob("damp", 0.003) + knob("dampn", 0.05) * depth / rows) * mean + knob("dampd", 0.1) * depth / rows * diagonal + 1e-6 * mean.mean() + 1e-30
        covariance = covariance.take(order, axis=1).take(order, axis=2)
        if depth < _LAPACK_FROM:
            return cls(np.linalg.cholesky(covariance, upper=True), order)
        return cls(np.stack([lapack.spotrf(matrix.T, lower=True, overwrite_a=True)[0].T for matrix in covariance]), order)

    def solve(self, right: Array) -> Array:
        """right @ inverse(H), for [groups, outputs, depth]."""
        ordered = right.take(self.order, axis=2).swapaxes(1, 2)
        if self.upper.shape[1] < _LAPACK_FROM:
            solved = np.linalg.solve(self.upper.swapaxes(1, 2) @ self.upper, ordered)
        else:
            solved = np.stack([lapack.spotrs(u.T, r, lower=True)[0] for u, r in zip(self.upper, ordered, strict=True)])
        return np.asarray(solved.swapaxes(1, 2).take(np.argsort(self.order), axis=2))

    def round(self, weights: Array, steps: Array, low: int, high: int) -> tuple[Array, Array]:
        """Round one input's weights at a time, passing the error on to those that are left (Babai's nearest plane).

        Returns the levels, and each output's error as H measures it.
        """
        pivots = np.einsum("gii->gi", self.upper)
        feedback = self.upper / pivots[..., None]
        wanted, step = (np.ascontiguousarray(a.take(self.order, axis=2).swapaxes(1, 2)) for a in (weights, steps))
        levels, errors, aims = np.empty_like(wanted), np.zeros_like(wanted), np.empty_like(wanted)
        for end in range(wanted.shape[1], 0, -_PANEL):
            start = max(0, end - _PANEL)
            aims[:, start:end] = wanted[:, start:end] + feedback[:, start:end, end:] @ errors[:, end:]
            for k in range(end - 1, start - 1, -1):
                aim, level = aims[:, k], levels[:, k]
                aim += (feedback[:, k : k + 1, k + 1 : end] @ errors[:, k + 1 : end])[:, 0]
                np.rint(np.divide(aim, step[:, k], out=level), out=level)
                np.minimum(np.maximum(level, low, out=level), high, out=level)
                np.subtract(wanted[:, k], level * step[:, k], out=errors[:, k])
        error = np.square((aims - levels * step) * pivots[..., None]).sum(axis=1)
        return levels.swapaxes(1, 2).take(np.argsort(self.order), axis=2), error

"""Rounds weights so that their errors cancel on the inputs that they will meet."""

from dataclasses import dataclass

import numpy as np

from quantkit.numerics.affine import Array

_LAPACK_FROM = 64
_PANEL = 64


@dataclass(frozen=True)
class Curvature:
    """The covariance H of each group's inputs, as H[order][:, order] = upper.T @ upper.

    An error e in one output's weights costs e @ H @ e in that output.
    """

    upper: Array
    order: Array

    @classmethod
    def of(cls, covariance: Array, rows: int) -> "Curvature":
        """Factor [groups, depth, depth] sums over some rows. The fewer rows, the more is chance and is damped."""
        diagonal = np.einsum("gii->gi", covariance)
        # The inputs that vary most are rounded first, while the most others are left to make up for them.
        order = np.argsort(diagonal.sum(axis=0), kind="stable")
        chance, mean = len(order) / rows, diagonal.mean(axis=1, keepdims=True)
        damping = (0.003 + 0.6 * chance) * mean + 0.4 * chance * diagonal + 1e-6 * mean.mean() + 1e-30
        ordered = covariance.take(order, axis=1).take(order, axis=2)
        np.einsum("gii->gi", ordered)[:] += damping[:, order]
        if len(order) < _LAPACK_FROM:
            return cls(np.linalg.cholesky(ordered, upper=True), order)
        from scipy.linalg import cholesky  # Imported late, since `--effort fast` would wait for it in vain.

        return cls(
            np.stack([cholesky(h.T, lower=True, overwrite_a=True, check_finite=False).T for h in ordered]), order
        )

    def solve(self, right: Array) -> Array:
        """right @ inverse(H), for [groups, outputs, depth]."""
        ordered = self._ordered(right)
        if len(self.order) < _LAPACK_FROM:
            return self._restored(np.linalg.solve(self.upper.swapaxes(1, 2) @ self.upper, ordered))
        from scipy.linalg import cho_solve

        pairs = zip(self.upper, ordered, strict=True)
        return self._restored(np.stack([cho_solve((upper.T, True), part, check_finite=False) for upper, part in pairs]))

    def round(self, weights: Array, steps: Array, low: int, high: int) -> tuple[Array, Array]:
        """Round [groups, outputs, depth] weights to whole numbers of their steps, and give each output's cost too.

        This is Babai's nearest plane, which GPTQ also computes: one input's weights are rounded at a time, after taking
        on as much of the errors so far as they can undo.
        """
        pivots = np.einsum("gii->gi", self.upper)[..., None]
        feedback = self.upper / pivots
        wanted, steps = (np.ascontiguousarray(self._ordered(array)) for array in (weights, steps))
        levels, errors, aims = (np.empty_like(wanted) for _ in range(3))
        for end in range(wanted.shape[1], 0, -_PANEL):
            start = max(0, end - _PANEL)
            aims[:, start:end] = wanted[:, start:end] + feedback[:, start:end, end:] @ errors[:, end:]
            for k in range(end - 1, start - 1, -1):
                aim, level, step = aims[:, k], levels[:, k], steps[:, k]
                aim += (feedback[:, k : k + 1, k + 1 : end] @ errors[:, k + 1 : end])[:, 0]
                np.minimum(np.maximum(np.rint(aim / step), low), high, out=level)
                np.subtract(wanted[:, k], level * step, out=errors[:, k])
        aims -= levels * steps
        return self._restored(levels), np.einsum("gko,gko,gk->go", aims, aims, np.square(pivots[..., 0]))

    def _ordered(self, by_output: Array) -> Array:
        return by_output.swapaxes(1, 2)[:, self.order]

    def _restored(self, by_input: Array) -> Array:
        return by_input[:, np.argsort(self.order)].swapaxes(1, 2)

"""Rounds weights so that their errors cancel on the inputs that they will meet."""

from dataclasses import dataclass

import numpy as np

from quantkit.numerics.affine import Array

_PANEL = 64


@dataclass(frozen=True)
class Hessian:
    """The covariance H of each group's inputs, as H[order][:, order] = upper.T @ upper.

    An error e in one output's weights costs e @ H @ e in that output.
    """

    upper: Array
    order: Array

    def round(
        self, weights: Array, steps: Array, low: int, high: int, kept: Array | None = None
    ) -> tuple[Array, Array]:
        """Round [groups, outputs, depth] weights to whole numbers of their steps, and give each output's cost too.

        This is Babai's nearest plane, which GPTQ also computes: one input's weights are rounded at a time, after taking
        on as much of the errors so far as they can undo.
        """
        pivots = np.einsum("gii->gi", self.upper)[..., None]
        feedback = self.upper / pivots
        wanted, steps = (np.ascontiguousarray(self.ordered(array)) for array in (weights, steps))
        levels, errors, aims = (np.empty_like(wanted) for _ in range(3))
        for end in range(wanted.shape[1], 0, -_PANEL):
            start = max(0, end - _PANEL)
            aims[:, start:end] = wanted[:, start:end] + feedback[:, start:end, end:] @ errors[:, end:]
            for k in range(end - 1, start - 1, -1):
                aim, level, step = aims[:, k], levels[:, k], steps[:, k]
                aim += (feedback[:, k : k + 1, k + 1 : end] @ errors[:, k + 1 : end])[:, 0]
                np.minimum(np.maximum(np.rint(aim / step), low), high, out=level)
                if kept is not None:
                    level *= kept[..., self.order[k]]
                np.subtract(wanted[:, k], level * step, out=errors[:, k])
        aims -= levels * steps
        return self.restored(levels), np.einsum("gko,gko,gk->go", aims, aims, np.square(pivots[..., 0]))

    def round_within(self, kept: Array, weights: Array, steps: Array, low: int, high: int) -> Array:
        """Round a pruned layer. Its zeros can take on no error, so for some outputs the nearest levels are better."""
        fed_back, cost = self.round(weights, steps, low, high, kept)
        nearest = np.clip(np.rint(weights / steps), low, high)
        nearest_cost = np.square(self.upper @ self.ordered(weights - nearest * steps)).sum(axis=1)
        return np.where((cost < nearest_cost)[..., None], fed_back, nearest)

    def ordered(self, by_output: Array) -> Array:
        """[groups, outputs, depth] as [groups, depth in order, outputs]."""
        return by_output.swapaxes(1, 2)[:, self.order]

    def restored(self, by_input: Array) -> Array:
        """The inverse of `ordered`."""
        return by_input[:, np.argsort(self.order)].swapaxes(1, 2)

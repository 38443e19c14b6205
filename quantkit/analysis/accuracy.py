"""Top-k accuracy of two classifiers on the same samples."""

import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from quantkit.analysis.results import Accuracy, Classification
from quantkit.numerics.affine import Array

_Z_95 = 1.959964


def class_count(shape: tuple[int | str, ...], is_only_output: bool) -> int | None:
    """The number of classes if an output of this shape can hold one row of scores a sample."""
    if len(shape) == 3 and not is_only_output:
        return None  # A detector's scores, one an anchor.
    sizes = [size for size in shape[1:] if size != 1]
    return sizes[0] if len(sizes) == 1 and isinstance(sizes[0], int) and sizes[0] > 1 else None


def paired_accuracy(outcomes: Counter[tuple[bool, bool]]) -> Accuracy:
    """From the number of samples by (the float model is right, the quantized one is).

    Only the samples on which the two differ say anything about the drop. The interval is Bonett and Price's: the Wald
    interval after adding one sample of each of those two kinds, which keeps it honest when there are few or none.
    """
    total, both = outcomes.total(), outcomes[True, True]
    lost, gained = outcomes[True, False], outcomes[False, True]
    centre = (lost - gained) / (total + 2)
    margin = _Z_95 * math.sqrt(((lost + gained + 2) / (total + 2) - centre**2) / (total + 2))
    shares = (both + lost) / total, (both + gained) / total, (lost - gained) / total
    return Accuracy(*(100 * share for share in (*shares, max(centre - margin, -1), min(centre + margin, 1))))


def _ranking(scores: Array) -> Array:
    """The five best classes of each row. Of equal scores the first wins, as with argmax, and NaN comes last."""
    return np.argsort(-scores.reshape(len(scores), -1).astype(np.float64), axis=1, kind="stable")[:, :5]


@dataclass
class ClassCounts:
    """Counts that merge by adding."""

    agreed: Counter[bool] = field(default_factory=Counter)
    top1: Counter[tuple[bool, bool]] = field(default_factory=Counter)
    top5: Counter[tuple[bool, bool]] = field(default_factory=Counter)

    def add(self, expected: Array, actual: Array, labels: Array | None) -> None:
        """Count the scores of one batch."""
        rankings = _ranking(expected), _ranking(actual)
        self.agreed.update((rankings[0][:, 0] == rankings[1][:, 0]).tolist())
        if labels is not None:
            for outcomes, k in ((self.top1, 1), (self.top5, 5)):
                right = [(ranking[:, :k] == labels[:, None]).any(axis=1).tolist() for ranking in rankings]
                outcomes.update(zip(right[0], right[1], strict=True))

    def merge(self, other: "ClassCounts") -> None:
        """Count all that `other` has counted."""
        self.agreed += other.agreed
        self.top1 += other.top1
        self.top5 += other.top5

    def result(self, output: str, classes: int) -> Classification:
        """Top-5 is left out where it would be 100% by definition."""
        top1 = paired_accuracy(self.top1) if self.top1 else None
        top5 = paired_accuracy(self.top5) if self.top5 and classes > 5 else None
        return Classification(output, 100 * self.agreed[True] / self.agreed.total(), top1, top5)

"""Classifiers: how often the top class agrees and, with labels, how often it is right."""

import math
from dataclasses import dataclass

import numpy as np

from quantkit.evaluation.intervals import paired_accuracy, share_interval
from quantkit.evaluation.parts import Part
from quantkit.evaluation.results import Accuracy, Classification, Metric
from quantkit.evaluation.tasks.base import Counts, Sample, Task, counted
from quantkit.numerics.affine import Array


@dataclass(frozen=True)
class Classes(Task):
    """`output` holds a score for each of `classes`, or if that is None, the numbers of the best, the top one first."""

    output: str
    classes: int | None

    def ranking(self, scores: Array) -> Array:
        """The five best classes of each row. Of equal scores the first wins, as with argmax, and NaN comes last."""
        if self.classes is None:
            return scores.reshape(len(scores) if scores.ndim else 1, -1)[:, :1]
        return np.argsort(-scores.reshape(-1, self.classes).astype(np.float64), axis=1, kind="stable")[:, :5]

    def count(self, sample: Sample) -> Counts:
        expected, actual = sample.expected[self.output], sample.actual[self.output]
        wanted = self.ranking(expected)
        got = self.ranking(actual) if actual.size == expected.size else np.full_like(wanted, -1)
        counts: Counts = Counts(samples=len(wanted), flips=int((wanted[:, 0] != got[:, 0]).sum()))
        counts.update(("top", number) for number in wanted[:, 0].tolist())
        counts["clear"] = _clear_winners(expected.reshape(-1, self.classes)) if self.guessed and self.classes else 0
        if sample.labels is not None:
            for k in (1, 5):
                before, after = ((side[:, :k] == sample.labels[:, None]).any(axis=1).tolist() for side in (wanted, got))
                counts.update((k, *outcome) for outcome in zip(before, after, strict=True))
        return counts

    def classification(self, counts: Counts) -> Classification:
        """Top-5 is left out where it would be 100% by definition."""
        top5 = _accuracy(counts, 5) if (self.classes or 0) > 5 else None
        agreed = counts["samples"] - counts["flips"]
        return Classification(self.output, 100 * agreed / counts["samples"], _accuracy(counts, 1), top5)

    def metric(self, counts: Counts) -> Metric:
        return self.metrics(counts)[-1]

    def metrics(self, counts: Counts) -> list[Metric]:
        samples, flipped = counts["samples"], counts["flips"] / counts["samples"]
        drop, interval, of_samples = 100 * flipped, share_interval(flipped, samples), counted(samples, "sample")
        text = f"The top class agrees on {100 - drop:.1f}% of {of_samples}."
        # One value that is always the largest says nothing of the others. They may not be class scores at all.
        if _winners(counts) == 1:
            interval = interval[0], 100.0
            text += " It is always the same one in float, so the SQNR counts too." * (samples > 1)
        agreement = Metric("classification", "agreement", 100 - drop, drop, *interval, samples, text)
        if (top1 := _accuracy(counts, 1)) is None:
            return [agreement]
        text = f"Top-1 is {top1.quantized_percent:.1f}% against {top1.float_percent:.1f}% in float, on {of_samples}."
        figures = top1.quantized_percent, top1.drop, top1.drop_low, top1.drop_high
        return [agreement, Metric("classification", "top-1", *figures, samples, text)]

    def covers(self, part: Part) -> bool:
        return part.output == self.output

    def is_borne_out(self, counts: Counts) -> bool:
        """Class scores have labels, or else a clear winner that changes with the sample. Coordinates have neither."""
        is_labelled = _accuracy(counts, 1) is not None
        return is_labelled or (_winners(counts) > 2 and 2 * counts["clear"] > counts["samples"])


def _winners(counts: Counts) -> int:
    return sum(key[0] == "top" for key in counts)


@np.errstate(invalid="ignore")
def _clear_winners(rows: Array) -> int:
    """The rows whose largest value stands out more than that of normal noise would."""
    chance = math.sqrt(2 * math.log(rows.shape[1]))
    return int(np.sum(rows.max(axis=1) - rows.mean(axis=1) > chance * rows.std(axis=1)))


def _accuracy(counts: Counts, k: int) -> Accuracy | None:
    both, lost, gained, neither = (counts[k, before, after] for before, after in ((1, 1), (1, 0), (0, 1), (0, 0)))
    total = both + lost + gained + neither
    return paired_accuracy(both, lost, gained, total) if total else None

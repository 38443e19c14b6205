"""Readers that were trained with connectionist temporal classification (CTC): whether they read the same text."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from quantkit.evaluation.intervals import share_interval
from quantkit.evaluation.parts import Part
from quantkit.evaluation.results import Metric
from quantkit.evaluation.tasks.base import Counts, Sample, Task, counted, unmeasured
from quantkit.numerics.affine import Array

# The characters of a word err together, so for the confidence interval so many count as one trial.
_WORD_LENGTH = 4


@dataclass(frozen=True)
class Text(Task):
    """`output` has scores for the characters along its last axis, and steps along `step_axis`, one of the first two."""

    output: str
    step_axis: int
    blank: int

    def lines(self, scores: Array) -> list[list[int]]:
        """Greedy decoding: the best character of each step, less repeats and blanks."""
        best = np.moveaxis(scores.argmax(axis=-1), self.step_axis, 1)
        return [[character for character, _ in groupby(line) if character != self.blank] for line in best.tolist()]

    def count(self, sample: Sample) -> Counts:
        counts, sides = Counts(), (sample.expected, sample.actual)
        for wanted, got in zip(*(self.lines(side[self.output]) for side in sides), strict=False):
            if length := max(len(wanted), len(got)):
                counts.update(lines=1, changed=int(wanted != got), characters=length, edits=_edit_distance(wanted, got))
        return counts

    def metric(self, counts: Counts) -> Metric:
        return self.metrics(counts)[-1]

    def metrics(self, counts: Counts) -> list[Metric]:
        if not (lines := counts["lines"]):
            return [unmeasured("text", "lines", "Neither model reads any text, so the SQNR decides.")]
        changed, edited = counts["changed"] / lines, counts["edits"] / counts["characters"]
        text = (
            f"{lines - counts['changed']:,} of {counted(lines, 'line')} read the same, "
            f"and {100 * edited:.1f}% of the characters differ."
        )
        shares = ("characters", edited, counts["characters"] / _WORD_LENGTH), ("lines", changed, lines)
        return [
            Metric("text", name, 100 - 100 * share, 100 * share, *share_interval(share, trials), lines, text)
            for name, share, trials in shares
        ]

    def covers(self, part: Part) -> bool:
        return part.output == self.output


def _edit_distance(first: Sequence[int], second: Sequence[int]) -> int:
    """Levenshtein's, a row of its table at a time."""
    steps = row = np.arange(len(second) + 1)
    for done, character in enumerate(first, 1):
        row = np.append(done, np.minimum(row[1:] + 1, row[:-1] + np.not_equal(second, character)))
        row = np.minimum.accumulate(row - steps) + steps
    return int(row[-1])

"""What every task gives the scorer."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from quantkit.data.dataset import Feed
from quantkit.evaluation.intervals import ANYTHING
from quantkit.evaluation.parts import Part
from quantkit.evaluation.results import Metric
from quantkit.numerics.affine import Array

Outputs = Mapping[str, Array]
# Whole numbers and exact fractions, so that the order of merging does not matter.
Counts = Counter[Any]


class Sample(NamedTuple):
    """One sample with a batch axis of one, or a whole call if its outputs cannot be told apart by sample."""

    feed: Feed
    expected: Outputs
    actual: Outputs
    labels: Array | None


@dataclass(frozen=True)
class Task:
    """Turns samples into counts that add up, and counts into a metric. This one, for plain values, has none.

    A task is `guessed` if neither the user nor the graph's last op vouches for it.
    """

    guessed: bool = field(default=False, kw_only=True)

    def count(self, sample: Sample) -> Counts:
        """What one sample adds."""
        return Counts()

    def metric(self, counts: Counts) -> Metric:
        """The figure over all that was counted."""
        return unmeasured("values", "SQNR", "No task metric applies, so the SQNR decides.")

    def metrics(self, counts: Counts) -> list[Metric]:
        """All the figures that bear on the grade."""
        return [self.metric(counts)]

    def covers(self, part: Part) -> bool:
        """Whether the metric speaks for this part. Every other part is graded by its SQNR."""
        return False

    def is_borne_out(self, counts: Counts) -> bool:
        """Whether the float model's answers show that a guess was right, so that the metric may overrule the SQNR."""
        return False


def unmeasured(kind: str, name: str, text: str) -> Metric:
    """The metric of samples that gave it nothing to go on."""
    return Metric(kind, name, None, None, *ANYTHING, 0, text)


def counted(count: int, noun: str, plural: str = "") -> str:
    """A number with its noun."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"

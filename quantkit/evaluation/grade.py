"""From figures to a grade. All the limits stand here; docs/benchmarks.md has the files that they were set between."""

from collections.abc import Iterable
from typing import NamedTuple

from quantkit.evaluation.parts import Part
from quantkit.evaluation.results import Grade, Metric
from quantkit.numerics.metrics import ErrorEnergy

GRADES: tuple[Grade, ...] = ("close", "different", "broken")


class Limits(NamedTuple):
    """The largest loss that is still close, and the largest that is not yet broken."""

    close: float
    different: float

    def grade(self, loss: float) -> Grade:
        """The grade of a loss."""
        return "close" if loss <= self.close else "different" if loss <= self.different else "broken"


# The drop in points, by the metric's name.
_DROP_LIMITS = {
    "agreement": Limits(10, 35),
    "top-1": Limits(1, 10),
    "mIoU": Limits(10, 30),
    "matched boxes": Limits(10, 25),
    "point error": Limits(1, 5),
    "characters": Limits(1, 10),
    # One character spoils a line however long it is, so the characters alone say what is broken.
    "lines": Limits(5, 100),
    "cosine": Limits(1, 10),
    "PSNR": Limits(100 * 10 ** (-35 / 20), 100 * 10 ** (-20 / 20)),
    "shared indices": Limits(10, 50),
    "custom": Limits(10, 30),
}
# The noise against the signal in dB. Probabilities are mostly near zero, so a few of them make all their SQNR.
_NOISE_LIMITS, _PROBABILITY_NOISE_LIMITS = Limits(-20, -10), Limits(-15, -3)
# A line of text is lost with any one of its many steps.
_TEXT_NOISE_LIMITS = Limits(-25, -3)
_HARMLESS_PROBABILITY = 0.05


def worst(grades: Iterable[Grade]) -> Grade:
    """The worst of some grades, and close if there are none."""
    return max(grades, key=GRADES.index, default=GRADES[0])


def part_grade(part: Part, error: ErrorEnergy, kind: str = "values") -> Grade:
    """By the SQNR. Where nothing is to be found, tiny probabilities may be far off in ratio and do no harm."""
    if not part.is_probability:
        return _NOISE_LIMITS.grade(-error.sqnr_db)
    limits = _TEXT_NOISE_LIMITS if kind == "text" else _PROBABILITY_NOISE_LIMITS
    return "close" if error.largest_error < _HARMLESS_PROBABILITY else limits.grade(-error.sqnr_db)


def sure_grade(metric: Metric) -> Grade:
    """The best grade that the metric's confidence interval allows."""
    return _DROP_LIMITS[metric.name].grade(metric.drop_low)


def metric_grade(metric: Metric, by_sqnr: Grade) -> Grade:
    """By the drop, if the samples are enough to rule out a broken model. Until then the SQNR has a say."""
    if metric.drop is None:
        return by_sqnr
    limits = _DROP_LIMITS[metric.name]
    seen: Grade = "close" if metric.drop <= limits.close else "different"
    return worst([seen, sure_grade(metric), by_sqnr]) if metric.drop_high > limits.different else seen

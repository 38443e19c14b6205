"""95% confidence intervals, in points."""

import math

from quantkit.evaluation.results import Accuracy

Interval = tuple[float, float]

ANYTHING: Interval = (0.0, 100.0)
_Z = 1.959964


def share_interval(share: float, trials: float) -> Interval:
    """Wilson's interval for a share between 0 and 1, which holds for few trials and for shares near the ends."""
    if not trials:
        return ANYTHING
    prior = _Z**2 / trials
    centre, margin = share + prior / 2, math.sqrt(prior * share * (1 - share) + prior**2 / 4)
    return max(0.0, 100 * (centre - margin) / (1 + prior)), min(100.0, 100 * (centre + margin) / (1 + prior))


def mean_interval(mean: float, mean_square: float, count: int) -> Interval:
    """Student's interval for a mean. One value says nothing about the spread."""
    if count < 2:
        return min(mean, 0.0), max(mean, 100.0)
    freedom = count - 1
    quantile = _Z + 2.4 / freedom + 3 / freedom**2 + 5.3 / freedom**4  # Within 2% of Student's.
    margin = quantile * math.sqrt(max(mean_square - mean**2, 0) / freedom)
    return mean - margin, mean + margin


def paired_accuracy(both: int, lost: int, gained: int, total: int) -> Accuracy:
    """From the samples that both models get right, only the float one, and only the quantized one.

    Only the samples on which the two differ say anything about the drop. The interval is Bonett and Price's: the Wald
    interval after adding one sample of each of those two kinds, which keeps it honest when there are few or none.
    """
    centre = (lost - gained) / (total + 2)
    margin = _Z * math.sqrt(((lost + gained + 2) / (total + 2) - centre**2) / (total + 2))
    shares = (both + lost) / total, (both + gained) / total, (lost - gained) / total
    return Accuracy(*(100 * share for share in (*shares, max(centre - margin, -1), min(centre + margin, 1))))

from collections import Counter

import numpy as np
import pytest

from quantkit.analysis.accuracy import ClassCounts, paired_accuracy


def accuracy(both, lost, gained, neither):
    return paired_accuracy(Counter({(1, 1): both, (1, 0): lost, (0, 1): gained, (0, 0): neither}))


def test_a_few_flips_each_way_are_noise_and_many_one_way_are_not():
    noise, loss = accuracy(800, 12, 8, 180), accuracy(800, 20, 1, 179)
    assert (noise.float_percent, noise.quantized_percent, noise.drop) == pytest.approx((81.2, 80.8, 0.4))
    assert not noise.is_significant
    assert loss.is_significant and loss.drop_low < loss.drop < loss.drop_high


def test_no_flips_in_a_few_samples_prove_little():
    assert accuracy(10, 0, 0, 0).drop_high > 20 > 0.1 > accuracy(10_000, 0, 0, 0).drop_high


@pytest.mark.parametrize(("samples", "at_most"), [(50, 1), (1000, 0.965)])
def test_the_interval_holds_the_true_drop_nineteen_times_in_twenty(samples, at_most):
    trials = np.random.default_rng(0).multinomial(samples, [0.8, 0.03, 0.01, 0.16], 2000)
    covered = [result.drop_low <= 2 <= result.drop_high for result in (accuracy(*trial) for trial in trials)]
    assert 0.94 < np.mean(covered) <= at_most


def test_ties_go_to_the_first_class_and_unsigned_scores_do_not_wrap():
    counts = ClassCounts()
    expected = np.uint8([[0, 9, 8, 7, 6, 5, 4], [0, 1, 2, 3, 4, 5, 6]])
    counts.add(expected, np.uint8([[0, 9, 9, 0, 0, 0, 0], [9, 9, 9, 9, 9, 9, 9]]), np.array([1, 6]))
    result = counts.result("scores", 7)
    assert (result.agreement_percent, result.top1.drop, result.top5.quantized_percent) == (50, 50, 50)

import numpy as np
import pytest
from scipy import stats

from quantkit.evaluation.intervals import mean_interval, paired_accuracy, share_interval


def accuracy(both, lost, gained, neither):
    return paired_accuracy(both, lost, gained, both + lost + gained + neither)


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


@pytest.mark.parametrize(("hits", "trials"), [(0, 1), (1, 4), (16, 16), (30, 900)])
def test_a_shares_interval_is_wilsons(hits, trials):
    expected = stats.binomtest(hits, trials).proportion_ci(method="wilson")
    assert share_interval(hits / trials, trials) == pytest.approx(100 * np.array(expected), abs=1e-4)


@pytest.mark.parametrize("count", [2, 3, 4, 8, 100])
def test_a_means_interval_is_students(count):
    values = np.random.default_rng(0).normal(size=count)
    low, high = mean_interval(values.mean(), np.square(values).mean(), count)
    assert high - low == pytest.approx(np.ptp(stats.ttest_1samp(values, 0).confidence_interval()), rel=0.02)

import numpy as np
import pytest

from quantkit.calibration.histogram import Histogram
from quantkit.calibration.ranges import percentile_range


def histogram_of(values):
    return Histogram.of(values, np.abs(values).max(initial=0))


def test_counts_equal_numpys_on_the_same_edges():
    values = np.random.default_rng(0).uniform(0.01, 7, 5000).astype(np.float32) * np.float32([1, -1] * 2500)
    counts, edges = histogram_of(values).bins(-np.inf, np.inf)
    # A negative value belongs to the bin that it closes, a positive one to the bin that it opens.
    nudged = values.astype(np.float64) * (1 + 1e-12)
    np.testing.assert_array_equal(counts, np.histogram(nudged, edges)[0])


@pytest.mark.parametrize("seed", range(5))
def test_merged_parts_equal_the_whole(seed):
    rng = np.random.default_rng(seed)
    parts = [(rng.normal(size=300) * size).astype(np.float32) for size in (0, 1e-42, 1e-9, 1, 30, 4e3)]
    merged = histogram_of(np.zeros(0, np.float32))
    for index in rng.permutation(len(parts)):
        merged.merge(histogram_of(parts[index]))
    whole = histogram_of(np.concatenate(parts))
    assert merged.first == whole.first
    np.testing.assert_array_equal(merged.counts, whole.counts)


def test_an_outlier_does_not_cost_the_bulk_its_resolution():
    values = np.append(np.linspace(0, 1, 10_000), 5000).astype(np.float32)
    assert percentile_range(*histogram_of(values).bins(0, 5000), 90) == pytest.approx((0.1, 0.9), abs=1e-3)


def test_the_part_of_a_large_tensor_covers_every_column():
    values = np.broadcast_to(np.arange(1, 65, dtype=np.float32), (1, 64, 64, 64))
    counts, _ = histogram_of(values).bins(1, 64)
    np.testing.assert_allclose(counts[counts > 0], np.full(64, 64 * 64), rtol=0.01)

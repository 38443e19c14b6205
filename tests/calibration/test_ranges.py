import numpy as np
import pytest

from quantkit.calibration.histogram import Histogram
from quantkit.calibration.ranges import entropy_range, mse_range, percentile_range
from quantkit.numerics.affine import Affine

RNG = np.random.default_rng(0)
DISTRIBUTIONS = {
    "normal": RNG.normal(size=60_000),
    "laplace": RNG.laplace(size=60_000),
    "heavy": RNG.standard_t(4, size=60_000),
    "relu": np.maximum(RNG.laplace(size=60_000) - 1, 0),
    "negative": -RNG.exponential(size=60_000) - 2,
    "uniform": RNG.uniform(-1, 3, size=60_000),
}


def bins(values):
    values = values.astype(np.float32)
    return Histogram.of(values, np.abs(values).max()).bins(float(values.min()), float(values.max()))


def squared_error(values, low, high):
    affine = Affine.covering(low, high, "uint8")
    return np.mean((affine.dequantize(affine.quantize(values)) - values) ** 2)


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_percentile_is_numpys(name):
    values = DISTRIBUTIONS[name]
    assert percentile_range(*bins(values), 99) == pytest.approx(np.percentile(values, [1, 99]), rel=0.004)
    assert percentile_range(*bins(values), 100) == pytest.approx((values.min(), values.max()))


@pytest.mark.parametrize("name", DISTRIBUTIONS)
@pytest.mark.parametrize("binned", [bins, lambda values: np.histogram(values, 4096)])
def test_mse_is_as_good_as_a_search_on_the_values(name, binned):
    values = DISTRIBUTIONS[name]
    shares = np.linspace(0.6, 1, 9)
    best = min(squared_error(values, a * values.min(), b * values.max()) for a in shares for b in shares)
    assert squared_error(values, *mse_range(*binned(values))) < 1.02 * best


def test_mse_finds_the_known_optimum_of_a_normal_distribution():
    edges = np.linspace(-9, 9, 9001)
    density = np.exp(-((edges[1:] + edges[:-1]) ** 2) / 8)
    # Max's uniform quantizer of 256 levels has a step of 0.0308 standard deviations.
    assert mse_range(density, edges) == pytest.approx((-3.92, 3.92), abs=0.05)


def test_entropy_cuts_outliers_and_keeps_the_bulk():
    low, high = entropy_range(*bins(np.append(DISTRIBUTIONS["normal"], [30, -25])))
    assert -9 < low < -3 and 3 < high < 9


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_entropy_clips_little(name):
    values = DISTRIBUTIONS[name].astype(np.float32)
    low, high = entropy_range(*bins(values))
    assert values.min() <= low < high <= values.max()
    assert np.mean((values < low) | (values > high)) < 0.002


def test_entropy_keeps_all_of_a_few_values():
    values = DISTRIBUTIONS["heavy"][:300].astype(np.float32)
    assert entropy_range(*bins(values)) == (values.min(), values.max())

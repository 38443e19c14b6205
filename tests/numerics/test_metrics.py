import math

import numpy as np
import pytest

from quantkit.numerics.metrics import ErrorEnergy


def energy_of(*pairs):
    energy = ErrorEnergy()
    for expected, actual in pairs:
        energy.add(np.asarray(expected), np.asarray(actual))
    return energy


def test_figures_by_hand():
    energy = energy_of(([3.0], [3.0]), ([4.0], [3.5]))
    assert energy.sqnr_db == pytest.approx(20)
    assert energy.cosine == pytest.approx(23 / (5 * math.sqrt(21.25)))
    assert energy.largest_error == 0.5


def test_merging_in_any_order_gives_the_same_bits():
    rng = np.random.default_rng(0)
    pairs = [rng.normal(size=(2, 50)) * 10.0 ** rng.integers(-9, 9) for _ in range(30)]
    merged = energy_of(*pairs[:19:-1])
    merged.merge(energy_of(*pairs[:20]))
    assert merged == energy_of(*pairs)


def test_integers_do_not_wrap():
    assert energy_of((np.uint8([10]), np.uint8([9]))).sqnr_db == pytest.approx(20)


@pytest.mark.parametrize(
    ("expected", "actual", "sqnr_db", "cosine"),
    [
        ([1.0], [1.0], math.inf, 1),
        ([0.0], [0.0], math.inf, 1),
        ([], [], math.inf, 1),
        ([0.0], [1.0], -math.inf, 0),
        ([1.0], [0.0], 0, 0),
        ([1.0], [np.nan], -math.inf, -1),
        ([1.0], [np.inf], -math.inf, -1),
        ([-np.inf, 1.0], [-np.inf, 0.9], 20, 1),
    ],
)
def test_degenerate_tensors(expected, actual, sqnr_db, cosine):
    energy = energy_of((expected, actual))
    assert (energy.sqnr_db, energy.cosine) == pytest.approx((sqnr_db, cosine))


def test_shapes_never_broadcast():
    with pytest.raises(ValueError, match="Shapes differ"):
        energy_of((np.ones((3, 1)), np.ones(3)))


def test_every_value_of_a_large_tensor_counts():
    expected, actual = np.full(200_001, 2.0), np.full(200_001, 2.0)
    actual[[0, 65_536, -1]] = 1
    assert energy_of((expected, actual)).sqnr_db == pytest.approx(10 * math.log10(4 * 200_001 / 3))

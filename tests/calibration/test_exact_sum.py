import math

import numpy as np

from quantkit.calibration.exact_sum import ExactSum


def summed(rows):
    total = ExactSum(rows.shape[1])
    total.add(rows)
    return total


def test_small_terms_survive_beside_large_ones():
    rows = np.float32([[1e30, 0], [1e-30, 1e-45], [-1e30, 0]])
    assert summed(rows).total().tolist() == rows[1].tolist()


def test_any_order_and_grouping_gives_the_same_bits():
    rng = np.random.default_rng(0)
    rows = (rng.normal(size=(200, 5)) * 10.0 ** rng.integers(-20, 20, (200, 5))).astype(np.float32)
    merged = ExactSum(5)
    for part in np.array_split(rng.permutation(rows), 7):
        merged.merge(summed(part))
    assert merged.total().tolist() == summed(rows).total().tolist()
    np.testing.assert_allclose(merged.total(), [math.fsum(column) for column in rows.T.tolist()], rtol=1e-14)

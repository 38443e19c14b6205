from fractions import Fraction
from math import floor

import numpy as np
import pytest

from quantkit.numerics.multiplier import fixed_point
from quantkit.numerics.rounding import round_in_float, round_once, round_twice


@pytest.mark.parametrize(
    ("accumulator", "real", "once", "twice", "in_float"),
    [(-10, 0.25, -2, -3, -2), (10, 0.25, 3, 3, 2), (1, 0.25, 0, 1, 0), (4, 0.725, 2, 3, 3), (7, 2.0, 14, 14, 14)],
)
def test_where_the_rules_differ(accumulator, real, once, twice, in_float):
    accumulator, real = np.array([accumulator]), np.array([real], np.float32)
    assert round_once(accumulator, *fixed_point(real)) == once
    assert round_twice(accumulator, *fixed_point(real)) == twice
    assert round_in_float(accumulator, real) == in_float


def test_one_rounding_is_the_exact_product_with_halves_going_up():
    rng = np.random.default_rng(0)
    reals, sums = np.exp2(rng.uniform(-45, -1, 500)).astype(np.float32), rng.integers(-(2**31), 2**31, 500)
    exact = [
        floor(Fraction(float(real)) * int(total) + Fraction(1, 2)) for real, total in zip(reals, sums, strict=True)
    ]
    assert round_once(sums, *fixed_point(reals)).tolist() == exact

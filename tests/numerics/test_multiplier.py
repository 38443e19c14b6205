import numpy as np

from quantkit.numerics.multiplier import fixed_point, fixed_point_reciprocal


def test_multiplier_and_shift():
    multiplier, shift = fixed_point(np.array([1, 0.75, 0.1, 0], np.float32))
    assert multiplier.tolist() == [2**30, 3 * 2**29, 1717986944, 0]
    assert shift.tolist() == [-1, 0, 3, 0]


def test_reciprocals_are_right_to_float32_precision():
    count = np.arange(1, 70000)
    multiplier, shift = fixed_point_reciprocal(count)
    np.testing.assert_allclose(multiplier / np.exp2(31.0 + shift), 1 / count, rtol=2**-23)

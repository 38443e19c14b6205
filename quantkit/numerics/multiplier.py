"""Real multipliers as the 31-bit fixed-point fraction and shift that ACL uses."""

import numpy as np

from quantkit.numerics.affine import Array
from quantkit.numerics.rounding import round_half_away


def real_multiplier(input_scale: float, weight_scale: Array, output_scale: float) -> Array:
    """input * weight / output as two float32 operations in this order; double precision gives other outputs."""
    with np.errstate(over="ignore"):
        return np.asarray(np.float32(input_scale) * weight_scale.astype(np.float32) / np.float32(output_scale))


def fixed_point(real: Array) -> tuple[Array, Array]:
    """(multiplier, shift) with real = multiplier * 2^-31 * 2^-shift exactly. A negative shift goes left."""
    fraction, exponent = np.frexp(real.astype(np.float32))
    return (fraction.astype(np.float64) * 2**31).astype(np.int32), (-exponent).astype(np.int32)


def fixed_point_reciprocal(count: Array) -> tuple[Array, Array]:
    """(multiplier, shift) by which ACL's average pool divides a sum of `count` values."""
    shift = np.ceil(np.log2(count)).astype(np.int32) - 1
    unit = np.exp2(31.0 + shift)
    tabulated = round_half_away(unit / count) + np.isin(count, (3, 6))
    computed = (np.float32(1) / count.astype(np.float32)) * unit
    return np.minimum(np.where(count <= 9, tabulated, computed), 2**31 - 1).astype(np.int32), shift

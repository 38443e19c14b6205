"""ACL's operators on one 8-bit tensor, as functions from levels to levels. The engine tabulates them."""

from collections.abc import Callable
from math import erf

import numpy as np

from quantkit.numerics.affine import Affine, Array
from quantkit.numerics.rounding import fma, round_half_away


def _rounded_once(function: Callable[[Array], Array], x: Array) -> Array:
    """The C library's float32 functions are all but correctly rounded, which numpy's are not."""
    return function(x.astype(np.float64)).astype(np.float32)


# Each takes real values and the activation's parameters, and has ACL's order of float32 operations.
ACTIVATIONS: dict[str, Callable[..., Array]] = {
    "Clip": lambda x, low, high: np.clip(x, np.float32(low), np.float32(high)),
    "Gelu": lambda x: x * (0.5 * (1 + _rounded_once(np.vectorize(erf), x / np.float32(2**0.5)))),
    "HardSwish": lambda x: x * (np.clip(x + 3, 0, 6) * np.float32(1 / 6)),
    "LeakyRelu": lambda x, slope: np.where(x > 0, x, x * np.float32(slope)),
    "Sigmoid": lambda x: 1 / (1 + _rounded_once(np.exp, -x)),
    "Tanh": lambda x: _rounded_once(np.tanh, x),
}


def activate(function: Callable[[Array], Array], source: Affine, target: Affine, levels: Array) -> Array:
    """The activation of the real values, quantized with halves going away from zero."""
    steps = function(source.dequantize(levels)) / np.float32(target.scale)
    return _saturated(round_half_away(steps) + target.zero_point, target)


def rectify(source: Affine, target: Affine, levels: Array) -> Array:
    """A Relu that no layer takes in."""
    ratio = np.float32(source.scale) / np.float32(target.scale)
    offset = fma(-source.zero_point, ratio, target.zero_point)
    return _saturated(round_half_away(np.maximum(levels, source.zero_point) * ratio + offset), target)


def requantize(source: Affine, target: Affine, levels: Array) -> Array:
    """A QuantizeLinear of levels that have another scale or zero point."""
    if source.scale == target.scale:
        return _saturated(levels.astype(np.int32) - source.zero_point + target.zero_point, target)
    scale, new_scale = np.float32(source.scale), np.float32(target.scale)
    offset = target.zero_point - source.zero_point * scale / new_scale
    return _saturated(np.rint(levels * (1 / (new_scale / scale)) + offset), target)


def _saturated(levels: Array, target: Affine) -> Array:
    return np.asarray(np.clip(levels, *target.levels), target.dtype)

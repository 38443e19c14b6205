"""Output scales at which ACL's truncations cut nothing off. They are a little coarser than the ranges ask for."""

import math
from dataclasses import replace

import numpy as np

from quantkit.numerics.affine import Affine

_MUL_FRACTION_BITS = 18
# ACL computes in float32, which must not land just below the whole number.
_MARGIN = 1 + 2**-18


def for_pool(source: Affine, output: Affine) -> Affine:
    """A rescaling pool truncates the input's zero point times the ratio of the scales."""
    return _whole(output, abs(source.zero_point) * source.scale)


def for_product(first: Affine, second: Affine, output: Affine) -> Affine:
    """A Mul truncates its multiplier to 18 bits."""
    return _whole(output, first.scale * second.scale * 2**_MUL_FRACTION_BITS)


def for_softmax(logits: Affine, count: int) -> Affine:
    """A Softmax of `count` values takes none to be over 127 steps below the largest.

    Either none is that far below, or all that are must together come to less than one step of the result.
    """
    scale = min(2 * logits.scale, max(logits.scale, math.log(256 * count) / 127))
    return replace(logits, scale=float(np.float32(scale)))


def _whole(output: Affine, numerator: float) -> Affine:
    """With the nearest scale above that goes into the numerator a whole number of times."""
    times = math.floor(numerator / output.scale / _MARGIN)
    return replace(output, scale=float(np.float32(numerator / times / _MARGIN))) if times else output

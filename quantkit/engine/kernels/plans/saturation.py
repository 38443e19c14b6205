"""What the weights prove about sums in int16, and so which instruction is exact for them."""

from collections.abc import Sequence

import numpy as np

from quantkit.engine.kernels.code.dots import Dot
from quantkit.engine.kernels.code.tile import CHAIN, UNCHAINED
from quantkit.numerics.affine import Array


def fastest_dot(dots: Sequence[Dot], weights: Array) -> Dot:
    """The first instruction that is exact for centred weights [..., run], whose runs it takes from their start."""
    low, high = int(weights.min()), int(weights.max())
    for dot in dots[:-1]:
        saturates = dot.sums_in_int16 and max(-low, high) > 64 and not _pairs_fit(weights)
        wraps = dot.sums_two_in_int16 and low == -128 and _least_twice(weights)
        if low >= -128 and high <= 127 and not saturates and not wraps:
            return dot
    return dots[-1]


def chained(bias: Array, weights: Array) -> tuple[Array, Array]:
    """Panels [panel, row, channel] with a row of starting values before each chain, which the bias takes back.

    An int16 lane sums to between 255 times its negative weights and 255 times its positive ones. That fits if their
    sizes add up to 257 or less, provided that the least sum lands on the least int16.
    """
    panels, steps, width = weights.shape
    whole = steps - steps % CHAIN
    chains = np.ascontiguousarray(weights[:, :whole]).reshape(panels, -1, CHAIN, width)
    levels = chains.view(np.int8)
    sizes, totals = (_lane_sums(values) for values in (np.abs(levels).view(np.uint8), levels))
    fits = sizes.max(2, keepdims=True) <= 257
    starts = np.where(fits, ((sizes - totals) // 2 * 255) ^ np.int16(-(2**15)), UNCHAINED)
    taken = (starts * fits).sum(1, np.int32, keepdims=True)
    records = np.concatenate([starts.view(np.int32)[:, :, None], chains], 2).reshape(panels, -1, width)
    return bias - taken[..., ::2] - taken[..., 1::2], np.concatenate([records, weights[:, whole:]], 1)


def _lane_sums(values: Array) -> Array:
    """Bytes [panel, chain, step, byte] summed over the steps and over neighbouring bytes."""
    by_byte = values.sum(2, np.int16)
    return np.asarray(by_byte[..., ::2] + by_byte[..., 1::2])


def _pairs_fit(weights: Array) -> bool:
    """Whether 255 times two neighbours always fits int16. A single int8 weight does, and so do opposite signs."""
    paired = weights.shape[-1] // 2 * 2
    return bool(np.abs(weights[..., 0:paired:2] + weights[..., 1:paired:2]).max(initial=0) <= 128)


def _least_twice(weights: Array) -> bool:
    """Whether -128 may meet -128 in a lane, the only way for two signed products to pass int16."""
    least = weights == -128
    return any((least[..., apart:] & least[..., :-apart]).any() for apart in (1, 2, 4, 8))

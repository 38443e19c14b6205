"""An output stage as one or two fused multiply-adds on the sums' own bits. docs/arithmetic.md derives it.

A sum plus a large offset is also a float32 between 2^23 and 2^24. Times the scale, the offset is to be so nearly whole
that the multiply-add's constant takes it back, and no step of the output moves.
"""

from typing import NamedTuple

import numpy as np

from quantkit.engine.ops.output_stage import Requantize
from quantkit.numerics.affine import Array
from quantkit.numerics.rounding import ROUNDER, fma

_BINADE = 2**23
_BINADE_BITS = 0x4B000000
# About one offset in 128 fits, so they are tried in rounds, each for the channels that are left.
_ROUNDS = (64, 192, 768, 3072, 12288)


class Fit(NamedTuple):
    """For the channels that are `exact`: what to add to the bias, then a factor and an addend for each multiply-add."""

    offset: Array
    parameters: tuple[Array, ...]
    exact: Array


def fits(stage: Requantize, zero_point: int, least: Array, greatest: Array) -> list[Fit]:
    """The fit with one multiply-add and, if the rule rounds twice, that with two."""
    shift = stage.shift.clip(1, 62)
    scale, unit = np.ldexp(stage.multiplier.astype(np.float64), -31 - shift), np.exp2(shift)
    fraction, usable = scale * unit, (shift == stage.shift) & (stage.multiplier > 0)
    levels = np.arange(stage.low + 1, stage.high + 1)[:, None] - stage.zero_point
    # Each level begins where the sum times the fraction reaches its edge.
    edges = (levels - 0.5) * unit + (np.where(levels > 0, -0.5, 0.5) if stage.rule == "double" else 0)
    steps = _Steps(np.ceil(edges / np.maximum(fraction, 0.5)), least, greatest)
    offset, whole, found = steps.offset(scale, levels - 0.5)
    lines = [(offset, [scale, ROUNDER + zero_point - whole], found & usable)]
    if stage.rule == "double":
        offset, whole, found = steps.offset(fraction, edges)
        # The second factor's excess sends halves away from zero, and adds back the 3 that the first addend lacks.
        second = [(1 + 2**-22) / unit, ROUNDER + zero_point - ROUNDER / unit]
        lines.append((offset, [fraction, ROUNDER - 3 - whole, *second], found & usable & (shift >= 3) & (shift <= 13)))
    return [_within_int16(*line, least, greatest) for line in lines]


class _Steps:
    """The sums on both sides of each step of the output, [step, channel], as far as any input reaches them."""

    def __init__(self, firsts: Array, least: Array, greatest: Array) -> None:
        self.above = np.where(firsts <= greatest, np.maximum(firsts, least), np.inf)
        self.below = np.where(firsts > least, np.minimum(firsts - 1, greatest), -np.inf)
        self.lowest = np.clip(firsts.min(0, initial=np.inf) - 1, least, greatest)
        self.highest = np.clip(firsts.max(0, initial=-np.inf), least, greatest)

    def offset(self, slope: Array, edges: Array) -> tuple[Array, Array, Array]:
        """An offset and a whole number with (sum + offset) * slope - whole on the same side of each edge as before."""
        slope = np.maximum(slope, 2.0**-64)
        low = (edges - self.above * slope).max(0, initial=-1)
        high = (edges - self.below * slope).min(0, initial=1)
        first, last = _BINADE - self.lowest, 2 * _BINADE - 1 - self.highest
        start = np.floor(first * slope - high)
        offset, whole, found = first.copy(), start.copy(), np.zeros(len(slope), bool)
        for count in _ROUNDS:
            (left,) = np.nonzero(~found & (low < high) & (start + low < last * slope))
            wholes = start[left] + np.arange(count)[:, None]
            offsets = np.maximum(np.floor((wholes + low[left]) / slope[left]) + 1, first[left])
            error = offsets * slope[left] - wholes
            good = (error > low[left]) & (error < high[left]) & (offsets <= last[left])
            best = good.argmax(0), np.arange(len(left))
            offset[left], whole[left], found[left] = offsets[best], wholes[best], good[best]
            start += count
        return np.where(found, offset, first), whole, found


def _within_int16(offset: Array, parameters: list[Array], found: Array, least: Array, greatest: Array) -> Fit:
    """Only the low half of the result is kept. Results rise with the sum, also where that leaves its binade."""
    numbers = tuple(values.astype(np.float32) for values in parameters)
    offset = offset.astype(np.int64) + _BINADE_BITS - _BINADE
    bits = np.stack([least, greatest]) + offset
    ends = bits.clip(0, 0x60000000).astype(np.int32).view(np.float32)
    for factor, addend in zip(numbers[::2], numbers[1::2], strict=True):
        ends = fma(ends, factor, addend)
    inside = (bits >= 0) & (bits <= 0x60000000) & (np.abs(ends - ROUNDER) < 2**15)
    return Fit(offset.astype(np.int32), numbers, found & inside.all(0))

"""What becomes of int32 accumulators, whose last axis is the channel."""

from dataclasses import dataclass

import numpy as np

from quantkit.numerics.affine import Array, LevelType
from quantkit.numerics.rounding import Rule, fma, round_half_away, round_in_float, round_once, round_twice


@dataclass(frozen=True, eq=False)
class Requantize:
    """clamp(round(accumulator * scale) + zero_point, low, high), where scale = multiplier * 2^-31 * 2^-shift.

    The "quotient" rule divides by the scale instead, and the "line" rules add a float32 `offset` before they round.
    """

    rule: Rule
    multiplier: Array
    shift: Array
    zero_point: int
    low: int
    high: int
    dtype: LevelType
    offset: float = 0.0

    @property
    def scale(self) -> Array:
        """The multiplier as a float32."""
        return np.asarray(np.ldexp(self.multiplier.astype(np.float64), -31 - self.shift), np.float32)

    def apply(self, accumulator: Array) -> Array:
        """8-bit levels."""
        if self.rule == "float":
            steps = round_in_float(accumulator, self.scale)
        elif self.rule == "line":
            steps = np.rint(accumulator.astype(np.float32) * self.scale + self.offset)
        elif self.rule == "line by fma":
            steps = np.rint(fma(accumulator.astype(np.float32), self.scale, self.offset))
        elif self.rule == "quotient":
            steps = round_half_away(accumulator.astype(np.float32) / self.scale)
        else:
            steps = (round_once if self.rule == "single" else round_twice)(accumulator, self.multiplier, self.shift)
        return np.asarray(np.clip(steps + self.zero_point, self.low, self.high), self.dtype)


@dataclass(frozen=True, eq=False)
class ToFloat:
    """clamp(float32(accumulator) * scale + bias, low, high), each operation rounded to float32."""

    scale: Array
    bias: Array
    low: float
    high: float

    def apply(self, accumulator: Array) -> Array:
        """Real values."""
        return np.asarray(np.clip(accumulator.astype(np.float32) * self.scale + self.bias, self.low, self.high))


@dataclass(frozen=True)
class KeepInt32:
    """The accumulator itself, as ConvInteger returns it."""

    def apply(self, accumulator: Array) -> Array:
        """The sums."""
        return accumulator.astype(np.int32)


OutputStage = Requantize | ToFloat | KeepInt32

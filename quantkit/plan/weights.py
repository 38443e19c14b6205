"""Weight encodings, and the grid of levels that an encoding gives a layer."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from quantkit.numerics.affine import Affine, Array, LevelType, steps_of

# Half of int32, which leaves room for rounding and for the corrections that fitting makes.
_ACCUMULATOR_LIMIT = 2.0**30
_SMALLEST_SCALE = 1e-20


@dataclass(frozen=True)
class WeightLevels:
    """Weights take the levels from -limit to limit. As uint8 they are stored 128 higher."""

    limit: int
    dtype: LevelType | Literal["int4"]


# -128 is left out because one of ACL's kernels overflows on two products of -128 * -128.
INT8 = WeightLevels(127, "int8")
UINT8 = WeightLevels(127, "uint8")
INT4 = WeightLevels(7, "int4")


@dataclass(frozen=True)
class Encoding:
    """How one layer stores its weights and bias."""

    levels: WeightLevels
    per_channel: bool
    symmetric: bool = True
    float_bias: bool = False
    # Weights that share a scale along a row; 0 for the whole row.
    block: int = 0


@dataclass(frozen=True)
class Grid:
    """Weights are `scale` times a whole number from `low` to `high`. `scale` is [groups, outputs, 1 or blocks]."""

    scale: Array
    low: int
    high: int
    zero_point: int = 0
    block: int = 0

    def steps(self, depth: int) -> Array:
        """The scale of every weight of [groups, outputs, depth]."""
        if self.block:
            return np.repeat(self.scale, self.block, axis=2)[..., :depth]
        return np.broadcast_to(self.scale, (*self.scale.shape[:2], depth))

    def nearest(self, weights: Array) -> Array:
        """The nearest whole numbers, still as floats."""
        levels = weights / self.steps(weights.shape[2])
        return np.asarray(np.clip(np.rint(levels, out=levels), self.low, self.high, out=levels))


@dataclass(frozen=True)
class QuantizedWeights:
    """A layer's levels as [groups, outputs, depth] without the zero point, and its bias in real units."""

    grid: Grid
    levels: Array
    bias: Array | None

    @property
    def real(self) -> Array:
        """The weights that the levels stand for."""
        return np.asarray(self.levels * self.grid.steps(self.levels.shape[2]), np.float32)


def covering_grid(weights: Array, bias: Array | None, encoding: Encoding, source: Affine | None) -> Grid:
    """The finest grid that holds [groups, outputs, depth] weights and cannot overflow an int32 sum over `source`."""
    limit, sizes = encoding.levels.limit, np.abs(weights)
    if encoding.block:
        scale = np.maximum.reduceat(sizes, np.arange(0, weights.shape[2], encoding.block), axis=2) / limit
        return Grid(np.maximum(scale, _SMALLEST_SCALE), -limit, limit, block=encoding.block)
    low, high = min(float(weights.min()), 0.0), max(float(weights.max()), 0.0)
    largest = sizes.max(axis=2, keepdims=True)
    scale = largest / limit if encoding.symmetric else np.full_like(largest, (high - low) / (2 * limit))
    if source is not None:
        # Wider inputs are multiplied a byte at a time.
        worst_sum = float(steps_of("uint8")) * sizes.sum(axis=2, keepdims=True)
        if bias is not None and not encoding.float_bias:
            worst_sum = worst_sum + np.abs(bias).reshape(scale.shape).astype(float) / source.scale
        scale = np.maximum(scale, worst_sum / _ACCUMULATOR_LIMIT)
    scale = np.maximum(scale, _SMALLEST_SCALE if encoding.per_channel else max(scale.max(), _SMALLEST_SCALE))
    zero_point = 0 if encoding.symmetric else round(-low / float(scale.max())) - limit
    return Grid(scale.astype(np.float32), -limit - zero_point, limit - zero_point, zero_point)

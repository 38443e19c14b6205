"""What is known about one tensor after any number of samples. Merging is exact, so its order does not matter."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quantkit.calibration.exact_sum import ExactSum
from quantkit.calibration.histogram import Histogram
from quantkit.numerics.affine import Array

# The last axis of a tensor's reductions, which have the shape [rows, channels, 4].
LOW, HIGH, SUM, SQUARES = range(4)
MAX_CHANNELS = 1 << 15


@dataclass
class ChannelStatistics:
    """Extremes and moments for each index of axis 1. `sums` holds the values' sums, then their squares'."""

    low: Array
    high: Array
    count: int
    sums: ExactSum

    @classmethod
    def of(cls, reductions: Array, count: int) -> "ChannelStatistics":
        """From reductions over `count` values a channel."""
        figures = reductions.transpose(2, 0, 1)
        sums = ExactSum(2 * reductions.shape[1])
        sums.add(np.concatenate([figures[SUM], figures[SQUARES]], axis=1))
        return cls(figures[LOW].min(axis=0, initial=np.inf), figures[HIGH].max(axis=0, initial=-np.inf), count, sums)

    def merge(self, other: "ChannelStatistics") -> None:
        """Count all that `other` has counted."""
        self.low, self.high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        self.count += other.count
        self.sums.merge(other.sums)

    def moments(self) -> tuple[Array, Array]:
        """The mean and the variance, held to what the extremes allow, so that a constant channel's are exact."""
        mean, mean_square = self.sums.total().reshape(2, -1) / self.count
        widest = (self.high.astype(np.float64) - self.low) ** 2 / 4
        return np.clip(mean, self.low, self.high), np.clip(mean_square - mean**2, 0, widest)


@dataclass
class TensorStatistics:
    """`shape` is that of the largest batch. `low` exceeds `high` while no value has been seen."""

    shape: tuple[int, ...]
    low: float
    high: float
    channels: ChannelStatistics | None
    histogram: Histogram | None = None

    @classmethod
    def of(cls, shape: tuple[int, ...], covered: int, reductions: Sequence[Array]) -> "TensorStatistics":
        """From the reductions, each of `covered` values, of batches in which the tensor had this shape."""
        rows = np.concatenate(reductions)
        has_channels = len(shape) >= 2 and shape[1] <= MAX_CHANNELS and np.isfinite(rows[..., SQUARES]).all()
        channels = ChannelStatistics.of(rows, len(rows) * covered) if has_channels else None
        low, high = rows[..., LOW].min(initial=np.inf), rows[..., HIGH].max(initial=-np.inf)
        return cls(shape, float(low), float(high), channels)

    def merge(self, other: "TensorStatistics") -> None:
        """Count all that `other` has counted."""
        if self.channels and other.channels and self.shape[1] == other.shape[1]:
            self.channels.merge(other.channels)
        else:
            self.channels = None
        if self.histogram and other.histogram:
            self.histogram.merge(other.histogram)
        self.shape = max(self.shape, other.shape, key=lambda shape: (math.prod(shape), shape))
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)

"""One tensor's entry in a calibration table."""

from dataclasses import dataclass

import numpy as np

from quantkit.calibration.ranges import entropy_range, mse_range, percentile_range
from quantkit.calibration.summary import TensorStatistics
from quantkit.numerics.affine import Array
from quantkit.options.calibration import DEFAULT_PERCENTILE, CalibrationOptions


@dataclass(frozen=True, eq=False)
class TensorRange:
    """`low` and `high` come from the range method. The channel figures, along axis 1, are never clipped.

    A tensor without a steady axis 1 has no channel figures. `shape` is that of the largest batch. Every figure is a
    float32, so that a table read from its file equals the one that was written.
    """

    low: float
    high: float
    shape: tuple[int, ...]
    channel_low: Array | None = None
    channel_high: Array | None = None
    channel_mean: Array | None = None
    channel_variance: Array | None = None

    @classmethod
    def of(cls, statistics: TensorStatistics, options: CalibrationOptions) -> "TensorRange":
        """Apply the range method. A tensor that was always empty gets the range [0, 0]."""
        if statistics.low > statistics.high:
            return cls(0.0, 0.0, statistics.shape)
        # Adding zero turns -0 into 0: which of the two is the extreme depends on the order of the samples.
        low, high = (float(np.float32(end)) + 0.0 for end in _chosen_range(statistics, options))
        channels = statistics.channels
        figures = (channels.low, channels.high, *channels.moments()) if channels else ()
        return cls(low, high, statistics.shape, *(figure.astype(np.float32) + 0 for figure in figures))

    def of_group(self, group: int, groups: int) -> "TensorRange":
        """The entry of one of so many equal groups of the channels."""
        return self.of_channels(np.split(np.arange(self.shape[1]), groups)[group])

    def of_channels(self, channels: Array) -> "TensorRange":
        """The entry of a tensor that holds these channels."""
        shape = (self.shape[0], len(channels), *self.shape[2:])
        if self.channel_low is None:
            return TensorRange(self.low, self.high, shape)
        figures = np.array([self.channel_low, self.channel_high, self.channel_mean, self.channel_variance])
        low, high, *moments = figures[:, channels]
        ends = max(self.low, float(low.min())), min(self.high, float(high.max()))
        return TensorRange(*ends, shape, low, high, *moments)


def _chosen_range(statistics: TensorStatistics, options: CalibrationOptions) -> tuple[float, float]:
    if statistics.histogram is None or statistics.low == statistics.high:
        return statistics.low, statistics.high
    counts, edges = statistics.histogram.bins(statistics.low, statistics.high)
    if options.method == "percentile":
        low, high = percentile_range(counts, edges, options.percentile or DEFAULT_PERCENTILE)
    else:
        low, high = (entropy_range if options.method == "entropy" else mse_range)(counts, edges)
    # A range without width would erase a tensor whose few other values are all that it says.
    return (low, high) if low < high else (statistics.low, statistics.high)

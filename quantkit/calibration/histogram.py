"""A histogram whose bins are fixed in advance, so that histograms of different samples merge exactly.

A value's bin is its sign, its exponent and the first 8 bits of its mantissa. Bins are thus 0.2 to 0.4% wide at every
size, and one outlier does not cost the bulk its resolution. The 16 octaves below the largest value are kept; all that
is smaller shares the bin at zero.
"""

import math
from dataclasses import dataclass

import numpy as np

from quantkit.numerics.affine import Array

_DROPPED_BITS = 15
_BINS_PER_OCTAVE = 1 << (23 - _DROPPED_BITS)
_BINS = 16 * _BINS_PER_OCTAVE
MAX_COUNTED_VALUES = 1 << 16


def _stride(size: int) -> int:
    """A step that shares no factor with the tensor's dimensions, and so visits every channel, row and column."""
    stride = -(-size // MAX_COUNTED_VALUES)
    while math.gcd(stride, size) > 1:
        stride += 1
    return stride


@dataclass
class Histogram:
    """`counts[0]` holds the positive values and `counts[1]` the negative, by magnitude from bin `first` up."""

    first: int
    counts: Array

    @classmethod
    def of(cls, values: Array, largest: float) -> "Histogram":
        """Count finite values of at most `largest` in size; of a large tensor, an evenly spread part stands for all."""
        stride = _stride(values.size) if values.size else 1
        bits = np.ascontiguousarray(values.reshape(-1)[::stride], np.float32).view(np.int32)
        top = int(np.float32(abs(largest)).view(np.int32)) >> _DROPPED_BITS
        first = max(top + 1 - _BINS, 0)
        bins = (bits & 0x7FFFFFFF) >> _DROPPED_BITS
        bins -= first
        np.maximum(bins, 0, out=bins)
        bins += (bits >> 31) & _BINS
        return cls(first, np.bincount(bins, minlength=2 * _BINS).reshape(2, _BINS) * stride)

    def merge(self, other: "Histogram") -> None:
        """Count all that `other` has counted."""
        first = max(self.first, other.first)
        self.first, self.counts = first, self._counts_from(first) + other._counts_from(first)

    def _counts_from(self, first: int) -> Array:
        shift = min(first - self.first, _BINS - 1)
        if not shift:
            return self.counts
        counts = np.zeros_like(self.counts)
        counts[:, 0] = self.counts[:, : shift + 1].sum(axis=1)
        counts[:, 1 : _BINS - shift] = self.counts[:, shift + 1 :]
        return counts

    def bins(self, low: float, high: float) -> tuple[Array, Array]:
        """Counts and ascending edges, as numpy.histogram gives them, with the edges held to the true extremes."""
        codes = np.arange(self.first + 1, self.first + _BINS + 1, dtype=np.int32) << _DROPPED_BITS
        sizes = codes.view(np.float32).astype(np.float64)
        # The values around zero are nearly all exact zeros, so they get a bin without width between two empty ones.
        edges = np.concatenate([-sizes[::-1], [0.0, 0.0], sizes])
        positive, negative = self.counts
        counts = np.concatenate([negative[:0:-1], [0, positive[0] + negative[0], 0], positive[1:]])
        return counts, np.clip(edges, low, high)

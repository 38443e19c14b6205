"""Range methods. Each is a plain function of a histogram in numpy.histogram's form; bins may differ in width."""

import numpy as np

from quantkit.numerics.affine import Array

Range = tuple[float, float]
_FINE_BINS_PER_LEVEL = 8
# With fewer values than this for each fine bin, a divergence measures chance and not the distribution.
_LEAST_COUNT_PER_BIN = 4


def _running(values: Array) -> Array:
    return np.concatenate([[0.0], np.cumsum(values, dtype=np.float64)])


def percentile_range(counts: Array, edges: Array, percentile: float) -> Range:
    """The range that has `percentile` percent of the values below its top, and as many above its bottom."""
    tail = counts.sum() * (100 - percentile) / 100
    return _after_tail(counts, edges, tail), _after_tail(counts[::-1], edges[::-1], tail)


def _after_tail(counts: Array, edges: Array, tail: float) -> float:
    running = _running(counts)
    index = int(np.searchsorted(running, tail)) - 1
    if index < 0:
        return float(edges[0])
    return float(edges[index] + (edges[index + 1] - edges[index]) * (tail - running[index]) / counts[index])


def mse_range(counts: Array, edges: Array, levels: int = 256) -> Range:
    """The range with the least squared error, from clipping and from rounding to `levels` levels that include zero.

    Counts may be weights. A clipped value errs by its distance to the range, one within half a step of zero by its own
    size, and any other by a uniform part of the step.
    """
    centres = (np.asarray(edges[:-1], np.float64) + edges[1:]) / 2
    running = np.stack([_running(counts * centres**power) for power in range(3)])

    def error(low: Array, high: Array) -> Array:
        step = (high - low) / (levels - 1)
        cuts = (low, np.maximum(low, -step / 2), np.minimum(high, step / 2), high)
        under, below_zero, above_zero, within = (running[:, np.searchsorted(centres, cut)] for cut in cuts)
        over, near_zero = running[:, -1:] - within, above_zero - below_zero
        clipped = sum(sums[2] - 2 * end * sums[1] + end**2 * sums[0] for sums, end in ((under, low), (over, high)))
        return np.asarray(clipped + near_zero[2] + (within[0] - under[0] - near_zero[0]) * step**2 / 12)

    shrinking = np.exp2(-np.arange(512) / 64)
    lows, highs = min(float(edges[0]), 0.0) * shrinking, max(float(edges[-1]), 0.0) * shrinking
    low, high = lows[:1], highs[:1]
    for _ in range(3):
        high = highs[[error(low, highs).argmin()]]
        low = lows[[error(lows, high).argmin()]]
    return max(float(low[0]), float(edges[0])), min(float(high[0]), float(edges[-1]))


def entropy_range(counts: Array, edges: Array, levels: int = 256) -> Range:
    """The range, cut at one magnitude on both sides, whose levels lose the least information about the distribution.

    The loss is the Kullback-Leibler divergence of the clipped histogram from its copy at one bin a level. A bin without
    width holds one exact value, such as the zeros after a ReLU, and says nothing about resolution, so it is left out.
    """
    low, high = float(edges[0]), float(edges[-1])
    running = _running(np.where(np.diff(edges) > 0, counts, 0))
    if running[-1] < levels * _FINE_BINS_PER_LEVEL * _LEAST_COUNT_PER_BIN:
        return low, high
    fine = np.linspace(min(low, 0), max(high, 0), levels * _FINE_BINS_PER_LEVEL + 1)
    below = np.interp(fine, edges, running)
    cuts = np.abs(fine).max() * np.exp2(-np.arange(64) / 16)
    spans = [(int(np.searchsorted(fine, -cut)), int(np.searchsorted(fine, cut, "right"))) for cut in cuts]
    # With less than two bins a level, the copy is too much like the original to be judged by.
    spans = [(start, stop) for start, stop in spans if stop - start > 2 * levels]
    start, stop = min(spans, key=lambda span: _divergence(below[span[0] : span[1]], running[-1], levels))
    return max(float(fine[start]), low), min(float(fine[stop - 1]), high)


def _divergence(below: Array, total: float, levels: int) -> float:
    """The loss of a range, given the number of values below each of its bins' edges."""
    kept = np.maximum(np.diff(below), 0)
    clipped = kept.copy()
    clipped[0] += below[0]
    clipped[-1] += total - below[-1]
    used = clipped > 0
    level = (np.arange(kept.size) * levels // kept.size)[used]
    copy = np.bincount(level, kept[used])[level] / np.bincount(level)[level]
    # The copy is not scaled up to make good what was clipped: that is loss too.
    return float(np.sum(clipped[used] * np.log(clipped[used] / np.maximum(copy, 1e-3))))

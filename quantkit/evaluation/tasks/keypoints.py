"""Landmarks and poses: how far the points move, against the size of what they mark."""

from dataclasses import dataclass

import numpy as np

from quantkit.evaluation.results import Metric
from quantkit.evaluation.tasks.base import Counts, Sample, Task, counted, unmeasured
from quantkit.evaluation.tasks.means import mean_of, moments
from quantkit.numerics.affine import Array

# A point that jumps to another peak is lost however far it goes, and must not outweigh all others.
_FARTHEST = 0.25
# A heatmap whose peak is below this share of the highest has not found its point.
_FOUND = 0.3


@dataclass(frozen=True)
class Keypoints(Task):
    """The drop is the mean distance between the two models' points, in percent of the object's diagonal."""

    output: str

    def points(self, expected: Array, values: Array) -> tuple[Array, float]:
        """The [points, 2] in `values`, and the diagonal of the object in `expected`."""
        raise NotImplementedError

    def count(self, sample: Sample) -> Counts:
        expected, actual = sample.expected[self.output], sample.actual[self.output]
        wanted, diagonal = self.points(expected, expected)
        if not (len(wanted) and 0 < diagonal < np.inf):
            return Counts()
        got = self.points(expected, actual)[0] if actual.shape == expected.shape else np.inf
        return moments(100 * float(np.fmin(np.linalg.norm(got - wanted, axis=1) / diagonal, _FARTHEST).mean()))

    def metric(self, counts: Counts) -> Metric:
        if not counts["samples"]:
            return unmeasured("keypoints", "point error", "The float model marks no points, so the SQNR decides.")
        drop, interval, samples = mean_of(counts)
        text = f"The points move by {drop:.2f}% of the object's diagonal on average, on {counted(samples, 'sample')}."
        return Metric("keypoints", "point error", drop, drop, *interval, samples, text)


@dataclass(frozen=True)
class Coordinates(Keypoints):
    """Each point is `width` values, of which the first two are its position."""

    width: int

    def points(self, expected: Array, values: Array) -> tuple[Array, float]:
        wanted, got = (side.reshape(-1, self.width)[:, :2].astype(np.float64) for side in (expected, values))
        return got, float(np.linalg.norm(np.ptp(wanted, axis=0))) if len(wanted) else 0.0


@dataclass(frozen=True)
class Heatmaps(Keypoints):
    """Each channel along `axis` peaks at one point. The object is taken to fill the map, as in a pose's crop."""

    axis: int

    def points(self, expected: Array, values: Array) -> tuple[Array, float]:
        wanted, got = (np.moveaxis(side, self.axis, 1) for side in (expected, values))
        size = wanted.shape[2:]
        wanted, got = (side.reshape(-1, size[0] * size[1]) for side in (wanted, got))
        heights = wanted.max(axis=1) - np.median(wanted, axis=1)
        peaks = got[heights > _FOUND * heights.max()].argmax(axis=1)
        return np.column_stack(np.unravel_index(peaks, size)).astype(np.float64), float(np.hypot(*size))

"""Metrics that are a mean over samples: a cosine, a PSNR, the indices in common, and the user's own."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from quantkit.errors import OptionError
from quantkit.evaluation.intervals import Interval, mean_interval
from quantkit.evaluation.parts import Part
from quantkit.evaluation.results import Metric
from quantkit.evaluation.tasks.base import Counts, Sample, Task, counted
from quantkit.numerics.affine import Array
from quantkit.numerics.metrics import ErrorEnergy, decibels

MetricFunction = Callable[[dict[str, Array], dict[str, Array]], float]


def moments(value: float) -> Counts:
    """The counts of one sample's figure."""
    return Counts({"samples": 1, "sum": Fraction(value), "squares": Fraction(value) ** 2})


def mean_of(counts: Counts) -> tuple[float, Interval, int]:
    """The mean of the samples' figures, its interval, and their number."""
    samples = counts["samples"]
    mean = float(counts["sum"] / samples)
    return mean, mean_interval(mean, float(counts["squares"] / samples), samples), samples


@dataclass(frozen=True)
class Embedding(Task):
    """The drop is 100 (1 - cosine)."""

    output: str

    def count(self, sample: Sample) -> Counts:
        return moments(100 * (1 - ErrorEnergy.of(sample.expected[self.output], sample.actual[self.output]).cosine))

    def metric(self, counts: Counts) -> Metric:
        drop, interval, samples = mean_of(counts)
        text = f"The embeddings have a mean cosine of {1 - drop / 100:.4f} to float, on {counted(samples, 'sample')}."
        return Metric("embedding", "cosine", 1 - drop / 100, drop, *interval, samples, text)


@dataclass(frozen=True)
class Image(Task):
    """The drop is the root mean square error, in percent of the range of a pixel."""

    output: str

    def count(self, sample: Sample) -> Counts:
        expected = sample.expected[self.output]
        error = ErrorEnergy.of(expected, sample.actual[self.output])
        peak = 255 if expected.max(initial=0) > 16 else 2 if expected.min(initial=0) < -0.5 else 1
        noise = peak**2 if error.is_ruined else float(error.noise) / max(expected.size, 1)
        return moments(noise) + Counts({peak: 1})

    def metric(self, counts: Counts) -> Metric:
        noise, (low, high), samples = mean_of(counts)
        peak = next(peak for peak in (255, 2, 1) if counts[peak])
        drop, low, high = (min(100 * math.sqrt(max(each, 0)) / peak, 100) for each in (noise, low, high))
        psnr = decibels(peak**2, noise)
        text = f"The PSNR against float is {psnr:.1f} dB for a pixel range of {peak}, on {counted(samples, 'sample')}."
        return Metric("image", "PSNR", psnr, drop, low, high if samples > 1 else 100.0, samples, text)


@dataclass(frozen=True)
class Indices(Task):
    """For a model that gives nothing else. The drop is the share of them that only one side has, in whatever order."""

    def count(self, sample: Sample) -> Counts:
        wanted, got = (
            Counter((name, *row) for name, array in side.items() for row in _rows(array).tolist())
            for side in (sample.expected, sample.actual)
        )
        return moments(100 * max((wanted - got).total(), (got - wanted).total()) / max(wanted.total(), got.total(), 1))

    def metric(self, counts: Counts) -> Metric:
        drop, interval, samples = mean_of(counts)
        text = f"{100 - drop:.1f}% of the indices are the float model's, on {counted(samples, 'sample')}."
        return Metric("indices", "shared indices", 100 - drop, drop, *interval, samples, text)


def _rows(indices: Array) -> Array:
    """NonMaxSuppression names a box by three numbers."""
    return indices.reshape(-1, 3 if indices.ndim == 2 and indices.shape[1] == 3 else 1)


@dataclass(frozen=True)
class Custom(Task):
    """`function` scores one sample from 0 to 100, and the drop is what the mean lacks of 100."""

    function: MetricFunction

    def count(self, sample: Sample) -> Counts:
        result = self.function(dict(sample.expected), dict(sample.actual))
        if np.ndim(result) or np.asarray(result).dtype.kind not in "iuf" or math.isinf(result):
            raise OptionError(f"metric= must return one finite number, 100 for full agreement, not {result!r}.")
        return moments(100.0 if math.isnan(result) else 100 - float(result))

    def metric(self, counts: Counts) -> Metric:
        drop, interval, samples = mean_of(counts)
        text = f"Your metric gives {100 - drop:.2f} of 100, on {counted(samples, 'sample')}."
        return Metric("custom", "custom", 100 - drop, drop, *interval, samples, text)

    def covers(self, part: Part) -> bool:
        return True

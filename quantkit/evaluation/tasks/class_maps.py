"""Segmentation: the mean intersection over union (mIoU) of the two models' classes."""

from dataclasses import dataclass
from statistics import fmean

import numpy as np

from quantkit.evaluation.intervals import share_interval
from quantkit.evaluation.parts import Part
from quantkit.evaluation.results import Metric
from quantkit.evaluation.tasks.base import Counts, Outputs, Sample, Task, counted
from quantkit.numerics.affine import Array

# A few stray pixels of a class would count as much as the background. The second class needs only so many pixels.
_LEAST_SHARE, _LEAST_PIXELS = 0.002, 64
# Neighbouring pixels err together, so for the confidence interval a map counts as this many independent patches.
_PATCHES = 16
# A mask is near 0 or 1 but for its edges. A depth map or a matte that ends in a Sigmoid is not.
_UNSURE, _MOST_UNSURE = (0.1, 0.9), 0.2


@dataclass(frozen=True)
class ClassMap(Task):
    """`output` has scores along `axis`, or one score that is compared with `threshold`, or else class numbers."""

    output: str
    axis: int | None = None
    threshold: float | None = None

    def classes(self, outputs: Outputs) -> Array:
        """The class of each pixel."""
        values = outputs[self.output]
        if self.axis is not None:
            return np.asarray(values.argmax(self.axis))
        return values if self.threshold is None else (values > self.threshold).view(np.uint8)

    def count(self, sample: Sample) -> Counts:
        wanted, got = self.classes(sample.expected), self.classes(sample.actual)
        shared = wanted[wanted == got] if wanted.shape == got.shape else np.zeros(0)
        counts: Counts = Counts(samples=1, pixels=wanted.size, agreed=shared.size)
        if self.guessed and self.threshold:
            chances = sample.expected[self.output]
            counts["sure"] = int(np.sum((chances < _UNSURE[0]) | (chances > _UNSURE[1])))
        for side, classes in (("float", wanted), ("quantized", got), ("both", shared)):
            numbers, sizes = np.unique(classes, return_counts=True)
            counts.update({(side, n): size for n, size in zip(numbers.tolist(), sizes.tolist(), strict=True)})
        return counts

    def metric(self, counts: Counts) -> Metric:
        samples, pixels = counts["samples"], max(counts["pixels"], 1)
        sizes = Counts({key[1]: size for key, size in sorted(counts.items(), key=str) if key[0] == "float"})
        losses, intervals = [], []
        for place, (number, size) in enumerate(sizes.most_common()):
            if place == 0 or size > _LEAST_SHARE * pixels or (place == 1 and size >= _LEAST_PIXELS):
                union = size + counts["quantized", number] - counts["both", number]
                losses.append(1 - counts["both", number] / union)
                intervals.append(share_interval(losses[-1], _PATCHES * samples * union / pixels))
        drop = 100 * fmean(losses or [0])
        low = fmean([low for low, _ in intervals] or [0])
        # With background alone, a model that finds nothing would be perfect.
        high = fmean(high for _, high in intervals) if len(losses) > 1 else 100.0
        text = (
            f"The mIoU is {100 - drop:.1f}% over {counted(len(losses), 'class', 'classes')}, and "
            f"{100 * counts['agreed'] / pixels:.2f}% of the pixels agree, on {counted(samples, 'sample')}."
        )
        return Metric("segmentation", "mIoU", 100 - drop, drop, low, high, samples, text)

    def covers(self, part: Part) -> bool:
        return part.output == self.output

    def is_borne_out(self, counts: Counts) -> bool:
        return counts["sure"] > (1 - _MOST_UNSURE) * counts["pixels"]

"""What the scorer returns: plain values, ready to print or plot. Shares are in percent."""

from dataclasses import dataclass, field
from typing import Literal

from quantkit.data.dataset import Batch
from quantkit.numerics.affine import Array

Grade = Literal["close", "different", "broken"]
# Marks the fields that JSON leaves out.
ARRAYS = {"arrays": True}


@dataclass(frozen=True)
class OutputError:
    """An output, or a part of one, against the float model's.

    In the `shape_mismatches` samples where their shapes differ, what is missing counts as zero. The figures leave out
    the `infinities`, which are the values that are infinite in either model.
    """

    name: str
    sqnr_db: float
    cosine: float
    largest_error: float
    shape_mismatches: int
    infinities: int


@dataclass(frozen=True)
class Accuracy:
    """Both models on the same samples. `drop` is in points, with its paired 95% confidence interval."""

    float_percent: float
    quantized_percent: float
    drop: float
    drop_low: float
    drop_high: float

    @property
    def is_significant(self) -> bool:
        """Whether the interval rules out that the two models are equally accurate."""
        return self.drop_low > 0 or self.drop_high < 0


@dataclass(frozen=True)
class Classification:
    """How often both models pick the same class and, with labels, the right one."""

    output: str
    agreement_percent: float
    top1: Accuracy | None
    top5: Accuracy | None


@dataclass(frozen=True)
class Metric:
    """The figure by which users judge a `kind` of output.

    `drop` is in points, with its 95% confidence interval, and rests on so many independent `units`, such as samples
    or boxes. Without any, there was nothing to measure, and `value` and `drop` are None.
    """

    kind: str
    name: str
    value: float | None
    drop: float | None
    drop_low: float
    drop_high: float
    units: int
    text: str


@dataclass(frozen=True)
class SampleError:
    """One sample's drop in the metric and its worst part's SQNR. `batch` holds it, if the scorer keeps those."""

    name: str
    drop: float | None
    sqnr_db: float | None
    batch: Batch | None = field(default=None, repr=False, compare=False, metadata=ARRAYS)


@dataclass(frozen=True)
class Evaluation:
    """A quantized model against the float one.

    `sqnr_db` is the worst part's, and None if the outputs are only class numbers. `shape_changes` counts the samples
    in which an output changed its shape, and `empty_outputs` were empty or zero throughout, in both models.
    `per_sample` holds energies, as [sample, part, (signal, noise)].
    """

    samples: int
    grade: Grade
    metric: Metric
    classification: Classification | None
    sqnr_db: float | None
    outputs: tuple[OutputError, ...]
    parts: tuple[OutputError, ...]
    shape_changes: int
    empty_outputs: tuple[str, ...]
    worst_samples: tuple[SampleError, ...]
    per_sample: Array = field(repr=False, compare=False)

    @property
    def worst_part(self) -> OutputError | None:
        """The part with the lowest SQNR."""
        return min(self.parts, key=lambda part: part.sqnr_db, default=None)

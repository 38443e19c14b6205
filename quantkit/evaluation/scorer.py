"""Scores a quantized model's outputs against the float model's, sample by sample."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from quantkit.data.dataset import Batch
from quantkit.errors import OptionError
from quantkit.evaluation.grade import metric_grade, part_grade, sure_grade, worst
from quantkit.evaluation.kinds import find_task
from quantkit.evaluation.parts import Part, is_numeric, output_parts
from quantkit.evaluation.results import Evaluation, Grade, OutputError, SampleError
from quantkit.evaluation.tasks.base import Counts, Outputs, Sample, Task
from quantkit.evaluation.tasks.classes import Classes
from quantkit.evaluation.tasks.means import Custom, MetricFunction
from quantkit.numerics.affine import Array
from quantkit.numerics.metrics import ErrorEnergy
from quantkit.options.evaluation import TaskName

_WORST_SAMPLES = 4
_MOST_SAMPLE_ENERGIES = 4096


@dataclass(frozen=True)
class Scorer:
    """What to measure in one model's outputs. With `keeps_batches`, the worst samples come with their inputs."""

    outputs: tuple[str, ...]
    parts: tuple[Part, ...]
    task: Task
    keeps_batches: bool = False

    @classmethod
    def of(
        cls,
        model: ir.Model,
        example: Mapping[str, Array],
        task: TaskName | None = None,
        metric: MetricFunction | None = None,
        labelled: bool = False,
    ) -> "Scorer":
        """`example` holds the float model's outputs for one batch. The user's own `metric` replaces the task's.

        If the user has `labelled` the samples, a row of numbers is taken for class scores, whatever it looks like.
        """
        if metric is not None and not callable(metric):
            raise OptionError("metric= takes a function of (expected, actual). To choose a built-in one, give task=.")
        parts = output_parts(model, example)
        outputs = tuple(name for name, array in example.items() if is_numeric(array))
        found = find_task(model, example, parts, task, labelled) if metric is None else Custom(metric)
        return cls(outputs, tuple(parts), found)

    @property
    def classes(self) -> int | None:
        """The number of class scores, if labels apply."""
        return self.task.classes if isinstance(self.task, Classes) else None

    def new_score(self) -> "Score":
        """A score of no samples."""
        return Score(self)

    def split(self, batch: Batch, expected: Outputs, actual: Outputs) -> Iterator[tuple[tuple[str, ...], Sample]]:
        """A batch by sample, each with its name. It stays whole if an output has no batch axis."""
        sides = [{name: np.asarray(side[name]) for name in self.outputs} for side in (expected, actual)]
        size = batch.count + batch.filler
        if size == 1 or any(array.shape[:1] != (size,) for side in sides for array in side.values()):
            wanted, got = ({name: batch.real(array) for name, array in side.items()} for side in sides)
            yield batch.names, Sample(batch.feed, wanted, got, batch.labels)
            return
        for row, name in enumerate(batch.names):
            feed, wanted, got = (
                {key: array[row : row + 1] if array.shape[:1] == (size,) else array for key, array in side.items()}
                for side in (batch.feed, *sides)
            )
            yield (name,), Sample(feed, wanted, got, None if batch.labels is None else batch.labels[row : row + 1])


@dataclass
class Score:
    """What one model has got wrong so far. Merging is exact, so no division of the samples shows in the result."""

    scorer: Scorer
    samples: int = 0
    _counts: Counts = field(default_factory=Counts)
    _errors: dict[Part, ErrorEnergy] = field(default_factory=lambda: defaultdict(ErrorEnergy))
    _unordered: dict[Part, ErrorEnergy] = field(default_factory=lambda: defaultdict(ErrorEnergy))
    # Samples by the output whose shape changed, and under None those in which any did.
    _reshaped: Counts = field(default_factory=Counts)
    _filled: set[str] = field(default_factory=set)
    _energies: list[list[tuple[float, float]]] = field(default_factory=list)
    _worst: list[SampleError] = field(default_factory=list)

    def add(self, batch: Batch, expected: Outputs, actual: Outputs) -> None:
        """Count one batch, given the outputs of the float model and the quantized one."""
        for names, sample in self.scorer.split(batch, expected, actual):
            self.merge(self._of_sample(names, sample, batch))

    def _of_sample(self, names: tuple[str, ...], sample: Sample, batch: Batch) -> "Score":
        scorer, score = self.scorer, Score(self.scorer, len(names), self.scorer.task.count(sample))
        changed = [name for name in scorer.outputs if sample.expected[name].shape != sample.actual[name].shape]
        score._reshaped.update(dict.fromkeys([*changed, None] if changed else [], len(names)))
        score._filled = {name for name in scorer.outputs if sample.expected[name].any() or sample.actual[name].any()}
        for part in scorer.parts:
            wanted, got = sample.expected[part.output], sample.actual[part.output]
            wanted, got = part.of(wanted), part.of(got) if got.ndim == wanted.ndim else got
            score._errors[part] = ErrorEnergy.of(wanted, got)
            if part.selected:
                # A faint box that crosses the model's own threshold comes or goes whole. The metric judges those.
                is_relisted = scorer.task.covers(part) and np.count_nonzero(wanted) != np.count_nonzero(got)
                unordered = ErrorEnergy.of(_largest_first(wanted), _largest_first(wanted if is_relisted else got))
                score._unordered[part] = unordered
        errors = score._errors.values()
        score._energies = [[(float(e.signal), math.inf if e.is_ruined else float(e.noise)) for e in errors]]
        # The task's first figure compares with the float model, and so does not blame a sample for its label.
        drop, sqnr = scorer.task.metrics(score._counts)[0].drop, min((e.sqnr_db for e in errors), default=None)
        score._worst = [SampleError(", ".join(names), drop, sqnr, batch if scorer.keeps_batches else None)]
        return score

    def merge(self, other: "Score") -> None:
        """Count all that `other` has counted."""
        self.samples += other.samples
        self._counts.update(other._counts)
        self._reshaped.update(other._reshaped)
        self._filled |= other._filled
        for mine, theirs in ((self._errors, other._errors), (self._unordered, other._unordered)):
            for part, error in theirs.items():
                mine[part].merge(error)
        self._energies += other._energies[: _MOST_SAMPLE_ENERGIES - len(self._energies)]
        self._worst = sorted(self._worst + other._worst, key=_badness, reverse=True)[:_WORST_SAMPLES]

    def result(self) -> Evaluation:
        """The figures and the grade. It needs at least one sample."""
        task, wholes = self.scorer.task, defaultdict[str, ErrorEnergy](ErrorEnergy)
        for part, error in self._errors.items():
            wholes[part.output].merge(error)
        parts = tuple(self._error(part.name, part.output, error) for part, error in self._errors.items())
        metric = task.metric(self._counts)
        grade, reason = self._grade(metric.kind)
        return Evaluation(
            samples=self.samples,
            grade=grade,
            metric=replace(metric, text=f"{metric.text} {reason}".strip()),
            classification=task.classification(self._counts) if isinstance(task, Classes) else None,
            sqnr_db=min((part.sqnr_db for part in parts), default=None),
            outputs=tuple(self._error(name, name, error) for name, error in wholes.items()),
            parts=parts,
            shape_changes=self._reshaped[None],
            empty_outputs=tuple(name for name in self.scorer.outputs if name not in self._filled),
            worst_samples=tuple(self._worst),
            per_sample=np.reshape(self._energies, (len(self._energies), len(parts), 2)),
        )

    def _error(self, name: str, output: str, error: ErrorEnergy) -> OutputError:
        figures = error.sqnr_db, error.cosine, error.largest_error
        return OutputError(name, *figures, self._reshaped[output], error.infinities)

    def _grade(self, kind: str) -> tuple[Grade, str]:
        """The grade, and the reason if it is worse than the figures suggest.

        The metric leads. The SQNR decides what the metric leaves open, and grades the parts that it leaves out.
        """
        task, by_sqnr = self.scorer.task, dict[Part, Grade]()
        for part, error in self._errors.items():
            # Two rows that change places are a large error by position, and perhaps none to the user.
            grade = part_grade(part, self._unordered.get(part, error), kind)
            has_moved = self._reshaped[part.output] or part_grade(part, error) != "close"
            by_sqnr[part] = worst([grade, "different"]) if has_moved else grade
        fallback = worst(grade for part, grade in by_sqnr.items() if task.covers(part))
        first, *others = task.metrics(self._counts)
        grades = [metric_grade(first, fallback), *map(sure_grade, others)]
        grades += [grade for part, grade in by_sqnr.items() if not task.covers(part)]
        grade = "broken" if any(error.is_ruined for error in self._errors.values()) else worst(grades)
        if task.guessed and not task.is_borne_out(self._counts) and worst([grade, fallback]) != grade:
            return fallback, f"The kind of output is only a guess, so the SQNR decides; --task {kind} would confirm it."
        if grade == "close" and fallback == "broken" and not isinstance(task, Custom):
            return "different", "The values behind that are far off."
        if grade == "close" and self.samples == 1:
            return "different", "One sample is too few to call the model close."
        return grade, ""


def _largest_first(values: Array) -> Array:
    return np.sort(np.abs(values.astype(np.float64)), axis=None)[::-1]


def _badness(sample: SampleError) -> tuple[float, float]:
    return sample.drop or 0.0, -(sample.sqnr_db or 0.0)

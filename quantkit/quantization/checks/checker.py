"""Step 6: writes a quantized model's file, and scores it in the target's runtime on samples that were set aside."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice

import numpy as np
import onnx_ir as ir

from quantkit.calibration.samples import FEWEST_TO_JUDGE, Samples
from quantkit.data.dataset import Batch, Feed
from quantkit.errors import DeviceError
from quantkit.evaluation.grade import part_grade
from quantkit.evaluation.parts import Part
from quantkit.evaluation.results import Evaluation, Grade
from quantkit.evaluation.runtimes import RUNTIMES, Run, Runner, Runtime
from quantkit.evaluation.scorer import Score, Scorer
from quantkit.graph.fixing import Shapes
from quantkit.graph.session import EXACT_KERNELS, Session
from quantkit.numerics.affine import Array
from quantkit.numerics.metrics import ErrorEnergy, decibels
from quantkit.quantization.job import Job
from quantkit.quantization.opening import shapes_of
from quantkit.targets.file import File
from quantkit.targets.target import Target

_BATCHES_AT_ONCE = 16
# A file is wrong if it is this far below its own QDQ model, and poorer than the second figure.
_WRONG_BY_DB, _WRONG_BELOW_DB = 10, 20


@dataclass(frozen=True)
class Written:
    """The file of a QDQ model, and its runtime. For a device, that is ONNX Runtime with the device's arithmetic."""

    model: ir.Model
    target: Target
    reference: ir.Model
    shapes: Shapes
    _for_other_shapes: dict[str, "Written"] = field(default_factory=dict)

    @cached_property
    def file(self) -> File:
        return self.target.file(self.model, self.shapes)

    @cached_property
    def runtime(self) -> Runtime:
        own = RUNTIMES[self.target.runtime]
        return Runtime(exact=True) if own.is_device else own.for_file(self.file, self.reference)

    @cached_property
    def runner(self) -> Runner:
        return self.runtime.open(self.file.model)

    def run_for(self, feed: Feed) -> Run:
        """What runs the file. Where that has other shapes than the feed, it is written once more for those."""
        if not self.target.fixes_shapes or (shapes := shapes_of(feed)) == self.shapes:
            return self.runner.run
        other = Written(self.model, self.target, self.reference, shapes)
        return self._for_other_shapes.setdefault(repr(shapes), other).runner.run


@dataclass(frozen=True)
class Check:
    """`graded` is on the test samples and those with the largest outputs, and `tested` on the test samples alone.

    `sqnr_db` is what new samples should reach at least. There is none if the test samples lack what it would measure.
    Nor is there without any, and `graded` is then on samples that shaped the model.
    """

    graded: Evaluation
    tested: Evaluation | None = None
    sqnr_db: float | None = None
    # Whether that bound is as low as a broken file's SQNR, and whether all samples are repeats of one.
    may_be_broken: bool = False
    is_on_one_sample: bool = False

    @property
    def doubt(self) -> str:
        """Why the file is not called close, whatever the samples gave."""
        few = "One sample is too few to call the model close."
        return "New samples may be far off." if self.may_be_broken else few * self.is_on_one_sample

    @property
    def grade(self) -> Grade:
        return "different" if self.doubt and self.graded.grade == "close" else self.graded.grade

    @property
    def noise(self) -> float:
        """As a plan estimates it: each part's noise over its energy, summed."""
        return sum(10 ** (-max(part.sqnr_db, -100) / 10) for part in self.graded.parts)


@dataclass(frozen=True)
class Checker:
    """Holds files to the `reference` model."""

    reference: ir.Model
    scorer: Scorer
    samples: Samples
    job: Job
    # The reference's outputs for `batches`, by their identity, since each is scored several times.
    _expected: dict[int, dict[str, Array]] = field(default_factory=dict)

    @cached_property
    def batches(self) -> list[Batch]:
        """Those that a file is graded on."""
        some = self.samples.test or self.samples.used[-FEWEST_TO_JUDGE:]
        return list({id(batch): batch for batch in (*some, *self.samples.peaks)}.values())

    def check(self, written: Written, clipping: ir.Model | None = None) -> Check:
        """`clipping` is the reference with the clipping that new samples meet, and the test samples were spared."""
        self.job.progress("Checking the file", 0, None)
        parts, test = self.scorer.parts, self.samples.test
        if not test or self.samples.distinct == 1:
            return Check(self.evaluate(written, self.batches), is_on_one_sample=self.samples.distinct == 1)
        ties = {part: list[float]() for part in parts if part.is_probability and self.scorer.classes}
        score = self._score(written, test, ties)
        tested = score.result()
        score.merge(self._score(written, self.batches[len(test) :]))
        graded, energies = score.result(), tested.per_sample.copy()
        if clipping:
            energies[..., 1] += self.evaluate(Session(clipping, arena=False).run, test).per_sample[..., 1]
        by_part = zip(parts, energies.swapaxes(0, 1), strict=True)
        bounds = {part: sqnr_bound(own, float(np.mean(sorted(ties.get(part, [0]))))) for part, own in by_part}
        broken = [part for part, bound in bounds.items() if _is_broken(part, bound)]
        # Where objects are rare, the test samples may have nothing in an output that others fill.
        shown, filled = (each.per_sample[..., 0].any(axis=0) for each in (tested, graded))
        # Rows that change places are a large error by position, which says nothing of the file.
        if not (filled.any() and np.array_equal(shown, filled)) or any(part.selected for part in broken):
            return Check(graded, tested, may_be_broken=tested.grade == "broken")
        return Check(graded, tested, min(bounds.values()), may_be_broken=bool(broken))

    def evaluate(self, model: Written | Run, batches: Iterable[Batch]) -> Evaluation:
        """The figures on these batches."""
        return self._score(model, batches).result()

    def hold_to(self, model: Written | Run, found: Evaluation, batches: Sequence[Batch], where: str) -> Evaluation:
        """Raise an error if what was `found` somewhere is far below what the model gives, which is returned."""
        expected = self.evaluate(model, batches)
        for part, theirs, ours in zip(self.scorer.parts, found.parts, expected.parts, strict=True):
            harmless = part.selected or (part.is_probability and theirs.largest_error < 0.05)
            if theirs.sqnr_db < min(ours.sqnr_db - _WRONG_BY_DB, _WRONG_BELOW_DB) and not harmless:
                raise DeviceError(
                    f"The file does not compute in {where} what it should: output {part.name!r} has "
                    f"{theirs.sqnr_db:.1f} dB there, and {ours.sqnr_db:.1f} dB in the quantized model that it was made "
                    "of. Nothing is written. Try another --target, or keep the op at fault float with --exclude-ops."
                )
        return expected

    @cached_property
    def _reference(self) -> Session:
        return Session(self.reference, config=EXACT_KERNELS)

    def _score(
        self, model: Written | Run, batches: Iterable[Batch], ties: Mapping[Part, list[float]] | None = None
    ) -> Score:
        run_reference, kept = self._reference.run, set(map(id, self.batches))

        def score(batch: Batch, run: Run) -> Score:
            expected = self._expected.get(id(batch)) or run_reference(batch.feed)
            self._expected.update({id(batch): expected} if id(batch) in kept else {})
            actual, one = run(batch.feed), self.scorer.new_score()
            one.add(batch, expected, actual)
            for part, found in (ties or {}).items():
                found.append(_noise_at_a_tie(part.of(expected[part.output]), part.of(actual[part.output])))
            return one

        total, stream = self.scorer.new_score(), iter(batches)
        while chunk := list(islice(stream, _BATCHES_AT_ONCE)):
            runs = [model.run_for(batch.feed) if isinstance(model, Written) else model for batch in chunk]
            for one in self.job.pool.map(score, chunk, runs):
                total.merge(one)
        return total


def _is_broken(part: Part, sqnr_db: float) -> bool:
    signal, noise = np.ones(1), np.full(1, 10 ** (-np.clip(sqnr_db, -100, 100) / 20))
    return part_grade(part, ErrorEnergy.of(signal, signal + noise)) == "broken"


def _noise_at_a_tie(expected: Array, actual: Array) -> float:
    """Probabilities near 0 and 1 hide an error in the logits. At a tie, two of them move by a quarter of it."""
    low = (expected < 0.5) & (np.minimum(expected, actual) > 1e-30)
    errors = np.log(actual[low] / expected[low])
    return min(float(np.average(errors**2, weights=expected[low])) / 8, 0.5) if low.any() else 0.0


def sqnr_bound(energies: Array, unseen: float = 0.0) -> float:
    """A lower bound on the SQNR of all samples, from the [samples, (signal, noise)] energies of a few.

    The noise is raised by 1.5 standard errors of the ratio, and by one more sample for the tail that was not seen: an
    average one, or one with the `unseen` noise if that is more.
    """
    (signal, noise), count = energies.sum(axis=0), len(energies)
    if not (signal and 0 < noise < math.inf):
        return -math.inf if noise else math.inf
    residuals = energies[:, 1] - energies[:, 0] * noise / signal
    error = math.sqrt(np.square(residuals).sum() * count / max(count - 1, 1))
    return decibels(signal, noise + max(noise / count, unseen) + 1.5 * error)

"""Scores quantized models on the quantizer's own samples, in the arithmetic of the target."""

import math
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np
import onnx_ir as ir

from quantkit.data.dataset import Batch
from quantkit.evaluation.parts import Part
from quantkit.evaluation.results import Evaluation
from quantkit.evaluation.runtimes import EngineRuntime, Run, Runtime
from quantkit.evaluation.scorer import Score, Scorer
from quantkit.graph.session import Session
from quantkit.numerics.affine import Array
from quantkit.numerics.metrics import decibels
from quantkit.options.engine import EngineOptions
from quantkit.plan.plan import Plan
from quantkit.quantization.checks.clipping import with_unseen_clipping
from quantkit.quantization.samples import FEWEST_TO_JUDGE
from quantkit.quantization.survey import Survey
from quantkit.targets.target import Target

_BATCHES_AT_ONCE = 16


@dataclass(frozen=True)
class Check:
    """`graded` is on the test samples and those with the largest outputs, and `tested` on the test samples alone.

    `sqnr_db` is what new samples should reach at least. There is none if the test samples lack what it would measure.
    Nor is there without any, and `graded` is then on samples that shaped the model.
    """

    graded: Evaluation
    tested: Evaluation | None = None
    sqnr_db: float | None = None


def runtime_of(target: Target) -> Runtime:
    """What runs the target's files, with the same result on every CPU."""
    return EngineRuntime(EngineOptions()) if target.runtime == "engine" else Runtime(exact=True)


@dataclass(frozen=True)
class Checker:
    """Holds models to the float `reference`."""

    reference: ir.Model
    scorer: Scorer
    runtime: Runtime
    survey: Survey
    pool: Executor

    def evaluate(self, model: ir.Model, batches: Iterable[Batch]) -> Evaluation:
        """The model's figures on these batches."""
        return self._score(self.runtime.open(model).run, batches).result()

    def check(self, model: ir.Model, plan: Plan) -> Check:
        """The grade of a model, and a bound on its SQNR."""
        samples, peaks, run = self.survey.samples, self.survey.peaks, self.runtime.open(model).run
        if not samples.test:
            batches = {id(batch): batch for batch in (*samples.used[-FEWEST_TO_JUDGE:], *peaks)}
            return Check(self._score(run, list(batches.values())).result())
        doubts = {part: list[float]() for part in self.scorer.parts if part.is_probability and self.scorer.classes}
        score = self._score(run, samples.test, doubts)
        tested = score.result()
        score.merge(self._score(run, peaks))
        energies = tested.per_sample.copy()
        if clipping := with_unseen_clipping(self.reference, plan, self.survey):
            energies[..., 1] += (
                self._score(Session(clipping, arena=False).run, samples.test).result().per_sample[..., 1]
            )
        by_part = zip(self.scorer.parts, energies.swapaxes(0, 1), strict=True)
        bounds = [sqnr_bound(own, float(np.mean(sorted(doubts.get(part, [0]))))) for part, own in by_part]
        graded = score.result()
        # Where objects are rare, the test samples may have nothing in an output that others fill.
        shown, filled = (each.per_sample[..., 0].any(axis=0) for each in (tested, graded))
        tells = filled.any() and np.array_equal(shown, filled)
        return Check(graded, tested, min(bounds) if tells else None)

    @cached_property
    def float_session(self) -> Session:
        """The reference, opened."""
        return Session(self.reference)

    def _score(self, run: Run, batches: Iterable[Batch], doubts: Mapping[Part, list[float]] | None = None) -> Score:
        run_float = self.float_session.run

        def score(batch: Batch) -> Score:
            expected, actual, one = run_float(batch.feed), run(batch.feed), self.scorer.new_score()
            one.add(batch, expected, actual)
            for part, found in (doubts or {}).items():
                found.append(_noise_at_a_tie(part.of(expected[part.output]), part.of(actual[part.output])))
            return one

        total, stream = self.scorer.new_score(), iter(batches)
        while chunk := list(islice(stream, _BATCHES_AT_ONCE)):
            for one in self.pool.map(score, chunk):
                total.merge(one)
        return total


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

"""The streaming pass of a comparison: every sample through every model, as users would run them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from threading import Lock

import numpy as np
import onnx_ir as ir

from quantkit.data.dataset import Batch
from quantkit.data.inputs import naming_samples
from quantkit.errors import DataError
from quantkit.evaluation.runtimes import Run, Runner, Runtime
from quantkit.evaluation.scorer import Score, Scorer
from quantkit.numerics.affine import Array
from quantkit.parallel.workers import thread_count


@dataclass(frozen=True)
class OutputsJob:
    """Scores each of `candidates` in its runtime.

    Each run at once holds activations of its own, so on `large` samples the threads share one run instead.
    """

    scorer: Scorer
    reference: ir.Model
    candidates: Sequence[tuple[ir.Model, Runtime]]
    large: bool

    def start(self) -> Callable[[Sequence[Batch]], list[Score]]:
        """Open the models."""
        threads, turn = (thread_count(), Lock()) if self.large else (1, nullcontext())
        sides = [(self.reference, Runtime()), *self.candidates]
        reference, *runners = (runtime.open(model, threads=threads) for model, runtime in sides)

        def compare(batches: Sequence[Batch]) -> list[Score]:
            with turn:
                return self._compare(reference.run, runners, batches)

        return compare

    def merge(self, total: list[Score], part: list[Score]) -> None:
        """Add `part` to `total`, model by model."""
        for mine, theirs in zip(total, part, strict=True):
            mine.merge(theirs)

    def _compare(self, reference: Run, candidates: list[Runner], batches: Sequence[Batch]) -> list[Score]:
        scores = [self.scorer.new_score() for _ in candidates]
        results = [_each_result(candidate, batches) for candidate in candidates]
        for batch in batches:
            expected = outputs_of(reference, batch)
            self._check_no_nan(expected, batch)
            for actual, score in zip(results, scores, strict=True):
                score.add(batch, expected, next(actual))
        return scores

    def _check_no_nan(self, expected: dict[str, Array], batch: Batch) -> None:
        for name in self.scorer.outputs:
            if np.isnan(expected[name]).any():
                raise DataError(
                    f"Sample {', '.join(batch.names)} puts NaN in output {name!r} of the float model. "
                    "Check its preprocessing, or take it out of the data."
                )


def _each_result(runner: Runner, batches: Sequence[Batch]) -> Iterator[dict[str, Array]]:
    yield from runner.run_together(batches) if runner.run_together else (outputs_of(runner.run, b) for b in batches)


def outputs_of(run: Run, batch: Batch) -> dict[str, Array]:
    """A model's outputs. If it fails, the error names the sample."""
    with naming_samples(batch.feed, *batch.names):
        return run(batch.feed)

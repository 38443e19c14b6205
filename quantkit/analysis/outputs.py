"""The streaming pass of a comparison: every sample through every model, as users would run them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import onnx_ir as ir

from quantkit.analysis.accuracy import ClassCounts
from quantkit.analysis.results import OutputError
from quantkit.data.dataset import Batch
from quantkit.data.inputs import naming_samples
from quantkit.errors import DataError
from quantkit.evaluation.runtimes import Run, Runtime
from quantkit.graph.session import Session
from quantkit.numerics.affine import Array
from quantkit.numerics.metrics import ErrorEnergy


@dataclass
class OutputTotals:
    """What one quantized model has got wrong so far."""

    energies: dict[str, ErrorEnergy] = field(default_factory=lambda: defaultdict(ErrorEnergy))
    shape_mismatches: Counter[str] = field(default_factory=Counter)
    classes: ClassCounts = field(default_factory=ClassCounts)

    def add(self, name: str, expected: Array, actual: Array) -> None:
        """Count one output of one batch."""
        if expected.shape != actual.shape:
            self.shape_mismatches[name] += 1
            expected, actual = _padded_alike(expected, actual)
        self.energies[name].add(expected, actual)

    def merge(self, other: "OutputTotals") -> None:
        """Count all that `other` has counted."""
        for name, energy in other.energies.items():
            self.energies[name].merge(energy)
        self.shape_mismatches += other.shape_mismatches
        self.classes.merge(other.classes)

    def errors(self) -> tuple[OutputError, ...]:
        """In the order of the model's outputs."""
        return tuple(
            OutputError(name, energy.sqnr_db, energy.cosine, energy.largest_error, self.shape_mismatches[name])
            for name, energy in self.energies.items()
        )


def _padded_alike(first: Array, second: Array) -> tuple[Array, Array]:
    """After non-maximum suppression, for one, the two models may keep different numbers of rows."""
    if first.ndim != second.ndim:
        first, second = first.ravel(), second.ravel()
    shape = np.maximum(first.shape, second.shape)
    first, second = (np.pad(side, [(0, gap) for gap in shape - side.shape]) for side in (first, second))
    return first, second


@dataclass(frozen=True)
class OutputsJob:
    """Compares `outputs`, of which `scores`, if any, holds class scores."""

    reference: ir.Model
    candidates: Sequence[ir.Model]
    runtime: Runtime
    outputs: Sequence[str]
    scores: str | None

    def start(self) -> Callable[[Sequence[Batch]], list[OutputTotals]]:
        """Open the models."""
        return self.against_reference([self.runtime.open(candidate).run for candidate in self.candidates])

    def against_reference(self, runs: list[Run]) -> Callable[[Sequence[Batch]], list[OutputTotals]]:
        """The same comparison for models that are already open."""
        return partial(self._compare, Session(self.reference, whole=True).run, runs)

    def merge(self, total: list[OutputTotals], part: list[OutputTotals]) -> None:
        """Add `part` to `total`, model by model."""
        for mine, theirs in zip(total, part, strict=True):
            mine.merge(theirs)

    def _compare(self, reference: Run, candidates: list[Run], batches: Sequence[Batch]) -> list[OutputTotals]:
        totals = [OutputTotals() for _ in candidates]
        for batch in batches:
            expected = self._results(reference, batch)
            _check_no_nan(expected, batch)
            for candidate, total in zip(candidates, totals, strict=True):
                actual = self._results(candidate, batch)
                for name in self.outputs:
                    total.add(name, expected[name], actual[name])
                if self.scores:
                    total.classes.add(expected[self.scores], actual[self.scores], batch.labels)
        return totals

    def _results(self, run: Run, batch: Batch) -> dict[str, Array]:
        with naming_samples(batch.feed, *batch.names):
            results = run(batch.feed)
        return {name: batch.real(np.asarray(results[name])) for name in self.outputs}


def _check_no_nan(expected: dict[str, Array], batch: Batch) -> None:
    for name, values in expected.items():
        if np.isnan(values).any():
            raise DataError(
                f"Sample {', '.join(batch.names)} puts NaN in output {name!r} of the float model. "
                "Check its preprocessing, or take it out of the data."
            )

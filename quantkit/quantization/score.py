"""Measures a quantized model against the float one, in ONNX Runtime."""

from collections.abc import Iterable
from concurrent.futures import Executor
from dataclasses import dataclass
from itertools import islice

import numpy as np
import onnx_ir as ir

from quantkit.data.dataset import Batch
from quantkit.graph.session import Session
from quantkit.numerics.affine import Array
from quantkit.numerics.metrics import ErrorEnergy

# Weights of 8 bits beside 8-bit activations would saturate on some x86 CPUs, which is not what a target computes.
EXACT_KERNELS = {"session.x64quantprecision": "1"}


@dataclass(frozen=True)
class Score:
    """The worst output's SQNR, and the top-1 points lost where there are labels. None if it cannot be measured."""

    sqnr_db: float | None
    top1_drop: float | None
    samples: int


class Referee:
    """Holds the float model's outputs on some batches."""

    def __init__(self, model: ir.Model, batches: list[Batch], pool: Executor) -> None:
        self._batches, self._pool = batches, pool
        self._expected = self._outputs(Session(model, optimize=len(batches) > 16))

    def score(self, quantized: ir.Model) -> Score:
        """Outputs whose shape has changed, such as a list of detections, cannot be compared and are passed over."""
        results = self._outputs(Session(quantized, config=EXACT_KERNELS))
        errors: dict[str, ErrorEnergy] = {}
        for expected, actual in zip(self._expected, results, strict=True):
            for name, wanted in expected.items():
                if wanted.dtype.kind == "f" and wanted.shape == actual[name].shape:
                    errors.setdefault(name, ErrorEnergy()).add(wanted, actual[name])
        samples = sum(batch.count for batch in self._batches)
        labelled = self._batches[0].labels is not None
        drop = 100 * (self._right(self._expected) - self._right(results)) / samples if labelled else None
        return Score(min((error.sqnr_db for error in errors.values()), default=None), drop, samples)

    def _outputs(self, session: Session) -> list[dict[str, Array]]:
        def run(batch: Batch) -> dict[str, Array]:
            outputs = session.run(batch.feed).items()
            return {name: batch.real(array).copy() for name, array in outputs if isinstance(array, np.ndarray)}

        return list(self._pool.map(run, self._batches))

    def _right(self, results: list[dict[str, Array]]) -> int:
        scores = (next(iter(outputs.values())) for outputs in results)
        pairs = zip(scores, self._batches, strict=True)
        return sum(int((score.reshape(batch.count, -1).argmax(axis=1) == batch.labels).sum()) for score, batch in pairs)

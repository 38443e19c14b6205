"""Measures quantized models against the float one, in ONNX Runtime."""

from collections.abc import Iterable, Sequence, Sized
from concurrent.futures import Executor
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
import onnx_ir as ir

from quantkit.data.dataset import Batch
from quantkit.graph.session import EXACT_KERNELS, Session
from quantkit.numerics.affine import Array
from quantkit.numerics.metrics import ErrorEnergy

_BATCHES_AT_ONCE = 16
_WORTH_OPTIMIZING = 8


@dataclass
class Score:
    """A model's errors by output and, where samples have labels, how many fewer it gets right than the float model."""

    errors: dict[str, ErrorEnergy] = field(default_factory=dict)
    lost: int | None = None
    samples: int = 0

    @property
    def sqnr_db(self) -> float | None:
        """The worst output's SQNR; None if no output could be compared."""
        return min((error.sqnr_db for error in self.errors.values()), default=None)

    @property
    def top1_drop(self) -> float | None:
        """The points of top-1 that are lost."""
        return None if self.lost is None else 100 * self.lost / self.samples

    def add(self, batch: Batch, expected: dict[str, Array], actual: dict[str, Array]) -> None:
        """Outputs whose shape has changed, such as a list of detections, cannot be compared and are passed over."""
        self.samples += batch.count
        arrays = {name: wanted for name, wanted in expected.items() if isinstance(wanted, np.ndarray)}
        # Beside floats, integers are indices or counts. Alone, they are more likely pixels.
        kinds = "f" if any(array.dtype.kind == "f" for array in arrays.values()) else "iu"
        for name, wanted in arrays.items():
            if wanted.size and wanted.dtype.kind in kinds and wanted.shape == actual[name].shape:
                self.errors.setdefault(name, ErrorEnergy()).add(batch.real(wanted), batch.real(actual[name]))
        if batch.labels is not None:
            scores = (batch.real(next(iter(side.values()))).reshape(batch.count, -1) for side in (expected, actual))
            before, after = (int((side.argmax(axis=1) == batch.labels).sum()) for side in scores)
            self.lost = (self.lost or 0) + before - after


def score_models(
    reference: ir.Model, models: Sequence[ir.Model], batches: Iterable[Batch], pool: Executor
) -> list[Score]:
    """One streaming pass for all the models."""
    starting = [pool.submit(Session, model, config=EXACT_KERNELS) for model in models]
    few = isinstance(batches, Sized) and len(batches) < _WORTH_OPTIMIZING
    sessions = [Session(reference, optimize=not few), *(session.result() for session in starting)]
    scores, stream = [Score() for _ in models], iter(batches)
    while chunk := list(islice(stream, _BATCHES_AT_ONCE)):
        results = pool.map(lambda batch: [session.run(batch.feed) for session in sessions], chunk)
        for batch, (expected, *others) in zip(chunk, results, strict=True):
            for score, actual in zip(scores, others, strict=True):
                score.add(batch, expected, actual)
    return scores

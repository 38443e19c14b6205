"""The runs behind the per-layer errors. They have sessions of their own, and so cannot touch the headline figures."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantkit.analysis.layerwise.injection import ErrorInjection
from quantkit.analysis.layerwise.isolation import Isolation, with_outputs
from quantkit.analysis.layerwise.matching import Checkpoint, Counterpart
from quantkit.analysis.layerwise.statistics import LayerStatistics
from quantkit.analysis.outputs import OutputTotals
from quantkit.data.dataset import Batch
from quantkit.data.progress import Progress
from quantkit.evaluation.runtimes import Runtime
from quantkit.graph.edit import values_by_name
from quantkit.graph.session import Session
from quantkit.numerics.affine import Array
from quantkit.parallel.workers import thread_count

# Injecting an error costs a run of the float model for each layer and batch. One large image tells enough.
_INJECTION_RUNS, _INJECTION_BATCHES, _INJECTION_VALUES = 320, 4, 1 << 26


class LayerwiseRunner:
    """Both models, opened whole and cut into layers."""

    def __init__(
        self,
        normalized: ir.Model,
        quantized: ir.Model,
        runtime: Runtime,
        checkpoints: list[Checkpoint],
        batches: Sequence[Batch],
        progress: Progress | None,
    ) -> None:
        self._normalized, self._batches, self._progress = normalized, batches, progress
        tensors = [tensor.name for point in checkpoints for tensor in (*point.before_activation, point.result)]
        self._exact = Session(normalized, tensors, arena=False).run
        self._rounded = runtime.open(with_outputs(quantized, [point.result.stored for point in checkpoints])).run
        example = self._exact(batches[0].feed)
        self._values_a_batch = sum(tensor.size for tensor in example.values() if isinstance(tensor, np.ndarray))
        self.checkpoints = _alike_in_shape(checkpoints, example, self._rounded(batches[0].feed))
        self._isolation = Isolation(normalized, quantized, runtime, [p.result for p in self.checkpoints], example)

    def measure(self, factors: Mapping[str, Array]) -> dict[str, LayerStatistics]:
        """One pass over the batches, with these channel factors beside the recorded ones."""
        points = [
            replace(p, result=replace(p.result, factors=factors.get(p.result.name, p.result.factors)))
            for p in self.checkpoints
        ]
        floats = values_by_name(self._normalized.graph)
        statistics = {point.result.name: LayerStatistics(point, floats) for point in points}
        for batch in self._announced("Measuring layers", self._batches):
            self._measure_batch(batch, list(statistics.values()))
        return statistics

    def _measure_batch(self, batch: Batch, statistics: list[LayerStatistics]) -> None:
        with ThreadPoolExecutor(thread_count()) as pool:
            stored, truth = pool.submit(self._rounded, batch.feed), self._exact(batch.feed)
            isolated = self._isolation.run(batch.feed, truth, [stats.result for stats in statistics])
            list(pool.map(lambda stats: stats.add(batch, truth, stored.result(), isolated), statistics))

    def output_errors(self, statistics: Mapping[str, LayerStatistics], outputs: Sequence[str]) -> dict[str, float]:
        """The worst output's SQNR if only that layer erred. In a very deep model, for the layers that err the most."""
        names = sorted(statistics, key=lambda name: statistics[name].own_sqnr_db)[:_INJECTION_RUNS]
        affordable = min(
            _INJECTION_RUNS // len(names), _INJECTION_VALUES // max(self._values_a_batch, 1), _INJECTION_BATCHES
        )
        batches = self._batches[: max(affordable, 1)]
        injection, totals = ErrorInjection(self._normalized, names, outputs), {name: OutputTotals() for name in names}
        for batch in self._announced("Tracing errors to the outputs", batches):
            self._trace_batch(batch, [stats.result for stats in statistics.values()], injection, totals)
        return {name: min(output.sqnr_db for output in total.errors()) for name, total in totals.items()}

    def _trace_batch(
        self, batch: Batch, results: list[Counterpart], injection: ErrorInjection, totals: Mapping[str, OutputTotals]
    ) -> None:
        isolated, clean = self._isolation.run(batch.feed, self._exact(batch.feed), results), injection.run(batch, {})

        def trace(name: str) -> None:
            expected, actual = isolated[name]
            # An attention mask puts the same infinity on both sides, which is no error.
            error = np.subtract(actual, expected, out=np.zeros_like(actual), where=actual != expected)
            for output, values in injection.run(batch, {name: error}).items():
                totals[name].add(output, clean[output], values)

        with ThreadPoolExecutor(thread_count()) as pool:
            list(pool.map(trace, totals))

    def _announced(self, stage: str, batches: Sequence[Batch]) -> Iterator[Batch]:
        for done, batch in enumerate(batches, 1):
            yield batch
            if self._progress:
                self._progress(stage, done, len(batches))


def _alike_in_shape(
    checkpoints: list[Checkpoint], truth: Mapping[str, Array], stored: Mapping[str, Array]
) -> list[Checkpoint]:
    """A tensor that shares only its name, and not its shape, with the float model's is another tensor."""

    def fits(tensor: Counterpart) -> bool:
        real = truth[tensor.name]
        is_float = getattr(real, "dtype", None) == "float32"
        return is_float and (tensor.factors is None or tensor.factors.shape == real.shape[1:2])

    return [
        replace(point, before_activation=tuple(filter(fits, point.before_activation)))
        for point in checkpoints
        if fits(point.result) and truth[point.result.name].shape == stored[point.result.stored].shape
    ]

"""The runs behind the per-layer errors. They have sessions of their own, and so cannot touch the headline figures."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TypeVar

import onnx_ir as ir

from quantkit.analysis.layerwise.injection import ErrorInjection
from quantkit.analysis.layerwise.isolation import IsolatedLayers, Isolation
from quantkit.analysis.layerwise.matching import Checkpoint, Counterpart
from quantkit.analysis.layerwise.shapes import alike_in_shape
from quantkit.analysis.layerwise.statistics import LayerStatistics
from quantkit.data.dataset import Batch
from quantkit.data.progress import Progress
from quantkit.evaluation.parts import Part
from quantkit.evaluation.runtimes import Run, Runtime
from quantkit.graph.cutting import with_outputs
from quantkit.graph.edit import values_by_name
from quantkit.graph.session import Session
from quantkit.numerics.affine import Array
from quantkit.numerics.metrics import ErrorEnergy
from quantkit.parallel.workers import thread_count

A = TypeVar("A")
B = TypeVar("B")

# Injecting an error costs a run of the float model for each layer and batch. One large image tells enough.
_INJECTION_RUNS, _INJECTION_BATCHES, _INJECTION_VALUES = 320, 4, 1 << 26
# Layers are measured in groups whose tensors hold about this many values, since each is held about five times over.
_GROUP_VALUES = 1 << 24


class LayerwiseRunner:
    """Both models, cut into layers."""

    def __init__(
        self,
        normalized: ir.Model,
        quantized: ir.Model,
        runtime: Runtime,
        checkpoints: list[Checkpoint],
        batches: Sequence[Batch],
        progress: Progress | None,
    ) -> None:
        self._normalized, self._quantized, self._runtime = normalized, quantized, runtime
        self._batches, self._progress = batches, progress
        self.checkpoints, shapes = alike_in_shape(checkpoints, normalized, quantized, batches[0].feed)
        self._sizes = {name: math.prod(shape) for name, shape in shapes.items()}
        # Each run at once holds activations of its own, so on a large sample the threads share one run instead.
        self._runs_at_once = thread_count() if sum(self._sizes.values()) < _INJECTION_VALUES else 1
        self._isolation = Isolation(normalized, quantized, [point.result for point in self.checkpoints], shapes)

    def measure(self, factors: Mapping[str, Array]) -> dict[str, LayerStatistics]:
        """One pass over the batches, with these channel factors beside the recorded ones."""
        points = [
            replace(p, result=replace(p.result, factors=factors.get(p.result.name, p.result.factors)))
            for p in self.checkpoints
        ]
        floats = values_by_name(self._normalized.graph)
        statistics = {point.result.name: LayerStatistics(point, floats) for point in points}
        for group in self._groups("Measuring layers", points):
            self._measure_group(group, statistics)
        return statistics

    def _measure_group(self, group: list[Checkpoint], statistics: Mapping[str, LayerStatistics]) -> None:
        stored_names = [point.result.stored for point in group]
        members = [statistics[point.result.name] for point in group]
        layers, exact = self._open(group, {name: stats.result for name, stats in statistics.items()})
        rounded = self._runtime.open(with_outputs(self._quantized, stored_names), arena=False).run

        def measure(batch: Batch) -> None:
            stored, truth = self._map(lambda run: run(batch.feed), (rounded, exact))
            isolated = layers.run(batch.feed, truth)
            self._map(lambda stats: stats.add(batch, truth, stored, isolated), members)

        for batch in self._batches:
            measure(batch)

    def output_errors(self, statistics: Mapping[str, LayerStatistics], parts: Sequence[Part]) -> dict[str, float]:
        """The worst part's SQNR if only that layer erred. In a very deep model, for the layers that err the most."""
        if not parts:
            return {}
        names = sorted(statistics, key=lambda name: statistics[name].own_sqnr_db)[:_INJECTION_RUNS]
        affordable = min(_INJECTION_RUNS // len(names), _INJECTION_VALUES // max(sum(self._sizes.values()), 1))
        batches = self._batches[: max(min(affordable, _INJECTION_BATCHES), 1)]
        injection = ErrorInjection(self._normalized, names, parts, thread_count() // self._runs_at_once)
        clean = [injection.run(batch, {}) for batch in batches]
        errors = {name: defaultdict[Part, ErrorEnergy](ErrorEnergy) for name in names}

        def trace(batch: Batch, expected: Mapping[Part, Array], layer: tuple[str, tuple[Array, Array]]) -> None:
            for part, actual in injection.run(batch, dict([layer])).items():
                errors[layer[0]][part].merge(ErrorEnergy.of(expected[part], actual))

        results = {name: stats.result for name, stats in statistics.items()}
        traced = [point for point in self.checkpoints if point.result.name in errors]
        for group in self._groups("Tracing errors to the outputs", traced):
            layers, exact = self._open(group, results)
            for batch, expected in zip(batches, clean, strict=True):
                self._map(partial(trace, batch, expected), layers.run(batch.feed, exact(batch.feed)).items())
        return {name: min(error.sqnr_db for error in by_part.values()) for name, by_part in errors.items()}

    def _open(self, group: list[Checkpoint], results: Mapping[str, Counterpart]) -> tuple[IsolatedLayers, Run]:
        """The group's layers, and what gives the float tensors that they read and compute."""
        layers = self._isolation.open([point.result.name for point in group], results, self._runtime)
        tensors = [tensor.name for point in group for tensor in point.tensors]
        return layers, Session(self._normalized, [*tensors, *layers.sources], arena=False).run

    def _map(self, work: Callable[[A], B], items: Iterable[A]) -> list[B]:
        if self._runs_at_once == 1:  # The allocator keeps what a thread has freed for that thread.
            return list(map(work, items))
        with ThreadPoolExecutor(self._runs_at_once) as pool:
            return list(pool.map(work, items))

    def _groups(self, stage: str, points: Sequence[Checkpoint]) -> Iterator[list[Checkpoint]]:
        start = values = 0
        for end, point in enumerate(points, 1):
            values += sum(self._sizes[tensor.name] for tensor in point.tensors)
            if values >= _GROUP_VALUES or end == len(points):
                yield list(points[start:end])
                start, values = end, 0
                if self._progress:
                    self._progress(stage, end, len(points))

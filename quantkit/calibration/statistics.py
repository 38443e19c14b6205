"""One streaming pass over the samples that summarizes the float tensors of a model."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np
import onnx_ir as ir

from quantkit.calibration.histogram import Histogram
from quantkit.calibration.probe import Observation, Probe, float_tensors
from quantkit.calibration.summary import HIGH, LOW, SQUARES, TensorStatistics
from quantkit.data.dataset import Batch
from quantkit.data.inputs import naming_samples
from quantkit.data.outliers import UnitCheck
from quantkit.data.progress import Progress
from quantkit.errors import DataError
from quantkit.graph.edit import is_op, name_of
from quantkit.graph.traits import LAYER_OPS
from quantkit.numerics.affine import Array
from quantkit.parallel.mapping import map_merge
from quantkit.parallel.workers import Workers

Statistics = dict[str, TensorStatistics]
_Part = tuple[Statistics, UnitCheck]


class Witness(Protocol):
    """Is shown some tensors of every batch, which spares it a pass of its own. Threads share it."""

    tensors: Sequence[str]

    def see(self, batch: Batch, values: Mapping[str, Array], observed: Mapping[str, Observation]) -> None:
        """Take note of the tensors, and of the figures of those that are calibrated."""


def collect(
    model: ir.Model,
    batches: Iterable[Batch],
    *,
    histograms: Collection[str] | None,
    checks_units: bool = True,
    tensors: Iterable[str] | None = None,
    progress: Progress | None = None,
    workers: Workers | None = None,
    witness: Witness | None = None,
) -> tuple[Statistics, int]:
    """Statistics of the float tensors among `tensors` in the model's order, and the number of samples.

    Those among `histograms` get one. For either, None means all. Away from the layers, an infinity may be meant, as
    in a mask or the logarithm of a probability, and such a tensor is left out.
    """
    wanted = None if tensors is None else set(tensors)
    chosen = {name: axes for name, axes in float_tensors(model.graph).items() if wanted is None or name in wanted}
    counted = frozenset(chosen if histograms is None else histograms)
    layers = (node for node in model.graph if is_op(node, *LAYER_OPS))
    finite = frozenset(name_of(value) for node in layers for value in (*node.inputs, *node.outputs) if value)
    job = _StatisticsJob(model, chosen, counted, finite, witness)
    (statistics, units), samples = map_merge(job, batches, workers, "Calibrating", progress)
    if checks_units:
        units.check()
    return {name: each for name, each in statistics.items() if -np.inf < each.low and each.high < np.inf}, samples


@dataclass(frozen=True)
class _StatisticsJob:
    model: ir.Model
    tensors: dict[str, int]
    histograms: frozenset[str]
    finite: frozenset[str]
    witness: Witness | None

    def start(self) -> Callable[[Sequence[Batch]], _Part]:
        witness = self.witness
        probe = Probe(self.model, self.tensors, self.histograms, witness.tensors if witness else ())

        def observe(batch: Batch) -> dict[str, Observation]:
            with naming_samples(batch.feed, *batch.names):
                outputs = probe.run(batch.feed)
            seen = probe.observations(outputs, batch.count + batch.filler)
            _check_finite(seen, batch, self.finite)
            if witness:
                witness.see(batch, outputs, seen)
            return seen

        return partial(_summarize, observe)

    def merge(self, total: _Part, part: _Part) -> None:
        for name, statistics in part[0].items():
            total[0][name].merge(statistics)
        total[1].merge(part[1])


def _summarize(observe: Callable[[Batch], dict[str, Observation]], batches: Sequence[Batch]) -> _Part:
    # Summing a few batches at a time spreads numpy's cost per call, which rivals a small model's forward pass.
    reductions: dict[str, dict[tuple[tuple[int, ...], int], list[Array]]] = defaultdict(lambda: defaultdict(list))
    histograms: dict[str, Histogram] = {}
    units = UnitCheck()
    for batch in batches:
        units.see(batch)
        for name, (shape, figures, covered, values) in observe(batch).items():
            reductions[name][shape, covered].append(batch.real(figures))
            if values is not None and np.isfinite(figures[..., [LOW, HIGH]]).all():
                largest = max(-figures[..., LOW].min(initial=0), figures[..., HIGH].max(initial=0))
                histogram = Histogram.of(batch.real(values), largest)
                if histograms.setdefault(name, histogram) is not histogram:
                    histograms[name].merge(histogram)
    statistics = {}
    for name, by_shape in reductions.items():
        statistics[name], *others = (TensorStatistics.of(*key, figures) for key, figures in by_shape.items())
        for other in others:
            statistics[name].merge(other)
        statistics[name].histogram = histograms.get(name)
    return statistics, units


def _check_finite(seen: dict[str, Observation], batch: Batch, finite: Collection[str]) -> None:
    """A NaN may slip past a minimum or maximum, but not past a sum. A sum may overflow, but not to NaN."""
    if not seen or np.isfinite(np.concatenate([tensor.reductions for tensor in seen.values()], axis=None)).all():
        return
    for name, (shape, figures, *_) in seen.items():
        broken = np.isnan(figures[..., SQUARES]) | (
            ~np.isfinite(figures[..., [LOW, HIGH]]).all(axis=-1) & (name in finite)
        )
        if broken.any() and 0 not in shape:
            row = int(np.argmax(broken.any(axis=1)))
            samples = batch.names[row] if row < len(batch.names) <= len(figures) else ", ".join(batch.names)
            kind = "NaN" if np.isnan(figures[row, :, SQUARES]).any() else "an infinity"
            raise DataError(
                f"Sample {samples} puts {kind} in tensor {name!r} of the float model. "
                "Check its preprocessing, or take it out of the data."
            )

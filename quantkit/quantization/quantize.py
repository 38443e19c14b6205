"""Quantization, from a float model and samples or a table to a target's file."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx
from threadpoolctl import threadpool_limits

from quantkit.calibration.large_inputs import releasing_memory
from quantkit.calibration.samples import Samples
from quantkit.calibration.table import CalibrationTable
from quantkit.data.progress import Progress
from quantkit.errors import OptionError
from quantkit.evaluation.tasks.means import MetricFunction
from quantkit.files import PathLike, atomic_write, check_kind, check_output
from quantkit.graph.load import ModelSource, is_quantized, load, source_files
from quantkit.graph.save import save, to_proto
from quantkit.options.calibration import CalibrationOptions
from quantkit.options.data import DataOptions
from quantkit.options.declare import resolve
from quantkit.options.evaluation import EvaluationOptions
from quantkit.options.quantization import QuantizationOptions
from quantkit.parallel.workers import thread_count
from quantkit.quantization.calibration import calibrate
from quantkit.quantization.checks.candidate import check_file, unless_overfitted
from quantkit.quantization.checks.checker import Checker, Written
from quantkit.quantization.effort import EFFORTS
from quantkit.quantization.job import Job
from quantkit.quantization.opening import Opened, open_samples
from quantkit.quantization.placement.placed import place_model
from quantkit.quantization.planning import Planner
from quantkit.quantization.sensitivity.model import measure
from quantkit.quantization.sources.source import Source, open_source, record_target
from quantkit.quantization.summary import Summary, summarize
from quantkit.quantization.upgrades.choosing import first_plan, good_enough
from quantkit.quantization.weights.sequential import round_weights
from quantkit.targets.file import File
from quantkit.targets.registry import choose_target
from quantkit.targets.target import Target


@dataclass(frozen=True)
class Quantized:
    """A quantized model and its summary."""

    summary: Summary
    _file: File = field(repr=False)
    _suffix: str = field(repr=False)
    _sources: list[str | os.PathLike[str]] = field(repr=False)

    @property
    def model(self) -> onnx.ModelProto:
        """The model as `save` writes it, or as it was before it became a .tflite file."""
        return to_proto(self._file.model)

    def save(self, path: PathLike) -> None:
        """Write the model atomically, and never over a file that it was made from."""
        if self._file.contents is None and Path(path).suffix.lower() == ".tflite":
            raise OptionError(f"A model is quantized for its format. Give {path} to `quantize` as its output.")
        if self._file.contents is None:
            return save(self._file.model, path, self._sources)
        check_kind(path, self._suffix)
        with atomic_write(path, inputs=self._sources) as file:
            file.write(self._file.contents)


def quantize(
    model: ModelSource,
    data: Any = None,
    output: PathLike | None = None,
    *,
    calibration: CalibrationTable | PathLike | None = None,
    metric: MetricFunction | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Quantized:
    """Quantize a float model, and write it to `output` if that is given.

    Ranges come from the `calibration` table if there is one, and else from `data`. Weights are fitted on `data`.
    `metric` replaces the task's, and `options` are those of `quantkit quantize`.
    """
    groups = DataOptions, CalibrationOptions, QuantizationOptions, EvaluationOptions
    reading, ranging, chosen, judging = resolve(options, *groups)
    target = choose_target(chosen, output, options.get("target") is not None)
    source = open_source(model, data, reading, chosen, target)
    _check_sources(source, calibration, chosen, options)
    given = [*source_files(source.model), data, calibration, options.get("recipe"), reading.labels, reading.class_names]
    files = [each for each in given if isinstance(each, str | os.PathLike)]
    if output is not None:
        check_output(output, files)
        check_kind(output, target.suffix)
    table = CalibrationTable.load(calibration) if isinstance(calibration, str | os.PathLike) else calibration
    if table is not None:
        table.check(load(model))
    opened = open_samples(source, table, target, chosen, judging, metric)
    report = releasing_memory(progress) if opened.is_large else progress or (lambda *_: None)

    # Our own threads divide the work in a fixed way. Those of BLAS would make the bytes depend on their number.
    with ThreadPoolExecutor(1 if opened.is_large else thread_count()) as pool, threadpool_limits(1):
        job = Job(chosen, EFFORTS[chosen.effort], pool, report)
        if is_quantized(source.model):
            summary, file = _converted(source, opened, record_target(source.model, target), job)
        else:
            summary, file = _six_steps(source, opened, target, table, ranging, job)
    result = Quantized(summary, file, target.suffix, files)
    if output is not None:
        result.save(output)
    return result


def _six_steps(
    source: Source,
    opened: Opened,
    target: Target,
    table: CalibrationTable | None,
    ranging: CalibrationOptions,
    job: Job,
) -> tuple[Summary, File]:
    """Those of docs/architecture.md. The last three are repeated, with more upgrades, if the file falls short."""
    placed = place_model(source.model, opened.normalized.clone(), target, job.options, opened.shapes)
    calibration = calibrate(placed, opened, table, ranging, job)
    sensitivity = measure(calibration, opened.scorer.parts if opened.scorer else None, job)
    planner = Planner(calibration, sensitivity, job)
    checker = Checker(placed.model, opened.scorer, calibration.samples, job) if opened.scorer else None
    plan = first_plan(planner)
    rounded, written = unless_overfitted(round_weights(plan, calibration, job), calibration, checker, opened.shapes)
    first = check_file(written, checker, rounded, calibration)

    if first.is_broken and not job.options.has_budget and (other := placed.target.if_broken()):
        job.progress(f"The file is broken; starting again for the target {other.name}", 0, None)
        kept = [*calibration.samples.used, *calibration.samples.test]
        opened = replace(opened, batches=kept) if isinstance(opened.batches, Iterator) else opened
        return _six_steps(source, opened, other, table, ranging, job)
    best = good_enough(first, planner, checker, opened.batches) if checker else first
    return summarize(source, best, checker, calibration, job), best.written.file


def _converted(source: Source, opened: Opened, target: Target, job: Job) -> tuple[Summary, File]:
    """A model that has its scales and integer weights needs only the last step."""
    checker = Checker(source.model, opened.scorer, Samples.for_testing(opened.batches), job) if opened.scorer else None
    candidate = check_file(Written(source.model, target, source.model, opened.shapes), checker, None, None)
    return summarize(source, candidate, checker, None, job), candidate.written.file


def _check_sources(source: Source, table: object, options: QuantizationOptions, given: dict[str, Any]) -> None:
    has_data = source.data is not None
    if not isinstance(table, CalibrationTable | str | os.PathLike | None):
        raise OptionError("calibration= takes a table or its path. Give samples as data=.")
    if not (has_data or table or options.weights_only or is_quantized(source.model)):
        raise OptionError("Give samples with --data, or a table with --calibration. Only --weights-only needs neither.")
    if options.weight_bits == 4 and not has_data:
        raise OptionError("int4 weights ruin most models unless they are fitted. Give samples with --data.")
    is_changed = options.exclude or options.exclude_ops or options.has_wide_activations or options.per_channel is False
    if (options.has_budget or is_changed) and is_quantized(source.model):
        raise OptionError("A quantized model keeps its scales: give its float model for a budget or another encoding.")
    if options.has_budget and not has_data:
        raise OptionError("--min-sqnr and --max-drop are measured on samples. Give some with --data.")
    if table and (given.get("method") or given.get("percentile")):
        raise OptionError("A table's ranges are already chosen. Give the method to `quantkit calibrate` instead.")

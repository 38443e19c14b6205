"""Calibration, from a model and samples to a table."""

from collections.abc import Iterable
from concurrent.futures import Executor
from typing import Any

import onnx_ir as ir

from quantkit.calibration.statistics import Witness, collect
from quantkit.calibration.table import CalibrationTable
from quantkit.calibration.tensor_range import TensorRange
from quantkit.calibration.trimming import shows_outliers, trimmable_tensors
from quantkit.data.dataset import Batch, open_dataset
from quantkit.data.progress import Progress
from quantkit.errors import ModelError
from quantkit.files import PathLike, check_kind, check_output
from quantkit.graph.load import ModelSource, fingerprint, input_specs, is_quantized, load, source_files
from quantkit.graph.normalize import normalize
from quantkit.options.calibration import DEFAULT_PERCENTILE, CalibrationOptions
from quantkit.options.data import DataOptions
from quantkit.options.declare import resolve
from quantkit.parallel.mapping import peek
from quantkit.parallel.opening import open_workers
from quantkit.parallel.workers import Workers


def calibrate(
    model: ModelSource,
    data: Any,
    output: PathLike | None = None,
    *,
    progress: Progress | None = None,
    executor: Executor | None = None,
    scheduler: str | None = None,
    **options: Any,
) -> CalibrationTable:
    """Measure the ranges of a float model's tensors on `data`, and write the table to `output` if that is given.

    `options` are those of `quantkit calibrate`. An `executor`, or the address of a Dask `scheduler`, shares out the
    work; the table is the same.
    """
    reading, calibration = resolve(options, DataOptions, CalibrationOptions)
    loaded = load(model)
    if is_quantized(loaded):
        raise ModelError("The model is already quantized. Calibrate the float model that it was made from.")
    inputs = [*source_files(loaded), data, options.get("recipe")]
    if output is not None:
        check_output(output, inputs)
        check_kind(output, ".json")
    with open_workers(data, executor, scheduler) as workers:
        (first,), batches = peek(open_dataset(data, input_specs(loaded), reading), 1)
        identity = fingerprint(loaded)
        table = build_table(identity, normalize(loaded, first.feed), batches, calibration, None, progress, workers)
    if output is not None:
        table.save(output, inputs)
    return table


def build_table(
    model_fingerprint: str,
    normalized: ir.Model,
    batches: Iterable[Batch],
    options: CalibrationOptions,
    tensors: Iterable[str] | None = None,
    progress: Progress | None = None,
    workers: Workers | None = None,
    witness: Witness | None = None,
) -> CalibrationTable:
    """The table of a normalized model, from one pass over the batches. The fingerprint is the loaded model's."""
    method = options.method or "auto"
    histograms = trimmable_tensors(normalized.graph) if method == "auto" else () if method == "minmax" else None
    statistics, samples = collect(
        normalized,
        batches,
        histograms=histograms,
        checks_units=options.check_units,
        tensors=tensors,
        progress=progress,
        workers=workers,
        witness=witness,
    )
    for summary in statistics.values():
        if method == "auto" and not shows_outliers(summary.shape, samples):
            summary.histogram = None
    ranges = {name: TensorRange.of(summary, options) for name, summary in statistics.items()}
    percentile = (options.percentile or DEFAULT_PERCENTILE) if method == "percentile" else None
    return CalibrationTable(model_fingerprint, method, samples, ranges, percentile)

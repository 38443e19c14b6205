"""Quantization, from a float model and samples or a table to a QDQ model."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import onnx
import onnx_ir as ir
from threadpoolctl import threadpool_limits

from quantkit.calibration.calibrate import build_table
from quantkit.calibration.table import CalibrationTable
from quantkit.data.dataset import Batch, Dataset, open_dataset
from quantkit.data.progress import Progress
from quantkit.errors import DataError, ModelError, OptionError
from quantkit.files import PathLike, check_kind, check_output
from quantkit.graph.edit import name_of
from quantkit.graph.load import ModelSource, input_specs, is_quantized, load, source_files
from quantkit.graph.normalize import normalize
from quantkit.graph.save import save, to_proto
from quantkit.graph.upgrade import upgrade
from quantkit.options.calibration import CalibrationOptions
from quantkit.options.data import DataOptions
from quantkit.options.declare import resolve
from quantkit.options.quantization import QuantizationOptions
from quantkit.parallel.mapping import peek
from quantkit.parallel.workers import thread_count
from quantkit.quantization.effort import EFFORTS
from quantkit.quantization.mixed_precision.budget import meet_budget
from quantkit.quantization.placement.exclusion import excluded_nodes
from quantkit.quantization.placement.fragile import unseen_layers
from quantkit.quantization.placement.place import place
from quantkit.quantization.quantizer import Quantizer
from quantkit.quantization.samples import Reservoir, Samples
from quantkit.quantization.summary import Summary, summarize
from quantkit.quantization.weights.layer_targets import TargetSampler
from quantkit.targets.registry import choose_target
from quantkit.targets.target import Target

_INT4_OPSET = 21


@dataclass(frozen=True)
class Quantized:
    """A quantized model and its summary."""

    summary: Summary
    _model: ir.Model = field(repr=False)
    _sources: list[str | os.PathLike[str]] = field(repr=False)

    @property
    def model(self) -> onnx.ModelProto:
        """The model as `save` writes it."""
        return to_proto(self._model)

    def save(self, path: PathLike) -> None:
        """Write the model atomically, and never over a file that it was made from."""
        save(self._model, path, self._sources)


def quantize(
    model: ModelSource,
    data: Any = None,
    output: PathLike | None = None,
    *,
    calibration: CalibrationTable | PathLike | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Quantized:
    """Quantize a float model, and write it to `output` if that is given.

    Ranges come from the `calibration` table if there is one, and else from `data`. Weights are fitted on `data`.
    `options` are those of `quantkit quantize`.
    """
    reading, ranging, chosen = resolve(options, DataOptions, CalibrationOptions, QuantizationOptions)
    target, effort = choose_target(chosen), EFFORTS[chosen.effort]
    if not isinstance(calibration, CalibrationTable | str | os.PathLike | None):
        raise OptionError("calibration= takes a table or its path. Give samples as data=.")
    _check_sources(data is not None, calibration is not None, chosen, options)
    loaded = load(model)
    if is_quantized(loaded):
        raise ModelError("The model is already quantized. Quantize the float model that it was made from.")
    given = [*source_files(loaded), data, calibration, options.get("recipe"), reading.labels, reading.class_names]
    sources = [source for source in given if isinstance(source, str | os.PathLike)]
    if output is not None:
        check_output(output, sources)
        check_kind(output, ".onnx")
    table = CalibrationTable.load(calibration) if isinstance(calibration, str | os.PathLike) else calibration
    if table is not None:
        table.check(loaded)
    first, batches = _open(data, loaded, reading, chosen) if data is not None else (None, [])

    normal = normalize(loaded, first.feed if first else None)
    if chosen.weight_bits == 4:
        upgrade(normal, _INT4_OPSET)
    excluded = excluded_nodes(loaded, normal, chosen, target)

    # A budget is checked again and again, so it needs all of a stream that allows only one pass.
    batches = list(batches) if chosen.has_budget and not isinstance(batches, Dataset) else batches
    reservoir = Reservoir(effort.samples)
    sampler = TargetSampler(place(normal.graph, target, excluded).layers, effort.rows) if effort.fits else None
    stream = _kept_last(batches, reservoir, sampler)
    observed = _observed(normal.graph, target, excluded)
    if table is None and first and observed:
        observed.update(map(name_of, normal.graph.outputs))
        ranging = ranging if effort.trims_outliers or ranging.method else replace(ranging, method="minmax")
        table = build_table("", normal, stream, ranging, observed, _counting(progress, batches), witness=sampler)
    deque(stream, maxlen=0)
    if table is not None:
        excluded = unseen_layers(normal.graph, table) | excluded
        for name, (source, group, groups) in target.prepare(normal, excluded).items():
            table.require([source])
            table = replace(table, tensors={**table.tensors, name: table.tensors[source].of_group(group, groups)})

    # Our own threads divide the work in a fixed way. Those of BLAS would make the bytes depend on their number.
    with ThreadPoolExecutor(thread_count()) as pool, threadpool_limits(1):
        samples = Samples.split(reservoir.batches)
        quantizer = Quantizer(
            normal, excluded, target, chosen, effort, table, samples, sampler, pool, progress or _unreported
        )
        candidate = meet_budget(quantizer, batches) if chosen.has_budget else quantizer.build(quantizer.default_plan())
    result = Quantized(summarize(loaded, quantizer, candidate), candidate.model, sources)
    if output is not None:
        result.save(output)
    return result


def _check_sources(has_data: bool, has_table: bool, options: QuantizationOptions, given: dict[str, Any]) -> None:
    if not (has_data or has_table or options.weights_only):
        raise OptionError("Give samples with --data, or a table with --calibration. Only --weights-only needs neither.")
    if options.has_budget and not has_data:
        raise OptionError("--min-sqnr and --max-drop are measured on samples. Give some with --data.")
    if has_table and (given.get("method") or given.get("percentile")):
        raise OptionError("A table's ranges are already chosen. Give the method to `quantkit calibrate` instead.")


def _open(
    data: Any, model: ir.Model, reading: DataOptions, options: QuantizationOptions
) -> tuple[Batch, Iterable[Batch]]:
    """The first batch, and all of them. Labels are read only where they are asked for."""
    wants_labels = options.max_drop is not None or reading.labels is not None
    classes, most = _classes(model) if wants_labels else None, EFFORTS[options.effort].most_read
    dataset = open_dataset(data, input_specs(model), reading, classes)
    # An iterator's samples cannot be spread over without reading them all, and a budget holds for all.
    if most and (dataset.count or 0) > most and reading.samples is None and not options.has_budget:
        dataset = open_dataset(data, input_specs(model), replace(reading, samples=most), classes)
    (first,), batches = peek(dataset, 1)
    if options.max_drop is not None and first.labels is None:
        raise DataError(
            f"--max-drop needs labels: give --labels, or a folder for each class. {dataset.label_note}".strip()
        )
    return first, batches


def _kept_last(batches: Iterable[Batch], reservoir: Reservoir, sampler: TargetSampler | None) -> Iterator[Batch]:
    """All batches. Those to fit on come last, once they are known, so that one pass serves calibration and fitting."""
    yield from reservoir.overflow(batches)
    if sampler:
        sampler.expect(Samples.split(reservoir.batches).all)
    yield from reservoir.batches


def _observed(graph: ir.Graph, target: Target, excluded: dict[str, str]) -> set[str]:
    """The tensors to calibrate. Those by which layers are rated count too."""
    if not target.activations:
        return {name_of(layer.input) for layer in place(graph, target, excluded).layers}
    return {name_of(value) for each in {target, target.rated_as} for value in place(graph, each, excluded).tensors}


def _classes(model: ir.Model) -> int:
    shape = model.graph.outputs[0].shape
    sizes = [size for size in (list(shape)[1:] if shape is not None else ()) if size != 1]
    if len(sizes) != 1 or not isinstance(sizes[0], int):
        raise OptionError("Labels are for classifiers, but the first output is not one score a class. Use --min-sqnr.")
    return sizes[0]


def _counting(progress: Progress | None, batches: Iterable[Batch]) -> Progress | None:
    """A stream cannot say how long it is, but the data behind it can."""
    total = batches.count if isinstance(batches, Dataset) else None
    return (lambda stage, done, _: progress(stage, done, total)) if progress else None


def _unreported(stage: str, done: int, total: int | None) -> None:
    pass

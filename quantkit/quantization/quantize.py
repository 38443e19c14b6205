"""Quantization, from a float model and samples or a table to a QDQ model."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from threadpoolctl import threadpool_limits

from quantkit.calibration.calibrate import build_table
from quantkit.calibration.migration import migrated
from quantkit.calibration.table import CalibrationTable
from quantkit.data.dataset import Batch, Dataset
from quantkit.data.progress import Progress
from quantkit.errors import ModelError, OptionError
from quantkit.evaluation.tasks.means import MetricFunction
from quantkit.files import PathLike, atomic_write, check_kind, check_output
from quantkit.graph.edit import describe, is_op, name_of
from quantkit.graph.fixing import named_shapes, set_input_shapes
from quantkit.graph.load import ModelSource, is_quantized, load, source_files
from quantkit.graph.normalize import normalize
from quantkit.graph.record import ROUNDING_KEY, TARGET_KEY
from quantkit.graph.save import save, to_proto
from quantkit.graph.tflite.read import tflite_file
from quantkit.graph.traits import LAYER_OPS
from quantkit.graph.upgrade import upgrade
from quantkit.options.calibration import CalibrationOptions
from quantkit.options.data import DataOptions
from quantkit.options.declare import resolve
from quantkit.options.evaluation import EvaluationOptions
from quantkit.options.quantization import QuantizationOptions
from quantkit.parallel.workers import thread_count
from quantkit.plan.plan import Plan
from quantkit.quantization.checks.checker import Checker, runtime_of
from quantkit.quantization.effort import EFFORTS
from quantkit.quantization.large_inputs import is_large, releasing_memory
from quantkit.quantization.mixed_precision.budget import meet_budget
from quantkit.quantization.mixed_precision.self_check import unbroken_default
from quantkit.quantization.opening import open_samples
from quantkit.quantization.placement.exclusion import excluded_nodes
from quantkit.quantization.placement.fragile import unseen_layers
from quantkit.quantization.placement.place import place
from quantkit.quantization.quantizer import Quantizer
from quantkit.quantization.shapes import input_shapes
from quantkit.quantization.summary import Summary, summarize
from quantkit.quantization.survey import Survey
from quantkit.quantization.weights.layer_targets import TargetSampler
from quantkit.targets.registry import choose_target
from quantkit.targets.target import ForeignFile, Target

_INT4_OPSET = 21


@dataclass(frozen=True)
class Quantized:
    """A quantized model and its summary."""

    summary: Summary
    _model: ir.Model = field(repr=False)
    _sources: list[str | os.PathLike[str]] = field(repr=False)
    _file: ForeignFile | None = field(default=None, repr=False)

    @property
    def model(self) -> onnx.ModelProto:
        """The model as `save` writes it, or as it was before it became a .tflite file."""
        return to_proto(self._model)

    def save(self, path: PathLike) -> None:
        """Write the model atomically, and never over a file that it was made from."""
        if self._file is None and Path(path).suffix.lower() == ".tflite":
            raise OptionError(f"A model is quantized for its format. Give {path} to `quantize` as its output.")
        if self._file is None:
            return save(self._model, path, self._sources)
        check_kind(path, self._file.suffix)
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
    chosen = replace(chosen, io_type=chosen.io_type or "float32")
    target, effort = choose_target(chosen, output, options.get("target") is not None), EFFORTS[chosen.effort]
    if not isinstance(calibration, CalibrationTable | str | os.PathLike | None):
        raise OptionError("calibration= takes a table or its path. Give samples as data=.")
    _check_sources(data is not None, calibration is not None, chosen, options)
    loaded = load(model)
    if tflite_file(loaded):
        raise ModelError("A .tflite file cannot be quantized. Give the float ONNX model.")
    if is_quantized(loaded):
        raise ModelError("The model is already quantized. Quantize the float model that it was made from.")
    given = [*source_files(loaded), data, calibration, options.get("recipe"), reading.labels, reading.class_names]
    sources = [source for source in given if isinstance(source, str | os.PathLike)]
    if output is not None:
        check_output(output, sources)
        check_kind(output, target.suffix)
    table = CalibrationTable.load(calibration) if isinstance(calibration, str | os.PathLike) else calibration
    if table is not None:
        table.check(loaded)
    set_input_shapes(loaded, named_shapes(chosen.shape, list(map(name_of, loaded.graph.inputs))))
    opened = open_samples(loaded, data, reading, chosen, judging, metric) if data is not None else None

    normal = opened.normalized if opened else normalize(loaded)
    normal.metadata_props.update({TARGET_KEY: target.name, ROUNDING_KEY: target.rounding})
    upgrade(normal, _INT4_OPSET if chosen.weight_bits == 4 else target.opset)
    excluded = excluded_nodes(loaded, normal, chosen, target)
    target.rewrite(normal, excluded)
    placement = place(normal.graph, target, excluded)
    shapes = input_shapes(normal, opened.first if opened else None, table)
    target.check_model(normal, placement, shapes)
    # Large samples are taken one at a time, and their targets later, a few layers at a time.
    large = opened is not None and is_large(opened.first.feed)
    progress = releasing_memory(progress) if large else progress
    sampler = TargetSampler(placement.layers, effort.rows) if effort.fits and not large else None
    survey = Survey(effort.samples, opened.scorer.parts if opened else (), sampler)
    if opened:
        # With a table, the pass serves only the survey.
        trims = table is None and (effort.trims_outliers or ranging.method)
        ranging = ranging if trims else replace(ranging, method="minmax", percentile=None)
        observed, counting = _observed(normal.graph, target, excluded), _counting(progress, opened.batches)
        with threadpool_limits(1):
            measured = build_table(
                "", normal, survey.stream(opened.batches), ranging, observed, counting, witness=survey
            )
        table = table or measured
    if table is not None:
        table = migrated(table, normal.graph)
        excluded = unseen_layers(normal.graph, table) | excluded
        for name, (source, group, count) in target.prepare(normal, excluded).items():
            table.require([source])
            table = replace(table, tensors={**table.tensors, name: table.tensors[source].of_group(group, count)})

    # Our own threads divide the work in a fixed way. Those of BLAS would make the bytes depend on their number.
    with ThreadPoolExecutor(1 if large else thread_count()) as pool, threadpool_limits(1):
        checker = Checker(normal, opened.scorer, runtime_of(target), survey, pool) if opened else None
        quantizer = Quantizer(
            normal, excluded, target, chosen, effort, table, survey, checker, pool, progress or _unreported
        )
        _check_has_layers(quantizer.plan({}))
        quantizer = quantizer.with_copies()
        candidate = (
            meet_budget(quantizer, opened.batches) if opened and chosen.has_budget else unbroken_default(quantizer)
        )
    candidate = replace(candidate, model=target.finish(candidate.model, shapes))
    file = target.file(candidate.model, shapes)
    result = Quantized(summarize(loaded, quantizer, candidate, file), candidate.model, sources, file)
    if output is not None:
        result.save(output)
    return result


def _check_has_layers(plan: Plan) -> None:
    if plan.placement.layers or plan.stored_bits:
        return
    reasons = (f"{describe(n)}: {why}" for n, why in plan.placement.float_reasons.items() if is_op(n, *LAYER_OPS))
    found = next(
        (f"Its layers all stay float, as does {reason}." for reason in reasons), "It has no layers outside If or Loop."
    )
    raise ModelError(f"The model has nothing to quantize. {found} Check the samples, or keep the float model.")


def _check_sources(has_data: bool, has_table: bool, options: QuantizationOptions, given: dict[str, Any]) -> None:
    if not (has_data or has_table or options.weights_only):
        raise OptionError("Give samples with --data, or a table with --calibration. Only --weights-only needs neither.")
    if options.weight_bits == 4 and not has_data:
        raise OptionError("int4 weights ruin most models unless they are fitted. Give samples with --data.")
    if options.has_budget and not has_data:
        raise OptionError("--min-sqnr and --max-drop are measured on samples. Give some with --data.")
    if has_table and (given.get("method") or given.get("percentile")):
        raise OptionError("A table's ranges are already chosen. Give the method to `quantkit calibrate` instead.")


def _observed(graph: ir.Graph, target: Target, excluded: dict[str, str]) -> set[str]:
    """The tensors to calibrate. Those by which layers are rated count too."""
    if not target.activations:
        return {name_of(layer.input) for layer in place(graph, target, excluded).layers}
    return {name_of(value) for each in {target, target.rated_as} for value in place(graph, each, excluded).tensors}


def _counting(progress: Progress | None, batches: Iterable[Batch]) -> Progress | None:
    """A stream cannot say how long it is, but the data behind it can."""
    total = batches.count if isinstance(batches, Dataset) else None
    return (lambda stage, done, _: progress(stage, done, total)) if progress else None


def _unreported(stage: str, done: int, total: int | None) -> None:
    pass

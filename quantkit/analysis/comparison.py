"""`quantkit.compare`: quantized models against the float one, on the same samples."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, overload

import onnx_ir as ir

from quantkit.analysis.diagnostics.input_range import range_warnings
from quantkit.analysis.diagnostics.npu import npu_notes
from quantkit.analysis.diagnostics.outputs import output_warnings
from quantkit.analysis.diagnostics.saturation import saturation_warnings
from quantkit.analysis.layerwise.layers import layer_errors
from quantkit.analysis.models import NamedModel, aligned, check_comparable, reference_for
from quantkit.analysis.outputs import OutputsJob
from quantkit.analysis.results import Comparison, LayerError
from quantkit.analysis.samples import Samples, open_samples
from quantkit.analysis.thresholds import check_thresholds, failures
from quantkit.calibration.large_inputs import releasing_memory
from quantkit.data.progress import Progress
from quantkit.errors import ModelError, OptionError
from quantkit.evaluation.latency import measure_speed
from quantkit.evaluation.results import Evaluation
from quantkit.evaluation.runtimes import EngineRuntime, LiteRt, Runtime, Settings, runtime_named
from quantkit.evaluation.tasks.means import MetricFunction
from quantkit.files import PathLike, check_kind, check_output
from quantkit.graph.load import ModelSource, is_quantized, source_files
from quantkit.graph.normalize import normalize
from quantkit.graph.qdq import activation_bits
from quantkit.graph.session import runnable_ops
from quantkit.graph.tflite.read import tflite_file
from quantkit.options.comparison import ComparisonOptions
from quantkit.options.data import DataOptions
from quantkit.options.declare import declarations, flag, resolve
from quantkit.options.engine import EngineOptions
from quantkit.options.evaluation import EvaluationOptions
from quantkit.parallel.mapping import map_merge
from quantkit.parallel.opening import open_workers

Several = Sequence[ModelSource] | Mapping[str, ModelSource]
_CHECKED_SAMPLES = 4
_LARGE_SAMPLE = 1 << 22  # Input values: an image of about 1200 pixels square.


@overload
def compare(float_model: ModelSource, quantized: ModelSource, data: Any, **options: Any) -> Comparison: ...
@overload
def compare(float_model: ModelSource, quantized: Several, data: Any, **options: Any) -> list[Comparison]: ...
def compare(
    float_model: ModelSource,
    quantized: ModelSource | Several,
    data: Any,
    *,
    metric: MetricFunction | None = None,
    report: PathLike | None = None,
    progress: Progress | None = None,
    executor: Executor | None = None,
    scheduler: str | None = None,
    **options: Any,
) -> Comparison | list[Comparison]:
    """Measure what quantization did. A list of models, or a dict of them by name, gives a list of results.

    `options` are those of `quantkit compare`, and `report` is an HTML file to write. `metric(expected, actual)` takes
    one sample's outputs by name and gives 0 to 100. A missed threshold raises nothing: it is in the result's
    `failures`. An `executor`, or the address of a Dask `scheduler`, shares out the samples.
    """
    groups = resolve(options, DataOptions, ComparisonOptions, EngineOptions, EvaluationOptions)
    reading, settings, engine, judging = groups
    candidates = _candidates(quantized)
    reference, candidates = aligned(reference_for(float_model, candidates), candidates)
    runtimes = _runtimes(candidates, settings, engine, options)
    for candidate in candidates:
        check_comparable(reference, candidate)
    files = [path for side in (reference, *candidates) for path in source_files(side.model)]
    inputs = [*files, data, reading.labels, reading.class_names, options.get("recipe")]
    if report is not None:
        check_output(report, inputs)
        check_kind(report, ".html")

    runnable = _runnable(reference.model)
    samples = open_samples(runnable, data, reading, max(settings.layer_samples, _CHECKED_SAMPLES), judging.task, metric)
    check_thresholds(settings, samples.scorer)
    runs = [(candidate.model, runtime) for candidate, runtime in zip(candidates, runtimes, strict=True)]
    large = sum(array.size for array in samples.few[0].feed.values()) > _LARGE_SAMPLE * samples.few[0].count
    progress = releasing_memory(progress) if large else progress
    job = OutputsJob(replace(samples.scorer, keeps_batches=report is not None), runnable, runs, large)
    with open_workers(data, executor, scheduler) as workers:
        evaluations = [score.result() for score in map_merge(job, samples.batches, workers, "Comparing", progress)[0]]

    study = _Study(reference, runnable, settings, samples, progress)
    results = list(map(study.result, candidates, runtimes, evaluations))
    if report is not None:
        from quantkit.analysis.report.page import write_report  # Only a report needs its libraries.

        write_report(results, job, report, inputs, reading)
    return results if isinstance(quantized, list | tuple | Mapping) else results[0]


def _runtimes(
    candidates: Sequence[NamedModel], settings: ComparisonOptions, engine: EngineOptions, given: Mapping[str, Any]
) -> list[Runtime]:
    """Unless the user chooses, each file runs in the arithmetic of the target that it was made for."""
    if given.get("threads") is not None:
        raise OptionError("A comparison has no --threads: it uses all cores, and times each model on one.")
    owns = [LiteRt.name if tflite_file(each.model) else each.target.runtime for each in candidates]
    runtimes = [
        runtime_named(settings.runtime, own, candidate.model, Settings(engine, settings))
        for candidate, own in zip(candidates, owns, strict=True)
    ]
    for name in declarations(EngineOptions):
        if given.get(name) is not None and not any(isinstance(runtime, EngineRuntime) for runtime in runtimes):
            raise OptionError(f"{flag(name)} is an option of the engine. Add --runtime engine, or leave it out.")
    return runtimes


def _candidates(quantized: Any) -> list[NamedModel]:
    if isinstance(quantized, Mapping):
        candidates = [NamedModel(str(name), NamedModel.of(source, "").model) for name, source in quantized.items()]
    elif isinstance(quantized, list | tuple):
        candidates = [NamedModel.of(source, f"model {number}") for number, source in enumerate(quantized, 1)]
    else:
        candidates = [NamedModel.of(quantized, "quantized model")]
    if not candidates:
        raise OptionError("Give at least one quantized model.")
    return candidates


def _runnable(model: ir.Model) -> ir.Model:
    """The float model as it is, unless it has custom ops that only a user's rules turn into standard ones."""
    custom = {(node.domain, node.op_type) for node in model.graph if node.domain}
    return normalize(model, None) if custom and custom - runnable_ops() else model


@dataclass
class _Study:
    """The part of a comparison that needs only a few samples, and so runs in this process."""

    reference: NamedModel
    runnable: ir.Model
    settings: ComparisonOptions
    samples: Samples
    progress: Progress | None

    @cached_property
    def normalized(self) -> ir.Model:
        return normalize(self.reference.model, self.samples.few[0].feed)

    def result(self, candidate: NamedModel, runtime: Runtime, evaluation: Evaluation) -> Comparison:
        feed, simulated = self.samples.few[0].feed, runtime.is_simulated
        speed = None if simulated else measure_speed(self.runnable, candidate.model, runtime, feed)
        share = speed.integer_share if speed else runtime.open(candidate.model).integer_share(feed)
        layers, layer_samples, note = self._layers(candidate.model, runtime.for_pieces)
        advice = npu_notes(candidate, runtime, evaluation.grade != "close")
        return Comparison(
            model=candidate.name,
            float_model=self.reference.name,
            runtime=runtime.name,
            samples=evaluation.samples,
            grade=evaluation.grade,
            metric=evaluation.metric,
            sqnr_db=evaluation.sqnr_db,
            outputs=evaluation.outputs,
            parts=evaluation.parts,
            shape_changes=evaluation.shape_changes,
            classification=evaluation.classification,
            worst_samples=evaluation.worst_samples,
            size_bytes=candidate.size_bytes,
            float_size_bytes=self.reference.size_bytes,
            latency_ms=speed.latency_ms if speed else None,
            float_latency_ms=speed.float_latency_ms if speed else None,
            int8_percent=100 * share,
            layer_samples=layer_samples,
            layers=layers,
            warnings=(*self._warnings(candidate, runtime), *output_warnings(evaluation)),
            notes=tuple(filter(None, (self.samples.label_note, note, *advice))),
            failures=failures(self.settings, evaluation),
            tensor_bits=activation_bits(candidate.model.graph),
            simulated=simulated,
            on_cpu=tuple(runtime.on_cpu),
        )

    def _layers(self, model: ir.Model, runtime: Runtime) -> tuple[tuple[LayerError, ...], int, str]:
        """The layers, the samples behind them, and why there are none if that is so."""
        batches = self.samples.few[: self.settings.layer_samples]
        if not batches:
            return (), 0, ""
        try:
            layers = layer_errors(self.normalized, model, runtime, self.samples.scorer.parts, batches, self.progress)
        except ModelError as error:
            return (), 0, f"The layers could not be measured one by one. {error}"
        return layers, sum(batch.count for batch in batches), ""

    def _warnings(self, candidate: NamedModel, runtime: Runtime) -> list[str]:
        if not is_quantized(candidate.model):
            return [f"{candidate.name} has no quantized tensors or weights."]
        scorer, few = self.samples.scorer, self.samples.few
        warnings = range_warnings(candidate.model, [batch.feed for batch in few])
        if runtime.may_saturate:
            warnings += saturation_warnings(scorer, self.runnable, candidate.model, few[:_CHECKED_SAMPLES])
        return warnings

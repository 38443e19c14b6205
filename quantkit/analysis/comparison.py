"""`quantkit.compare`: quantized models against the float one, on the same samples."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property
from typing import Any, overload

import onnx_ir as ir

from quantkit.analysis.diagnostics.input_range import range_warnings
from quantkit.analysis.diagnostics.saturation import saturation_warnings
from quantkit.analysis.layerwise.layers import layer_errors
from quantkit.analysis.models import NamedModel, check_comparable, numeric_outputs
from quantkit.analysis.outputs import OutputsJob, OutputTotals
from quantkit.analysis.report.page import write_report
from quantkit.analysis.report.verdict import db_text
from quantkit.analysis.results import Classification, Comparison, LayerError, OutputError
from quantkit.analysis.samples import Samples, open_samples
from quantkit.data.progress import Progress
from quantkit.errors import ModelError, OptionError
from quantkit.evaluation.latency import measure_speed
from quantkit.evaluation.runtimes import Runtime
from quantkit.files import PathLike, check_kind, check_output
from quantkit.graph.load import ModelSource, is_quantized, source_files
from quantkit.graph.normalize import normalize
from quantkit.graph.session import runnable_ops
from quantkit.options.comparison import ComparisonOptions
from quantkit.options.data import DataOptions
from quantkit.options.declare import declarations, flag, resolve
from quantkit.options.engine import EngineOptions
from quantkit.parallel.mapping import map_merge
from quantkit.parallel.opening import open_workers

Several = Sequence[ModelSource] | Mapping[str, ModelSource]
_CHECKED_SAMPLES = 4


@overload
def compare(float_model: ModelSource, quantized: ModelSource, data: Any, **options: Any) -> Comparison: ...
@overload
def compare(float_model: ModelSource, quantized: Several, data: Any, **options: Any) -> list[Comparison]: ...
def compare(
    float_model: ModelSource,
    quantized: ModelSource | Several,
    data: Any,
    *,
    report: PathLike | None = None,
    progress: Progress | None = None,
    executor: Executor | None = None,
    scheduler: str | None = None,
    **options: Any,
) -> Comparison | list[Comparison]:
    """Measure what quantization did. A list of models, or a dict of them by name, gives a list of results.

    `options` are those of `quantkit compare`, and `report` is an HTML file to write. A missed threshold raises nothing:
    it is in the result's `failures`. An `executor`, or the address of a Dask `scheduler`, shares out the samples.
    """
    reading, settings, engine = resolve(options, DataOptions, ComparisonOptions, EngineOptions)
    runtime = _runtime(settings, engine, options)
    reference = NamedModel.of(float_model, "float model")
    candidates = _candidates(quantized)
    for candidate in candidates:
        check_comparable(reference, candidate)
    files = [path for side in (reference, *candidates) for path in source_files(side.model)]
    inputs = [*files, data, reading.labels, reading.class_names, options.get("recipe")]
    if report is not None:
        check_output(report, inputs)
        check_kind(report, ".html")

    runnable, outputs = _runnable(reference.model), numeric_outputs(reference.model)
    samples = open_samples(runnable, outputs, data, reading, max(settings.layer_samples, _CHECKED_SAMPLES))
    if settings.max_drop is not None and samples.few[0].labels is None:
        raise OptionError("--max-drop needs labels. Give --labels, or use --min-sqnr, which needs none.")
    job = OutputsJob(runnable, [candidate.model for candidate in candidates], runtime, outputs, samples.scores)
    with open_workers(data, executor, scheduler) as workers:
        totals, seen = map_merge(job, samples.batches, workers, "Comparing", progress)

    study = _Study(reference, job, settings, samples, seen, progress)
    results = [study.result(candidate, total) for candidate, total in zip(candidates, totals, strict=True)]
    if report is not None:
        write_report(results, report, inputs)
    return results if isinstance(quantized, list | tuple | Mapping) else results[0]


def _runtime(settings: ComparisonOptions, engine: EngineOptions, given: Mapping[str, Any]) -> Runtime:
    if given.get("threads") is not None:
        raise OptionError("A comparison has no --threads: it uses all cores, and times each model on one.")
    if settings.runtime == "engine":
        return Runtime(engine)
    for name in declarations(EngineOptions):
        if given.get(name) is not None:
            raise OptionError(f"{flag(name)} is an option of the engine. Add --runtime engine, or leave it out.")
    return Runtime(None)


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
    job: OutputsJob
    settings: ComparisonOptions
    samples: Samples
    seen: int
    progress: Progress | None

    @cached_property
    def normalized(self) -> ir.Model:
        return normalize(self.reference.model, self.samples.few[0].feed)

    def result(self, candidate: NamedModel, totals: OutputTotals) -> Comparison:
        samples, outputs = self.samples, totals.errors()
        classes = totals.classes.result(samples.scores, samples.classes) if samples.scores else None
        feeds = [batch.feed for batch in samples.few]
        latency, float_latency, share = measure_speed(self.job.reference, candidate.model, self.job.runtime, feeds[0])
        layers, layer_samples, note = self._layers(candidate.model)
        return Comparison(
            model=candidate.name,
            float_model=self.reference.name,
            runtime=self.settings.runtime,
            samples=self.seen,
            sqnr_db=min(output.sqnr_db for output in outputs),
            outputs=outputs,
            classification=classes,
            size_bytes=candidate.size_bytes,
            float_size_bytes=self.reference.size_bytes,
            latency_ms=latency,
            float_latency_ms=float_latency,
            int8_percent=100 * share,
            layer_samples=layer_samples,
            layers=layers,
            warnings=(
                *range_warnings(candidate.model, feeds),
                *saturation_warnings(self.job, candidate.model, samples.few[:_CHECKED_SAMPLES]),
                *_warnings(candidate, totals),
            ),
            notes=tuple(filter(None, (samples.label_note, note))),
            failures=_failures(self.settings, outputs, classes),
        )

    def _layers(self, model: ir.Model) -> tuple[tuple[LayerError, ...], int, str]:
        """The layers, the samples behind them, and why there are none if that is so."""
        batches = self.samples.few[: self.settings.layer_samples]
        if not batches:
            return (), 0, ""
        try:
            layers = layer_errors(self.normalized, model, self.job.runtime, batches, self.progress)
        except ModelError as error:
            return (), 0, f"The layers could not be measured one by one. {error}"
        return layers, sum(batch.count for batch in batches), ""


def _warnings(candidate: NamedModel, totals: OutputTotals) -> list[str]:
    warnings = [] if is_quantized(candidate.model) else [f"{candidate.name} has no quantized tensors or weights."]
    warnings += [
        f"Output {name!r} is empty or zero on every sample, so its figures prove nothing. Use samples that fill it."
        for name, energy in totals.energies.items()
        if not energy.signal and not energy.largest_error
    ]
    return warnings + [
        f"Output {output.name!r} differs in shape from the float model's in {output.shape_mismatches} calls. "
        "It is compared position by position, with zeros for what is missing, which overstates the error."
        for output in totals.errors()
        if output.shape_mismatches
    ]


def _failures(
    settings: ComparisonOptions, outputs: Sequence[OutputError], classes: Classification | None
) -> tuple[str, ...]:
    failures = [
        f"Output {output.name!r} has an SQNR of {db_text(output.sqnr_db)}, below --min-sqnr {settings.min_sqnr:g}."
        for output in outputs
        if settings.min_sqnr is not None and output.sqnr_db < settings.min_sqnr
    ]
    if settings.max_drop is not None and classes and classes.top1 and round(classes.top1.drop, 9) > settings.max_drop:
        failures.append(f"Top-1 drops by {classes.top1.drop:.2f} points, more than --max-drop {settings.max_drop:g}.")
    return tuple(failures)

"""Builds quantized models from one float model, for any choice of the nodes that stay float."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import cached_property

import onnx_ir as ir

from quantkit.calibration.table import CalibrationTable
from quantkit.data.progress import Progress
from quantkit.evaluation.parts import output_parts
from quantkit.evaluation.results import Evaluation
from quantkit.graph.edit import constant, is_op, name_of
from quantkit.graph.session import Session
from quantkit.graph.work import macs
from quantkit.options.quantization import QuantizationOptions
from quantkit.plan.placement import Placement
from quantkit.plan.plan import Plan
from quantkit.quantization import tuning
from quantkit.quantization.checks.checker import Check, Checker
from quantkit.quantization.effort import Effort
from quantkit.quantization.large_inputs import cropped, is_large
from quantkit.quantization.mixed_precision.copies import Copied, with_copies
from quantkit.quantization.mixed_precision.fallback import worth_leaving_in_float
from quantkit.quantization.mixed_precision.stored_bits import stored_bits
from quantkit.quantization.mixed_precision.wide_tensors import Group, Widths
from quantkit.quantization.placement.place import place
from quantkit.quantization.planning import Planner
from quantkit.quantization.run_time import TokenRanges
from quantkit.quantization.sensitivity.measure import Sensitivities, Watch, measure_sensitivities, stand_in_feeds
from quantkit.quantization.shapes import layer_shapes
from quantkit.quantization.survey import Survey
from quantkit.quantization.weights.data_free import round_data_free
from quantkit.quantization.weights.layer_targets import LayerTargets, TargetSampler
from quantkit.targets.target import Target


@dataclass(frozen=True)
class Candidate:
    """A quantized model, and how it fared on the samples if there are any. `notes` say what was done about that."""

    model: ir.Model
    plan: Plan
    check: Check | None
    notes: tuple[str, ...] = ()


@dataclass
class Quantizer:
    """Measures the float model once, however many models it builds. `excluded` nodes always stay float."""

    model: ir.Model
    excluded: Mapping[str, str]
    target: Target
    options: QuantizationOptions
    effort: Effort
    table: CalibrationTable | None
    survey: Survey
    checker: Checker | None
    pool: Executor
    progress: Progress
    # Given where `model` is the one with copied channels.
    copied: Copied | None = None

    def __post_init__(self) -> None:
        self.placement, samples = self.place({}), self.survey.samples
        shapes = layer_shapes(self.model, samples.used[0].feed if samples.used else None, self.table)
        self.macs = {node: macs(node, shapes) for node in self.model.graph} if shapes is not None else {}
        self._shapes = shapes or {}
        self._sizes = [math.prod(shape) for shape in self._shapes.values()]
        # Between stages most tensors are held as levels. Of large samples, the few in float decide.
        in_float = not self.target.activations or (samples.used and is_large(samples.used[0].feed))
        largest = max(self._sizes, default=0) * (4 if in_float else 1)
        self.samples = samples.within_memory(largest, self.effort.samples)
        total = sum(self.macs.values())
        self.work = {layer: self.macs[layer.node] / total if total else 1.0 for layer in self.placement.layers}
        tokens = None
        if self.table is not None and self.target.scales_at_run_time and self.options.has_usual_activations:
            self.table.require(map(name_of, self.placement.tensors))
            tokens = TokenRanges(self.placement, self.table)
        sensitivities = self._sensitivities(tokens.see if tokens else None)
        self._planner = Planner(self.target, self.options, self.effort, self.table, sensitivities, self.work, tokens)

    def place(self, in_float: Mapping[str, str]) -> Placement:
        """The placement with these further nodes left in float."""
        return place(self.model.graph, self.target, {**self.excluded, **in_float})

    def plan(self, in_float: Mapping[str, str]) -> Plan:
        """The plan with these further nodes left in float."""
        plan = self._planner.plan(self.place(in_float)) if in_float else self._first_plan
        plan = replace(plan, dither=self.copied.dither) if self.copied else plan
        if not self.target.folds_weights:
            return plan
        graph, noise = self.model.graph, {layer.name: own for layer, own in self._first_plan.weight_noise.items()}
        exact = {name_of(node) for node in graph if self.excluded.get(name_of(node)) != self.target.refusal(node)}
        return replace(plan, stored_bits=stored_bits(plan, noise, exact, self.options.has_budget))

    @property
    def chooses_widths(self) -> bool:
        """Whether the target has two widths, and the options name neither."""
        return self.target.wide_activations is not None and self.options.activations is None

    def widened_plan(self, groups: Sequence[Group]) -> Plan:
        """The plan with these tensors at 16 bits."""
        wide = {value for group in groups for value in group}
        return replace(self._planner, wide=wide).plan(self.placement) if wide else self._first_plan

    @cached_property
    def _first_plan(self) -> Plan:
        return self._planner.plan(self.placement)

    def with_copies(self) -> "Quantizer":
        """A quantizer of the same function, whose noisiest channels are computed several times if that pays."""
        sensitivities = self._planner.sensitivities
        # Float layers are the cheaper cure for a poor model, where a target has them.
        instead_of_float = self.effort.float_share and not self.target.floats_layers_unasked
        needed = self.effort.copies_channels or (instead_of_float and self._first_plan.noise >= tuning.POOR_NOISE)
        if not (needed and sensitivities and self.table and self._first_plan.affines):
            return self
        copied = with_copies(
            self.model, self._first_plan, self.table, sensitivities, self.work, self.effort.speed_price
        )
        return replace(self, model=copied.model, table=copied.table, copied=copied) if copied else self

    def default_plan(self, wide_share: float = tuning.USUALLY_WIDE) -> Plan:
        """The plan that is all 8-bit, but for a few layers or tensors that would do most of the harm."""
        plan = rated = self.plan({})
        if self.target.wide_activations:
            return self.widened_plan(Widths(plan).worth_widening(wide_share)) if self.chooses_widths else plan
        share = self.effort.float_share * self.target.floats_layers_unasked
        if not (share and self._planner.sensitivities and plan.affines):
            return plan

        def place_rated(in_float: Mapping[str, str]) -> Placement:
            return place(self.model.graph, self.target.rated_as, {**self.excluded, **in_float})

        if self.target.rated_as is not self.target:
            rated = replace(self._planner, target=self.target.rated_as).plan(place_rated({}))
        # Attention's products have no weights to quantize, and so do not count against the layers that may stay float.
        products = sum(
            count for node, count in self.macs.items() if is_op(node, "MatMul") and constant(node.inputs[1]) is None
        )
        share = self.effort.float_share + products / max(sum(self.macs.values()), 1)
        layers = worth_leaving_in_float(place_rated, rated, self.work, share)
        in_float = {layer.name: "rounding there would cause much of the error" for layer in layers}
        return self.plan(in_float) if in_float else plan

    def build(self, plan: Plan) -> Candidate:
        """Round the plan's weights. A fit is kept only if it beats data-free rounding in validation."""
        checker, model = self.checker, self.rounded(plan)
        if checker is None:
            return Candidate(model, plan, None)
        self.progress("Checking the result", 0, None)
        if self._fits(plan):
            model = min(
                model, self._data_free(plan), key=lambda each: _loss(checker.evaluate(each, self.samples.validation))
            )
        return Candidate(model, plan, checker.check(model, plan))

    def rounded(self, plan: Plan) -> ir.Model:
        """The plan's model, unchecked."""
        return self._fitted(plan) if self._fits(plan) else self._data_free(plan)

    def _fits(self, plan: Plan) -> bool:
        return bool(self.effort.fits and self.samples.validation and plan.placement.layers)

    def _sensitivities(self, watch: Watch | None) -> Sensitivities:
        if self.copied:
            return self.copied.sensitivities
        if self.table is None or not self.effort.probes or not (self.placement.tensors or self.options.has_budget):
            return {}
        # Where few samples are borderline, only those show what matters, so a small model is probed on more.
        affordable = self.effort.probed_values // max(sum(self._sizes), 1)
        probes = min(max(affordable, self.effort.probes), 8 * self.effort.probes)
        batches = {id(batch): batch for batch in (*self.survey.peaks[: probes // 4], *self.samples.used)}
        feeds = [batch.feed for batch in batches.values()][:probes] or stand_in_feeds(self.model, self.table, probes)
        if not feeds:
            return {}
        feeds = list(cropped(self.model, feeds)) if is_large(feeds[0]) else feeds
        parts = (
            self.checker.scorer.parts if self.checker else output_parts(self.model, Session(self.model).run(feeds[0]))
        )
        tensors = {*self.placement.tensors, *map(self.placement.before_clamp, self.placement.tensors)}
        tensors.update(layer.output for layer in self.placement.layers)
        self.progress("Measuring sensitivity", 0, None)
        return measure_sensitivities(self.model, parts, feeds, tensors, self.pool, watch)

    @cached_property
    def _layer_targets(self) -> LayerTargets:
        sampler = self.survey.sampler
        if sampler is None or sampler.layers != self.placement.layers:
            sampler = TargetSampler(self.placement.layers, self.effort.rows)
        sampler.expect(self.samples.used)
        return sampler.finish(self.model, self._shapes, self.pool)

    def _data_free(self, plan: Plan) -> ir.Model:
        qdq, layers = self.target.writer(self.model, plan), plan.placement.layers
        rounded = self.pool.map(lambda layer: round_data_free(layer, plan, self.table, self.effort), layers)
        for layer, weights in zip(layers, rounded, strict=True):
            qdq.set_weights(layer, weights)
        return qdq.finished()

    def _fitted(self, plan: Plan) -> ir.Model:
        # This brings scipy, which `--effort fast` does without.
        from quantkit.quantization.weights.sequential import reconstruct_in_order

        qdq = self.target.writer(self.model, plan)
        self.progress("Fitting layers", 0, len(plan.placement.layers))
        fitted = reconstruct_in_order(qdq, plan, self.samples, self._layer_targets, self.effort, self.pool)
        for done, (layer, weights) in enumerate(fitted, 1):
            qdq.set_weights(layer, weights or round_data_free(layer, plan, self.table, self.effort))
            self.progress("Fitting layers", done, len(plan.placement.layers))
        return qdq.finished()


def _loss(evaluation: Evaluation) -> float:
    """The noise in dB or, where the outputs are only class numbers, the drop."""
    return evaluation.metric.drop or 0.0 if evaluation.sqnr_db is None else -evaluation.sqnr_db

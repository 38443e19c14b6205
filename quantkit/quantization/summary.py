"""What a quantization came to, in a few lines."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from quantkit.errors import ModelError
from quantkit.evaluation.grade import GRADES
from quantkit.evaluation.latency import measure_speed
from quantkit.evaluation.results import Evaluation, Grade, Metric
from quantkit.evaluation.tasks.base import counted
from quantkit.graph.edit import is_op, name_of
from quantkit.graph.qdq import activation_bits
from quantkit.graph.save import saved_bytes
from quantkit.graph.traits import LAYER_OPS
from quantkit.quantization.checks.checker import Check, runtime_of
from quantkit.quantization.quantizer import Candidate, Quantizer
from quantkit.quantization.samples import FEWEST_TO_JUDGE
from quantkit.quantization.sensitivity.measure import stand_in_feeds
from quantkit.targets.target import ForeignFile

_NAMES_SHOWN = 5
_TIMED_SECONDS = 0.1


@dataclass(frozen=True)
class FloatNode:
    """A node that was not quantized."""

    name: str
    op_type: str
    reason: str
    has_weights: bool


@dataclass(frozen=True)
class Summary:
    """What was not measured is None.

    `sqnr_db` is a bound for the worst part of the outputs on new samples. `int8_share` and `speedup` are those of the
    runtime, on this machine. `metric` and `grade` rest on `checked_samples`, which are `held_out` if none shaped
    the model. `tensor_bits` has the width of each activation that has a static scale.
    """

    target: str
    float_bytes: int
    quantized_bytes: int
    float_nodes: tuple[FloatNode, ...]
    int8_share: float | None = None
    speedup: float | None = None
    grade: Grade | None = None
    metric: Metric | None = None
    sqnr_db: float | None = None
    top1_drop: float | None = None
    checked_samples: int = 0
    held_out: bool = False
    shape_changes: int = 0
    notes: tuple[str, ...] = ()
    tensor_bits: Mapping[str, int] = field(default_factory=dict, repr=False)
    _texts: Mapping[str, str] = field(default_factory=dict, repr=False)

    def __str__(self) -> str:
        share = "not measured" if self.int8_share is None else f"{100 * self.int8_share:.1f}% of the multiply-adds"
        sizes = f"{_size(self.quantized_bytes)}, from {_size(self.float_bytes)} in float"
        rows = {"Target": self.target, "Size": sizes, "In int8": share, **self._texts}
        by_reason: dict[str, list[FloatNode]] = {}
        for node in self.float_nodes:
            by_reason.setdefault(node.reason, []).append(node)
        groups = [f"{_listed(nodes)}: {reason}" for reason, nodes in by_reason.items()] or ["nothing"]
        lines = [*rows.items(), *(("" if index else "In float", group) for index, group in enumerate(groups))]
        return "\n".join(f"{label:10}{text}" for label, text in (*lines, *(("Note", note) for note in self.notes)))


def summarize(original: ir.Model, quantizer: Quantizer, candidate: Candidate, file: ForeignFile | None) -> Summary:
    """The summary of a finished model."""
    options, check, reasons = quantizer.options, candidate.check, candidate.plan.placement.float_reasons
    target, kept = quantizer.target, {node.name for node in candidate.model.graph}
    nodes = [FloatNode(name_of(n), n.op_type, reason, is_op(n, *LAYER_OPS)) for n, reason in reasons.items()]
    nodes = [node for node in nodes if node.name in kept and (node.has_weights or not options.weights_only)]
    bits = activation_bits(candidate.model.graph)
    summary = Summary(
        target=f"int{options.weight_bits} weights, float activations" if options.weights_only else target.name,
        float_bytes=saved_bytes(original),
        quantized_bytes=len(file.contents) if file else saved_bytes(candidate.model),
        float_nodes=tuple(nodes),
        tensor_bits=bits,
        notes=candidate.notes + (file.notes if file else target.notes(candidate.model, bool(nodes))),
    )
    texts = {"16-bit": _wide(bits)} if target.wide_activations else {}
    if check is None or quantizer.checker is None or not target.runs_here:
        summary = replace(summary, int8_share=_share_without_samples(quantizer, candidate))
    else:
        runtime, feed = replace(quantizer.checker.runtime, exact=False), quantizer.survey.samples.used[0].feed
        quantizer.progress("Timing", 0, None)
        try:
            speed = measure_speed(original, candidate.model, runtime, feed, _TIMED_SECONDS)
        except ModelError:  # A model with custom ops runs only in its normal form.
            speed = measure_speed(quantizer.checker.reference, candidate.model, runtime, feed, _TIMED_SECONDS)
        summary = replace(summary, int8_share=speed.integer_share, speedup=speed.speedup)
        slower, where = ", so slower" * (speed.speedup < 1), runtime.title
        texts["Speed"] = f"{speed.speedup:.2f}x float{slower}, here in {where} on one thread"
    if check is None:
        return replace(summary, _texts=texts | {"Error": "not measured; `quantkit compare` measures it on samples"})
    held_out = _tests_suffice(check) and not options.has_budget
    shown = check.tested if check.tested is not None and held_out else check.graded
    top1 = shown.classification and shown.classification.top1
    texts["Grade"] = _grade(check.graded.grade, shown, held_out)
    texts["Error"] = _error(check, quantizer.survey.samples.distinct)
    return replace(
        summary,
        grade=check.graded.grade,
        metric=shown.metric,
        sqnr_db=check.sqnr_db,
        top1_drop=top1.drop if top1 else None,
        checked_samples=shown.samples,
        held_out=held_out,
        shape_changes=shown.shape_changes,
        _texts=texts,
    )


def _tests_suffice(check: Check) -> bool:
    """Whether the held-out samples show why the grade is what it is. They may lack the objects that others have."""
    tested, graded = check.tested, check.graded
    if tested is None or GRADES.index(tested.grade) < GRADES.index(graded.grade):
        return False
    return tested.metric.drop is not None or graded.metric.drop is None


def _share_without_samples(quantizer: Quantizer, candidate: Candidate) -> float | None:
    if quantizer.options.weights_only:
        return 0.0
    if not quantizer.target.runs_here:
        total, integer = sum(quantizer.macs.values()), candidate.plan.placement.roles
        return sum(quantizer.macs[node] for node in integer) / total if total else None
    feeds = stand_in_feeds(quantizer.model, quantizer.table, 1) if quantizer.table else []
    return runtime_of(quantizer.target).open(candidate.model).integer_share(feeds[0]) if feeds else None


def _wide(bits: Mapping[str, int]) -> str:
    wide = [name for name, width in bits.items() if width > 8]
    return f"{len(wide)} of {len(bits)} activation tensors" + f": {', '.join(_first_few(wide))}" * bool(wide)


def _first_few(names: list[str]) -> list[str]:
    more = [f"{len(names) - _NAMES_SHOWN} more"] if len(names) > _NAMES_SHOWN else []
    return [*map(repr, names[:_NAMES_SHOWN]), *more]


def _grade(grade: Grade, shown: Evaluation, held_out: bool) -> str:
    samples = counted(shown.samples, "held-out sample" if held_out else "calibration sample")
    sentences = [f"{grade}, on {samples}.", *[shown.metric.text] * (shown.metric.drop is not None)]
    if shown.shape_changes:
        sentences.append(f"An output changed its length in {shown.shape_changes} of them.")
    return " ".join(sentences)


def _error(check: Check, distinct: int) -> str:
    evaluation = check.tested if check.tested and check.sqnr_db is not None else check.graded
    if (worst := evaluation.worst_part) is None:
        return "no SQNR, since the outputs are class numbers"
    figure = f"{worst.sqnr_db:.1f} dB" + f" for {worst.name!r}" * (len(evaluation.parts) > 1)
    if check.sqnr_db is None and check.tested:
        shown = f" The samples with the largest outputs gave {figure}" * math.isfinite(worst.sqnr_db)
        return f"cannot be told, since an output is zero on all held-out samples; give more that fill it.{shown}"
    if check.sqnr_db is None:
        few = f"too few to tell from {counted(distinct, 'distinct sample')}"
        return f"{few}; give {FEWEST_TO_JUDGE} or more. New ones will be below the {figure} of these"
    held_out = f"{evaluation.samples} held-out ones gave {figure}"
    return f"{check.sqnr_db:.1f} dB SQNR or better is expected on new samples; {held_out}"


def _size(count: int) -> str:
    return f"{count / 1e6:.2f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


def _listed(nodes: list[FloatNode]) -> str:
    """Layers by name, since users may want to act on them, and other nodes by type."""
    layers = _first_few([node.name for node in nodes if node.has_weights])
    others = Counter(node.op_type for node in nodes if not node.has_weights)
    return ", ".join([*layers, *(f"{count} {op_type}" for op_type, count in others.items())])

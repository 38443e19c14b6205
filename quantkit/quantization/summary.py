"""What a quantization came to, in a few lines."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import onnx_ir as ir

from quantkit.calibration.samples import FEWEST_TO_JUDGE
from quantkit.data.dataset import Feed
from quantkit.errors import ModelError
from quantkit.evaluation.grade import GRADES
from quantkit.evaluation.latency import measure_speed
from quantkit.evaluation.results import Evaluation, Grade, Metric
from quantkit.evaluation.runtimes import RUNTIMES, Runtime
from quantkit.evaluation.tasks.base import counted
from quantkit.graph.edit import is_op, name_of
from quantkit.graph.load import source_files
from quantkit.graph.pixels import pixel_tensors
from quantkit.graph.qdq import activation_bits
from quantkit.graph.save import saved_bytes
from quantkit.graph.tflite.read import is_tflite
from quantkit.graph.traits import LAYER_OPS
from quantkit.plan.plan import Plan
from quantkit.plan.upgrades import Kind, nodes_with
from quantkit.quantization.calibration import Calibration
from quantkit.quantization.checks.candidate import Candidate
from quantkit.quantization.checks.checker import Check, Checker, Written
from quantkit.quantization.checks.device import try_on_device
from quantkit.quantization.job import Job
from quantkit.quantization.opening import shapes_of
from quantkit.quantization.sensitivity.measure import stand_in_feeds
from quantkit.quantization.sources.source import Source
from quantkit.quantization.workload import Workload
from quantkit.targets.file import Port
from quantkit.targets.tflite.images import image_layouts

# Float nodes of one type are named if they take this share of the model's time together.
_TIME_SHOWN = 0.01
_NAMES_SHOWN = 5
_TIMED_SECONDS = 0.04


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
    file in its runtime, on this machine. `metric` and `grade` rest on `checked_samples`, which are `held_out` if none
    shaped the model. `upgrades` counts the nodes that have each kind, and `tensor_bits` has the width of each
    activation that has a static scale.
    """

    target: str
    float_bytes: int
    quantized_bytes: int
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    float_nodes: tuple[FloatNode, ...] = ()
    upgrades: Mapping[str, int] = field(default_factory=dict)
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
    _from_float: bool = field(default=True, repr=False)
    _rows: tuple[tuple[str, str], ...] = field(default=(), repr=False)

    def __str__(self) -> str:
        share = "not measured" if self.int8_share is None else f"{100 * self.int8_share:.1f}% of the multiply-adds"
        rows = [
            ("Target", self.target),
            ("Size", f"{_size(self.quantized_bytes)}, from {_size(self.float_bytes)}" + " in float" * self._from_float),
            *(("Input", str(port)) for port in self.inputs),
            *(("Output", str(port)) for port in self.outputs),
            ("In int8", share),
            *self._rows,
            *(("Note", note) for note in self.notes),
        ]
        return "\n".join(f"{label:10}{text}" for label, text in rows)

    def _with(self, *rows: tuple[str, str], **fields: Any) -> "Summary":
        return replace(self, _rows=(*self._rows, *rows), **fields)


def summarize(
    source: Source, candidate: Candidate, checker: Checker | None, calibration: Calibration | None, job: Job
) -> Summary:
    """The summary of the file that was made of the source. It times the file, or tries it on its device."""
    written, file, options = candidate.written, candidate.written.file, job.options
    # An .onnx file has the layouts of the float model.
    layouts = {} if file.contents else image_layouts(written.reference.graph)
    ends = [
        tuple(replace(p, layout=layouts.get(p.name, p.layout)) for p in side) for side in (file.inputs, file.outputs)
    ]
    summary = Summary(
        target=f"int{options.weight_bits} weights, float activations" if options.weights_only else written.target.name,
        float_bytes=_bytes_of(source.model),
        quantized_bytes=len(file.contents) if file.contents else saved_bytes(file.model),
        inputs=ends[0],
        outputs=ends[1],
        int8_share=0.0 if options.weights_only else None,
        tensor_bits=activation_bits(written.model.graph),
        _from_float=candidate.rounded is not None,
        notes=source.notes + candidate.notes + file.notes,
    )
    samples = (*checker.batches, *checker.samples.used) if checker else ()
    feeds = [b.feed for b in samples if shapes_of(b.feed) == written.shapes or not written.target.fixes_shapes]
    table = calibration and calibration.table
    feed = next(iter(feeds or (stand_in_feeds(file.model, table, 1) if table else ())), None)
    if RUNTIMES[written.target.runtime].is_device:
        text, share = try_on_device(written, checker, feed, job)
        summary = summary._with(("Device", text), int8_share=share)
    elif feeds:
        summary = _timed(summary, source.model, written, feeds[0], job)
    elif feed is not None or file.contents:
        summary = summary._with(int8_share=written.runner.integer_share(feed or {}))
    if checker and candidate.check:
        summary = _checked(summary, candidate.check, checker.samples.distinct, options.has_budget)
    else:
        way = "`quantkit compare` measures it on samples" if candidate.rounded else "give samples with --data for that"
        summary = summary._with(("Error", f"not measured; {way}"))
    if candidate.rounded and calibration:
        summary = _planned(summary, candidate.rounded.plan, calibration.workload, options.weights_only)
    if candidate.rounded and summary.grade == "different" and not options.has_budget:
        other = f", and so may --target {each.name}" if (each := written.target.if_broken()) else ""
        summary = summary._with(notes=(*summary.notes, f"--min-sqnr buys more precision with time or memory{other}."))
    return summary._with(*file.rows)


def _bytes_of(model: ir.Model) -> int:
    """A .tflite file may hold in float16 what the model has in float32."""
    files = [path for path in source_files(model) if is_tflite(path)]
    return files[0].stat().st_size if files else saved_bytes(model)


def _timed(summary: Summary, given: ir.Model, written: Written, feed: Feed, job: Job) -> Summary:
    job.progress("Timing", 0, None)
    runtime = written.runtime
    try:
        speed = measure_speed(given, written.model, runtime, feed, _TIMED_SECONDS, written.runner)
    except ModelError:  # A model with custom ops runs only in its normal form.
        speed = measure_speed(written.reference, written.model, runtime, feed, _TIMED_SECONDS, written.runner)
    against = f", against {Runtime.title}" * (runtime.title != Runtime.title)
    text = f"{speed.speedup:.2f}x float{', so slower' * (speed.speedup < 1)}, here in {runtime.title} on one thread"
    faster = "`quantkit compile` turns the file into an object for C and C++, which is usually faster than float"
    rows = [("Speed", text + against), *[("", faster)] * (speed.speedup < 1 and bool(summary.tensor_bits))]
    return summary._with(*rows, int8_share=speed.integer_share, speedup=speed.speedup)


def _checked(summary: Summary, check: Check, distinct: int, has_budget: bool) -> Summary:
    held_out = _tests_suffice(check) and not has_budget
    shown = check.tested if check.tested is not None and held_out else check.graded
    top1 = shown.classification and shown.classification.top1
    return summary._with(
        ("Grade", _grade(check, shown, held_out)),
        ("Error", _error(check, distinct)),
        grade=check.grade,
        metric=shown.metric,
        sqnr_db=check.sqnr_db,
        top1_drop=top1.drop if top1 else None,
        checked_samples=shown.samples,
        held_out=held_out,
        shape_changes=shown.shape_changes,
    )


def _planned(summary: Summary, plan: Plan, workload: Workload, weights_only: bool) -> Summary:
    """With what the plan leaves in float, and its upgrades."""
    placement = plan.placement
    in_gates = {node for step in plan.activations.values() for node in step.activation.nodes}
    as_bytes = {value.producer() for value in pixel_tensors(plan.model)}  # The writer moves these as levels.
    found = ((n, why) for n, why in placement.float_reasons.items() if n not in in_gates and n not in as_bytes)
    nodes = [FloatNode(name_of(node), node.op_type, reason, is_op(node, *LAYER_OPS)) for node, reason in found]
    nodes = [node for node in nodes if node.has_weights or not weights_only]
    times, by_reason = defaultdict[str, float](float), defaultdict[str, list[FloatNode]](list)
    for node in nodes:
        times[node.op_type] += workload.time(node.name)
    for node in (node for node in nodes if node.has_weights or times[node.op_type] >= _TIME_SHOWN):
        by_reason[node.reason].append(node)
    groups = [f"{_listed(own)}: {reason}" for reason, own in by_reason.items()]
    groups = groups or ["nothing that takes time" if nodes else "nothing"]

    in_float = {node.name for node in nodes}
    names = {kind: nodes_with(plan.upgrades, kind) for kind in Kind}
    names = {k: own if k in (Kind.FLOAT, Kind.WIDE_WEIGHTS) else own - in_float for k, own in names.items()}
    names[Kind.CALL_SCALE] -= names[Kind.TOKEN_SCALE]
    upgrades = {kind.value: len(own) for kind, own in names.items() if own}
    rows = [("Upgrades", ", ".join(f"{kind} at {counted(n, 'node')}" for kind, n in upgrades.items()))] * bool(upgrades)
    rows += [("16-bit", _wide(summary.tensor_bits))] * (16 in summary.tensor_bits.values())
    rows += [("" if index else "In float", group) for index, group in enumerate(groups)]
    share, work = summary.int8_share, workload.macs
    if share is None and any(work.values()):
        share = sum(work[name_of(node)] for node in placement.roles) / sum(work.values())
    last_resort = "At most the weights are quantized, so the file is no faster than float."
    notes = (*summary.notes, *[last_resort] * (not placement.layers and not weights_only))
    return summary._with(*rows, float_nodes=tuple(nodes), upgrades=upgrades, int8_share=share, notes=notes)


def _tests_suffice(check: Check) -> bool:
    """Whether the held-out samples show why the grade is what it is. They may lack the objects that others have."""
    tested, graded = check.tested, check.graded
    if tested is None or GRADES.index(tested.grade) < GRADES.index(graded.grade):
        return False
    return tested.metric.drop is not None or graded.metric.drop is None


def _wide(bits: Mapping[str, int]) -> str:
    wide = [name for name, width in bits.items() if width > 8]
    return f"{len(wide)} of {len(bits)} activation tensors: {', '.join(_first_few(wide))}"


def _first_few(names: list[str]) -> list[str]:
    more = [f"{len(names) - _NAMES_SHOWN} more"] if len(names) > _NAMES_SHOWN else []
    return [*map(repr, names[:_NAMES_SHOWN]), *more]


def _grade(check: Check, shown: Evaluation, held_out: bool) -> str:
    samples = counted(shown.samples, "held-out sample" if held_out else "calibration sample")
    sentences = [f"{check.grade}, on {samples}.", shown.metric.text, check.doubt * (check.grade != check.graded.grade)]
    if shown.shape_changes:
        sentences.append(f"An output changed its length in {shown.shape_changes} of them.")
    return " ".join(filter(None, sentences))


def _error(check: Check, distinct: int) -> str:
    evaluation = check.tested if check.tested and check.sqnr_db is not None else check.graded
    if (worst := evaluation.worst_part) is None:
        return "no SQNR, since the outputs are class numbers"
    figure = f"{worst.sqnr_db:.1f} dB" + f" for {worst.name!r}" * (len(evaluation.parts) > 1)
    if check.sqnr_db is None and check.tested and check.tested.per_sample[..., 0].any(axis=0).all():
        return "no SQNR, since the rows that are selected change places; go by the grade"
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

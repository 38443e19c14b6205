"""A comparison in words: is it still right, is it faster, and which layer is at fault."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from quantkit.analysis.results import EXACT_DB, Comparison, LayerError
from quantkit.evaluation.results import Accuracy, Grade
from quantkit.evaluation.tasks.base import counted

_RUNTIME_NAMES = {
    "onnxruntime": "ONNX Runtime",
    "engine": "quantkit's engine",
    "litert": "LiteRT",
    "qnn": "Qualcomm's NPU",
}

_HEADLINES: dict[Grade, str] = {
    "close": "Close to the float model",
    "different": "Noticeably different from the float model",
    "broken": "Broken: far from the float model",
}
_SAME_SPEED = 1.05
_CLEARLY_WORSE_DB = 3
_MUCH_CLIPPED_PERCENT, _LITTLE_USED_PERCENT = 0.1, 25


class Blame(NamedTuple):
    """A sentence about a layer, and the option that ends it."""

    sentence: str
    option: str


@dataclass(frozen=True)
class Verdict:
    """A headline, and one answer to each question."""

    headline: str
    accuracy: str
    speed: str
    layers: tuple[Blame, ...]

    @classmethod
    def of(cls, result: Comparison) -> "Verdict":
        """The headline gives the grade, and the sentences hold the facts."""
        is_open = result.samples == 1 and result.grade == "different"
        headline = "Not shown to be close to the float model" if is_open else _HEADLINES[result.grade]
        return cls(headline, _accuracy(result), _speed(result), _layers(result.layers))


def db_text(sqnr_db: float | None) -> str:
    """A figure in dB, with words for no error at all and for an error that is not a number."""
    if sqnr_db is None:
        return ""
    return f"{sqnr_db:.1f} dB" if math.isfinite(sqnr_db) else "exact" if sqnr_db > 0 else "-inf dB"


def metric_text(result: Comparison) -> str:
    """The task metric's value with its unit, or nothing if there is none."""
    name, value = result.metric.name, result.metric.value
    if value is None or name == "PSNR":
        return db_text(value)
    return {"cosine": "{:.4f}", "point error": "{:.2f}%", "custom": "{:.2f}"}.get(name, "{:.1f}%").format(value)


def runtime_text(result: Comparison) -> str:
    """What ran the model."""
    return "the simulator of " * result.simulated + _RUNTIME_NAMES[result.runtime]


def size_text(size: int) -> str:
    """A number of bytes."""
    return f"{size / 1e6:.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"


def change_text(accuracy: Accuracy) -> str:
    """The change in accuracy, and whether it is more than noise."""
    interval = f"95% interval {0 - accuracy.drop_high:+.1f} to {0 - accuracy.drop_low:+.1f}"
    meaning = ("a real loss" if accuracy.drop > 0 else "a real gain") if accuracy.is_significant else "within noise"
    return f"{0 - accuracy.drop:+.1f} points ({interval}), {meaning}"


def _accuracy(result: Comparison) -> str:
    sentences = [result.metric.text]
    if (classes := result.classification) and classes.top1:
        sentences = [
            f"The top class agrees on {classes.agreement_percent:.1f}% of {counted(result.samples, 'sample')}."
        ]
        for name, accuracy in (("Top-1", classes.top1), ("Top-5", classes.top5)):
            if accuracy:
                figures = f"{accuracy.quantized_percent:.1f}% against {accuracy.float_percent:.1f}% in float"
                sentences.append(f"{name} is {figures}: {change_text(accuracy)}.")
    if worst := min(result.parts, key=lambda part: part.sqnr_db, default=None):
        subject = f"The worst part of the output, {worst.name}," if len(result.parts) > 1 else "The output"
        figure = "equals the float model's" if worst.sqnr_db == math.inf else f"has an SQNR of {db_text(worst.sqnr_db)}"
        sentences.append(f"{subject} {figure} on {counted(result.samples, 'sample')}.")
    return " ".join(sentences)


def _speed(result: Comparison) -> str:
    wide = sum(bits > 8 for bits in result.tensor_bits.values())
    kind = "integers" if wide else "int8"
    facts = (
        f"{result.int8_percent:.0f}% of the multiply-adds run in {kind} in {runtime_text(result)}. "
        + f"{wide} of {len(result.tensor_bits)} activation tensors have 16 bits. " * bool(wide)
        + f"The file takes {size_text(result.size_bytes)} against {size_text(result.float_size_bytes)}."
    )
    if result.speedup is None:
        return f"A simulator says nothing about speed. {facts}"
    if result.speedup > _SAME_SPEED:
        answer = f"It is {result.speedup:.2f}x as fast as float here"
    elif result.speedup < 1 / _SAME_SPEED:
        answer = f"It is slower than float here, at {result.speedup:.2f}x the speed"
    else:
        answer = "It is no faster than float here"
    times = f"{result.latency_ms:.3g} ms a call against {result.float_latency_ms:.3g} ms"
    return f"{answer}: {times}, on one thread. {facts}"


def by_harm(layers: Sequence[LayerError]) -> list[LayerError]:
    """The layers by what their errors do to the outputs, worst first. Those that were not traced come last."""
    return sorted(layers, key=lambda layer: math.inf if layer.output_sqnr_db is None else layer.output_sqnr_db)


def _layers(layers: Sequence[LayerError]) -> tuple[Blame, ...]:
    if not layers or layers[0].own_sqnr_db > EXACT_DB:
        return ()
    noisiest, costliest = layers[0], by_harm(layers)[0]
    if costliest.output_sqnr_db is None:
        return (_blame(noisiest, "adds the most error"),)
    first = _blame(costliest, "does the most harm at the output")
    is_another = noisiest.own_sqnr_db < costliest.own_sqnr_db - _CLEARLY_WORSE_DB
    return (first, _blame(noisiest, "adds the most error, but does less harm")) if is_another else (first,)


def _blame(layer: LayerError, charge: str) -> Blame:
    charge += f": {db_text(layer.own_sqnr_db)} on its own"
    if layer.output_sqnr_db is not None:
        charge += f", {db_text(layer.output_sqnr_db)} at the output"
    if layer.clipped_percent >= _MUCH_CLIPPED_PERCENT:
        charge += f". It clips {layer.clipped_percent:.1f}% of its values"
    elif layer.range_used_percent is not None and layer.range_used_percent < _LITTLE_USED_PERCENT:
        charge += f". It uses only {layer.range_used_percent:.0f}% of its range"
    only_rounded = layer.in_float and layer.quantized_tensors
    cure = "It runs in float, but its result is rounded. To stop that" if only_rounded else "To leave it in float"
    return Blame(f"Layer {layer.name} {charge}. {cure}, quantize with", layer.option)

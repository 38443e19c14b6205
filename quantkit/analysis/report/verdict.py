"""A comparison in words: is it still right, is it faster, and which layer is at fault."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from quantkit.analysis.results import EXACT_DB, Accuracy, Comparison, LayerError

Grade = Literal["good", "fair", "poor"]
RUNTIME_NAMES = {"onnxruntime": "ONNX Runtime", "engine": "quantkit's engine"}

_HEADLINES: dict[Grade, str] = {
    "good": "Close to the float model",
    "fair": "Noticeably different from the float model",
    "poor": "Far from the float model",
}
# Each grade's least SQNR in dB, and the most top-1 that it may surely have lost, in points.
_LIMITS: dict[Grade, tuple[float, float]] = {"good": (20, 1), "fair": (10, 5)}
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

    grade: Grade
    headline: str
    accuracy: str
    speed: str
    layers: tuple[Blame, ...]

    @classmethod
    def of(cls, result: Comparison) -> "Verdict":
        """The grade is a rule of thumb; the sentences hold the facts."""
        top1 = result.classification.top1 if result.classification else None
        lost = top1.drop_low if top1 else 0
        met = (grade for grade, (sqnr, drop) in _LIMITS.items() if result.sqnr_db >= sqnr and lost <= drop)
        grade: Grade = next(met, "poor")
        return cls(grade, _HEADLINES[grade], _accuracy(result), _speed(result), _layers(result.layers))


def db_text(sqnr_db: float) -> str:
    """A figure in dB, with words for no error at all and for an error that is not a number."""
    return f"{sqnr_db:.1f} dB" if math.isfinite(sqnr_db) else "exact" if sqnr_db > 0 else "-inf dB"


def size_text(size: int) -> str:
    """A number of bytes."""
    return f"{size / 1e6:.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"


def change_text(accuracy: Accuracy) -> str:
    """The change in accuracy, and whether it is more than noise."""
    interval = f"95% interval {0 - accuracy.drop_high:+.1f} to {0 - accuracy.drop_low:+.1f}"
    meaning = ("a real loss" if accuracy.drop > 0 else "a real gain") if accuracy.is_significant else "within noise"
    return f"{0 - accuracy.drop:+.1f} points ({interval}), {meaning}"


def _accuracy(result: Comparison) -> str:
    worst = min(result.outputs, key=lambda output: output.sqnr_db)
    subject = f"The worst output, {worst.name}," if len(result.outputs) > 1 else "The output"
    figure = "equals the float model's" if worst.sqnr_db == math.inf else f"has an SQNR of {db_text(worst.sqnr_db)}"
    sentences = [f"{subject} {figure} on {result.samples:,} sample{'s' * (result.samples != 1)}."]
    if classes := result.classification:
        sentences.append(f"The top class agrees on {classes.agreement_percent:.1f}%.")
        for name, accuracy in (("Top-1", classes.top1), ("Top-5", classes.top5)):
            if accuracy:
                figures = f"{accuracy.quantized_percent:.1f}% against {accuracy.float_percent:.1f}% in float"
                sentences.append(f"{name} is {figures}: {change_text(accuracy)}.")
    return " ".join(sentences)


def _speed(result: Comparison) -> str:
    if result.speedup > _SAME_SPEED:
        answer = f"It is {result.speedup:.2f}x as fast as float here"
    elif result.speedup < 1 / _SAME_SPEED:
        answer = f"It is slower than float here, at {result.speedup:.2f}x the speed"
    else:
        answer = "It is no faster than float here"
    return (
        f"{answer}: {result.latency_ms:.3g} ms a call against {result.float_latency_ms:.3g} ms, on one thread. "
        f"{result.int8_percent:.0f}% of the multiply-adds run in int8 in {RUNTIME_NAMES[result.runtime]}. "
        f"The file takes {size_text(result.size_bytes)} against {size_text(result.float_size_bytes)}."
    )


def costliest(layers: Sequence[LayerError]) -> LayerError | None:
    """The layer whose error does the most to the outputs, if that is clearly not the one that adds the most."""
    effects = {layer.output_sqnr_db: layer for layer in layers if layer.output_sqnr_db is not None}
    first = layers[0].output_sqnr_db
    return effects[min(effects)] if first is not None and min(effects) < first - _CLEARLY_WORSE_DB else None


def _layers(layers: Sequence[LayerError]) -> tuple[Blame, ...]:
    if not layers or layers[0].own_sqnr_db > EXACT_DB:
        return ()
    charges = ((layers[0], "adds the most error"), (costliest(layers), "does the most harm at the output"))
    return tuple(_blame(layer, charge) for layer, charge in charges if layer)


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

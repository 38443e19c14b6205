"""A comparison in words: is it still right, is it faster, and which layer is at fault."""

import math
from dataclasses import dataclass
from typing import Literal

from quantkit.analysis.results import Accuracy, Comparison, LayerError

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


@dataclass(frozen=True)
class Verdict:
    """A headline, and one answer to each question. `layer` is empty without per-layer errors."""

    grade: Grade
    headline: str
    accuracy: str
    speed: str
    layer: str

    @classmethod
    def of(cls, result: Comparison) -> "Verdict":
        """The grade is a rule of thumb; the sentences hold the facts."""
        top1 = result.classification.top1 if result.classification else None
        lost = top1.drop_low if top1 else 0
        met = (grade for grade, (sqnr, drop) in _LIMITS.items() if result.sqnr_db >= sqnr and lost <= drop)
        grade: Grade = next(met, "poor")
        layer = _layer(result.layers[0]) if result.layers and math.inf > result.layers[0].own_sqnr_db else ""
        return cls(grade, _HEADLINES[grade], _accuracy(result), _speed(result), layer)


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


def _layer(worst: LayerError) -> str:
    clipping = f", and clips {worst.clipped_percent:.1f}% of its values" if worst.clipped_percent >= 0.1 else ""
    return (
        f"{worst.name} adds the most error, with an SQNR of {db_text(worst.own_sqnr_db)} on its own{clipping}. "
        f"To leave it in float, quantize with {worst.option}"
    )

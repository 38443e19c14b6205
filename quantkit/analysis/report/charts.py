"""The report's charts, as inline SVG. Colours come from the page's style sheet."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from quantkit.analysis.report.tables import ops_text
from quantkit.analysis.report.verdict import db_text
from quantkit.analysis.results import LayerError, QuantizedTensor, WeightRanges
from quantkit.numerics.affine import Array

_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 14, 12, 38
_LOWEST_DB, _HIGHEST_DB = -30, 60
_MOST_CHANNEL_BARS = 200


class Shape(NamedTuple):
    """An SVG element, which the page's template writes out."""

    tag: str
    attributes: dict[str, object]
    children: Sequence["Shape"]
    text: str


def _shape(tag: str, *children: Shape, text: str = "", **attributes: object) -> Shape:
    """In attribute names, an underscore stands for a hyphen, and a trailing one is dropped."""
    return Shape(tag, {name.rstrip("_").replace("_", "-"): v for name, v in attributes.items()}, children, text)


def _ticks(low: float, high: float, most: int, least_step: float = 0) -> list[float]:
    rough = max((high - low) / most, least_step)
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]


@dataclass(frozen=True)
class _Frame:
    """Maps data to pixels. `ys` runs from the bottom of the plot to its top."""

    width: int
    height: int
    xs: tuple[float, float]
    ys: tuple[float, float]

    def x(self, value: float) -> float:
        return round(_LEFT + _fraction(value, self.xs) * (self.width - _LEFT - _RIGHT), 1)

    def y(self, value: float) -> float:
        return round(self.height - _BOTTOM - _fraction(value, self.ys) * (self.height - _TOP - _BOTTOM), 1)

    def box(self, xs: Sequence[float], ys: Sequence[float], style: str) -> Shape:
        (left, right), (top, bottom) = sorted(map(self.x, xs)), sorted(map(self.y, ys))
        width, height = round(right - left, 1), max(round(bottom - top, 1), 1)
        return _shape("rect", class_=style, x=left, y=top, width=width, height=height)

    def dot(self, x: float, y: float, radius: float) -> Shape:
        return _shape("circle", class_="dot", cx=self.x(x), cy=self.y(y), r=radius)

    def line(self, points: Iterable[tuple[float, float]], style: str) -> Shape:
        return _shape("polyline", class_=style, points=" ".join(f"{self.x(x)},{self.y(y)}" for x, y in points))

    def axes(self, x_ticks: list[float], y_ticks: dict[float, str], x_title: str, y_title: str) -> Shape:
        base, middle = self.height - _BOTTOM, (self.height - _BOTTOM + _TOP) / 2
        return _shape(
            "g",
            *(self.line([(self.xs[0], y), (self.xs[1], y)], "grid") for y in y_ticks),
            *(_label(label, _LEFT - 6, self.y(y) + 4, "end") for y, label in y_ticks.items()),
            *(_label(f"{x:.4g}", self.x(x), base + 16, "middle") for x in x_ticks),
            _label(x_title, self.x(sum(self.xs) / 2), base + 33, "middle"),
            _shape("g", _label(y_title, -middle, 11, "middle"), transform="rotate(-90)"),
        )

    def svg(self, description: str, *parts: Shape) -> Shape:
        return _shape("svg", *parts, viewBox=f"0 0 {self.width} {self.height}", role="img", aria_label=description)


def _fraction(value: float, ends: tuple[float, float]) -> float:
    """Values past an end of an axis, such as the SQNR of an exact layer, are drawn at that end."""
    return min(max((float(value) - ends[0]) / (ends[1] - ends[0]), 0), 1)


def _label(words: str, x: float, y: float, anchor: str, style: str = "tick") -> Shape:
    return _shape("text", text=words, class_=style, x=round(x, 1), y=round(y, 1), text_anchor=anchor)


def error_by_depth(layers: Sequence[LayerError], marked: int) -> Shape:
    """Bars for own errors, dots for their effects, a line for built-up error. The first `marked` show their rank."""
    known = (db for x in layers for db in (x.own_sqnr_db, x.output_sqnr_db, x.accumulated_sqnr_db) if db is not None)
    figures = np.clip(list(known), _LOWEST_DB, _HIGHEST_DB)
    best, worst = 10 * math.floor(figures.max() / 10 + 1), 5 * math.floor(figures.min() / 5 - 0.6)
    frame = _Frame(1040, 320, (-0.5, len(layers) - 0.5), (best, worst))
    y_ticks = {tick: f"{tick:g}" for tick in _ticks(worst, best, 7)}
    parts = [frame.axes(_ticks(0, len(layers) - 1, 12, 1), y_ticks, "Depth", "SQNR in dB: higher up is worse")]
    radius = 3.5 if len(layers) < 100 else 2
    for rank, layer in enumerate(layers):
        tip = f"{layer.name} ({ops_text(layer)}): own {db_text(layer.own_sqnr_db)}, "
        tip += f"built up {db_text(layer.accumulated_sqnr_db)}"
        column = frame.box((layer.depth - 0.5, layer.depth + 0.5), frame.ys, "column")
        style = "worst" if rank < marked else "bar"
        bar = frame.box((layer.depth - 0.38, layer.depth + 0.38), (best, layer.own_sqnr_db), style)
        effect = math.inf if layer.output_sqnr_db is None else layer.output_sqnr_db
        dots = [frame.dot(layer.depth, effect, radius)] if effect < best else []
        parts.append(_shape("g", _shape("title", text=tip), column, bar, *dots))
    parts.append(frame.line(sorted((layer.depth, layer.accumulated_sqnr_db) for layer in layers), "line"))
    for rank, layer in enumerate(layers[:marked], 1):
        parts.append(_label(str(rank), frame.x(layer.depth), frame.y(layer.own_sqnr_db) - 5, "middle", "rank"))
    return frame.svg("Error by depth", *parts)


def histogram(tensor: QuantizedTensor) -> Shape:
    """The values on a log scale, since it is the rare ones that decide a range, over the range that was chosen."""
    edges, heights = tensor.edges, np.log10(np.maximum(tensor.counts, 0.1))
    margin = (edges[-1] - edges[0]) / 50
    frame = _Frame(500, 210, (edges[0] - margin, edges[-1] + margin), (-0.5, max(heights.max(), 0) + 0.4))
    y_ticks = {tick: f"{10 ** (tick % 3):g}{' kMGT'[int(tick) // 3]}".strip() for tick in _ticks(0, frame.ys[1], 4, 1)}
    parts = [frame.box((tensor.low, tensor.high), frame.ys, "range")]
    parts.append(frame.axes(_ticks(*frame.xs, 7), y_ticks, "Value", "Count"))
    for left, right, height in zip(edges[:-1], edges[1:], heights, strict=True):
        if height > frame.ys[0]:
            is_kept = tensor.low <= (left + right) / 2 <= tensor.high
            parts.append(frame.box((left, right), (frame.ys[0], height), "bar" if is_kept else "worst"))
    parts += [frame.line([(end, frame.ys[0]), (end, frame.ys[1])], "limit") for end in (tensor.low, tensor.high)]
    return frame.svg(f"Histogram of {tensor.name}", *parts)


def weights_by_channel(weights: WeightRanges) -> Shape:
    """A bar from each channel's least weight to its greatest. Where they are many, neighbours share one."""
    channels = len(weights.float_low)
    starts = np.arange(0, channels, -(-channels // _MOST_CHANNEL_BARS))
    spans = list(zip(starts - 0.5, [*(starts[1:] - 0.5), channels - 0.5], strict=True))

    def grouped(low: Array | None, high: Array | None) -> list[Array]:
        if low is None or high is None:
            return []
        return [np.minimum.reduceat(low, starts), np.maximum.reduceat(high, starts)]

    exact, stored = grouped(weights.float_low, weights.float_high), grouped(weights.file_low, weights.file_high)
    reach = 1.08 * float(np.abs(exact + stored).max()) or 1.0
    frame = _Frame(500, 210, (-0.5, channels - 0.5), (-reach, reach))
    y_ticks = {tick: f"{tick:.3g}" for tick in _ticks(-reach, reach, 6)}
    parts = [frame.axes(_ticks(0, channels - 1, 8, 1), y_ticks, "Output channel", "Weight")]
    parts += [frame.box(span, ends, "bar") for span, *ends in zip(spans, *exact, strict=True)]
    for ends in stored:
        parts.append(frame.line(((x, y) for span, y in zip(spans, ends, strict=True) for x in span), "stored"))
    return frame.svg("Weight range by channel", *parts)

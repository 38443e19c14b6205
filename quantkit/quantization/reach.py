"""How far each channel's range must reach: past what was seen, but not into where the next activation is flat."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantkit.calibration.table import CalibrationTable
from quantkit.calibration.tensor_range import TensorRange
from quantkit.graph.edit import name_of
from quantkit.graph.session import Session
from quantkit.numerics.affine import Array
from quantkit.quantization.effort import Effort
from quantkit.quantization.knobs import knob
from quantkit.quantization.placement import Placement
from quantkit.quantization.pointwise import Activation, clamp_bounds
from quantkit.quantization.sensitivity import Gains

_CURVE_POINTS = 48
_SIGNS = np.array([[-1.0], [1.0]])


@dataclass(frozen=True)
class Reach:
    """For each channel: [2, channels] extents below and above zero, the variance, and the gain of rounding noise."""

    extent: Array
    variance: Array
    gain: Array


def reaches(placement: Placement, table: CalibrationTable, gains: Gains, effort: Effort) -> dict[ir.Value, Reach]:
    """The reach of every quantized tensor."""
    found: dict[ir.Value, Reach] = {}
    attainable: dict[ir.Value, Array] = {}
    for value in placement.tensors:
        entry = table.tensors[name_of(value)]
        seen, mean, variance = _channel_figures(entry)
        extent = np.maximum(seen * _SIGNS, 0)
        if effort.headroom:
            values_seen = table.samples * math.prod(entry.shape[2:]) ** knob("pow", 0.75)
            extent = _with_headroom(seen, mean, gain_of(name_of(value), variance, gains), values_seen)
        extent = _as_stated(extent, seen, entry)
        if placement.before_clamp(value) is not value:
            extent = np.minimum(extent, np.abs(np.reshape(clamp_bounds(value.producer()), (2, 1))))
        if value in attainable and attainable[value].shape == extent.shape:
            extent = np.minimum(extent, attainable[value])
        activation = placement.activations.get(value)
        curve = _curve(activation, extent, len(entry.shape)) if activation else None
        if activation and curve is not None:
            attainable[activation.output] = np.maximum(np.stack([-curve.min(axis=(0, 1)), curve.max(axis=(0, 1))]), 0)
            extent = extent * _share_before_flat(curve) if effort.trims_flat_ends else extent
        found[value] = Reach(extent, variance, gain_of(name_of(placement.before_clamp(value)), variance, gains))
    return found


def _channel_figures(entry: TensorRange) -> tuple[Array, Array, Array]:
    """The [2, channels] extremes, the means and the variances. A tensor without channels counts as one."""
    figures = entry.channel_low, entry.channel_high, entry.channel_mean, entry.channel_variance
    if entry.channel_low is None:
        spread = (entry.high - entry.low) / 8
        return np.array([[entry.low], [entry.high]]), np.array([(entry.low + entry.high) / 2]), np.array([spread**2])
    low, high, mean, variance = np.array(figures, float)
    return np.stack([low, high]), mean, variance


def _with_headroom(seen: Array, mean: Array, gain: Array, values: float) -> Array:
    """New samples will pass the extremes seen. The fewer values a channel has shown, the likelier and costlier that is.

    For a tail that falls exponentially, rounding and clipping balance at a margin that is linear in the logarithm of
    that number. A channel that was quiet may be loud on other samples, so it also gets the room that costs little.
    """
    doubt = max(0.0, math.log(knob("m0", 2e5) / max(values, 1))) / math.log(values + 8)
    extent = np.maximum((seen + (seen - mean) * (knob("a", 0.3) * doubt)) * _SIGNS, 0)
    extent[(seen * _SIGNS).max(axis=1) <= 0] = 0
    usual = np.sqrt(np.mean(np.square(extent) * gain, axis=1, keepdims=True) / gain)
    floor = min(knob("floor", 0.1) + knob("b", 0.8) * doubt, knob("fmax", 0.7)) * usual
    return np.asarray(np.maximum(extent, np.minimum(floor, extent.max(axis=1, keepdims=True))))


def _as_stated(extent: Array, seen: Array, entry: TensorRange) -> Array:
    """Keep to a range that a method or the user has made narrower or wider than the extremes."""
    stated = np.maximum([[-entry.low], [entry.high]], 0)
    widest = np.maximum(seen * _SIGNS, 0).max(axis=1, keepdims=True)
    extent = np.where(stated < widest, np.minimum(extent, stated), extent)
    return np.where(stated > widest, stated, extent)


def gain_of(name: str, variance: Array, gains: Gains) -> Array:
    """The measured gain of each channel. Without one, every channel is taken to matter as much as any other."""
    gain = gains.get(name)
    if gain is None or not np.isfinite(gain).all() or not gain.any():
        return np.asarray(
            1 / (variance + knob("prior", 0.1) * np.median(variance) + 1e-6 * variance.max() + 1e-30) / len(variance)
        )
    if gain.shape != variance.shape:
        return np.full(variance.shape, gain.sum() / len(variance))
    return np.asarray(gain + 1e-9 * gain.max())


def _curve(activation: Activation, extent: Array, rank: int) -> Array | None:
    """[points, 2, channels]: the activation's values from both ends of each channel in to zero."""
    along_channels = (1, extent.shape[1], *(1,) * (rank - 2))
    if rank < 2 or any(len(shape) > rank for shape in activation.constants):
        return None
    if any(math.prod(shape) > 1 and (*(1,) * rank, *shape)[-rank:] != along_channels for shape in activation.constants):
        return None
    inputs = np.linspace(1, 0, _CURVE_POINTS)[:, None, None] * extent * _SIGNS
    feed = {name_of(activation.input): inputs.reshape(-1, *along_channels[1:]).astype(np.float32)}
    (curve,) = Session.of_nodes(activation.nodes, [name_of(activation.output)], optimize=False).run(feed).values()
    return curve.reshape(inputs.shape).astype(float) if np.isfinite(curve).all() else None


def _share_before_flat(curve: Array) -> Array:
    """Hard-swish needs no range below -3, and a sigmoid little at either end."""
    tolerance = np.ptp(curve, axis=(0, 1)) * knob("tol", 1 / 1024)
    moved = np.maximum.accumulate(curve) - np.minimum.accumulate(curve)
    flat_steps = np.minimum((moved <= tolerance).sum(axis=0) - 1, _CURVE_POINTS - 2)
    return np.asarray(1 - flat_steps / (_CURVE_POINTS - 1))

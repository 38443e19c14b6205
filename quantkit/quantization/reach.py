"""How far each channel's range must reach: over what was seen and a margin, but not where the activation is flat."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantkit.calibration.table import CalibrationTable
from quantkit.calibration.tensor_range import TensorRange
from quantkit.graph.edit import name_of, sole_consumer
from quantkit.graph.session import Session
from quantkit.numerics.affine import Array
from quantkit.quantization.channels import upper_bound
from quantkit.quantization.knobs import knob
from quantkit.quantization.placement import Placement
from quantkit.quantization.pointwise import Activation, clamp_bounds
from quantkit.quantization.sensitivity import Gains

_CURVE_POINTS = 48


@dataclass(frozen=True)
class Reach:
    """For each channel: its extent below and above zero, its variance, and the gain of its rounding noise."""

    below: Array
    above: Array
    variance: Array
    gain: Array


def reaches(placement: Placement, table: CalibrationTable, gains: Gains) -> dict[ir.Value, Reach]:
    """The reach of every quantized tensor."""
    return {value: _reach(value, placement, table, gains) for value in placement.tensors}


def _reach(value: ir.Value, placement: Placement, table: CalibrationTable, gains: Gains) -> Reach:
    entry = table.tensors[name_of(value)]
    low, high, variance = _channel_figures(entry)
    gain = gain_of(name_of(value), variance, gains)
    extent = np.maximum(np.stack([-low, high]), 0)
    whole = np.maximum([[-entry.low], [entry.high]], 0)

    # A channel that was quiet on these samples may not be on others. It gets the room that costs little to give.
    doubt = table.samples**-0.5
    usual = np.sqrt(np.mean(np.square(extent) * gain, axis=1, keepdims=True))
    extent = np.maximum(extent * (1 + knob("margin", 1.0) * doubt), (knob("floor", 0.15) + knob("floorn", 1.0) * doubt) * usual / np.sqrt(gain))
    extent = np.minimum(extent, whole)

    activation = placement.activations.get(value)
    if activation and knob("flat", 1):
        extent = _without_flat_ends(extent, activation, len(entry.shape))
    rounding_gain = gain_of(name_of(placement.before_clamp(value)), variance, gains)
    return Reach(extent[0], extent[1], variance, rounding_gain)


def _channel_figures(entry: TensorRange) -> tuple[Array, Array, Array]:
    if entry.channel_low is None or entry.channel_high is None or entry.channel_variance is None:
        return np.array([entry.low]), np.array([entry.high]), np.array([((entry.high - entry.low) / 8) ** 2])
    return entry.channel_low.astype(float), entry.channel_high.astype(float), entry.channel_variance.astype(float)


def gain_of(name: str, variance: Array, gains: Gains) -> Array:
    """The measured gain of each channel. Without one, every channel is taken to matter as much as any other."""
    gain = gains.get(name)
    if gain is None or not np.isfinite(gain).all() or not gain.any():
        return np.asarray(1 / (variance + knob("prior", 0.1) * np.median(variance) + 1e-6 * variance.max() + 1e-30) / len(variance))
    if gain.shape != variance.shape:
        return np.full(variance.shape, gain.sum() / len(variance))
    return np.asarray(gain + 1e-9 * gain.max())


def _without_flat_ends(extent: Array, activation: Activation, rank: int) -> Array:
    """Hard-swish needs no range below -3, and a sigmoid little at either end. The function itself is asked."""
    channels = extent.shape[1]
    inputs = np.linspace(1, 0, _CURVE_POINTS)[:, None, None] * (extent * [[-1], [1]])
    if not all(np.prod(shape) == 1 or (*(1,) * rank, *shape)[-rank:] == (1, channels, *(1,) * (rank - 2)) for shape in activation.constants):
        return extent
    session = Session.of_nodes(activation.nodes, [name_of(activation.output)])
    feed = inputs.reshape(-1, channels, *(1,) * (rank - 2)).astype(np.float32)
    curve = session.run({name_of(activation.input): feed})[name_of(activation.output)].reshape(inputs.shape)
    if not np.isfinite(curve).all():
        return extent
    tolerance = np.ptp(curve, axis=(0, 1)) * knob("tol", 1 / 512)
    moved = np.maximum.accumulate(curve) - np.minimum.accumulate(curve)
    flat_points = np.minimum((moved <= tolerance).sum(axis=0), _CURVE_POINTS - 1)
    return np.asarray(extent * (1 - (flat_points - 1) / (_CURVE_POINTS - 1)))

"""Each channel's clipping range: past what was seen, but not into where the next activation is flat."""

import math
from collections.abc import Container
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantkit.calibration.table import CalibrationTable
from quantkit.calibration.tensor_range import TensorRange
from quantkit.graph.activations import Activation, clamp_bounds
from quantkit.graph.edit import is_op, name_of
from quantkit.graph.session import Session
from quantkit.numerics.affine import Array, steps_of
from quantkit.plan.placement import Placement, Role
from quantkit.quantization import tuning
from quantkit.quantization.effort import Effort
from quantkit.quantization.sensitivity.measure import Sensitivities, sensitivity_of

# A method that trims less than this off the extremes has found no outliers.
_BARELY_TRIMMED = 0.97
_CURVE_POINTS = 48
_FLAT = 1 / 1024
_SIGNS = np.array([[-1.0], [1.0]])


@dataclass(frozen=True)
class ClippingRange:
    """[2, channels] extents below and above zero, and each channel's sensitivity."""

    extent: Array
    sensitivity: Array


@dataclass(frozen=True)
class Seen:
    """A tensor's [2, channels] extremes, its channels' means and variances, and the [2, 1] extents of its range."""

    extremes: Array
    mean: Array
    variance: Array
    stated: Array

    @classmethod
    def of(cls, entry: TensorRange) -> "Seen":
        """A tensor without channel figures counts as one channel."""
        ends = np.array([[entry.low], [entry.high]])
        if entry.channel_low is None:
            return cls(ends, ends.mean(axis=0), np.square((ends[1] - ends[0]) / 8), np.maximum(ends * _SIGNS, 0))
        figures = np.array([entry.channel_low, entry.channel_high, entry.channel_mean, entry.channel_variance], float)
        return cls(figures[:2], figures[2], figures[3], np.maximum(ends * _SIGNS, 0))

    @property
    def extent(self) -> Array:
        """How far the channels went below and above zero."""
        return np.asarray(np.maximum(self.extremes * _SIGNS, 0))

    @property
    def energy(self) -> Array:
        """The channels' variances. One that never varies still has a size, by which its noise is to be judged."""
        return np.asarray(self.variance + np.square(self.extent.max(axis=0) / 16))

    def as_stated(self, extent: Array) -> Array:
        """Keep to the range where a method or the user has made it narrower or wider than the extremes."""
        widest = self.extent.max(axis=1, keepdims=True)
        extent = np.where(self.stated < _BARELY_TRIMMED * widest, np.minimum(extent, self.stated), extent)
        return np.where(self.stated > widest, self.stated, extent)


def clipping_ranges(
    placement: Placement,
    table: CalibrationTable,
    sensitivities: Sensitivities,
    effort: Effort,
    wide: Container[ir.Value] | None,
) -> dict[ir.Value, ClippingRange]:
    """The clipping range of every quantized tensor. `wide` holds the 16-bit ones, on a target that has any."""
    found: dict[ir.Value, ClippingRange] = {}
    attainable: dict[ir.Value, Array] = {}
    on_tokens = {end for layer in placement.layers if layer.is_on_tokens for end in (layer.input, layer.output)}
    for value in placement.tensors:
        entry = table.tensors[name_of(value)]
        seen = Seen.of(entry)
        extent, positions = seen.extent, math.prod(entry.shape[2:]) * (entry.shape[0] if value in on_tokens else 1)
        if effort.headroom:
            sensitivity = sensitivity_of(value, seen.energy, sensitivities)
            far_margin = tuning.FAR_MARGIN + (0 if wide is None else _spare_margin(seen, sensitivity))
            extent = _with_headroom(seen, sensitivity, table.samples, positions, far_margin)
        for holder in _holders(value, placement):
            extent = Seen.of(table.tensors[name_of(holder)]).as_stated(extent)
        if wide is not None and value in wide:
            extent = extent * tuning.WIDE_HEADROOM
        if placement.before_clamp(value) is not value and (bounds := clamp_bounds(value.producer())):
            extent = np.minimum(extent, np.abs(bounds)[:, None])
        if value in attainable and attainable[value].shape == extent.shape:
            extent = np.minimum(extent, attainable[value])
        activation = placement.activations.get(value)
        if activation and (curve := _curve(activation, extent, len(entry.shape))) is not None:
            attainable[activation.output] = np.maximum([-curve.min(axis=(0, 1)), curve.max(axis=(0, 1))], 0)
            extent = extent * _share_before_flat(curve) if effort.trims_flat_ends else extent
        found[value] = ClippingRange(extent, sensitivity_of(placement.before_clamp(value), seen.energy, sensitivities))
    return found


def _holders(value: ir.Value, placement: Placement) -> list[ir.Value]:
    """The tensor, and those that all its channels are moved into and whose ranges therefore bind it too."""
    holders = [value]
    for holder in holders:
        movers = (node for node in holder.consumers() if placement.roles.get(node) is Role.MOVE)
        holders += [
            n.outputs[0] for n in movers if not is_op(n, "Gather", "Slice", "Split") and n.outputs[0] not in holders
        ]
    return holders


def _spare_margin(seen: Seen, sensitivity: Array) -> float:
    """Where the noisiest tensors get 16 bits, clipping is the larger risk, above all for one that rounds harmlessly."""
    noise = float(sensitivity @ np.square(seen.extent.sum(axis=0) / steps_of("uint8"))) / 12
    return tuning.SPARE_MARGIN / (1 + noise / tuning.NOISE_AT_HALF_SPARE)


def _with_headroom(seen: Seen, sensitivity: Array, samples: int, positions: int, far_margin: float) -> Array:
    """New samples will pass the extremes seen, and the fewer values were seen, the likelier and costlier that is.

    For a tail that falls exponentially, rounding and clipping balance at a margin that is linear in the logarithm of
    that number.
    """
    values = max(1.0, samples * positions**tuning.INDEPENDENCE)
    doubt = max(0.0, math.log(tuning.ENOUGH_VALUES / values)) / math.log(values + 8) + 2 / samples
    deviation = np.abs(seen.extremes - seen.mean)
    far_out = np.maximum(deviation - 4 * np.sqrt(seen.variance), 0)
    widest = seen.extent.max(axis=1, keepdims=True)
    margin = doubt * (tuning.MARGIN * deviation + far_margin * far_out)
    extent = np.maximum(seen.extremes * _SIGNS + margin, 0) * (widest > 0)
    # A channel that was quiet may be loud on other samples, so it gets the room that costs little to give.
    as_costly_as_most = np.sqrt(np.mean(np.square(extent) * sensitivity, axis=1, keepdims=True) / sensitivity)
    room = min(tuning.LEAST_ROOM + tuning.QUIET_ROOM * doubt, 1 + 3 / samples)
    cheap = np.minimum(room * as_costly_as_most, extent.max(axis=1, keepdims=True))
    # A value or two say nothing of a channel, and little of the tensor.
    return np.asarray(np.maximum(np.maximum(extent, cheap), widest * 1.5 / values))


def _curve(activation: Activation, extent: Array, rank: int) -> Array | None:
    """[points, 2, channels]: the activation's values from both ends of each channel in to zero."""
    along_channels = (1, extent.shape[1], *(1,) * (rank - 2))
    padded = [(1,) * (rank - len(shape)) + shape for shape in activation.constants]
    if rank < 2 or any(shape not in (along_channels, (1,) * rank) for shape in padded):
        return None
    inputs = np.linspace(1, 0, _CURVE_POINTS, dtype=np.float32)[:, None, None] * (extent * _SIGNS).astype(np.float32)
    session = Session.of_nodes(activation.nodes, [name_of(activation.output)], optimize=False)
    (curve,) = session.run({name_of(activation.input): inputs.reshape(-1, *along_channels[1:])}).values()
    return curve.reshape(inputs.shape) if np.isfinite(curve).all() else None


def _share_before_flat(curve: Array) -> Array:
    """Hard-swish needs no range below -3, and a sigmoid little at either end."""
    flat = np.abs(curve - curve[0]) <= np.ptp(curve, axis=(0, 1)) * _FLAT
    flat[-1] = False
    return np.asarray(1 - (flat.argmin(axis=0) - 1) / (_CURVE_POINTS - 1))

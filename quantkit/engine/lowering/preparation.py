"""Quantizing a float tensor in one pass, which takes in the scaling, padding and clamp just before the quantizer."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from quantkit.engine.lowering.channel_scales import ChannelAffine
from quantkit.engine.lowering.conversions import quantization
from quantkit.engine.lowering.look_ups import can_be_channel, channel_choices, varying_axes
from quantkit.engine.lowering.output_quantizers import clamp_of
from quantkit.engine.lowering.padding import Widths, add_padding, pad_widths
from quantkit.engine.lowering.state import Lowering
from quantkit.engine.ops.activation import NO_CLAMP, Clamp
from quantkit.engine.ops.conversion import Quantize
from quantkit.engine.ops.operator import UnsupportedError, supported
from quantkit.engine.ops.table import Table
from quantkit.engine.plan import Operation, Tensor
from quantkit.graph.edit import attribute, is_op, name_of
from quantkit.numerics.affine import Affine, Array, level_range

_ONE, _ZERO = np.ones(1, np.float32), np.zeros(1, np.float32)


@dataclass(frozen=True)
class _Preparation:
    """clamp(value * gain + offset), with padding on the way that ends up holding `fill`. Vectors run along `axis`."""

    value: ir.Value
    axis: int | None
    gain: Array | None = None
    offset: Array | None = None
    widths: Widths | None = None
    fill: Array | None = None
    clamp: Clamp = NO_CLAMP

    @property
    def terms(self) -> tuple[Array, Array]:
        return _ONE if self.gain is None else self.gain, _ZERO if self.offset is None else self.offset


def quantize_floats(state: Lowering, value: ir.Value, affine: Affine | ChannelAffine) -> Tensor:
    """The levels of a value that is no function of other levels."""
    supported(state.tensors[value].dtype == "float32", "Its input is not float32.")
    found = _Preparation(value, None if isinstance(affine, Affine) else 1)
    while (earlier := _with_producer(state, found)) is not None:
        found = earlier
    name, source, (gain, offset) = name_of(value), state.tensors[found.value], found.terms
    if isinstance(affine, ChannelAffine):
        gain, offset = gain / affine.scale, offset / affine.scale + affine.zero_point
    output = affine if isinstance(affine, Affine) else Affine(1.0, 0, affine.dtype)
    by_sample = len(source.shape) > 2 or found.value.is_graph_input()
    operator = Quantize(output, False, state.rounding, tuple(gain.tolist()), tuple(offset.tolist()), by_sample)
    levels = state.add(name, quantization(operator, source.shape, found.axis), [source], source.shape, affine.dtype)
    if found.widths is not None and found.fill is not None:
        levels = add_padding(state, name, levels, found.widths, affine.quantize(found.fill), found.axis)
    if found.clamp != NO_CLAMP:
        levels = _clamped(state, name, levels, affine, found.clamp)
    if source in state.floating:
        state.floating.add(levels)
    return levels


def _clamped(state: Lowering, name: str, levels: Tensor, affine: Affine | ChannelAffine, clamp: Clamp) -> Tensor:
    low, high = (affine.quantize(np.array([[bound]])) for bound in (clamp.low, clamp.high))
    least, greatest = level_range(affine.dtype)
    if (low == least).all() and (high == greatest).all():
        return levels
    entries = np.clip(np.arange(least, greatest + 1), low.T, high.T).astype(affine.dtype)
    action = Operation.of(Table(entries.squeeze(), affine.dtype), channel_choices(1 if low.size > 1 else None))
    return state.add(name, action, [levels], levels.shape, affine.dtype)


def _with_producer(state: Lowering, found: _Preparation) -> _Preparation | None:
    """The preparation with one more node in front, if that keeps its form."""
    node = found.value.producer()
    variables = [value for value in node.inputs if value in state.tensors] if node is not None else []
    if node is None or len(variables) != 1 or variables[0] is None:
        return None
    source, shape = state.tensors[variables[0]], state.shape(found.value)
    if source.dtype != "float32" or not all(source.known_shape or (0,)):
        return None
    if variables[0] is not node.inputs[0] and not is_op(node, "Add", "Mul"):
        return None
    if is_op(node, "Pad"):
        earlier = _with_padding(state, node, found)
    elif source.shape != shape:
        return None
    elif (clamp := clamp_of(node, state.constants)) is not None:
        is_last = found.gain is None and found.offset is None and found.widths is None and found.clamp == NO_CLAMP
        earlier = replace(found, clamp=clamp) if is_last else None
    else:
        earlier = _with_terms(state, node, found)
    fits = earlier is not None and not (earlier.axis and earlier.widths and any(earlier.widths[earlier.axis]))
    return replace(earlier, value=variables[0]) if earlier is not None and fits else None


def _with_padding(state: Lowering, node: ir.Node, found: _Preparation) -> _Preparation | None:
    if found.widths is not None or attribute(node, "mode", "constant") != "constant":
        return None
    try:
        widths, fill = pad_widths(state, node)
    except UnsupportedError:
        return None
    gain, offset = found.terms
    return replace(found, widths=widths, fill=np.float32(fill) * gain + offset)


def _with_terms(state: Lowering, node: ir.Node, found: _Preparation) -> _Preparation | None:
    if not is_op(node, "Add", "Sub", "Mul", "BatchNormalization") or len(node.outputs) > 1:
        return None
    terms = [np.asarray(state.constants.array(value)) for value in node.inputs if value in state.constants]
    if len(terms) != len(node.inputs) - 1 or found.gain is not None:
        return None
    if found.offset is not None and not is_op(node, "Mul"):
        return None
    shape = state.shape(found.value)
    axes = {1} if is_op(node, "BatchNormalization") else varying_axes(terms[0].shape, shape)
    axes |= set() if found.axis is None else {found.axis}
    if not can_be_channel(axes, len(shape)):
        return None
    found, (term, *others) = replace(found, axis=min(axes, default=None)), (t.astype(np.float32).ravel() for t in terms)
    if others:
        offset, mean, variance = others
        gain = term / np.sqrt(variance + np.float32(attribute(node, "epsilon", 1e-5)))
        return replace(found, gain=gain, offset=offset - mean * gain)
    if is_op(node, "Mul"):
        return replace(found, gain=term)
    return replace(found, offset=term if is_op(node, "Add") else -term)

"""Conv, ConvTranspose, Gemm and MatMul, and their ...Integer forms."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import cast

import numpy as np
import onnx_ir as ir

from quantkit.engine.lowering.channel_scales import ChannelAffine
from quantkit.engine.lowering.layer_constants import integer_weights, weights_of, with_bias, zero_point_of
from quantkit.engine.lowering.look_ups import LookUp, varying_axes
from quantkit.engine.lowering.output_quantizers import clamp_of
from quantkit.engine.lowering.padding import add_padding
from quantkit.engine.lowering.quantizers import add_table, operand
from quantkit.engine.lowering.row_scaled import MIDDLE, ScaledRows
from quantkit.engine.lowering.state import Lowering, Quantized
from quantkit.engine.lowering.windows import window_of
from quantkit.engine.ops.activation import NO_CLAMP, Clamp
from quantkit.engine.ops.conv_transpose import ConvTranspose
from quantkit.engine.ops.convolution import Convolution, Output
from quantkit.engine.ops.floats import FloatMap
from quantkit.engine.ops.formula import Formula, apply
from quantkit.engine.ops.operator import Shape, UnsupportedError, require, supported
from quantkit.engine.ops.window import Window
from quantkit.engine.plan import NEEDS_NHWC, NEEDS_ORIGINAL, Operation, Tensor
from quantkit.graph.edit import attribute, is_op, name_of, optional_input, required_input, sole_consumer
from quantkit.numerics.affine import Affine, Array

_POINT = Window((1, 1))
_fully_connected = partial(Convolution, kind="fully connected")


@dataclass(frozen=True)
class _Ending:
    """What a layer takes in of the nodes behind it. `value` is the last tensor that it computes."""

    value: ir.Value
    nodes: tuple[ir.Node, ...]
    biases: tuple[ir.Value, ...]
    output: Output
    clamp: Clamp = NO_CLAMP


def _ending(state: Lowering, node: ir.Node, channels: int, axis: int, rank: int) -> _Ending:
    """An Add of one constant a channel is a bias. Without a quantizer the output is float32."""
    value = node.outputs[0]
    if _has_computed_zero_point(state, node):
        reader = sole_consumer(value)
        if reader is None or not is_op(reader, "Cast") or attribute(reader, "to") != ir.DataType.FLOAT:
            raise UnsupportedError("Its zero point is computed at run time, and its sums are needed as integers.")
        return _Ending(reader.outputs[0], (reader,), (), "int32")
    if node.op_type.endswith("Integer"):
        return _Ending(value, (), (), "int32")
    nodes: tuple[ir.Node, ...] = ()
    biases = [bias for bias in node.inputs[2:3] if bias is not None]
    for bias in biases:
        supported(bias in state.constants, "Its bias is computed at run time.")
        shape = state.constants.shape(bias)
        supported(prod(shape) == prod(shape[-1:]) in (1, channels), "Its bias is not one value for each channel.")
    if (reader := sole_consumer(value)) is not None and is_op(reader, "Add"):
        for term in (term for term in reader.inputs if term is not None and term in state.constants):
            shape = state.constants.shape(term)
            if len(shape) <= rank and prod(shape) in (1, channels) and varying_axes(shape, (0,) * rank) <= {axis}:
                value, nodes, biases = reader.outputs[0], (reader,), [*biases, term]
    if (quantizer := state.source.output_quantizers.get(value)) is not None:
        return _Ending(value, nodes, tuple(biases), quantizer.affine, quantizer.clamp)
    if (reader := sole_consumer(value)) is not None and (clamp := clamp_of(reader, state.constants)) is not None:
        return _Ending(reader.outputs[0], (*nodes, reader), tuple(biases), "float32", clamp)
    return _Ending(value, nodes, tuple(biases), "float32")


def _has_computed_zero_point(state: Lowering, node: ir.Node) -> bool:
    """Whether this is an ...Integer layer behind a DynamicQuantizeLinear, or the like."""
    value = optional_input(node, 2)
    return (
        node.op_type.endswith("Integer") and value in state.tensors and state.tensors[value].known_shape in ((), (1,))
    )


def _input(state: Lowering, node: ir.Node) -> Quantized:
    held = operand(state, node.inputs[0])
    supported(held.is_integer == node.op_type.endswith("Integer"), "Its input is not quantized.")
    if not held.is_integer:
        return held
    if _has_computed_zero_point(state, node):
        return Quantized(held.levels, Affine(1.0, held.affine.levels[0] + 128, held.affine.dtype))
    zero_point = zero_point_of(state.constants, optional_input(node, 2))
    supported(zero_point.size == 1, "Its input has several zero points.")
    return Quantized(held.levels, Affine(1.0, int(zero_point.item()), held.affine.dtype))


def _weight_shape(state: Lowering, node: ir.Node) -> Shape:
    supported(node.inputs[1] in state.constants, "Its weights are computed from the samples.")
    return state.constants.shape(required_input(node, 1))


def _configure(
    state: Lowering,
    node: ir.Node,
    affine: Affine | ChannelAffine,
    window: Window,
    ending: _Ending,
    make: Callable[..., Convolution] = Convolution,
) -> Convolution:
    shared = affine if isinstance(affine, Affine) else affine.shared

    def build() -> Convolution:
        constants = state.constants
        weights = integer_weights(constants, node) if node.op_type.endswith("Integer") else weights_of(constants, node)
        weights, bias = with_bias(constants, ending.biases, affine, weights, ending.output == "float32")
        groups = attribute(node, "group", 1)
        return make(shared, weights, bias, ending.output, window, groups, ending.clamp, state.rounding)

    state.operators[node] = layer = state.source.remember((node, shared, window, ending), build)
    return layer


def _define(state: Lowering, node: ir.Node, ending: _Ending, result: Tensor) -> None:
    state.taken_in.update(ending.nodes)
    if _has_computed_zero_point(state, node):
        result = _recentred(state, node, result)
    if isinstance(ending.output, Affine):
        state.define(ending.value, Quantized(result, ending.output, ending.clamp))
    else:
        state.tensors[ending.value] = result


def _recentred(state: Lowering, node: ir.Node, sums: Tensor) -> Tensor:
    """The layer took the middle level for the zero point. Below 2^24 this gives the true sums exactly."""
    layer, zero_point = cast(Convolution, state.operators[node]), state.tensors[required_input(node, 2)]
    shift = Formula.input(1) - layer.input.zero_point
    formula = apply("fma", shift, Formula.constant(-layer.weight_totals), Formula.input(0))
    operator = FloatMap(formula, ("int32", layer.input.dtype, "float32"))
    action = Operation.of(operator, NEEDS_NHWC if is_op(node, "ConvInteger") else NEEDS_ORIGINAL)
    return state.add(name_of(node), action, [sums, zero_point], sums.shape, "float32")


def conv(state: Lowering, node: ir.Node) -> None:
    shape, (channels, *sizes) = state.shape(node.inputs[0]), _weight_shape(state, node)
    window = window_of(node, tuple(sizes[1:]), shape)
    if node in state.source.row_scaled:
        _scaled_at_run_time(state, node, window)
        return
    ending = _ending(state, node, channels, 1, len(shape))
    padded_at_run_time = any(window.pads) and _has_computed_zero_point(state, node)
    supported(not padded_at_run_time, "Its padding holds a zero point that is computed at run time.")
    if node.inputs[0] in state.by_channel and sizes[0] == 1:
        _depthwise_by_channel(state, node, window, ending)
    elif not _as_table(state, node, window, ending):
        held = _input(state, node)
        layer = _configure(state, node, held.affine, window, ending)
        _define(state, node, ending, state.add_image_operator(node, layer, held.levels))


def _depthwise_by_channel(state: Lowering, node: ir.Node, window: Window, ending: _Ending) -> None:
    levels, affine = state.by_channel[required_input(node)]
    require(attribute(node, "group", 1) == levels.shape[1], "Its weights do not fit its input.")
    if np.ptp(affine.zero_point) and any(window.pads):
        top, left, bottom, right = window.pads
        widths = [(0, 0), (0, 0), *[(top, bottom), (left, right)][4 - len(levels.shape) :]]
        levels = add_padding(state, name_of(node), levels, widths, affine.zero_point.astype(affine.dtype), 1)
        window = replace(window, pads=(0, 0, 0, 0))
    layer = _configure(state, node, affine, window, ending)
    _define(state, node, ending, state.add_image_operator(node, layer, levels))


def _as_table(state: Lowering, node: ir.Node, window: Window, ending: _Ending) -> bool:
    """A 1x1 depthwise layer is a function of each level and its channel, so it joins the tables around it."""
    held, groups = state.quantized.get(required_input(node)), attribute(node, "group", 1)
    if held is None or window != _POINT or not isinstance(ending.output, Affine):
        return False
    look_up = state.look_ups.get(held.levels) or LookUp(held.levels)
    if not 1 < groups == held.levels.shape[1] == _weight_shape(state, node)[0] or look_up.axis not in (None, 1):
        return False
    layer = _configure(state, node, held.affine, window, ending)
    look_up = LookUp(look_up.source, 1, partial(_at_each_level, layer), (look_up,))
    _define(state, node, ending, add_table(state, ending.value, look_up, ending.output))
    return True


def _at_each_level(layer: Convolution, levels: Array) -> Array:
    rows = np.broadcast_to(levels.reshape(1, 1, 256, -1), (1, 1, 256, layer.output_channels))
    return layer.reference(rows).reshape(256, 1, -1, *(1,) * (levels.ndim - 3))


def conv_transpose(state: Lowering, node: ir.Node) -> None:
    held, (_, per_group, *kernel) = _input(state, node), _weight_shape(state, node)
    shape = held.levels.shape
    window = window_of(node, tuple(kernel), shape)
    ending = _ending(state, node, per_group * attribute(node, "group", 1), 1, len(shape))
    make = partial(ConvTranspose, output_padding=(0, 0, *attribute(node, "output_padding", ()))[-2:])
    layer = _configure(state, node, held.affine, window, ending, make)
    _define(state, node, ending, state.add_image_operator(node, layer, held.levels))


def fully_connected(state: Lowering, node: ir.Node) -> None:
    scaled = attribute(node, "alpha", 1.0) != 1 or attribute(node, "beta", 1.0) != 1
    supported(not scaled and not attribute(node, "transA", 0), "It has alpha, beta or a transposed input.")
    sizes = _weight_shape(state, node)
    supported(len(sizes) == 2, "Its weights are no matrix.")
    if node in state.source.row_scaled:
        _scaled_at_run_time(state, node, _POINT)
        return
    held, channels = _input(state, node), sizes[1 - attribute(node, "transB", 0)]
    rank = len(held.levels.shape)
    ending = _ending(state, node, channels, rank - 1, rank)
    layer = _configure(state, node, held.affine, _POINT, ending, _fully_connected)
    _define(state, node, ending, _add_on_rows(state, node, layer, held.levels))


def _add_on_rows(state: Lowering, node: ir.Node, layer: Convolution, x: Tensor) -> Tensor:
    *leading, depth = x.shape
    rows = prod(leading), 1, 1, depth
    shapes = (rows, layer.output_shape(rows))
    action = Operation.of(layer, NEEDS_ORIGINAL, shapes)
    return state.add(name_of(node), action, [x], (*leading, layer.output_channels), layer.types[-1])


def _scaled_at_run_time(state: Lowering, node: ir.Node, window: Window) -> None:
    """A layer behind `round_rows`. The zero point is not known yet, so the floats are padded and not the levels."""
    value, is_conv = state.source.row_scaled[node], is_op(node, "Conv")
    rank, (y,), bias = len(state.shape(value)), node.outputs, state.constants.array(optional_input(node, 2))
    supported(bias is not None or optional_input(node, 2) is None, "Its bias is computed at run time.")
    ending, make = _Ending(y, (), (), "int32"), Convolution if is_conv else _fully_connected
    layer = _configure(state, node, MIDDLE, replace(window, pads=_POINT.pads), ending, make)
    bias = np.zeros(1) if bias is None else bias
    supported(bias.size == prod(bias.shape[-1:]) in (1, layer.output_channels), "Its bias is not one value a channel.")
    if is_conv:
        rows = ScaledRows.of(state, state.tensors[value], True, np.reshape(window.pads, (2, 2)).T)
        sums = state.add_image_operator(node, layer, rows.levels)
    else:
        rows = ScaledRows.of(state, state.tensors[value], False)
        sums = _add_on_rows(state, node, layer, rows.levels)
    state.tensors[y] = rows.real(state, sums, layer, bias, 1 if is_conv else rank - 1)

"""QuantizeLinear and DequantizeLinear, and how other rules get the levels of their inputs."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from quantkit.engine.lowering.channel_scales import ChannelAffine, channel_affine_of
from quantkit.engine.lowering.floats import add_float_node
from quantkit.engine.lowering.look_ups import LookUp, channel_choices
from quantkit.engine.lowering.preparation import quantize_floats
from quantkit.engine.lowering.state import Lowering, Quantized
from quantkit.engine.ops.acl_tables import requantize
from quantkit.engine.ops.operator import UnsupportedError, supported
from quantkit.engine.plan import Alias, Kernel, Layouts, Operation, Tensor, Work
from quantkit.graph.edit import attribute, name_of, required_input
from quantkit.numerics.affine import Affine, Array

BETWEEN_FLOATS = "It stands between float nodes."


def quantize_linear(state: Lowering, node: ir.Node) -> None:
    value = required_input(node)
    affine = state.source.affine(node)
    if affine is not None:
        levels = levels_of(state, value, affine)
    else:
        levels = _levels_by_channel(state, node, channel_affine_of(node, state.constants, state.shape(value)))
    _define(state, node, Quantized.integer(levels))


def _levels_by_channel(state: Lowering, node: ir.Node, affine: ChannelAffine) -> Tensor:
    value = required_input(node)
    look_up = state.look_up(value)
    if look_up is None or look_up.axis not in (None, 1):
        return quantize_floats(state, value, affine)
    function = partial(_quantize, partial(affine.quantize, image_axes=len(look_up.source.shape) - 2))
    return add_table(state, node.outputs[0], LookUp(look_up.source, 1, function, (look_up,)), affine.shared)


def dequantize_linear(state: Lowering, node: ir.Node) -> None:
    shape, held = state.shape(node.inputs[0]), state.quantized.get(required_input(node))
    if held is None or attribute(node, "output_dtype", 0) not in (0, ir.DataType.FLOAT):
        raise UnsupportedError("It does not turn 8-bit levels into float32.")
    if (affine := state.source.affine(node, held.levels.dtype)) is not None:
        _define(state, node, Quantized(held.levels, affine))
        return
    by_channel, look_up = channel_affine_of(node, state.constants, shape), state.look_up(node.inputs[0])
    add_float_node(state, node, "It has a scale for each channel.", [(shape, "float32")])
    state.by_channel[node.outputs[0]] = held.levels, by_channel
    if look_up is not None and look_up.axis in (None, 1):
        function = partial(by_channel.dequantize, image_axes=len(shape) - 2)
        state.look_ups[state.tensors[node.outputs[0]]] = LookUp(look_up.source, 1, function, (look_up,))


def cast(state: Lowering, node: ir.Node) -> None:
    """8-bit integers as float32 are levels with a scale of 1."""
    held = state.quantized.get(required_input(node))
    if held is None or not held.is_integer or attribute(node, "to") != ir.DataType.FLOAT:
        raise UnsupportedError("Only a cast from 8 bits to float32 runs in the engine.")
    _define(state, node, replace(held, is_integer=False))


def _define(state: Lowering, node: ir.Node, held: Quantized) -> None:
    if held.levels in state.floating:
        dtype = held.levels.dtype if held.is_integer else "float32"
        add_float_node(state, node, BETWEEN_FLOATS, [(held.levels.shape, dtype)])
        state.quantized[node.outputs[0]] = held
    else:
        state.define(node.outputs[0], held)


def operand(state: Lowering, value: ir.Value | None) -> Quantized:
    """The levels of an operator's input. A float tensor is quantized early if its quantizer allows."""
    state.shape(value)
    assert value is not None
    held = state.quantized.get(value)
    if held is None:
        supported(value in state.source.output_quantizers, "Its input is not quantized, or not with one scale.")
        affine = state.source.output_quantizers[value].affine
        held = Quantized(levels_of(state, value, affine), affine)
    # These levels will be in memory, so later tables start from them and not from further back.
    state.look_ups.pop(held.levels, None)
    return held


def levels_of(state: Lowering, value: ir.Value, affine: Affine) -> Tensor:
    """A float value, quantized."""
    state.shape(value)
    held = state.quantized.get(value)
    if held is not None and held.affine == affine:
        return held.levels
    if (value, affine) not in state.levels:
        if held is not None and state.source.rounding_where_biased != "onnx":
            levels = state.look_ups.get(held.levels) or LookUp(held.levels)
            state.levels[value, affine] = add_table(
                state, value, levels.then(partial(requantize, held.affine, affine)), affine
            )
        elif (look_up := state.look_up(value)) is not None:
            state.levels[value, affine] = add_table(
                state, value, look_up.then(partial(_quantize, affine.quantize)), affine
            )
        else:
            state.levels[value, affine] = quantize_floats(state, value, affine)
    return state.levels[value, affine]


def _quantize(quantize: Callable[[Array], Array], real: Array) -> Array:
    """A NaN gives the lowest level, as it does in the Quantize operator."""
    return quantize(np.fmax(real, np.float32(-np.inf)))


def add_table(state: Lowering, value: ir.Value, look_up: LookUp, affine: Affine) -> Tensor:
    """The levels that a look-up table ends in. The table is worked out only if the step is kept."""
    source, remember = look_up.source, state.source.remember

    def build(_: Layouts) -> Work:
        table = remember((value, affine, source.name, source.shape[1:2], len(source.shape)), look_up.table)
        first = affine.levels[0]
        unchanged = source.dtype == affine.dtype and np.array_equal(table.entries, np.arange(first, first + 256))
        return Alias() if unchanged else Kernel(table)

    action = Operation(channel_choices(look_up.axis), build)
    levels = state.add(name_of(value), action, [source], source.shape, affine.dtype)
    state.look_ups[levels] = look_up
    if source in state.floating:
        state.floating.add(levels)
    return levels

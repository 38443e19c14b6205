"""QuantizeLinear and DequantizeLinear, and how other rules get the levels of their inputs."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from quantkit.engine.lowering.builder import Builder, Quantized
from quantkit.engine.lowering.channel_scales import ChannelAffine, channel_affine_of
from quantkit.engine.lowering.curves import Curve, channel_choices
from quantkit.engine.lowering.floats import add_float_node
from quantkit.engine.lowering.last_quantizers import convert_with_numpy
from quantkit.engine.lowering.preparation import quantize_floats
from quantkit.engine.lowering.targets import affine_of, quantizer_of
from quantkit.engine.ops.operator import require
from quantkit.engine.plan import Alias, Kernel, Layouts, Operation, Tensor, Work
from quantkit.errors import ModelError
from quantkit.graph.edit import attribute, name_of, required_input
from quantkit.numerics.affine import Affine, Array

BETWEEN_FLOATS = "It stands between float nodes."


def quantize_linear(builder: Builder, node: ir.Node) -> None:
    if convert_with_numpy(builder, node):
        return
    value = required_input(node)
    affine = quantizer_of(node, builder.constants)
    if affine is not None:
        levels = levels_of(builder, value, affine)
    else:
        levels = _levels_by_channel(builder, node, channel_affine_of(node, builder.constants, builder.shape(value)))
    _define(builder, node, Quantized.integer(levels))


def _levels_by_channel(builder: Builder, node: ir.Node, affine: ChannelAffine) -> Tensor:
    value = required_input(node)
    curve = builder.curve(value)
    if curve is None or curve.axis not in (None, 1):
        return quantize_floats(builder, value, affine)
    function = partial(_quantize, partial(affine.quantize, image_axes=len(curve.source.shape) - 2))
    return add_table(builder, node.outputs[0], Curve(curve.source, 1, function, (curve,)), affine.shared)


def dequantize_linear(builder: Builder, node: ir.Node) -> None:
    if convert_with_numpy(builder, node):
        return
    shape, held = builder.shape(node.inputs[0]), builder.quantized.get(required_input(node))
    if held is None or attribute(node, "output_dtype", 0) not in (0, ir.DataType.FLOAT):
        raise ModelError("It does not turn 8-bit levels into float32.")
    if (affine := affine_of(node, builder.constants, held.levels.dtype)) is not None:
        _define(builder, node, Quantized(held.levels, affine))
        return
    by_channel, curve = channel_affine_of(node, builder.constants, shape), builder.curve(node.inputs[0])
    add_float_node(builder, node, "It has a scale for each channel.", (shape, "float32"))
    builder.by_channel[node.outputs[0]] = held.levels, by_channel
    if curve is not None and curve.axis in (None, 1):
        function = partial(by_channel.dequantize, image_axes=len(shape) - 2)
        builder.curves[builder.tensors[node.outputs[0]]] = Curve(curve.source, 1, function, (curve,))


def cast(builder: Builder, node: ir.Node) -> None:
    """8-bit integers as float32 are levels with a scale of 1."""
    held = builder.quantized.get(required_input(node))
    if held is None or not held.is_integer or attribute(node, "to") != ir.DataType.FLOAT:
        raise ModelError("Only a cast from 8 bits to float32 runs in the engine.")
    _define(builder, node, replace(held, is_integer=False))


def _define(builder: Builder, node: ir.Node, held: Quantized) -> None:
    if held.levels in builder.floating:
        dtype = held.levels.dtype if held.is_integer else "float32"
        add_float_node(builder, node, BETWEEN_FLOATS, (held.levels.shape, dtype))
        builder.quantized[node.outputs[0]] = held
    else:
        builder.define(node.outputs[0], held)


def operand(builder: Builder, value: ir.Value | None) -> Quantized:
    """The levels of an operator's input. A float tensor is quantized early if its target allows."""
    builder.shape(value)
    assert value is not None
    held = builder.quantized.get(value)
    if held is None:
        require(value in builder.source.targets, "Its input is not quantized, or not with one scale.")
        affine = builder.source.targets[value].affine
        held = Quantized(levels_of(builder, value, affine), affine)
    # These levels will be in memory, so later tables start from them and not from further back.
    builder.curves.pop(held.levels, None)
    return held


def levels_of(builder: Builder, value: ir.Value, affine: Affine) -> Tensor:
    """A float value, quantized."""
    builder.shape(value)
    held = builder.quantized.get(value)
    if held is not None and held.affine == affine:
        return held.levels
    if (value, affine) not in builder.levels:
        if (curve := builder.curve(value)) is not None:
            builder.levels[value, affine] = add_table(
                builder, value, curve.then(partial(_quantize, affine.quantize)), affine
            )
        else:
            builder.levels[value, affine] = quantize_floats(builder, value, affine)
    return builder.levels[value, affine]


def _quantize(quantize: Callable[[Array], Array], real: Array) -> Array:
    """A NaN gives the lowest level, as it does in the Quantize operator."""
    return quantize(np.fmax(real, np.float32(-np.inf)))


def add_table(builder: Builder, value: ir.Value, curve: Curve, affine: Affine) -> Tensor:
    """The levels that a curve ends in. The table is worked out only if the step is kept."""
    source, remember = curve.source, builder.source.remember

    def build(_: Layouts) -> Work:
        table = remember((value, affine, source.name, source.shape[1:2], len(source.shape)), curve.table)
        first = affine.levels[0]
        unchanged = source.dtype == affine.dtype and np.array_equal(table.entries, np.arange(first, first + 256))
        return Alias() if unchanged else Kernel(table)

    action = Operation(channel_choices(curve.axis), build)
    levels = builder.add(name_of(value), action, [source], source.shape, affine.dtype)
    builder.curves[levels] = curve
    if source in builder.floating:
        builder.floating.add(levels)
    return levels

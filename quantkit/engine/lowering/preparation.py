"""Quantizing a float tensor, with the scaling and padding that models put in front of their first quantizer."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantkit.engine.lowering.builder import Builder
from quantkit.engine.lowering.conversions import quantization
from quantkit.engine.lowering.curves import can_be_channel, varying_axes
from quantkit.engine.lowering.padding import add_padding, pad_widths
from quantkit.engine.ops.conversion import Quantize
from quantkit.engine.ops.operator import require
from quantkit.engine.plan import Tensor
from quantkit.errors import ModelError
from quantkit.graph.edit import attribute, is_op, name_of, optional_input, required_input
from quantkit.numerics.affine import Affine, Array


@dataclass
class _Preparation:
    """`value` times `gain` plus `offset`, with padding on the way that ends up holding `fill`."""

    value: ir.Value
    gain: Array | None = None
    offset: Array | None = None
    axis: int | None = None
    widths: list[tuple[int, int]] | None = None
    fill: Array | None = None


def quantize_floats(builder: Builder, value: ir.Value, affine: Affine) -> Tensor:
    """One pass, which takes in a Mul, an Add and a Pad by constants that come just before."""
    require(builder.tensors[value].dtype == "float32", "Its input is not float32.")
    found = _Preparation(value)
    while _take_in_producer(builder, found):
        pass
    source = builder.tensors[found.value]
    gain, offset = (_numbers(found.gain, 1.0), _numbers(found.offset, 0.0))
    action = quantization(Quantize(affine, False, builder.rounding, gain, offset), source.shape, found.axis)
    levels = builder.add(name_of(value), action, [source], source.shape, affine.dtype)
    if found.widths is not None and found.fill is not None:
        levels = add_padding(builder, name_of(value), levels, found.widths, affine.quantize(found.fill), found.axis)
    if source in builder.floating:
        builder.floating.add(levels)
    return levels


def _numbers(values: Array | None, default: float) -> tuple[float, ...]:
    return (default,) if values is None else tuple(values.ravel().tolist())


def _take_in_producer(builder: Builder, found: _Preparation) -> bool:
    node = found.value.producer()
    if node is None or not is_op(node, "Add", "Sub", "Mul", "Pad"):
        return False
    first, second = required_input(node), optional_input(node, 1)
    if is_op(node, "Add", "Mul") and first in builder.constants and second is not None:
        first, second = second, first
    if first not in builder.tensors or not all(builder.tensors[first].known_shape or (0,)):
        return False
    taken = _take_in_pad(builder, node, found) if is_op(node, "Pad") else _take_in_term(builder, node, second, found)
    if taken:
        found.value = first
    return taken


def _take_in_term(builder: Builder, node: ir.Node, other: ir.Value | None, found: _Preparation) -> bool:
    term, shape = builder.constants.array(other), builder.shape(found.value)
    in_order = found.gain is None and (is_op(node, "Mul") or found.offset is None)
    same_shapes = all(builder.tensors[v].known_shape == shape for v in node.inputs if v in builder.tensors)
    if term is None or not in_order or not same_shapes:
        return False
    axes = varying_axes(term.shape, shape) | ({found.axis} if found.axis is not None else set())
    if not can_be_channel(axes, len(shape)) or (found.widths and any(found.widths[axis] != (0, 0) for axis in axes)):
        return False
    found.axis = min(axes, default=None)
    if is_op(node, "Mul"):
        found.gain = term
    else:
        found.offset = term if is_op(node, "Add") else -term
    return True


def _take_in_pad(builder: Builder, node: ir.Node, found: _Preparation) -> bool:
    if found.widths is not None or attribute(node, "mode", "constant") != "constant":
        return False
    try:
        widths, fill = pad_widths(builder, node)
    except ModelError:
        return False
    if found.axis is not None and widths[found.axis] != (0, 0):
        return False
    gain, offset = (np.array(terms, np.float32) for terms in (_numbers(found.gain, 1.0), _numbers(found.offset, 0.0)))
    found.widths, found.fill = widths, np.float32(fill) * gain + offset
    return True

"""Elementwise nodes: part of a table where they read one 8-bit tensor, and integer Add or Mul where they read two."""

from collections.abc import Callable
from functools import partial
from math import inf, prod

import numpy as np
import onnx_ir as ir

from quantkit.engine.lowering.acl_tables import add_acl_table
from quantkit.engine.lowering.floats import add_float_node
from quantkit.engine.lowering.look_ups import LookUp, can_be_channel, varying_axes
from quantkit.engine.lowering.movement import reshaped
from quantkit.engine.lowering.output_quantizers import clamp_of
from quantkit.engine.lowering.quantizers import operand
from quantkit.engine.lowering.source import Source
from quantkit.engine.lowering.state import Lowering, Quantized
from quantkit.engine.ops.arithmetic import Add, Mul
from quantkit.engine.ops.operator import Shape, supported
from quantkit.engine.plan import NEEDS_NHWC, TAKES_EITHER, Operation
from quantkit.graph.edit import attribute, is_op, name_of, required_input
from quantkit.numerics.affine import Array


def _gate(x: Array, alpha: float, beta: float) -> Array:
    return np.asarray(np.clip(x * np.float32(alpha) + np.float32(beta), 0, 1))


def _clip(node: ir.Node, x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    raised = np.maximum(x, np.float32(attribute(node, "min", -inf)) if low is None else low)
    return np.asarray(np.minimum(raised, np.float32(attribute(node, "max", inf)) if high is None else high))


# The common ops in float32, as ONNX defines them. ONNX Runtime evaluates the others, which takes longer to set up.
_FORMULAS: dict[str, Callable[..., Array]] = {
    "Add": lambda _, a, b: a + b,
    "Sub": lambda _, a, b: a - b,
    "Mul": lambda _, a, b: a * b,
    "Div": lambda _, a, b: a / b,
    "Relu": lambda _, x: np.maximum(x, 0),
    "Clip": _clip,
    "LeakyRelu": lambda node, x: np.where(x < 0, x * np.float32(attribute(node, "alpha", 0.01)), x),
    "PRelu": lambda _, x, slope: np.where(x < 0, x * slope, x),
    "HardSigmoid": lambda node, x: _gate(x, attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5)),
    "HardSwish": lambda _, x: x * _gate(x, 1 / 6, 0.5),
    # In float64, so that the table does not depend on this CPU's float32 exponential.
    "Sigmoid": lambda _, x: (1 / (1 + np.exp(-x, dtype=np.float64))).astype(np.float32),
}


def elementwise(state: Lowering, node: ir.Node) -> None:
    if _already_clamped(state, node):
        state.define(node.outputs[0], state.quantized[required_input(node)])
    elif (look_up := _extended_look_up(state, node)) is not None:
        if add_acl_table(state, node, look_up):
            return
        add_float_node(state, node, "Its result is needed in float.", [(look_up.source.shape, "float32")])
        state.look_ups[state.tensors[node.outputs[0]]] = look_up
    else:
        supported(is_op(node, "Add", "Mul"), "Its inputs are not one quantized tensor and per-channel constants.")
        _binary(state, node)


def _already_clamped(state: Lowering, node: ir.Node) -> bool:
    """Whether the layer that made the input has merged this activation into its output stage."""
    held = state.quantized.get(required_input(node))
    return held is not None and (clamp := clamp_of(node, state.constants)) is not None and clamp.holds(held.clamp)


def _extended_look_up(state: Lowering, node: ir.Node) -> LookUp | None:
    """The node as a function of one 8-bit tensor and its channel, if it is one."""
    variables = [value for value in state.source.reads[node] if value not in state.constants]
    look_ups = [look_up for value in variables if (look_up := state.look_up(value)) is not None]
    if len(look_ups) < len(variables) or len({look_up.source for look_up in look_ups}) != 1:
        return None
    shape, axes = look_ups[0].source.shape, {look_up.axis for look_up in look_ups if look_up.axis is not None}
    for value in state.source.reads[node]:
        if value in state.constants:
            own = state.constants.shape(value)
            own = own + (1,) * (len(shape) - 2) if is_op(node, "BatchNormalization") else own
            if len(own) > len(shape) or not _broadcasts(own, shape):
                return None
            axes |= varying_axes(own, shape)
    if not can_be_channel(axes, len(shape)) or any(state.tensors[value].dtype != "float32" for value in variables):
        return None
    function = partial(_apply, state.source, node, variables)
    return LookUp(look_ups[0].source, min(axes, default=None), function, tuple(look_ups))


def _broadcasts(shape: Shape, onto: Shape) -> bool:
    return all(size in (1, full) for size, full in zip(shape[::-1], onto[::-1], strict=False))


def _apply(source: Source, node: ir.Node, variables: list[ir.Value], *arrays: Array) -> Array:
    given = dict(zip(variables, arrays, strict=True))
    inputs = [given[value] if value in given else source.constants.array(value) for value in node.inputs]
    if node.op_type in _FORMULAS:
        return _FORMULAS[node.op_type](node, *inputs)
    if is_op(node, "BatchNormalization"):
        x, *statistics = map(np.asarray, inputs)
        gain, offset, mean, variance = (a.astype(np.float32).reshape(-1, *(1,) * (x.ndim - 3)) for a in statistics)
        return np.asarray((x - mean) / np.sqrt(variance + np.float32(attribute(node, "epsilon", 1e-5))) * gain + offset)
    results = source.evaluate(node, {name_of(value): array for value, array in given.items()})
    return results[name_of(node.outputs[0])]


def batch_normalization(state: Lowering, node: ir.Node) -> None:
    supported(len(node.outputs) == 1 and all(value in state.constants for value in node.inputs[1:]), "It is training.")
    elementwise(state, node)


def _binary(state: Lowering, node: ir.Node) -> None:
    quantizer = state.output_quantizer(node.outputs[0])
    first, second = (operand(state, value) for value in node.inputs)
    shapes = first.levels.shape, second.levels.shape
    rank = max(map(len, shapes))
    supported(rank <= 4 or shapes[0] == shapes[1], "It broadcasts over more than four axes.")
    inputs = [
        reshaped(state, name_of(node), levels, (1,) * (rank - len(shape)) + shape) if len(shape) < rank else levels
        for levels, shape in zip((first.levels, second.levels), shapes, strict=True)
    ]
    kind = Add if is_op(node, "Add") else Mul
    rounding = state.rounding if kind is Add else state.source.rounding_where_biased
    operator = kind(first.affine, second.affine, quantizer.affine, quantizer.clamp, rounding)
    shape = operator.output_shape(*(tensor.shape for tensor in inputs))
    # A gate with one value a channel is fastest when the channels are innermost.
    gated = rank > 2 and any(prod(tensor.shape[2:]) == 1 < prod(shape[2:]) for tensor in inputs)
    action = Operation.of(operator, NEEDS_NHWC if gated else TAKES_EITHER)
    levels = state.add(name_of(node), action, inputs, shape, quantizer.affine.dtype)
    state.define(node.outputs[0], Quantized(levels, quantizer.affine, quantizer.clamp))

"""Elementwise nodes that are one ACL operator each. Inside a table they keep that operator's arithmetic."""

from collections.abc import Callable
from functools import partial
from typing import cast

import onnx_ir as ir

from quantkit.engine.lowering.look_ups import LookUp
from quantkit.engine.lowering.output_quantizers import OutputQuantizer, clamp_of
from quantkit.engine.lowering.quantizers import add_table
from quantkit.engine.lowering.state import Lowering, Quantized
from quantkit.engine.ops.acl_tables import ACTIVATIONS, activate, rectify
from quantkit.engine.ops.activation import NO_CLAMP
from quantkit.engine.ops.arithmetic import Add, Mul
from quantkit.graph.edit import attribute, is_op, required_input
from quantkit.numerics.affine import Affine, Array, LevelType

Function = Callable[..., Array]


def add_acl_table(state: Lowering, node: ir.Node, real: LookUp) -> bool:
    """Add the node as ACL computes it, if it has only quantized operands. `real` is the node as ONNX defines it."""
    target = state.source.output_quantizers.get(node.outputs[0])
    if state.source.rounding_where_biased == "onnx" or target is None:
        return False
    function = _arithmetic(state, node, target) if is_op(node, "Add", "Mul") else _activation(state, node, target)
    if function is None:
        return False
    variables = [state.quantized[value].levels for value in node.inputs if value in state.quantized]
    operands = tuple(state.look_ups.get(levels) or LookUp(levels) for levels in variables)
    levels = add_table(state, node.outputs[0], LookUp(real.source, real.axis, function, operands), target.affine)
    clamp = target.clamp if is_op(node, "Add", "Mul") else NO_CLAMP
    state.define(node.outputs[0], Quantized(levels, target.affine, clamp))
    return True


def operand_affine(state: Lowering, value: ir.Value | None) -> Affine | None:
    """The map of a tensor or constant that has 8-bit levels and one scale."""
    if value in state.quantized:
        return state.quantized[value].affine
    constant = state.constants.quantized(value)
    if constant is None or not constant.per_tensor or constant.levels.dtype.numpy().name not in ("uint8", "int8"):
        return None
    scale, dtype = constant.scale.item(), cast(LevelType, constant.zero_point.dtype.name)
    return Affine(scale, constant.zero_point.item(), dtype) if 1e-37 < scale < 1e37 else None


def _arithmetic(state: Lowering, node: ir.Node, target: OutputQuantizer) -> Function | None:
    first, second = (operand_affine(state, value) for value in node.inputs)
    if first is None or second is None:
        return None
    operator = (Add if is_op(node, "Add") else Mul)(first, second, target.affine, target.clamp, state.rounding)
    constants = [state.constants.quantized(value) for value in node.inputs]

    def compute(*variables: Array) -> Array:
        given = iter(variables)
        return operator.reference(*(c.levels.numpy().reshape(c.shape) if c else next(given) for c in constants))

    return compute


def _activation(state: Lowering, node: ir.Node, target: OutputQuantizer) -> Function | None:
    held = state.quantized.get(required_input(node))
    if held is None or any(value in state.quantized for value in node.inputs[1:]):
        return None
    if is_op(node, "Relu"):
        return partial(rectify, held.affine, target.affine)
    function = ACTIVATIONS.get(node.op_type)
    if function is None or attribute(node, "approximate", "none") != "none":
        return None
    if is_op(node, "LeakyRelu"):
        function = partial(function, slope=attribute(node, "alpha", 0.01))
    elif is_op(node, "Clip"):
        if (clamp := clamp_of(node, state.constants)) is None:
            return None
        function = partial(function, low=clamp.low, high=clamp.high)
    return partial(activate, function, held.affine, target.affine)

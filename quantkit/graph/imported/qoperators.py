"""An operator on levels is a float op between DequantizeLinear and QuantizeLinear."""

import numpy as np
import onnx_ir as ir

from quantkit.errors import ModelError
from quantkit.graph.builder import Builder, Operand
from quantkit.graph.edit import attribute, constant, describe, is_op, optional_input, producer, rank, required_input
from quantkit.graph.layers import output_axis
from quantkit.graph.qdq import QOperator, is_qdq, qoperator_of, quantizer_of
from quantkit.graph.registry import Replacement
from quantkit.graph.traits import MOVING_OPS, data_inputs
from quantkit.numerics.affine import Affine

# The ops that have levels among their settings, and where.
_LEVEL_SETTINGS = {"Clip": (1, 2), "Pad": (2,)}


def expand_qoperator(node: ir.Node, build: Builder) -> Replacement:
    """QLinearConv and its like."""
    if (form := qoperator_of(node)) is None:
        return None
    last_axis = attribute(node, "axis", -1) in (-1, (rank(node.inputs[0]) or 0) - 1)
    if attribute(node, "channels_last") or (attribute(node, "opset", 13) < 13 and not last_axis):
        raise ModelError(f"{describe(node)} is in a form of ONNX Runtime's own. Quantize to the QDQ format instead.")
    operands: list[Operand] = list(node.inputs[: form.op_type == "Where"])
    for at in form.operands:
        levels, scale, zero_point = (optional_input(node, at + offset) for offset in range(3))
        operands.append(
            build.op("DequantizeLinear", levels, scale, zero_point, axis=output_axis(node, rank(levels) or 2))
        )
    settings = {name: attr for name, attr in node.attributes.items() if name not in ("channels_last", "opset")}
    result = build.op(form.op_type, *operands, _real_bias(node, form, build), **settings)
    scale, zero_point = (optional_input(node, form.output_scale + offset) for offset in range(2))
    if scale is None:
        return result
    dtype = required_input(node, form.operands[0]).dtype or ir.DataType.UINT8
    return build.op("QuantizeLinear", result, scale, zero_point or np.zeros((), dtype.numpy()))


def _real_bias(node: ir.Node, form: QOperator, build: Builder) -> Operand:
    if form.bias is None or (levels := optional_input(node, form.bias)) is None:
        return None
    unit = build.op("Mul", *(node.inputs[at + 1] for at in form.operands))
    return build.op("Mul", build.op("Cast", levels, to=ir.DataType.FLOAT.value), unit)


def move_real_values(node: ir.Node, build: Builder) -> Replacement:
    """A standard op that reads levels, as a MaxPool between two QLinearConv does."""
    sources = [source for value in data_inputs(node) if (source := producer(value, "QuantizeLinear"))]
    if is_qdq(node) or not sources or (affine := quantizer_of(sources[0])) is None:
        return None
    if not is_op(node, *MOVING_OPS, "ArgMax", "ArgMin", "Clip", "Shape"):
        raise ModelError(f"{describe(node)} computes on bare levels. Quantize the float model instead.")
    operands: list[Operand] = [dequantized(build, value, affine) for value in data_inputs(node)]
    operands += node.inputs[len(operands) :]
    for at in _LEVEL_SETTINGS.get(node.op_type, ()):
        operands += [None] * (at + 1 - len(operands))
        level = constant(optional_input(node, at))
        if level is not None or is_op(node, "Pad"):
            operands[at] = affine.dequantize(np.zeros(()) if level is None else level)
    results = build.like(node, *operands)
    return [quantized(build, value, affine) if value.dtype == ir.DataType.FLOAT else value for value in results]


def quantized(build: Builder, real: Operand, affine: Affine) -> ir.Value:
    return build.op("QuantizeLinear", real, affine.scale, np.array(affine.zero_point, affine.dtype))


def dequantized(build: Builder, levels: Operand, affine: Affine) -> ir.Value:
    return build.op("DequantizeLinear", levels, affine.scale, np.array(affine.zero_point, affine.dtype))

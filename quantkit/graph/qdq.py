"""Reads quantized graphs of any tool, in QDQ or QOperator form: where scales stand, and what levels mean."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import attribute, constant, name_of, optional_input, required_input
from quantkit.numerics.affine import Affine, Array, LevelType

QDQ_OPS = ("QuantizeLinear", "DequantizeLinear")
EIGHT_BIT_TYPES = ("uint8", "int8")
LEVEL_TYPES = (*EIGHT_BIT_TYPES, "uint16", "int16")
_DOMAINS = ("", "com.microsoft")

# Gives a constant's contents, and None for any other tensor.
ReadConstant = Callable[[ir.Value | None], Array | None]


@dataclass(frozen=True)
class QOperator:
    """The float op that a QOperator node stands for, and the positions of its inputs.

    Each operand's levels are followed by their scale and zero point. The output's zero point follows its scale.
    """

    op_type: str
    operands: Sequence[int]
    output_scale: int
    bias: int | None = None


_QOPERATORS = {
    "QLinearConv": QOperator("Conv", (0, 3), 6, bias=8),
    "QLinearMatMul": QOperator("MatMul", (0, 3), 6),
    "QGemm": QOperator("Gemm", (0, 3), 7, bias=6),
    **{f"QLinear{op}": QOperator(op, (0, 3), 6) for op in ("Add", "Mul")},
    **{
        f"QLinear{op}": QOperator(op, (0,), 3)
        for op in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "ReduceMean", "Sigmoid", "Softmax")
    },
    "QLinearWhere": QOperator("Where", (1, 4), 7),
}


def is_qdq(node: ir.Node | None, *op_types: str) -> bool:
    """Whether this is a QuantizeLinear or DequantizeLinear, or the named one. ONNX Runtime's own mean the same."""
    return node is not None and node.op_type in (op_types or QDQ_OPS) and node.domain in _DOMAINS


def qoperator_of(node: ir.Node) -> QOperator | None:
    """None for a node that is not in QOperator form."""
    if node.domain not in _DOMAINS:
        return None
    if node.op_type == "QLinearConcat":
        return QOperator("Concat", range(2, len(node.inputs), 3), 0)
    return _QOPERATORS.get(node.op_type)


def level_inputs(node: ir.Node) -> Sequence[int]:
    """The positions of the inputs that hold levels, each followed by its scale and zero point."""
    if is_qdq(node, "DequantizeLinear"):
        return (0,)
    return form.operands if (form := qoperator_of(node)) else ()


def affine_at(
    node: ir.Node, index: int, dtype: str | None, read: ReadConstant = constant, types: Sequence[str] = EIGHT_BIT_TYPES
) -> Affine | None:
    """The scale at input `index` with the zero point after it, if they are constants for a whole tensor of `types`.

    `dtype` is the type of the levels, which counts only where the node has no zero point.
    """
    scale, given = read(optional_input(node, index)), optional_input(node, index + 1)
    zero_point = np.zeros(1) if given is None else read(given)
    if scale is None or zero_point is None or scale.size != 1 or zero_point.size != 1:
        return None
    dtype = dtype if given is None else zero_point.dtype.name
    if dtype not in types or not 0 < scale.item() < np.inf:
        return None
    return Affine(scale.item(), int(zero_point.item()), cast(LevelType, dtype))


def quantizer_of(node: ir.Node, read: ReadConstant = constant, types: Sequence[str] = EIGHT_BIT_TYPES) -> Affine | None:
    """The map of a QuantizeLinear, if it has one scale and levels of one of `types`."""
    stated = ir.DataType(attribute(node, "output_dtype", 0) or ir.DataType.UINT8)
    return affine_at(node, 1, stated.numpy().name, read, types)


def activation_bits(graph: ir.Graph) -> dict[str, int]:
    """The width of each tensor that a QuantizeLinear with one static scale rounds, by name."""
    quantizers = (node for node in graph if is_qdq(node, "QuantizeLinear") and constant(node.inputs[0]) is None)
    affines = {name_of(required_input(node)): quantizer_of(node, types=LEVEL_TYPES) for node in quantizers}
    return {name: affine.bits for name, affine in affines.items() if affine}


def spread(figures: Array, shape: Sequence[int], axis: int, block: int = 0) -> Array:
    """Scales or zero points of a tensor, a channel or a block, as float32 that broadcasts against this shape."""
    figures = figures.astype(np.float32)
    if figures.size == 1:
        return figures.reshape(())
    if block:
        return np.take(figures, np.arange(shape[axis]) // block, axis)
    return figures.reshape(-1, *(1,) * (len(shape) - axis % len(shape) - 1))


def dequantize(levels: Array, scale: Array, zero_point: Array | None, axis: int, block: int = 0) -> Array:
    """ONNX DequantizeLinear, in float32."""
    offset = 0 if zero_point is None else spread(zero_point, levels.shape, axis, block)
    return np.asarray((levels.astype(np.float32) - offset) * spread(scale, levels.shape, axis, block))

"""Arithmetic, comparisons and activations."""

from functools import reduce

import numpy as np
import onnx_ir as ir

from quantkit.graph.tflite.network import Operator
from quantkit.graph.tflite.reading import Reading, Rule, held_axis, is_real, operand

_UNARY = ("Abs", "Ceil", "Cos", "Elu", "Exp", "Floor", "Log", "Neg", "Relu", "Round", "Sign", "Sin", "Sqrt", "Tanh")
_SAME_AS = {
    **{op.upper(): op for op in (*_UNARY, "Add", "Div", "Equal", "Greater", "Less", "Mul", "Pow", "PRelu", "Sub")},
    **{f"LOGICAL_{op.upper()}": op for op in ("And", "Not", "Or")},
    "GREATER_EQUAL": "GreaterOrEqual",
    "HARD_SWISH": "HardSwish",
    "LESS_EQUAL": "LessOrEqual",
    "LOGISTIC": "Sigmoid",
    "MAXIMUM": "Max",
    "MINIMUM": "Min",
    "SELECT_V2": "Where",
}
_CLIPS = {"RELU6": (0, 6), "RELU_0_TO_1": (0, 1), "RELU_N1_TO_1": (-1, 1)}


def _operands(state: Reading, operator: Operator) -> list[ir.Value]:
    return [state.value(tensor, len(operator.outputs[0].shape)) for tensor in operator.inputs]


def _squared(state: Reading, x: ir.Value) -> ir.Value:
    return state.op("Mul", x, x)


def _floor_div(state: Reading, operator: Operator) -> ir.Value:
    """ONNX's Div of integers rounds towards zero, so the remainder is taken off first."""
    a, b = _operands(state, operator)
    if is_real(operator.outputs[0]):
        return state.op("Floor", state.op("Div", a, b))
    return state.op("Div", state.op("Sub", a, state.op("Mod", a, b)), b)


def _floor_mod(state: Reading, operator: Operator) -> ir.Value:
    a, b = _operands(state, operator)
    if is_real(operator.outputs[0]):
        return state.op("Sub", a, state.op("Mul", _floor_div(state, operator), b))
    return state.op("Mod", a, b)


def _select(state: Reading, operator: Operator) -> ir.Value:
    """A condition with one axis chooses along the first."""
    condition, rank = operand(operator), len(operator.outputs[0].shape)
    if len(condition.shape) != 1:
        return state.op("Where", *_operands(state, operator))
    rows = state.op("Reshape", state.value(condition), (-1,) + (1,) * (rank - 1))
    return state.op("Where", rows, *map(state.value, operator.inputs[1:]))


def _gelu(state: Reading, operator: Operator) -> ir.Value:
    form = "tanh" if operator.options.get("approximate") else "none"
    return state.op("Gelu", *_operands(state, operator), approximate=form)


def _softmax(state: Reading, operator: Operator) -> ir.Value:
    x, beta = state.value(operator.inputs[0]), operator.options.get("beta", 1.0)
    x = x if beta == 1 else state.op("Mul", x, np.array(beta, np.float32))
    op_type = "Softmax" if operator.kind == "SOFTMAX" else "LogSoftmax"
    return state.op(op_type, x, axis=held_axis(-1, len(operator.outputs[0].shape)))


RULES: dict[str, Rule] = {
    **dict.fromkeys(_SAME_AS, lambda s, o: s.op(_SAME_AS[o.kind], *_operands(s, o))),
    **dict.fromkeys(_CLIPS, lambda s, o: s.op("Clip", *_operands(s, o), *np.array(_CLIPS[o.kind], np.float32))),
    **dict.fromkeys(("DENSIFY", "DEQUANTIZE", "QUANTIZE"), lambda s, o: s.value(o.inputs[0])),
    **dict.fromkeys(("LOG_SOFTMAX", "SOFTMAX"), _softmax),
    "ADD_N": lambda s, o: reduce(lambda a, b: s.op("Add", a, b), _operands(s, o)),
    "CAST": lambda s, o: s.cast(s.value(o.inputs[0]), o.outputs[0].dtype),
    "FLOOR_DIV": _floor_div,
    "FLOOR_MOD": _floor_mod,
    "GELU": _gelu,
    "LEAKY_RELU": lambda s, o: s.op("LeakyRelu", *_operands(s, o), alpha=o.options["alpha"]),
    "NOT_EQUAL": lambda s, o: s.op("Not", s.op("Equal", *_operands(s, o))),
    "RSQRT": lambda s, o: s.op("Reciprocal", s.op("Sqrt", *_operands(s, o))),
    "SELECT": _select,
    "SQUARE": lambda s, o: _squared(s, *_operands(s, o)),
    "SQUARED_DIFFERENCE": lambda s, o: _squared(s, s.op("Sub", *_operands(s, o))),
}

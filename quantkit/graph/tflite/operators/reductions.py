"""Operators that sum, search or normalize along axes."""

import numpy as np
import onnx_ir as ir

from quantkit.graph.tflite.network import Operator
from quantkit.graph.tflite.reading import Reading, Rule, data, held_axis, operand

_REDUCTIONS = {
    "MEAN": "ReduceMean",
    "REDUCE_ALL": "ReduceMin",
    "REDUCE_ANY": "ReduceMax",
    "REDUCE_MAX": "ReduceMax",
    "REDUCE_MIN": "ReduceMin",
    "REDUCE_PROD": "ReduceProd",
    "SUM": "ReduceSum",
}
# LiteRT divides by no shorter length than this.
_LEAST_LENGTH = np.array(1e-6, np.float32)


def _axes(operator: Operator) -> list[int]:
    rank = len(operand(operator).shape)
    return list(dict.fromkeys(held_axis(axis, rank) for axis in data(operator.inputs[1]).ravel().tolist()))


def _reduce(state: Reading, operator: Operator) -> ir.Value:
    x, axes = state.value(operator.inputs[0]), _axes(operator)
    result = state.op(_REDUCTIONS[operator.kind], x, axes) if axes else x
    return state.without_axes(result, operand(operator), operator.outputs[0])


def _arg_extreme(state: Reading, operator: Operator) -> ir.Value:
    x, (output,), (axis,) = operand(operator), operator.outputs, _axes(operator)
    found = state.op("ArgMax" if operator.kind == "ARG_MAX" else "ArgMin", state.value(x), axis=axis)
    return state.cast(state.without_axes(found, x, output), output.dtype)


def _cumsum(state: Reading, operator: Operator) -> ir.Value:
    flags = {name: int(operator.options.get(name, False)) for name in ("exclusive", "reverse")}
    return state.op("CumSum", state.value(operator.inputs[0]), np.array(_axes(operator)[0]), **flags)


def _l2_normalization(state: Reading, operator: Operator) -> ir.Value:
    x = state.value(operator.inputs[0])
    length = state.op("ReduceL2", x, [held_axis(-1, len(operand(operator).shape))])
    return state.op("Div", x, state.op("Max", length, _LEAST_LENGTH))


def _local_response(state: Reading, operator: Operator) -> ir.Value:
    """ONNX multiplies the window's mean by alpha, and LiteRT its sum."""
    options, size = operator.options, 2 * operator.options["radius"] + 1
    settings = {"alpha": options["alpha"] * size, "beta": options["beta"], "bias": options["bias"]}
    return state.op("LRN", state.value(operator.inputs[0]), size=size, **settings)


RULES: dict[str, Rule] = {
    **dict.fromkeys(_REDUCTIONS, _reduce),
    **dict.fromkeys(("ARG_MAX", "ARG_MIN"), _arg_extreme),
    "CUMSUM": _cumsum,
    "L2_NORMALIZATION": _l2_normalization,
    "LOCAL_RESPONSE_NORMALIZATION": _local_response,
}

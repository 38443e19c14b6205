"""Comparisons, logic, Where, Mod and Cast."""

import onnx_ir as ir

from quantkit.graph.edit import attribute
from quantkit.targets.tflite.conversion import INNER_TYPES, Conversion, Rule
from quantkit.targets.tflite.emitter import Held, require

LOGICAL_OPS = {
    "And": "LOGICAL_AND",
    "Equal": "EQUAL",
    "Greater": "GREATER",
    "GreaterOrEqual": "GREATER_EQUAL",
    "Less": "LESS",
    "LessOrEqual": "LESS_EQUAL",
    "Not": "LOGICAL_NOT",
    "Or": "LOGICAL_OR",
    "Xor": "NOT_EQUAL",
}


def _broadcast(state: Conversion, node: ir.Node, kind: str, dtype: str | None = None) -> None:
    """Without `dtype`, the result has that of the last operand."""
    inputs, shape, order = state.aligned([state.real(state.operand(value)) for value in node.inputs])
    state.define(node.outputs[0], Held(state.emit(kind, inputs, shape, dtype or inputs[-1].dtype), order))


def cast(state: Conversion, node: ir.Node) -> None:
    x, wanted = state.real(state.operand(node.inputs[0])), ir.DataType(attribute(node, "to")).name.lower()
    dtype = {"float": "float32", "double": "float64"}.get(wanted, wanted)
    dtype = INNER_TYPES.get(dtype, dtype)
    require(dtype in ("float32", "int32", "uint8", "int8", "bool"), f"it casts to {dtype}")
    state.define(node.outputs[0], Held(state.cast(x.tensor, dtype), x.order))


RULES: dict[str, Rule] = {
    **dict.fromkeys(LOGICAL_OPS, lambda state, node: _broadcast(state, node, LOGICAL_OPS[node.op_type], "bool")),
    "Cast": cast,
    "Mod": lambda state, node: _broadcast(state, node, "FLOOR_MOD"),
    "Where": lambda state, node: _broadcast(state, node, "SELECT_V2"),
}

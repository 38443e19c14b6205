"""Rounding each row of a tensor to 8 bits at run time, spelled in standard ops.

XNNPACK does this to the float input of a layer that has int8 weights: a row is a token of a fully connected layer, or
a whole image of a convolution. ONNX Runtime runs the nodes as they stand, and the engine finds them again and
multiplies in integers.
"""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import constant, producer

# A row of zeros must not divide by zero.
LEAST_SCALE = 1e-30
TOKEN_AXES, IMAGE_AXES = (-1,), (1, 2, 3)

_CONSTANTS = {
    "0": np.array(0, np.float32),
    "255": np.array(255, np.float32),
    "least scale": np.array(LEAST_SCALE, np.float32),
}
_NODES = {
    "least": ("ReduceMin", "x", "axes"),
    "largest": ("ReduceMax", "x", "axes"),
    "low": ("Min", "least", "0"),
    "high": ("Max", "largest", "0"),
    "range": ("Sub", "high", "low"),
    "step": ("Div", "range", "255"),
    "scale": ("Max", "step", "least scale"),
    "low in steps": ("Div", "low", "scale"),
    "lowest": ("Round", "low in steps"),
    "highest": ("Add", "lowest", "255"),
    "steps": ("Div", "x", "scale"),
    "whole steps": ("Round", "steps"),
    "raised": ("Max", "whole steps", "lowest"),
    "clamped": ("Min", "raised", "highest"),
    "rounded": ("Mul", "clamped", "scale"),
}


def round_rows(add_node: Callable[..., ir.Value], x: ir.Value, axes: Sequence[int] = TOKEN_AXES) -> ir.Value:
    """Spell it, for opset 18 and later. `add_node` takes an op type and operands, which are values or arrays."""
    known: dict[str, object] = {"x": x, "axes": np.array(axes, np.int64), **_CONSTANTS}
    for name, (op_type, *operands) in _NODES.items():
        known[name] = result = add_node(op_type, *(known[operand] for operand in operands))
    return result


def before_row_rounding(value: ir.Value | None, axes: Sequence[int] = TOKEN_AXES) -> ir.Value | None:
    """The tensor that `round_rows` made this one of, if it did."""
    found, constants = {"rounded": value}, {"axes": np.array(axes), **_CONSTANTS}
    for name, (op_type, *operands) in reversed(_NODES.items()):
        node = producer(found[name], op_type)
        if node is None or node.attributes or len(node.inputs) != len(operands):
            return None
        for operand, given in zip(operands, node.inputs, strict=True):
            if operand in constants:
                array = constant(given)
                if array is None or not np.array_equal(array, constants[operand]):
                    return None
            elif found.setdefault(operand, given) is not given:
                return None
    return found["x"]

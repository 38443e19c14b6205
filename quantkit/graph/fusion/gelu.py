"""x (1 + Erf(x / sqrt(2))) / 2 = Gelu(x), and likewise with Tanh(sqrt(2 / pi) (x + 0.044715 x^3)).

The half may come last, or have gone into the next layer, so twice the Gelu is recognised too.
"""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from quantkit.graph.activations import variables
from quantkit.graph.builder import Builder
from quantkit.graph.edit import is_float, is_op, rank
from quantkit.graph.fusion.polynomials import ARITHMETIC_OPS, Polynomial, expand, matches, nodes_before

OPSET = 20
_SLOPE = math.sqrt(2 / math.pi)
# By op: what it is applied to, and the Gelu's `approximate`.
_CURVES = {"Erf": ({"x": math.sqrt(0.5)}, None), "Tanh": ({"x": _SLOPE, "xxx": 0.044715 * _SLOPE}, "tanh")}
# Enough for constants that were once float16.
_TOLERANCE = 1e-3


class Gelu(NamedTuple):
    """A spelled-out Gelu of `x`, or its double."""

    x: ir.Value
    approximate: str | None
    doubled: bool

    def build(self, node: ir.Node, build: Builder) -> ir.Value:
        """What replaces the last node."""
        (y,) = build.node("Gelu", [self.x], {"approximate": self.approximate}, successor_of=node).outputs
        return build.op("Mul", y, 2.0) if self.doubled else y


def find(last: ir.Node) -> Gelu | None:
    """The Gelu that ends in this node."""
    if not is_op(last, "Add", "Mul", "Sub") or not is_float(last.outputs[0]):
        return None
    nodes = nodes_before(last, (*ARITHMETIC_OPS, *_CURVES))
    if (curve := next((node for node in nodes if is_op(node, *_CURVES)), None)) is None:
        return None
    for x in dict.fromkeys(value for node in nodes_before(curve, ARITHMETIC_OPS) for value in variables(node)):
        terms = expand(nodes, x, lambda node, operands: _curve(node, operands[0]) if node is curve else None)
        for half in (0.5, 1.0) if terms and rank(x) == rank(last.outputs[0]) else ():
            if terms and matches(terms, {"x": half, "cx": half}, 1e-6) and all(c.size == 1 for c in terms.values()):
                return Gelu(x, _CURVES[curve.op_type][1], doubled=half == 1)
    return None


def _curve(node: ir.Node, operand: Polynomial) -> Polynomial | None:
    """Both curves are odd, and TensorFlow's spelling by Erfc negates the operand."""
    wanted = _CURVES[node.op_type][0]
    for sign in (1, -1) if all(coefficient.size == 1 for coefficient in operand.values()) else ():
        if matches(operand, {letters: sign * number for letters, number in wanted.items()}, _TOLERANCE):
            return {"c": np.array(float(sign))}
    return None

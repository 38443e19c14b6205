"""SiLU is Mul(x, Sigmoid(x)), in that order.

y / (1 + Exp(-x)) = y * Sigmoid(x),  1 / (1 + Exp(-x)) = Sigmoid(x),  Swish(x, a) = x * Sigmoid(a x)
"""

import onnx_ir as ir

from quantkit.graph.builder import Builder
from quantkit.graph.edit import attribute, is_float, producer, required_input
from quantkit.graph.patterns import linear_sources
from quantkit.graph.registry import Replacement, rewrite_rule


@rewrite_rule("QuickGelu", domain="com.microsoft")
@rewrite_rule("Div", "Mul", "Reciprocal", "Swish")
def spell_silu(node: ir.Node, build: Builder) -> Replacement:
    first = node.inputs[0]
    if node.op_type in ("QuickGelu", "Swish"):
        alpha = attribute(node, "alpha", 1.0 if node.op_type == "Swish" else 1.702)
        return build.op("Mul", first, build.op("Sigmoid", build.op("Mul", first, alpha))) if is_float(first) else None
    if node.op_type == "Mul":
        gate = producer(first, "Sigmoid")
        return build.like(node, *node.inputs[::-1]) if gate is not None and gate.inputs[0] is node.inputs[1] else None
    if (x := _logit(required_input(node, -1))) is None:
        return None
    sigmoid = build.op("Sigmoid", x)
    return sigmoid if node.op_type == "Reciprocal" else build.op("Mul", first, sigmoid)


def _logit(value: ir.Value) -> ir.Value | None:
    """The x of value = 1 + Exp(-x)."""
    *_, (power, slope, offset) = linear_sources(value)
    if (slope, offset) != (1, 1) or (exp := producer(power, "Exp")) is None:
        return None
    return next((x for x, a, b in linear_sources(required_input(exp)) if (a, b) == (-1, 0)), None)

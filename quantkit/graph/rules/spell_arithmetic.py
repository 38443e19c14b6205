"""Arithmetic with a constant is Mul(x, c) or Add(x, c).

x - c = x + (-c),  c - x = x * -1 + c,  x / c = x * (1 / c),  -x = x * -1,  Sum(a, b, c) = (a + b) + c
"""

import numpy as np
import onnx_ir as ir

from quantkit.graph.builder import Builder
from quantkit.graph.edit import is_float
from quantkit.graph.patterns import with_constant
from quantkit.graph.registry import Refusal, Replacement, rewrite_rule


@rewrite_rule("Add", "Div", "Mul", "Neg", "Sub", "Sum")
def spell_arithmetic(node: ir.Node, build: Builder) -> Replacement:
    if node.op_type == "Neg":
        return build.op("Mul", node.inputs[0], -1.0) if is_float(node.inputs[0]) else None
    if node.op_type == "Sum":
        total = node.inputs[0]
        for term in node.inputs[1:]:
            total = build.op("Add", total, term)
        return total
    if (operands := with_constant(node)) is None:
        return None
    x, array = operands
    constant_first = x is node.inputs[1]
    if node.op_type == "Sub":
        return build.op("Add", build.op("Mul", x, -1.0), array) if constant_first else build.op("Add", x, -array)
    if node.op_type != "Div":
        return build.like(node, x, node.inputs[0]) if constant_first else None
    if constant_first:
        return None
    if (np.abs(array) < np.finfo(np.float32).tiny).any():
        raise Refusal("it divides by zero")
    return build.op("Mul", x, 1 / array)

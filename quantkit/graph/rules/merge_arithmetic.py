"""A chain of Mul and Add by constants is one Mul and then one Add.

(x * a) * b = x * (a * b),  (x + a) + b = x + (a + b),  (x + a) * b = x * b + a * b
"""

import math

import numpy as np
import onnx_ir as ir

from quantkit.graph.builder import Builder
from quantkit.graph.edit import private_producer
from quantkit.graph.patterns import with_constant
from quantkit.graph.registry import Refusal, Replacement, rewrite_rule


@rewrite_rule("Add", "Mul")
def merge_arithmetic(node: ir.Node, build: Builder) -> Replacement:
    if (outer := with_constant(node)) is None:
        return None
    first = private_producer(outer[0], "Add", node.op_type)
    if first is None or (inner := with_constant(first)) is None:
        return None
    (x, a), b = inner, outer[1]
    if math.prod(np.broadcast_shapes(a.shape, b.shape)) > max(a.size, b.size):
        raise Refusal("the merged constant would be larger than either")
    with np.errstate(all="ignore"):
        merged = a + b if node.op_type == "Add" else a * b
    if not np.isfinite(merged).all():
        raise Refusal("the merged constant is not finite")
    if first.op_type == node.op_type:
        return build.op(node.op_type, x, merged)
    return build.op("Add", build.op("Mul", x, b), merged)

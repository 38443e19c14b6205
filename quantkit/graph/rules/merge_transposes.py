"""Transpose(Transpose(x, p), q) = Transpose(x, p[q]),  Shape(Transpose(x, p)) = Shape(x)[p]"""

import onnx_ir as ir

from quantkit.graph.builder import Builder
from quantkit.graph.edit import attribute, producer
from quantkit.graph.patterns import permutation
from quantkit.graph.registry import Replacement, rewrite_rule


@rewrite_rule("Shape", "Transpose")
def merge_transposes(node: ir.Node, build: Builder) -> Replacement:
    first = producer(node.inputs[0], "Transpose")
    if first is None or (inner := permutation(first)) is None:
        return None
    x = first.inputs[0]
    if node.op_type == "Shape":
        return build.op("Gather", build.op("Shape", x), inner[attribute(node, "start", 0) : attribute(node, "end")])
    order = [inner[axis] for axis in permutation(node) or reversed(range(len(inner)))]
    return x if order == sorted(order) else build.op("Transpose", x, perm=order)

"""The last step to the normal form.

It comes after all the rules, so that the tensors around a fused op have the names that they have when it is spelled
out. Those are in the calibration tables of version 0.2.0.
"""

import onnx_ir as ir

from quantkit.graph.builder import Builder
from quantkit.graph.edit import is_float, is_op, rank, scalar
from quantkit.graph.fusion import gelu, layer_norm
from quantkit.graph.registry import Replacement, Rule
from quantkit.graph.rewriter import Rewriter
from quantkit.graph.upgrade import upgrade

# These would carry a norm's Transposes through the nodes around it, and take their channels off axis 1.
_MOVING_RULES = ("hoist_transpose", "sink_transpose")


def fuse(model: ir.Model) -> None:
    """In place. The opset rises only if the model has such an op, and only as far as that needs."""
    rewriter = Rewriter(model)
    for pattern in (gelu, layer_norm):
        if any(map(pattern.find, model.graph)):
            upgrade(model, pattern.OPSET, rewriter)
            for node in model.graph:
                if found := pattern.find(node):
                    rewriter.apply(Rule(found.build, late=False), node)
    for node in model.graph:
        if is_op(node, "Pow"):
            rewriter.apply(Rule(_square, late=False), node)
    if rewriter.rewrites:
        rewriter.settle(lambda node, rule: rule.name not in _MOVING_RULES)


def _square(node: ir.Node, build: Builder) -> Replacement:
    """x ** 2 = x * x, which more runtimes have."""
    x, exponent = node.inputs
    squares = scalar(exponent) == 2 and is_float(x) and (rank(exponent) or 0) <= (rank(x) or 0)
    return build.op("Mul", x, x) if squares else None

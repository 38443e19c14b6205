"""Bounds are one Clip with scalar constants, or a Relu.

Max(x, a) = Clip(x, a, inf),  Min(x, b) = Clip(x, -inf, b),  Clip(x, 0, inf) = Relu(x),
Clip(Clip(x, a, b), c, d) = Clip(x, Clip(a, c, d), Clip(b, c, d)),  Relu(x) - Relu(x - b) = Clip(x, 0, b)
"""

import math

import numpy as np
import onnx_ir as ir

from quantkit.graph.builder import Builder
from quantkit.graph.edit import private_producer, producer, rank, required_input
from quantkit.graph.patterns import clip_bounds, linear_sources, with_scalar
from quantkit.graph.registry import Replacement, rewrite_rule


@rewrite_rule("Clip", "Max", "Min", "Relu", "Sub")
def spell_clip(node: ir.Node, build: Builder) -> Replacement:
    if node.op_type == "Sub":
        return _difference_of_relus(node, build)
    if node.op_type in ("Max", "Min"):
        if (operands := with_scalar(node)) is None:
            return None
        x, bound = operands
        return _clip(x, bound, math.inf, build) if node.op_type == "Max" else _clip(x, -math.inf, bound, build)
    if (bounds := clip_bounds(node)) is None:
        return None
    x, inner = required_input(node), private_producer(node.inputs[0], "Clip", "Relu")
    if inner is not None and (inner_bounds := clip_bounds(inner)) is not None:
        low, high = np.clip(inner_bounds, *bounds).tolist()
        return _clip(required_input(inner), low, high, build)
    scalars = all(rank(bound) == 0 for bound in node.inputs[1:] if bound is not None)
    is_normal = node.op_type == "Relu" or (scalars and bounds not in ((0, math.inf), (-math.inf, math.inf)))
    return None if is_normal else _clip(x, *bounds, build)


def _clip(x: ir.Value, low: float, high: float, build: Builder) -> ir.Value:
    if high == math.inf and low in (0, -math.inf):
        return build.op("Relu", x) if low == 0 else x
    return build.op("Clip", x, None if low == -math.inf else low, None if high == math.inf else high)


def _difference_of_relus(node: ir.Node, build: Builder) -> Replacement:
    whole, excess = (producer(value, "Relu") for value in node.inputs)
    if whole is None or excess is None:
        return None
    for x, slope, offset in linear_sources(required_input(excess)):
        if x is whole.inputs[0] and slope == 1 and offset < 0:
            return _clip(x, 0.0, -offset, build)
    return None

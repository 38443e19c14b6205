"""(k x) * HardSigmoid(x, 1/6, 1/2) = k HardSwish(x),  (k x) * Clip(h (x / 6 + 1/2), 0, h) = k h HardSwish(x)

The usual x * Clip(x + 3, 0, 6) / 6 becomes HardSwish(x) * 6 / 6, and the factors then cancel.
"""

import onnx_ir as ir

from quantkit.graph.builder import Builder
from quantkit.graph.edit import attribute, is_float, producer, required_input
from quantkit.graph.patterns import clip_bounds, close, linear_sources
from quantkit.graph.registry import Replacement, rewrite_rule


@rewrite_rule("Mul")
def hard_swish(node: ir.Node, build: Builder) -> Replacement:
    for value, gate in (node.inputs, node.inputs[::-1]):
        if value is None or gate is None or not is_float(value):
            continue
        for x, height in _hard_sigmoids(gate):
            for source, factor, offset in linear_sources(value):
                if source is x and offset == 0:
                    y = build.op("HardSwish", x)
                    return y if close(factor * height, 1) else build.op("Mul", y, factor * height)
    return None


def _hard_sigmoids(value: ir.Value) -> list[tuple[ir.Value, float]]:
    """Each (x, h) with value = h * HardSigmoid(x, 1/6, 1/2)."""
    *_, (value, gain, shift) = linear_sources(value)
    if shift or (node := producer(value, "Clip", "HardSigmoid")) is None:
        return []
    if node.op_type == "HardSigmoid":
        alpha, beta, height = attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5), 1.0
    elif (bounds := clip_bounds(node)) is not None and bounds[0] == 0 < bounds[1]:
        alpha, beta, height = 1 / bounds[1], 0.0, bounds[1]
    else:
        return []
    sources = linear_sources(required_input(node))
    return [(x, height * gain) for x, a, b in sources if close(alpha * a, 1 / 6) and close(alpha * b + beta, 0.5)]

"""Clip(a x + b, 0, h) / h = HardSigmoid(x, a / h, b / h)"""

import onnx_ir as ir

from quantkit.graph.builder import Builder
from quantkit.graph.edit import private_producer, required_input
from quantkit.graph.patterns import clip_bounds, close, linear_sources, with_scalar
from quantkit.graph.registry import Replacement, rewrite_rule


@rewrite_rule("Clip", "Mul")
def hard_sigmoid(node: ir.Node, build: Builder) -> Replacement:
    clip, gain = node, 1.0
    if node.op_type == "Mul":
        if (operands := with_scalar(node)) is None or (source := private_producer(operands[0], "Clip")) is None:
            return None
        clip, gain = source, operands[1]
    bounds = clip_bounds(clip)
    if bounds is None or bounds[0] != 0 or not close(bounds[1] * gain, 1):
        return None
    sources = linear_sources(required_input(clip))
    slopes = {x: slope * gain for x, slope, offset in sources if slope > 0 and close(offset * gain, 0.5)}
    # Arithmetic before the usual hard sigmoid stays apart from it, to fold into the layer before.
    for x, alpha in slopes.items():
        if close(alpha, 1 / 6):
            return build.op("HardSigmoid", x, alpha=1 / 6, beta=0.5)
    if not slopes:
        return None
    x, alpha = slopes.popitem()
    return build.op("HardSigmoid", x, alpha=alpha, beta=0.5)

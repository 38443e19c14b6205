"""A dense layer on the channels of a channel-last map is a 1x1 Conv.

MatMul(Transpose(x), W) = Transpose(Conv(x, W^T))
"""

import onnx_ir as ir

from quantkit.graph.builder import Builder
from quantkit.graph.edit import constant, is_float, producer
from quantkit.graph.patterns import permutation, to_channel_last
from quantkit.graph.registry import Replacement, rewrite_rule


@rewrite_rule("MatMul")
def pointwise_matmul(node: ir.Node, build: Builder) -> Replacement:
    transpose, weights = producer(node.inputs[0], "Transpose"), constant(node.inputs[1])
    if transpose is None or weights is None or weights.ndim != 2 or not is_float(node.inputs[1]):
        return None
    if permutation(transpose) != to_channel_last(4):
        return None
    kernel = build.constant(weights.T[:, :, None, None], f"{node.name}.weight")
    conv = build.node("Conv", [transpose.inputs[0], kernel], {}, successor_of=node)
    return build.op("Transpose", conv.outputs[0], perm=to_channel_last(4))

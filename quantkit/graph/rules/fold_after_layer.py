"""A per-channel Mul or Add after a Conv, ConvTranspose or Gemm goes into its weights and bias.

(W x + b) * s = (s W) x + s b,  (W x + b) + c = W x + (b + c)
"""

import numpy as np
import onnx_ir as ir

from quantkit.graph.builder import Builder
from quantkit.graph.edit import attribute, producer, sole_consumer
from quantkit.graph.patterns import layer_constants, per_channel, with_constant
from quantkit.graph.registry import Refusal, Replacement, rewrite_rule


@rewrite_rule("Add", "Mul", late=True)
def fold_after_layer(node: ir.Node, build: Builder) -> Replacement:
    if (operands := with_constant(node)) is None:
        return None
    layer = producer(operands[0], "Conv", "ConvTranspose", "Gemm")
    if layer is None or (constants := layer_constants(layer)) is None:
        return None
    weights, bias = constants
    if sole_consumer(operands[0]) is None:
        raise Refusal("the layer's output is read elsewhere too")
    vector = per_channel(operands[1], weights.ndim, len(bias))
    if vector is None or not np.isfinite(vector).all():
        raise Refusal("its constant is not one finite number a channel")
    if node.op_type == "Add":
        return build.like(layer, *layer.inputs[:2], build.constant(bias + vector, f"{layer.name}.bias"))
    if layer.op_type == "ConvTranspose":
        groups = attribute(layer, "group", 1)
        scaled = weights.reshape(groups, len(weights) // groups, weights.shape[1], -1) * vector.reshape(
            groups, 1, -1, 1
        )
    else:
        scaled = weights.reshape(len(weights), -1) * vector[:, None]
    new_weights = build.constant(scaled.reshape(weights.shape), f"{layer.name}.weight")
    return build.like(layer, layer.inputs[0], new_weights, build.constant(bias * vector, f"{layer.name}.bias"))

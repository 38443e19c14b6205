"""A per-channel Mul or Add before a Conv, ConvTranspose or Gemm goes into its weights or bias.

W (x * s) + b = (W s) x + b,  W (x + c) + b = W x + (b + W c)

The second holds only where every output sums over all the weights, so not under padding or in a ConvTranspose.
"""

import numpy as np
import onnx_ir as ir

from quantkit.graph.builder import Builder
from quantkit.graph.edit import attribute, dims, private_producer
from quantkit.graph.patterns import layer_constants, per_channel, with_constant
from quantkit.graph.registry import Refusal, Replacement, rewrite_rule


@rewrite_rule("Conv", "ConvTranspose", "Gemm", late=True)
def fold_before_layer(node: ir.Node, build: Builder) -> Replacement:
    before = private_producer(node.inputs[0], "Add", "Mul")
    if before is None or (operands := with_constant(before)) is None or (constants := layer_constants(node)) is None:
        return None
    (x, array), (weights, bias), groups = operands, constants, attribute(node, "group", 1)
    channels = len(weights) if node.op_type == "ConvTranspose" else weights.shape[1] * groups
    vector, shape = per_channel(array, weights.ndim, channels), dims(x) or ()
    broadcasts_x = len(shape) != weights.ndim or (array.size > 1 and shape[1] != channels)
    if vector is None or broadcasts_x or not np.isfinite(vector).all():
        raise Refusal("the constant before it is not one finite number a channel")
    if node.op_type == "ConvTranspose":
        product = weights.reshape(channels, -1) * vector[:, None]
    else:
        product = weights.reshape(groups, len(weights) // groups, weights.shape[1], -1) * vector.reshape(
            groups, 1, -1, 1
        )
    if before.op_type == "Mul":
        return build.like(
            node, x, build.constant(product.reshape(weights.shape), f"{node.name}.weight"), node.inputs[2]
        )
    if node.op_type == "ConvTranspose" or any(attribute(node, "pads", ())) or "SAME" in attribute(node, "auto_pad", ""):
        raise Refusal("the Add before it would not reach the padding")
    shifted = bias + product.reshape(len(bias), -1).sum(axis=1, dtype=np.float64)
    return build.like(node, x, node.inputs[1], build.constant(shifted.astype(np.float32), f"{node.name}.bias"))

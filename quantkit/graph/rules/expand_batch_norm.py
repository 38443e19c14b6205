"""BatchNormalization(x) = x * s + (bias - mean * s), with s = scale / sqrt(variance + epsilon) for each channel."""

import numpy as np
import onnx_ir as ir

from quantkit.graph.builder import Builder
from quantkit.graph.edit import attribute, constant, is_float, rank
from quantkit.graph.registry import Refusal, Replacement, rewrite_rule


@rewrite_rule("BatchNormalization")
def expand_batch_norm(node: ir.Node, build: Builder) -> Replacement:
    x, tensor_rank = node.inputs[0], rank(node.inputs[0])
    if attribute(node, "training_mode") or any(value.name for value in node.outputs[1:]):
        raise Refusal("it is in training mode")
    arrays = [array.astype(np.float64) for array in map(constant, node.inputs[1:]) if array is not None]
    if len(arrays) != 4 or tensor_rank is None or not is_float(x):
        raise Refusal("its statistics are not constants, or its input is not float32 of known rank")
    scale, bias, mean, variance = (a.reshape(a.shape + (1,) * (tensor_rank - 1 - a.ndim))[None] for a in arrays)
    with np.errstate(all="ignore"):
        factor = scale / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
    if not np.isfinite(factor).all():
        raise Refusal("a variance is negative or not a number")
    return build.op("Add", build.op("Mul", x, factor.astype(np.float32)), (bias - mean * factor).astype(np.float32))

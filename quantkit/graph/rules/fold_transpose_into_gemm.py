"""Gemm(Flatten(Transpose(x)), W) = Gemm(Flatten(x), W'), where W' has the columns of W in the order of x."""

import numpy as np
import onnx_ir as ir

from quantkit.graph.builder import Builder
from quantkit.graph.edit import attribute, dims, private_producer, producer
from quantkit.graph.patterns import layer_constants, permutation
from quantkit.graph.registry import Refusal, Replacement, rewrite_rule


@rewrite_rule("Gemm")
def fold_transpose_into_gemm(node: ir.Node, build: Builder) -> Replacement:
    flatten, constants = private_producer(node.inputs[0], "Flatten"), layer_constants(node)
    if flatten is None or constants is None or attribute(flatten, "axis", 1) != 1:
        return None
    if (transpose := producer(flatten.inputs[0], "Transpose")) is None:
        return None
    order, shape = permutation(transpose), dims(flatten.inputs[0])
    if order is None or order[0] != 0 or shape is None or any(isinstance(size, str) for size in shape[1:]):
        raise Refusal("the Transpose before it moves the batch or free sizes")
    weights = constants[0]
    reordered = weights.reshape(len(weights), *map(int, shape[1:])).transpose(np.argsort(order)).reshape(weights.shape)
    (rows,) = build.like(flatten, transpose.inputs[0])
    return build.like(node, rows, build.constant(reordered, f"{node.name}.weight"), node.inputs[2])

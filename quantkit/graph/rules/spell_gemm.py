"""A matrix product with constant weights is a Gemm with alpha = beta = 1, transB = 1 and one bias an output.

alpha A B + beta C = A (alpha B^T)^T + beta C,  MatMul(A, B) = A (B^T)^T + 0

A C that is not one constant an output is added after the Gemm.
"""

import numpy as np
import onnx_ir as ir

from quantkit.graph.builder import Builder
from quantkit.graph.edit import attribute, constant, is_float, optional_input, rank
from quantkit.graph.patterns import is_plain_gemm, per_channel
from quantkit.graph.registry import Refusal, Replacement, rewrite_rule


@rewrite_rule("Gemm", "MatMul")
def spell_gemm(node: ir.Node, build: Builder) -> Replacement:
    x, weights = node.inputs[0], constant(node.inputs[1])
    if weights is None or not is_float(node.inputs[1]) or (node.op_type == "Gemm" and is_plain_gemm(node)):
        return None
    if node.op_type == "MatMul" and (weights.ndim != 2 or rank(x) != 2):
        raise Refusal("its operands are not both matrices")
    if attribute(node, "transA"):
        x = build.op("Transpose", x, perm=(1, 0))
    weights = weights if attribute(node, "transB") else weights.T
    if (alpha := attribute(node, "alpha", 1.0)) != 1:
        weights = weights * np.float32(alpha)
    addend, beta = optional_input(node, 2), np.float32(attribute(node, "beta", 1.0))
    array = constant(addend)
    vector = None if array is None else per_channel(array, 2, len(weights))
    bias = np.zeros(len(weights), np.float32) if vector is None else vector * beta
    inputs = (x, build.constant(weights, f"{node.name}.weight"), build.constant(bias, f"{node.name}.bias"))
    if node.op_type == "MatMul":
        return build.op("Gemm", *inputs, transB=1)
    (y,) = build.like(node, *inputs, alpha=None, beta=None, transA=None, transB=1)
    return y if addend is None or vector is not None or beta == 0 else build.op("Add", y, build.op("Mul", addend, beta))

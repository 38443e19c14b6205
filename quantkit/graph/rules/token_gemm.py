"""A linear layer on tokens is a Gemm on rows, so that its channels lie on axis 1 and it has a bias of its own.

MatMul(x, W) = Reshape(MatMul(Flatten(x), W)),  Reshape(Gemm(x)) + c = Reshape(Gemm(x) + c)
"""

import onnx_ir as ir

from quantkit.graph.builder import Builder
from quantkit.graph.edit import attribute, constant, dims, is_float, is_op, private_producer, rank, required_input
from quantkit.graph.patterns import layer_constants, precedes, with_constant
from quantkit.graph.registry import Replacement, rewrite_rule


@rewrite_rule("MatMul", late=True)
def token_gemm(node: ir.Node, build: Builder) -> Replacement:
    x, weights = required_input(node), constant(node.inputs[1])
    last = (rank(x) or 0) - 1
    if (
        weights is None
        or weights.ndim != 2
        or not weights.size
        or not is_float(x)
        or last < 2
        or x.const_value is not None
    ):
        return None
    # Queries, keys and values read the same rows, which are then quantized once.
    flattened = (n for n in x.consumers() if is_op(n, "Flatten") and attribute(n, "axis", 1) == last)
    earlier = next((n.outputs[0] for n in flattened if precedes(n, node)), None)
    (product,) = build.like(node, earlier or build.op("Flatten", x, axis=last), node.inputs[1])
    leading = (dims(x) or ())[:-1]
    if sum(isinstance(size, str) for size in leading) <= 1 and 0 not in leading:
        return build.op("Reshape", product, [*(s if isinstance(s, int) else -1 for s in leading), weights.shape[1]])
    shape = build.op("Concat", build.op("Slice", build.op("Shape", x), [0], [last]), [weights.shape[1]], axis=0)
    return build.op("Reshape", product, shape, allowzero=1)


@rewrite_rule("Add", "Mul", late=True)
def token_gemm_constant(node: ir.Node, build: Builder) -> Replacement:
    if (operands := with_constant(node)) is None or (reshape := private_producer(operands[0], "Reshape")) is None:
        return None
    (tokens, array), constants = operands, layer_constants(private_producer(reshape.inputs[0], "Gemm"))
    shape = dims(tokens) or ()
    if (
        constants is None
        or shape[-1:] != constants[1].shape
        or array.ndim > len(shape)
        or array.shape[-1:] != (array.size,)
    ):
        return None
    return build.like(reshape, build.op(node.op_type, reshape.inputs[0], array.ravel()), reshape.inputs[1])

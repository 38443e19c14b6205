"""Finds what stands next to a layer normalization."""

import onnx_ir as ir

from quantkit.graph.edit import constant, is_op
from quantkit.graph.traits import traits_of

# From a norm through a linear layer, an activation and a response normalization, with some to spare.
_LONGEST_BLOCK = 16


def is_pointwise_conv(node: ir.Node | None) -> bool:
    """Whether a node is a 2-D Conv that is a linear layer on each pixel's channels."""
    weights = constant(node.inputs[1]) if node is not None and is_op(node, "Conv") else None
    if node is None or weights is None or weights.shape[2:] != (1, 1):
        return False
    settings = (node.attributes.get_ints("strides", (1, 1)), node.attributes.get_ints("pads", (0,) * 4))
    return node.attributes.get_int("group", 1) == 1 and (max(settings[0]), max(settings[1])) == (1, 0)


def follows_norm(value: ir.Value) -> bool:
    """Whether a tensor stems from a norm through nothing but elementwise ops and pointwise Convs."""
    for _ in range(_LONGEST_BLOCK):
        node = value.producer()
        if node is None:
            return False
        if is_op(node, "LayerNormalization"):
            return True
        sources = [each for each in node.inputs if each is not None and each.const_value is None]
        if not (sources and (traits_of(node).elementwise or is_op(node, "Transpose") or is_pointwise_conv(node))):
            return False
        value = sources[0]
    return False


def is_only_normalized(value: ir.Value) -> bool:
    """Whether a norm is all that reads the tensor."""
    readers = value.consumers()
    if len(readers) == 1 and is_op(readers[0], "Transpose"):
        return is_only_normalized(readers[0].outputs[0])
    return {node.op_type for node in readers} == {"LayerNormalization"}

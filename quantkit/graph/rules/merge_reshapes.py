"""A run of ops that keep the elements in order is the simplest one op that gives its shape.

Those ops are Reshape, Flatten, Squeeze, Unsqueeze and a Transpose that moves only axes of size 1. The result is
nothing, a Flatten, a Transpose between channel-first and channel-last, or a Reshape to a constant.
"""

import onnx_ir as ir

from quantkit.graph.builder import Builder
from quantkit.graph.edit import constant, dims, producer, required_input
from quantkit.graph.patterns import keeps_elements_in_order, moves_only_ones, to_channel_first, to_channel_last
from quantkit.graph.registry import Refusal, Replacement, rewrite_rule
from quantkit.graph.traits import RESHAPING_OPS

_RESHAPES = (*RESHAPING_OPS, "Transpose")


@rewrite_rule(*_RESHAPES)
def merge_reshapes(node: ir.Node, build: Builder) -> Replacement:
    if not keeps_elements_in_order(node):
        return None
    x, before = required_input(node), producer(node.inputs[0], *_RESHAPES)
    merges = before is not None and keeps_elements_in_order(before)
    if before is not None and merges:
        x = required_input(before)
    source, target = dims(x), dims(node.outputs[0])
    if source is None or target is None or 0 in source:
        return None
    if source == target:
        return x
    if len(target) == 2 < len(source) and target[0] == source[0]:
        return build.op("Flatten", x) if merges or node.op_type != "Flatten" else None
    for order in (to_channel_last(len(source)), to_channel_first(len(source))) if len(source) >= 4 else ():
        if target == tuple(source[axis] for axis in order) and moves_only_ones(source, order):
            return build.op("Transpose", x, perm=order) if merges or node.op_type != "Transpose" else None
    if not merges and (node.op_type != "Reshape" or constant(node.inputs[1]) is not None):
        return None
    sizes = [
        size if isinstance(size, int) else 0 if source[i : i + 1] == (size,) else -1 for i, size in enumerate(target)
    ]
    if sizes.count(-1) > 1:
        raise Refusal("its shape has several free sizes")
    # With no elements, as when NMS finds no boxes, -1 beside a copied size of 0 has no answer.
    if -1 in sizes and 0 in sizes[1:]:
        raise Refusal("its shape would be ambiguous for an empty tensor")
    return build.op("Reshape", x, sizes)

"""f(Transpose(x), ...) = Transpose(f(x, ...)), with f's constants and axes restated.

A Transpose to channel-last moves down until it cancels with the one before the next Conv, or reaches an output.
"""

import onnx_ir as ir

from quantkit.graph.builder import Builder
from quantkit.graph.edit import attribute, producer, rank, required_input
from quantkit.graph.layout import MOVABLE_OPS, is_preprocessed_input, on_transposed
from quantkit.graph.patterns import integers, permutation, to_channel_first, to_channel_last
from quantkit.graph.registry import Replacement, rewrite_rule
from quantkit.graph.traits import data_inputs


@rewrite_rule(*MOVABLE_OPS)
def sink_transpose(node: ir.Node, build: Builder) -> Replacement:
    tensors = [value for value in data_inputs(node) if value is not None and value.const_value is None]
    leaving = [value for value in tensors if _leaves_channel_first(value)]
    if not leaving:
        return None
    tensor_rank = rank(leaving[0]) or 0
    # With three axes the way there is also the way back, and a Transpose put on another operand would sink in turn.
    if tensor_rank == 3 and len(leaving) < len(tensors):
        return None
    back, order = to_channel_first(tensor_rank), list(to_channel_last(tensor_rank))
    if not attribute(node, "keepdims", 1):
        reduced = {axis % tensor_rank for axis in integers(node, 1, "axes") or ()}
        kept = [axis for position, axis in enumerate(order) if position not in reduced]
        order = [sorted(kept).index(axis) for axis in kept]
    outputs = on_transposed(node, back, build)
    return outputs if order == sorted(order) else [build.op("Transpose", value, perm=order) for value in outputs]


def _leaves_channel_first(value: ir.Value) -> bool:
    transpose, tensor_rank = producer(value, "Transpose"), rank(value) or 0
    if transpose is None or tensor_rank < 3 or permutation(transpose) != to_channel_last(tensor_rank):
        return False
    return not is_preprocessed_input(required_input(transpose))

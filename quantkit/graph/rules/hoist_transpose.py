"""Transpose(f(x, c)) = f(Transpose(x), c'), with f's constants restated.

The Transpose that makes a channel-last input channel-first moves up to that input. The padding and scaling that it
passes can then fold into the first Conv.
"""

import onnx_ir as ir

from quantkit.graph.builder import Builder
from quantkit.graph.edit import private_producer, required_input
from quantkit.graph.layout import MOVABLE_OPS, is_preprocessed_input, on_transposed
from quantkit.graph.patterns import permutation, to_channel_first
from quantkit.graph.registry import Replacement, rewrite_rule


@rewrite_rule("Transpose")
def hoist_transpose(node: ir.Node, build: Builder) -> Replacement:
    x, order = required_input(node), permutation(node) or ()
    before = private_producer(x, *MOVABLE_OPS)
    if before is None or len(order) < 3 or order != to_channel_first(len(order)) or not is_preprocessed_input(x):
        return None
    return on_transposed(before, order, build)

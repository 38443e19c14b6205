"""Finds the tensors whose rows are chosen by value, as they are behind a threshold, TopK or NMS."""

import onnx_ir as ir

from quantkit.graph.edit import is_op, values_read
from quantkit.graph.traits import INDEXING_OPS, SELECTING_OPS


def selected_values(graph: ir.Graph) -> set[ir.Value]:
    """In these, a quantized model may hold other rows than the float one, or another number of them."""
    selected: set[ir.Value] = set()
    for node in graph:
        if is_op(node, *INDEXING_OPS, *SELECTING_OPS) or not selected.isdisjoint(values_read(node)):
            selected.update(node.outputs)
    return selected

"""Removes the nodes that only copy a tensor, so that they neither cost time nor hide one node from the next."""

import onnx_ir as ir

from quantkit.graph.edit import is_op, required_input


def remove_identities(graph: ir.Graph) -> None:
    """quantkit's own files have a Sum of one input before each float layer. Those that name an output stay."""
    for node in list(graph):
        if is_op(node, "Identity", "Sum") and len(node.inputs) == 1 and not node.outputs[0].is_graph_output():
            node.outputs[0].replace_all_uses_with(required_input(node))
            graph.remove(node, safe=True)

"""Removes the nodes that only copy a tensor, so that they neither cost time nor hide one node from the next."""

import onnx_ir as ir

from quantkit.graph.edit import constant, dims, is_op, required_input, sole_consumer


def remove_identities(graph: ir.Graph) -> None:
    """quantkit's own files hold both kinds, for ONNX Runtime's sake. Those that name an output stay."""
    for node in list(graph):
        copies = is_op(node, "Identity", "Sum") and len(node.inputs) == 1
        if (copies and not node.outputs[0].is_graph_output()) or _repeats_what_broadcasts(node):
            node.outputs[0].replace_all_uses_with(required_input(node))
            graph.remove(node, safe=True)


def _repeats_what_broadcasts(node: ir.Node) -> bool:
    """Whether this is an Expand to a shape that the other operand of its Mul has anyway."""
    wanted = constant(node.inputs[1]) if is_op(node, "Expand") else None
    reader = sole_consumer(node.outputs[0]) if wanted is not None else None
    if wanted is None or reader is None or not is_op(reader, "Mul") or reader.inputs[1] is not node.outputs[0]:
        return False
    shape = dims(reader.inputs[0]) or ()
    return len(shape) == len(wanted) and all(size in (1, have) for size, have in zip(wanted, shape, strict=True))

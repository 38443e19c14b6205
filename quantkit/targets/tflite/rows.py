"""Moves the activation between two linear layers onto their rows, where its channels can be equalized."""

import onnx_ir as ir

from quantkit.graph.activations import activation_after, pointwise_nodes
from quantkit.graph.edit import dims, is_op, name_of, private_producer, remove_unused, required_input, sole_consumer


def activate_rows(graph: ir.Graph) -> None:
    """Flatten(f(Reshape(Gemm(x)))) = f(Gemm(x)), in place. The result keeps the name of the Flatten's."""
    pointwise = pointwise_nodes(graph)
    for reshape in [node for node in graph if is_op(node, "Reshape") and private_producer(node.inputs[0], "Gemm")]:
        rows, activation = required_input(reshape), activation_after(reshape.outputs[0], pointwise)
        flatten = sole_consumer(activation.output) if activation else None
        if activation is None or flatten is None or not is_op(flatten, "Flatten"):
            continue
        tokens, result = dims(activation.input) or (), flatten.outputs[0]
        keeps_rows = flatten.attributes.get_int("axis", 1) == len(tokens) - 1 and tokens[-1:] == (dims(rows) or ())[1:]
        if not keeps_rows or result.is_graph_output() or any(len(shape) > 1 for shape in activation.constants):
            continue
        activation.input.replace_all_uses_with(rows)
        for node in activation.nodes:
            node.outputs[0].shape = rows.shape
        result.replace_all_uses_with(activation.output)
        activation.output.name, result.name = name_of(result), name_of(activation.output)
    remove_unused(graph)

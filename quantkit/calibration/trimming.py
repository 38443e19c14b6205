"""Says which tensors the `auto` method trims."""

import onnx_ir as ir

from quantkit.graph.edit import is_op, name_of, rank, sole_consumer, values_read

# With fewer samples, the risk is that new ones pass the extremes, and not that the extremes are outliers.
FEWEST_SAMPLES = 64


def trimmable_tensors(graph: ir.Graph) -> set[str]:
    """The inner, unclamped results of convolutions and sums, whose rare extremes matter little.

    After a ReLU, and in the last layers, the rare large values are the signal: a detector's few faces, for one.
    """
    before_layers: set[ir.Value] = set()
    for node in reversed(graph):
        passes_on = not before_layers.isdisjoint(node.outputs) and not is_op(node, "Shape", "Size")
        if passes_on or is_op(node, "Conv", "ConvTranspose", "Gemm", "MatMul"):
            before_layers.update(values_read(node))
    results = (node.outputs[0] for node in graph if is_op(node, "Conv", "Add"))
    return {
        name_of(value)
        for value in results
        if value in before_layers and (rank(value) or 0) > 2 and not is_op(sole_consumer(value), "Relu", "Clip")
    }

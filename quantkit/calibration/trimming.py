"""Says which tensors the `auto` method trims."""

import math

import onnx_ir as ir

from quantkit.graph.edit import LAYER_OPS, is_op, name_of, rank, sole_consumer, values_leading_to

# With fewer samples, the risk is that new ones pass the extremes, and not that the extremes are outliers.
_FEWEST_SAMPLES = 64


def trimmable_tensors(graph: ir.Graph) -> set[str]:
    """The inner, unclamped results of convolutions and sums, whose rare extremes matter little.

    After a ReLU, and in the last layers, the rare large values are the signal: a detector's few faces, for one.
    """
    before_layers = values_leading_to(graph, {node for node in graph if is_op(node, *LAYER_OPS)})
    results = (node.outputs[0] for node in graph if is_op(node, "Conv", "Add"))
    return {
        name_of(value)
        for value in results
        if value in before_layers and (rank(value) or 0) > 2 and not is_op(sole_consumer(value), "Relu", "Clip")
    }


def shows_outliers(shape: tuple[int, ...], samples: int) -> bool:
    """Whether enough was seen to trim. One value for each channel, as in a squeeze-excite block, is too few."""
    return samples >= _FEWEST_SAMPLES and math.prod(shape[2:]) != 1

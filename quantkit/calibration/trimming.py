"""Says which tensors the `auto` method trims."""

import math

import onnx_ir as ir

from quantkit.graph.edit import is_op, name_of, rank, sole_consumer, values_leading_to, values_read
from quantkit.graph.traits import LAYER_OPS

# With fewer samples, the risk is that new ones pass the extremes, and not that the extremes are outliers.
_FEWEST_SAMPLES = 64


def trimmable_tensors(graph: ir.Graph) -> set[str]:
    """The inner, unclamped results of convolutions and sums that reach the outputs only as part of an average.

    After a ReLU, and wherever one position can decide an output, the rare large values are the signal: a detector's
    few faces, for one.
    """
    before_layers = values_leading_to(graph, {node for node in graph if is_op(node, *LAYER_OPS)})
    trimmable = before_layers - _reaching_outputs_unpooled(graph)
    results = (node.outputs[0] for node in graph if is_op(node, "Conv", "Add"))
    return {
        name_of(value)
        for value in results
        if value in trimmable and (rank(value) or 0) > 2 and not is_op(sole_consumer(value), "Relu", "Clip")
    }


def _reaching_outputs_unpooled(graph: ir.Graph) -> set[ir.Value]:
    reaching = set(graph.outputs)
    for node in reversed(graph):
        if not reaching.isdisjoint(node.outputs) and not is_op(node, "GlobalAveragePool", "Shape", "Size"):
            reaching.update(values_read(node))
    return reaching


def shows_outliers(shape: tuple[int, ...], samples: int) -> bool:
    """Whether enough was seen to trim. One value for each channel, as in a squeeze-excite block, is too few."""
    return samples >= _FEWEST_SAMPLES and math.prod(shape[2:]) != 1

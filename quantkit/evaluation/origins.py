"""Where an output's values come from, which is all that a graph tells of their meaning."""

import onnx_ir as ir

from quantkit.graph.edit import is_op, nodes_needed, required_input
from quantkit.graph.traits import RESHAPING_OPS, SELECTING_OPS

_KEEPING_MEANING = (*RESHAPING_OPS, "Cast", "Concat", "Gather", "Identity", "Slice", "Split", "Transpose")
_RESIZING_OPS = ("Resize", "Upsample")
# Stands for a TopK where its second result is meant.
RANKING = "TopK indices"


def last_ops(value: ir.Value) -> list[str]:
    """The ops from the value back to the one that computed its numbers, along first inputs."""
    ops = []
    while (node := value.producer()) is not None:
        ops.append(RANKING if is_op(node, "TopK") and value is not node.outputs[0] else node.op_type)
        if not is_op(node, *_KEEPING_MEANING, *_RESIZING_OPS):
            break
        value = required_input(node)
    return ops


def origin(value: ir.Value) -> str:
    """The op that computed the value's numbers, or nothing for an input or a constant."""
    return (last_ops(value) or [""])[-1]


def is_resized(value: ir.Value) -> bool:
    """Whether the value was resized after it was computed."""
    return not set(last_ops(value)).isdisjoint(_RESIZING_OPS)


def is_selected(graph: ir.Graph, value: ir.Value) -> bool:
    """Whether a threshold or a ranking chose the value's rows, so that rounding may change their order or number."""
    return any(is_op(node, *SELECTING_OPS) for node in nodes_needed(graph, [value]))

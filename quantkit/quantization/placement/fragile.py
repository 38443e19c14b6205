"""Finds the layers that cost little in float and that 8 bits would ruin, so that they stay float unasked."""

from collections.abc import Iterator

import onnx_ir as ir

from quantkit.calibration.table import CalibrationTable
from quantkit.graph.activations import variables
from quantkit.graph.edit import constant, is_op, is_used, name_of, nodes_needed, scalar
from quantkit.graph.traits import LAYER_OPS, REARRANGING_OPS

# Behind these, the logarithm of a tensor still depends on its smallest values.
_KEEPING_RATIOS = (*REARRANGING_OPS, "Abs", "Add", "Clip", "Concat", "Max", "Mul", "Pow", "ReduceSum", "Sqrt")
_OF_FRONT_ENDS = (*_KEEPING_RATIOS, "Cast", "DFT", "Div", "Log", "Pad", "ReduceL2", "Shape", "STFT", "Sub")


def fragile_layers(graph: ir.Graph) -> dict[str, str]:
    """The reason for each such layer, by name."""
    layers = [node for node in graph if is_op(node, *LAYER_OPS) and constant(node.inputs[1]) is not None]
    reasons = {name_of(node): "it sums over probabilities" for node in layers if _reads_probabilities(node)}
    for node in (*_front_end(graph, layers), *_before_logarithms(graph, layers)):
        reasons[name_of(node)] = "it makes a spectrum, whose quiet parts count as much as its loud ones"
    return reasons


def unseen_layers(graph: ir.Graph, table: CalibrationTable) -> dict[str, str]:
    """The layers whose input was empty or zero on every sample, so that no range is known for it."""
    entries = ((node, table.tensors.get(name_of(node.inputs[0] or node))) for node in graph if is_op(node, *LAYER_OPS))
    return {name_of(node): "no sample reached it" for node, entry in entries if entry and entry.low == entry.high == 0}


def _reads_probabilities(layer: ir.Node) -> bool:
    """As the Conv does with which YOLOv8 turns distributions into box sides."""
    source = layer.inputs[0].producer() if layer.inputs[0] else None
    while source is not None and is_op(source, *REARRANGING_OPS) and source.inputs[0]:
        source = source.inputs[0].producer()
    return is_op(source, "Softmax")


def _front_end(graph: ir.Graph, layers: list[ir.Node]) -> Iterator[ir.Node]:
    """A Fourier transform, what prepares its input, and the filter bank that sums up its powers."""
    for layer in layers:
        if _is_only_squared(layer.outputs[0]):
            before = [node for node in nodes_needed(graph, layer.outputs) if is_op(node, *LAYER_OPS)]
            # Deep in a network, squares are an activation or a norm.
            if len(before) <= 2:
                yield from before
                yield from _filter_banks(layer.outputs[0])


def _is_only_squared(value: ir.Value) -> bool:
    def squares(node: ir.Node) -> bool:
        if is_op(node, *REARRANGING_OPS, "Concat"):
            return all(_is_only_squared(output) for output in node.outputs if is_used(output))
        by_itself = is_op(node, "Mul") and node.inputs[0] is node.inputs[1]
        return by_itself or (is_op(node, "Pow") and scalar(node.inputs[1]) == 2) or is_op(node, "ReduceL2", "Shape")

    return not value.is_graph_output() and all(map(squares, value.consumers()))


def _filter_banks(spectrum: ir.Value) -> Iterator[ir.Node]:
    """The layers without negative weights that read a spectrum before any logarithm is taken."""
    values, seen = [spectrum], set[ir.Node]()
    for value in values:
        for node in (node for node in value.consumers() if node not in seen):
            seen.add(node)
            if _is_filter_bank(node):
                yield node
            elif is_op(node, *_KEEPING_RATIOS, "ReduceL2"):
                values += node.outputs


def _before_logarithms(graph: ir.Graph, layers: list[ir.Node]) -> Iterator[ir.Node]:
    """The filter banks and transforms that a Log is taken of, if they are all that comes before the network proper."""
    for log in (node for node in graph if is_op(node, "Log")):
        before = nodes_needed(graph, log.outputs)
        front = [node for node in before if is_op(node, *LAYER_OPS)]
        is_plain = all(is_op(node, *LAYER_OPS, *_OF_FRONT_ENDS) for node in before)
        if is_plain and sum(not _is_filter_bank(node) for node in front) <= 2 and set(layers).difference(front):
            yield from front


def _is_filter_bank(node: ir.Node) -> bool:
    weights = [constant(operand) for operand in node.inputs[:2] if operand not in variables(node)]
    return is_op(node, *LAYER_OPS) and any(w is not None and (w >= 0).all() for w in weights)

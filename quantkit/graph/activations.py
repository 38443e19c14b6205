"""Activation functions: runs of elementwise nodes whose result depends on a single tensor."""

from dataclasses import dataclass

import onnx_ir as ir

from quantkit.graph.edit import constant
from quantkit.graph.patterns import clip_bounds
from quantkit.graph.traits import traits_of


def variables(node: ir.Node) -> list[ir.Value]:
    """The inputs that are not constants."""
    return [value for value in node.inputs if value is not None and value.const_value is None]


def pointwise_nodes(graph: ir.Graph) -> set[ir.Node]:
    """The elementwise nodes whose inputs all stem, elementwise, from one tensor, as those of SiLU's Mul do."""
    origins: dict[ir.Value, ir.Value] = {}
    found = set()
    for node in graph:
        sources = {origins.get(value, value) for value in variables(node)}
        if traits_of(node).elementwise and len(sources) == 1:
            origins[node.outputs[0]] = sources.pop()
            found.add(node)
    return found


def clamp_bounds(node: ir.Node | None) -> tuple[float, float] | None:
    """The bounds of a Relu or Clip, if they are constants on either side of zero."""
    bounds = clip_bounds(node)
    return bounds if bounds and bounds[0] <= 0 < bounds[1] else None


@dataclass(frozen=True)
class Activation:
    """Nodes, in order, through which alone `input` reaches the rest of the graph, as `output`."""

    input: ir.Value
    nodes: tuple[ir.Node, ...]
    output: ir.Value

    @property
    def constants(self) -> list[tuple[int, ...]]:
        """The shapes of its constants."""
        arrays = (constant(value) for node in self.nodes for value in node.inputs)
        return [array.shape for array in arrays if array is not None]


def activation_after(value: ir.Value, allowed: set[ir.Node]) -> Activation | None:
    """The longest activation of `value` that is made of allowed pointwise nodes."""
    nodes: dict[ir.Node, None] = {}
    known, unread, longest = {value}, [value], None
    while not any(open_value.is_graph_output() for open_value in unread):
        readers = (node for open_value in unread for node in open_value.consumers() if node not in nodes)
        ready = next((node for node in readers if node in allowed and known.issuperset(variables(node))), None)
        if ready is None:
            break
        nodes[ready] = None
        known.add(ready.outputs[0])
        unread = [*(v for v in unread if any(node not in nodes for node in v.consumers())), ready.outputs[0]]
        if len(unread) == 1:
            longest = Activation(value, tuple(nodes), unread[0])
    return longest

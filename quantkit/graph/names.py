"""Names for nodes and tensors that clash with none in the model."""

from collections import Counter
from collections.abc import Iterable

import onnx_ir as ir

from quantkit.graph.edit import all_graphs, all_nodes, is_used, name_of, values_by_name


class Names:
    """Hands out unused names."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)
        self._clashes: Counter[str] = Counter()

    @classmethod
    def of_tensors(cls, graph: ir.Graph) -> "Names":
        """Names that no tensor has, in the graph or its bodies."""
        return cls(name for inner in all_graphs(graph) for name in values_by_name(inner))

    @classmethod
    def of_nodes(cls, graph: ir.Graph) -> "Names":
        """Names that no node has, in the graph or its bodies."""
        return cls(map(name_of, all_nodes(graph)))

    def fresh(self, wanted: str) -> str:
        """The wanted name, numbered if it is taken."""
        name = wanted
        while name in self._taken:
            self._clashes[wanted] += 1
            name = f"{wanted}_{self._clashes[wanted]}"
        self._taken.add(name)
        return name


def make_names_unique(graph: ir.Graph) -> None:
    """Name the unnamed and rename repeats. The first holder of a name keeps it, the main graph before its bodies."""
    node_names, seen = Names.of_nodes(graph), {""}
    for node in all_nodes(graph):
        if name_of(node) in seen:
            node.name = node_names.fresh(node.name or node.op_type)
        seen.add(name_of(node))

    tensor_names, seen = Names.of_tensors(graph), {""}
    for inner in all_graphs(graph):
        # An optional output that was left out has an empty name and keeps it.
        outputs = [value for node in inner for value in node.outputs if value.name or is_used(value)]
        for value in dict.fromkeys([*inner.inputs, *inner.initializers.values(), *outputs]):
            if name_of(value) in seen:
                value.name = tensor_names.fresh(value.name or "tensor")
            seen.add(name_of(value))

"""Says which nodes make up the layer that ends at a checkpoint, and what to call it."""

import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from quantkit.analysis.matching import Counterpart
from quantkit.analysis.results import WeightRanges
from quantkit.analysis.weights import has_weights, weight_ranges
from quantkit.graph.edit import name_of, values_by_name, values_read
from quantkit.quantization.pointwise import pointwise_nodes


def exclude_option(name: str) -> str:
    """The option as a shell takes it. On the command line, a bare comma would separate two names."""
    return "--exclude " + shlex.quote(name.replace(",", "\\,"))


@dataclass(frozen=True)
class LayerOutline:
    """The fields of a `LayerError` that need no samples."""

    name: str
    ops: tuple[str, ...]
    option: str
    weights: WeightRanges | None


class Outline:
    """Both graphs, divided at the checkpoints."""

    def __init__(self, normalized: ir.Model, quantized: ir.Model, results: Sequence[Counterpart]) -> None:
        self._floats, self._stored = values_by_name(normalized.graph), values_by_name(quantized.graph)
        self._float_ends = {result.name for result in results}
        self._stored_ends = {result.stored for result in results}
        self._order = {node: position for position, node in enumerate(normalized.graph)}
        self._pointwise = pointwise_nodes(normalized.graph)

    def sources(self, result: Counterpart) -> set[str]:
        """The checkpoints that the layer reads."""
        nodes = _nodes_behind(self._floats[result.name], self._float_ends)
        return {name_of(value) for node in nodes for value in values_read(node)} & self._float_ends

    def layer(self, result: Counterpart) -> LayerOutline:
        """A layer is named for its node with weights, or else for its last node that is no activation."""
        value = self._floats[result.name]
        nodes = sorted(_nodes_behind(value, self._float_ends), key=self._order.__getitem__)
        if not nodes:
            # A model input is quantized for the sake of its readers.
            options = (exclude_option(name_of(node)) for node in value.consumers())
            return LayerOutline(result.name, ("Input",), " ".join(options), None)
        mains = list(filter(has_weights, nodes)) or [n for n in nodes if n not in self._pointwise][-1:] or nodes[:1]
        main = mains[-1]
        in_file = list(filter(has_weights, _nodes_behind(self._stored[result.stored], self._stored_ends)))
        named_alike = [node for node in in_file if name_of(node).startswith(name_of(main))]
        return LayerOutline(
            name_of(main),
            tuple(node.op_type for node in nodes[nodes.index(mains[0]) :]),
            " ".join(exclude_option(name_of(node)) for node in mains),
            weight_ranges(main, next(iter(named_alike or in_file), None)),
        )


def _nodes_behind(value: ir.Value, ends: Collection[str]) -> list[ir.Node]:
    """The nodes that compute a tensor from those named in `ends`, nearest first."""
    nodes = [last] if (last := value.producer()) else []
    seen = set(nodes)
    for node in nodes:
        for read in values_read(node):
            if read.name not in ends and (source := read.producer()) and source not in seen:
                seen.add(source)
                nodes.append(source)
    return nodes

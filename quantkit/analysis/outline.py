"""Says which nodes make up the layer that ends at a checkpoint, and what to call it."""

import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from quantkit.analysis.matching import Counterpart
from quantkit.analysis.results import WeightRanges
from quantkit.analysis.weights import expects_other_input_scale, has_weights, weight_ranges
from quantkit.graph.edit import name_of, values_by_name, values_read
from quantkit.quantization.pointwise import pointwise_nodes


def exclude_options(nodes: Sequence[ir.Node]) -> str:
    """The options as a shell takes them. On the command line, a bare comma would separate two names."""
    return shlex.join(word for node in nodes for word in ("--exclude", name_of(node).replace(",", "\\,")))


@dataclass(frozen=True)
class LayerOutline:
    """What is known of a layer without samples. `sources` are the checkpoints that it reads."""

    name: str
    ops: tuple[str, ...]
    option: str
    sources: frozenset[str] = frozenset()
    weights: WeightRanges | None = None
    expects_other_input_scale: bool = False


def outline_layers(
    normalized: ir.Model, quantized: ir.Model, results: Sequence[Counterpart]
) -> dict[str, LayerOutline]:
    """By checkpoint. A layer is named for its node with weights, or else for its last node that is no activation."""
    floats, stored = values_by_name(normalized.graph), values_by_name(quantized.graph)
    float_ends, stored_ends = {result.name for result in results}, {result.stored for result in results}
    order = {node: position for position, node in enumerate(normalized.graph)}
    pointwise = pointwise_nodes(normalized.graph)

    def outline(result: Counterpart) -> LayerOutline:
        nodes = sorted(_nodes_behind(floats[result.name], float_ends), key=order.__getitem__)
        if not nodes:
            # A model input is quantized for the sake of its readers.
            return LayerOutline(result.name, ("Input",), exclude_options(floats[result.name].consumers()))
        mains = list(filter(has_weights, nodes)) or [node for node in nodes if node not in pointwise][-1:] or nodes[:1]
        main = mains[-1]
        in_file = list(filter(has_weights, _nodes_behind(stored[result.stored], stored_ends)))
        twin = max(in_file, key=lambda node: name_of(node).startswith(name_of(main)), default=None)
        return LayerOutline(
            name_of(main),
            tuple(node.op_type for node in nodes[nodes.index(mains[0]) :]),
            exclude_options(mains),
            frozenset(name_of(value) for node in nodes for value in values_read(node) if value.name in float_ends),
            weight_ranges(main, twin),
            twin is not None and expects_other_input_scale(main, twin),
        )

    return {result.name: outline(result) for result in results}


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

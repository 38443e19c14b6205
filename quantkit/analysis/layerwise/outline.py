"""Says which nodes make up the layer that ends at a checkpoint, and what to call it."""

import re
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from quantkit.analysis.layerwise.matching import Counterpart
from quantkit.analysis.layerwise.weights import expects_other_input_scale, has_weights, weight_ranges
from quantkit.analysis.results import WeightRanges
from quantkit.graph.activations import pointwise_nodes, variables
from quantkit.graph.edit import constant, is_float, is_op, name_of, producer, values_by_name, values_read
from quantkit.graph.traits import IntegerForm, traits_of


def exclude_options(names: Sequence[str]) -> str:
    """The options as a shell takes them. On the command line, a bare comma would separate two names."""
    return shlex.join(word for name in names for word in ("--exclude", name.replace(",", "\\,")))


@dataclass(frozen=True)
class LayerOutline:
    """What is known of a layer without samples. `sources` are the checkpoints that it reads."""

    name: str
    ops: tuple[str, ...]
    exclude: tuple[str, ...]
    readers: tuple[str, ...]
    in_float: bool = False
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
    file_nodes = {(node.name, node.op_type): node for node in quantized.graph}

    def outline(result: Counterpart) -> LayerOutline:
        nodes = sorted(_nodes_behind(floats[result.name], float_ends), key=order.__getitem__)
        readers = sorted(_readers(floats[result.name], pointwise), key=order.__getitem__)
        if not nodes:
            # A model input is quantized for the sake of its readers.
            consumers = floats[result.name].consumers()
            return LayerOutline(result.name, ("Input",), _names(readers or consumers), _names(readers))
        mains = list(filter(has_weights, nodes)) or [node for node in nodes if node not in pointwise][-1:] or nodes[:1]
        main = mains[-1]
        twins = _twins(main, list(filter(has_weights, _nodes_behind(stored[result.stored], stored_ends))))
        # A .tflite file has no names for its operators, so there a layer is known by its place alone.
        unnamed = twins[0] if twins and has_weights(main) else None
        in_float = all(_runs_in_float(file_nodes.get((node.name, node.op_type), unnamed)) for node in mains)
        # With no weights to round, a layer errs only in its result, which is rounded for the sake of its readers.
        only_result_errs = result.affine is not None and (in_float or not has_weights(main))
        return LayerOutline(
            name_of(main),
            tuple(node.op_type for node in nodes[nodes.index(mains[0]) :]),
            _names([*mains, *readers] if only_result_errs else mains),
            _names(readers),
            in_float,
            frozenset(name_of(value) for node in nodes for value in values_read(node) if value.name in float_ends),
            weight_ranges(main, twins),
            len(twins) == 1 and expects_other_input_scale(main, twins[0]),
        )

    return {result.name: outline(result) for result in results}


def _names(nodes: Sequence[ir.Node]) -> tuple[str, ...]:
    return tuple(map(name_of, nodes))


def _twins(node: ir.Node, in_file: Sequence[ir.Node]) -> list[ir.Node]:
    """Those of a layer's nodes in the file that hold the float node's weights: one, or one for each group."""
    name = name_of(node)
    part = re.compile(rf"{re.escape(name)}_group(\d+)")
    groups = {int(match[1]): twin for twin in in_file if (match := part.fullmatch(name_of(twin)))}
    likeliest = sorted(in_file, key=lambda twin: (twin.name != name, not name_of(twin).startswith(name)))
    return [groups[index] for index in sorted(groups)] or likeliest[:1]


def _runs_in_float(node: ir.Node | None) -> bool:
    """Whether the file has this node with float weights or, if it has no weights, with an operand in float."""
    if node is None:
        return False
    if has_weights(node):
        return constant(node.inputs[1]) is not None or producer(node.inputs[1], "Mul") is not None
    sources = (value.producer() for value in variables(node) if is_float(value))
    return any(source is None or source.op_type != "DequantizeLinear" for source in sources)


def _readers(value: ir.Value, pointwise: Collection[ir.Node]) -> list[ir.Node]:
    """The first nodes to compute with a tensor, past activations and what only moves it."""
    nodes = list(dict.fromkeys(value.consumers()))
    seen, readers = set(nodes), []
    for node in nodes:
        if node in pointwise or traits_of(node).integer_form is IntegerForm.MOVE:
            following = {reader: None for output in node.outputs for reader in output.consumers() if reader not in seen}
            seen.update(following)
            nodes += following
        elif not is_op(node, "Shape", "Size"):
            readers.append(node)
    return readers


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

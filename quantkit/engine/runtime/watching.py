"""Inner tensors on request, computed beside the model so that asking for them changes nothing in it.

The model's own plan only hands out 8-bit tensors that it has anyway. A second model goes on from those taps.
"""

from collections.abc import Sequence

import onnx_ir as ir

from quantkit.engine.lowering.output_quantizers import affine_of
from quantkit.engine.lowering.source import Source
from quantkit.graph.edit import name_of, nodes_needed, values_by_name
from quantkit.graph.qdq import is_qdq


def side_model(copy: ir.Model, source: Source, names: Sequence[str]) -> ir.Model:
    """Turns a copy of the model into one that computes the named tensors from the nearest quantizers before them."""
    graph, values = copy.graph, values_by_name(copy.graph)
    starts = list(graph.inputs)
    graph.outputs.clear()
    for node in source.nodes:
        if is_qdq(node, "QuantizeLinear") and (affine := affine_of(node, source.constants)) is not None:
            name = name_of(node.outputs[0])
            starts.append(ir.Value(name=name, type=ir.TensorType(ir.DataType[affine.dtype.upper()])))
            values[name].replace_all_uses_with(starts[-1])
            values[name] = starts[-1]
    graph.outputs.extend(values[name] for name in names)
    needed = set(nodes_needed(graph, graph.outputs))
    graph.remove([node for node in graph if node not in needed], safe=True)
    graph.inputs.clear()
    graph.inputs.extend(value for value in starts if value.uses() or value.is_graph_output())
    return copy

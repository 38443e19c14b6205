"""Splits a grouped convolution into one convolution for each group, for targets that have no groups."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import is_op, name_of, new_constant, remove_if_unused, sole_consumer
from quantkit.graph.names import Names
from quantkit.graph.shapes import infer_node
from quantkit.numerics.affine import Array
from quantkit.quantization.layers import Layer, why_not_a_layer
from quantkit.quantization.pointwise import clamp_bounds


def split_groups(model: ir.Model, excluded: Collection[str]) -> None:
    """Conv(x, group=g) = Concat(Conv(x_1), ..., Conv(x_g)), in place. The Concat's output keeps the tensor's name."""
    graph = model.graph
    node_names, tensor_names = Names.of_nodes(graph), Names.of_tensors(graph)

    def add_constant(name: str, array: Array) -> ir.Value:
        value = new_constant(tensor_names.fresh(name), array)
        graph.register_initializer(value)
        return value

    def add(before: ir.Node, op_type: str, name: str, inputs: list[ir.Value], attributes: dict[str, object], outputs: int = 1) -> ir.Node:
        values = [ir.Value(name=tensor_names.fresh(name)) for _ in range(outputs)]
        node = ir.node(op_type, inputs, attributes, outputs=values, name=node_names.fresh(name))
        graph.insert_before(before, node)
        infer_node(node, model.opset_imports)
        return node

    for node in list(graph):
        if not is_op(node, "Conv") or node.name in excluded or why_not_a_layer(node) or not Layer(node).is_grouped:
            continue
        layer = Layer(node)
        assert layer.bias is not None
        sizes = add_constant(f"{layer.name}_groups", np.full(layer.groups, layer.weights.shape[2], np.int64))
        parts = add(node, "Split", f"{layer.name}_split", [layer.input, sizes], {"axis": 1}, layer.groups).outputs
        results = []
        for index, (part, weights, bias) in enumerate(zip(parts, np.split(layer.stored, layer.groups), np.split(layer.bias, layer.groups), strict=True)):
            name = f"{layer.name}_group{index}"
            inputs = [part, add_constant(f"{name}_weight", weights), add_constant(f"{name}_bias", bias)]
            results.append(add(node, "Conv", name, inputs, {**node.attributes, "group": 1}).outputs[0])
        joined = add(node, "Concat", f"{layer.name}_concat", results, {"axis": 1}).outputs[0]
        name, layer.output.name = name_of(layer.output), tensor_names.fresh("replaced")
        joined.name, joined.type, joined.shape = name, layer.output.type, layer.output.shape
        layer.output.replace_all_uses_with(joined, replace_graph_outputs=True)
        remove_if_unused(node)

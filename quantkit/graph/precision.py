"""Makes a float16 model compute in float32, between inputs and outputs of the types that it had."""

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import all_graphs, attribute, constant, name_of, values_by_name
from quantkit.graph.names import Names
from quantkit.graph.shapes import infer_shapes

_HALF, _FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT


def uses_float16(model: ir.Model) -> bool:
    """Whether any tensor is float16."""
    return any(value.dtype == _HALF for graph in all_graphs(model.graph) for value in values_by_name(graph).values())


def _widen_attributes(node: ir.Node) -> None:
    for name, attr in list(node.attributes.items()):
        if name in ("to", "dtype") and attribute(node, name) == _HALF:
            node.attributes[name] = ir.AttrInt64(name, _FLOAT)
        elif attr.type == ir.AttributeType.TENSOR and attr.as_tensor().dtype == _HALF:
            node.attributes[name] = ir.AttrTensor(name, ir.Tensor(attr.as_tensor().numpy().astype(np.float32)))


def _widen(graph: ir.Graph, kept: set[ir.Value]) -> None:
    for node in graph:
        _widen_attributes(node)
    for value in values_by_name(graph).values():
        if value.dtype == _HALF and value not in kept:
            # Types are shared with the model that this one was copied from.
            is_tensor = isinstance(value.type, ir.TensorType)
            value.type = ir.TensorType(_FLOAT) if is_tensor else ir.SequenceType(ir.TensorType(_FLOAT))
            if (array := constant(value)) is not None:
                value.const_value = ir.Tensor(array.astype(np.float32), name=value.name)


def widen_float16(model: ir.Model) -> None:
    """Turn every inner float16 tensor into float32, in place."""
    graph = model.graph
    node_names, tensor_names = Names.of_nodes(graph), Names.of_tensors(graph)
    inputs = [value for value in graph.inputs if value.dtype == _HALF]
    outputs = [value for value in dict.fromkeys(graph.outputs) if value.dtype == _HALF and value not in inputs]
    for inner in all_graphs(graph):
        _widen(inner, set(inputs))

    def cast(value: ir.Value, to: ir.DataType, name: str) -> ir.Node:
        result = ir.Value(name=name, type=ir.TensorType(to), shape=value.shape)
        return ir.node("Cast", [value], {"to": to}, outputs=[result], name=node_names.fresh(f"{name}/Cast"))

    for value in outputs:
        name, value.name = name_of(value), tensor_names.fresh(f"{value.name}.float32")
        graph.append(narrow := cast(value, _HALF, name))
        for index in [index for index, output in enumerate(graph.outputs) if output is value]:
            graph.outputs[index] = narrow.outputs[0]
    for value in inputs:
        if uses := value.uses():
            graph.insert_before(graph[0], wide := cast(value, _FLOAT, tensor_names.fresh(f"{value.name}.float32")))
            for reader, index in uses:
                reader.replace_input_with(index, wide.outputs[0])
    infer_shapes(model)

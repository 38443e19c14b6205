"""Nodes that stay as they are and go to ONNX Runtime, and the arithmetic on shapes that needs no samples."""

from collections.abc import Sequence
from math import prod

import numpy as np
import onnx_ir as ir

from quantkit.engine.lowering.changes import Change
from quantkit.engine.lowering.constants import is_foldable
from quantkit.engine.lowering.source import LONGEST_SHAPE
from quantkit.engine.lowering.state import Lowering
from quantkit.engine.lowering.windows import pool_window
from quantkit.engine.ops.operator import Shape, UnsupportedError, broadcast
from quantkit.engine.plan import FloatNodes, Step, Tensor
from quantkit.errors import ModelError
from quantkit.graph.edit import attribute, is_op, name_of, new_constant
from quantkit.graph.qdq import is_qdq
from quantkit.graph.shapes import infer_node
from quantkit.graph.traits import data_inputs, traits_of

_Type = tuple[Shape | None, str | None]


def fold_from_shapes(state: Lowering, node: ir.Node) -> bool:
    """Compute a node now if it reads only shapes and constants."""
    read = state.source.reads[node]
    tensor = state.tensors.get(read[0]) if is_op(node, "Shape", "Size") else None
    if tensor is not None and tensor.known_shape is not None:
        sizes = tensor.known_shape[attribute(node, "start", 0) : attribute(node, "end")]
        state.from_shapes[node.outputs[0]] = np.array(sizes if is_op(node, "Shape") else prod(sizes), np.int64)
        return True
    if not state.tensors.keys().isdisjoint(read) or not is_foldable(node):
        return False
    state.from_shapes.update(
        zip((value for value in node.outputs if value.name), state.shared(node, _evaluated), strict=True)
    )
    return True


def _evaluated(state: Lowering, node: ir.Node) -> list[np.ndarray]:
    results = state.source.evaluate(node, _from_shapes(state, state.source.reads[node]))
    return [results[value.name] for value in node.outputs if value.name]


def add_float_node(
    state: Lowering, node: ir.Node, reason: str, types: Sequence[_Type] = (), changes: Sequence[Sequence[Change]] = ()
) -> None:
    """Leave the node to ONNX Runtime. `types` has the shape and type of each output, where the caller knows them."""
    read = state.source.reads[node]
    types = types or infer_outputs(state, node)
    outputs = {value: Tensor(value.name, *kind) for value, kind in zip(node.outputs, types, strict=True) if value.name}
    names = {name_of(value): state.tensors[value] for value in read if value in state.tensors}
    elementwise = _takes_any_layout(state, node, types[0][0])
    action = FloatNodes({node: reason}, names, _from_shapes(state, read), elementwise, changes)
    state.steps.append(Step(name_of(node), action, tuple(names.values()), tuple(outputs.values())))
    state.floating.update(outputs.values())
    for value, tensor in outputs.items():
        state.receive(value, tensor)


def _from_shapes(state: Lowering, values: list[ir.Value]) -> dict[str, np.ndarray]:
    return {name_of(value): state.from_shapes[value] for value in values if value in state.from_shapes}


def _takes_any_layout(state: Lowering, node: ir.Node, shape: Shape | None) -> bool:
    """Whether the node gives the same values when the axes of all its tensors are permuted alike."""
    if shape is None or not (traits_of(node).elementwise or is_qdq(node)):
        return False
    for value in state.source.reads[node]:
        if value in state.tensors:
            if len(state.tensors[value].known_shape or ()) != len(shape):
                return False
        elif value in state.from_shapes or prod(state.constants.shape(value)) != 1:
            return False
    return True


def infer_outputs(state: Lowering, node: ir.Node) -> list[_Type]:
    """The shape and type of each output, as far as ONNX can tell from those of the inputs."""
    tensors = [state.tensors[value] for value in state.source.reads[node] if value in state.tensors]
    if not state.source.runs_natively or any(t.known_shape is None or t.dtype is None for t in tensors):
        return [(None, None)] * len(node.outputs)
    if (shape := _broadcast_shape(state, node, tensors)) is not None:
        return [(shape, "float32")]
    if node.op_type.endswith("Pool") and attribute(node, "ceil_mode", 0):
        return [(_ceil_pool_shape(node, tensors[0].shape), tensors[0].dtype), *[(None, None)] * len(node.outputs[1:])]
    return state.shared(node, _inferred_by_onnx)


def _inferred_by_onnx(state: Lowering, node: ir.Node) -> list[_Type]:
    stand_ins = {value: _stand_in(state, value) for value in node.inputs if value is not None}
    outputs = [ir.Value(name=value.name) for value in node.outputs]
    domain, opsets = node.domain, state.source.model.opset_imports
    if domain and is_qdq(node):
        domain, opsets = "", {"": 21}
    inputs = [value and stand_ins[value] for value in node.inputs]
    infer_node(ir.Node(domain, node.op_type, inputs, node.attributes.values(), outputs=outputs), opsets)
    return [_type_of(value) for value in outputs]


def _broadcast_shape(state: Lowering, node: ir.Node, tensors: list[Tensor]) -> Shape | None:
    """The commonest float nodes are spared ONNX's inference, which is most of what a new input shape costs."""
    keeps_shape = traits_of(node).elementwise or is_op(node, "Softmax", "LayerNormalization")
    if not keeps_shape or len(node.outputs) > 1 or {tensor.dtype for tensor in tensors} != {"float32"}:
        return None
    if node.op_type == "Pow" or not state.from_shapes.keys().isdisjoint(state.source.reads[node]):
        return None
    shapes = [state.tensors[x].shape if x in state.tensors else state.constants.shape(x) for x in data_inputs(node)]
    try:
        return broadcast(*shapes)
    except ValueError:
        raise ModelError(f"The shapes {shapes} of the inputs of node {node.name!r} do not broadcast.") from None


def _ceil_pool_shape(node: ir.Node, shape: Shape) -> Shape | None:
    """Before opset 22, ONNX infers a last window that no runtime computes."""
    try:
        size = pool_window(node, shape).output_size(*(1, *shape[2:])[-2:])
    except UnsupportedError:
        return None
    return *shape[:2], *size[4 - len(shape) :]


def _stand_in(state: Lowering, value: ir.Value) -> ir.Value:
    if value in state.tensors:
        shape, dtype = state.tensors[value].shape, np.dtype(state.tensors[value].dtype)
    elif (weights := state.constants.quantized(value)) and np.prod(weights.shape) > LONGEST_SHAPE:
        shape, dtype = weights.shape, np.dtype(np.float32)
    else:
        return new_constant(name_of(value), np.asarray(state.known(value)))
    return ir.Value(name=value.name, type=ir.TensorType(ir.DataType.from_numpy(dtype)), shape=ir.Shape(shape))


def _type_of(value: ir.Value) -> _Type:
    if not isinstance(value.type, ir.TensorType) or value.type.dtype == ir.DataType.STRING:
        return None, None
    static = value.shape is not None and value.shape.is_static() and min(value.shape.numpy(), default=0) >= 0
    return value.shape.numpy() if value.shape is not None and static else None, value.type.dtype.numpy().name

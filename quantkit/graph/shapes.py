"""Types and shapes, inferred one node at a time so that a rewrite pays only for what it changes."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache

import numpy as np
import onnx
import onnx_ir as ir

from quantkit.errors import ModelError
from quantkit.graph.edit import Dims, attribute, bodies, constant, describe, dims, is_op, name_of, values_read
from quantkit.graph.limits import check_tensor_size
from quantkit.graph.serialize import ir_version_for

# A tensor that describes a shape has at most two numbers an axis, and is computed in a few steps.
_LONGEST_SHAPE = 32
_DEEPEST_SHAPE_ARITHMETIC = 8
_POOLS_COUNT_RIGHT_FROM_OPSET = 22


@cache
def schema_of(domain: str, op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    """The definition of a standard op."""
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        return None


def shape_values(value: ir.Value | None, depth: int = _DEEPEST_SHAPE_ARITHMETIC) -> Dims | None:
    """The elements of a short integer tensor that is put together from constants and from the sizes of tensors."""
    if (array := constant(value)) is not None:
        short = array.dtype.kind == "i" and array.ndim <= 1 and array.size <= _LONGEST_SHAPE
        return tuple(array.ravel().tolist()) if short else None
    node = value.producer() if value is not None else None
    if node is None or node.domain or depth == 0 or len(dims(value) or ()) > 1:
        return None
    if node.op_type == "Shape":
        shape = dims(node.inputs[0])
        return None if shape is None else shape[attribute(node, "start", 0) : attribute(node, "end")]
    if node.op_type == "Cast" and attribute(node, "to") not in (ir.DataType.INT32, ir.DataType.INT64):
        return None
    if node.op_type in ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze"):
        return shape_values(node.inputs[0], depth - 1)
    if node.op_type not in ("Concat", "Gather", "Slice") or len(node.inputs) > _LONGEST_SHAPE:
        return None
    operands = []
    for operand in node.inputs:
        if (elements := shape_values(operand, depth - 1)) is None:
            return None
        operands.append(elements)
    return _select(node.op_type, operands)


def _select(op_type: str, operands: list[Dims]) -> Dims | None:
    if op_type == "Concat":
        return sum(operands, ())
    source = operands[0]
    numbers = [element for operand in operands[1:] for element in operand if isinstance(element, int)]
    if len(numbers) != sum(map(len, operands[1:])):
        return None
    if op_type == "Gather":
        return tuple(source[i] for i in numbers) if all(-len(source) <= i < len(source) for i in numbers) else None
    return source[numbers[0] : numbers[1]] if len(numbers) >= 2 and numbers[3:] in ([], [1]) else None


def _remaining_size(whole: Dims, others: Dims) -> int | str | None:
    """What -1 stands for in a Reshape, if that is one number or one free size."""
    free, free_others = (Counter(size for size in shape if isinstance(size, str)) for shape in (whole, others))
    fixed, fixed_others = (math.prod(size for size in shape if isinstance(size, int)) for shape in (whole, others))
    if free_others - free or not fixed_others or fixed % fixed_others:
        return None
    left = list((free - free_others).elements())
    if not left:
        return fixed // fixed_others
    return left[0] if len(left) == 1 and fixed == fixed_others else None


def _reshaped(node: ir.Node) -> ir.Shape | None:
    source, target = dims(node.inputs[0]), shape_values(node.inputs[1])
    if source is None or target is None or target.count(-1) > 1 or 0 in target[len(source) :]:
        return None
    if not attribute(node, "allowzero"):
        target = tuple(source[axis] if size == 0 else size for axis, size in enumerate(target))
    remaining = _remaining_size(source, tuple(size for size in target if size != -1))
    return ir.Shape([remaining if size == -1 else size for size in target])


def type_proto(value: ir.Value) -> onnx.TypeProto:
    """The type and shape as ONNX's own inference takes them."""
    proto = onnx.TypeProto()
    if isinstance(value.type, ir.TensorType):
        proto.tensor_type.elem_type = value.type.dtype.value
        if (shape := dims(value)) is not None:
            proto.tensor_type.shape.SetInParent()
            for size in shape:
                dim = proto.tensor_type.shape.dim.add()
                setattr(dim, "dim_value" if isinstance(size, int) else "dim_param", size)
    elif value.type is not None:
        ir.serde.serialize_type_into(proto, value.type)
    return proto


def _ask_onnx(node: ir.Node, opsets: Mapping[str, int]) -> dict[str, onnx.TypeProto]:
    schema, read = schema_of(node.domain, node.op_type, opsets.get(node.domain, 1)), values_read(node)
    if schema is None or any(value.type is None for value in read):
        return {}
    longest = max(_LONGEST_SHAPE, len(node.outputs))  # A Split has a size for each output.
    contents = {
        name_of(value): onnx.numpy_helper.from_array(np.asarray(array))
        for value in read
        if node.op_type != "Conv" and (array := constant(value)) is not None and array.size <= longest
    }
    types = {name_of(value): type_proto(value) for value in read}
    imports = [onnx.helper.make_opsetid(*item) for item in opsets.items()] if any(True for _ in bodies(node)) else None
    try:
        return onnx.shape_inference.infer_node_outputs(
            schema, ir.serde.serialize_node(node), types, contents, None, imports, ir_version_for(opsets)
        )
    except (ir.serde.SerdeError, onnx.checker.ValidationError) as error:
        raise ModelError(f"The model is not valid ONNX at {describe(node)}: {error} Export it again.") from error
    except (onnx.shape_inference.InferenceError, ValueError):
        # ONNX gives up on some nodes that run. If this one does not, the runtime will say why.
        return {}


def _agreed_pool_shape(node: ir.Node, opsets: Mapping[str, int], shape: ir.Shape) -> ir.Shape:
    """Older opsets count a last window that starts in the padding, which runtimes drop. Such a size is left open."""
    newer = _ask_onnx(node, {**opsets, "": max(opsets[""], _POOLS_COUNT_RIGHT_FROM_OPSET)}).get(
        name_of(node.outputs[0])
    )
    as_run = (ir.serde.deserialize_type_proto_for_shape(newer) if newer else None) or shape
    return ir.Shape([size if size == other else None for size, other in zip(shape, as_run, strict=True)])


def _merged(inferred: ir.Shape, known: ir.Shape | None) -> ir.Shape:
    if known is None or len(known) != len(inferred):
        return inferred
    return ir.Shape([known[axis] if inferred.is_unknown_dim(axis) else size for axis, size in enumerate(inferred)])


def infer_node(node: ir.Node, opsets: Mapping[str, int]) -> None:
    """Set the types and shapes of a node's outputs from those of its inputs, as far as they can be told."""
    for value, proto in zip(node.outputs, map(_ask_onnx(node, opsets).get, map(name_of, node.outputs)), strict=True):
        if proto is None:
            continue
        value.type = ir.serde.deserialize_type_proto_for_type(proto) or value.type
        shape = _reshaped(node) if is_op(node, "Reshape") else None
        if shape is None:
            shape = ir.serde.deserialize_type_proto_for_shape(proto)
        if shape is not None and is_op(node, "AveragePool", "LpPool", "MaxPool") and attribute(node, "ceil_mode"):
            shape = _agreed_pool_shape(node, opsets, shape)
        if shape is not None and isinstance(value.type, ir.TensorType):
            value.shape = _merged(shape, value.shape)
            check_tensor_size(value.name, value.shape)


def _contradicts(declared: ir.Shape, inferred: ir.Shape) -> bool:
    pairs = zip(declared, inferred, strict=False)
    return len(declared) != len(inferred) or any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)


@contextmanager
def declared_outputs_set_aside(graph: ir.Graph) -> Iterator[None]:
    """Hide the shapes that the outputs declare, which are often stale, and put back those that can be true."""
    declared = [value.shape for value in graph.outputs]
    for value in graph.outputs:
        if (node := value.producer()) is not None and not node.domain:
            value.shape = None
    yield
    for value, shape in zip(graph.outputs, declared, strict=True):
        if shape is not None and (value.shape is None or not _contradicts(shape, value.shape)):
            value.shape = shape


def infer_shapes(model: ir.Model) -> None:
    """Infer every tensor of the sorted main graph anew. Only what a custom op declares is taken on trust."""
    with declared_outputs_set_aside(model.graph):
        for node in model.graph:
            if not node.domain:
                for value in node.outputs:
                    value.shape = None
            infer_node(node, model.opset_imports)

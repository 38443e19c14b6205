"""From an onnx-ir graph to protobuf, with the large weights left out so that they are not copied."""

from collections.abc import Mapping, Sequence

import onnx
import onnx_ir as ir

from quantkit.graph.edit import name_of

# Shape inference reads the contents of small tensors, so those always stay inside the message.
SMALL_TENSOR_BYTES = 1024


def is_large(value: ir.Value) -> bool:
    """Whether a constant is a weight that is worth keeping outside the message."""
    tensor = value.const_value
    return tensor is not None and tensor.nbytes > SMALL_TENSOR_BYTES and tensor.dtype != ir.DataType.STRING


def ir_version_for(opsets: Mapping[str, int]) -> int:
    """The oldest IR version that has these opsets, since runtimes refuse versions newer than themselves."""
    standard = onnx.helper.make_opsetid("", opsets[""])
    # Before version 4 every initializer had to be an input too.
    return max(4, onnx.helper.find_min_ir_version_for([standard], ignore_unknown=True))


def bare_model(nodes: Sequence[ir.Node], opsets: Mapping[str, int]) -> onnx.ModelProto:
    """A message with these nodes, and as yet no inputs, outputs or initializers."""
    proto = onnx.ModelProto(ir_version=ir_version_for(opsets))
    proto.opset_import.extend(onnx.helper.make_opsetid(domain, version) for domain, version in opsets.items())
    proto.graph.name = "main"
    for node in nodes:
        ir.serde.serialize_node_into(proto.graph.node.add(), from_=node)
    return proto


def add_initializer(graph: onnx.GraphProto, value: ir.Value, external: Mapping[str, object] | None = None) -> None:
    """Add a constant with its contents or, given the `external_data` entries, with only its type and shape."""
    tensor, proto = value.const_value, graph.initializer.add()
    assert tensor is not None
    if external is None:
        ir.serde.serialize_tensor_into(proto, from_=tensor)
    else:
        proto.data_type, proto.data_location = tensor.dtype.value, onnx.TensorProto.EXTERNAL
        proto.dims.extend(tensor.shape.numpy())
        for key, entry in external.items():
            proto.external_data.add(key=key, value=str(entry))
    proto.name = name_of(value)

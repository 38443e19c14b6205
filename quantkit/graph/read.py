"""From a file or message that may be damaged, or may be no ONNX at all, to an onnx-ir model."""

import logging
import math
import mmap
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from quantkit.errors import ModelError
from quantkit.graph.limits import check_graph_size, check_tensor_size

# onnx-ir warns on stderr about faults that become a ModelError here.
logging.getLogger("onnx_ir").addHandler(logging.NullHandler())

_EXPORT = "Export the model to ONNX first, for example with torch.onnx.export or tf2onnx."
_OTHER_FORMATS = {
    (0, b"version https://git-lfs"): "a Git LFS pointer, not the model itself. Fetch the model with `git lfs pull`.",
    (0, b"PK\x03\x04"): f"a zip archive, such as a PyTorch or Keras checkpoint, not an ONNX model. {_EXPORT}",
    **{
        (0, bytes([0x80, v])): f"a pickle, such as a PyTorch checkpoint, not an ONNX model. {_EXPORT}"
        for v in (2, 4, 5)
    },
    (0, b"\x89HDF"): f"an HDF5 file, such as a Keras model, not an ONNX model. {_EXPORT}",
    (4, b"ORTM"): "in ONNX Runtime's own .ort format. Give the .onnx file that it was made from.",
    (0, b"<"): "a web page, not an ONNX model. Download the raw file.",
}


def read_file(path: Path) -> onnx.ModelProto:
    """The message in a model file, without its external data."""
    proto = onnx.ModelProto()
    try:
        with path.open("rb") as file:
            head = file.read(64)
            for (offset, magic), what in _OTHER_FORMATS.items():
                if head.startswith(magic, offset):
                    raise ModelError(f"{path} is {what}")
            if path.stat().st_size > onnx.checker.MAXIMUM_PROTOBUF:
                raise ModelError(f"{path} is over 2 GB, which no ONNX file can be. Save its weights as external data.")
            if head:
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped, memoryview(mapped) as contents:
                    proto.ParseFromString(contents)
    except OSError as error:
        raise ModelError(
            f"Cannot read the model {path}: {error.strerror}. Give the path of an .onnx or .tflite file."
        ) from error
    except DecodeError:
        proto.Clear()
    if not proto.graph.output or not proto.opset_import:
        raise ModelError(f"{path} is empty, truncated or not an ONNX model. Download or export it again.")
    return proto


def _bodies(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.GraphProto]:
    for node in nodes:
        for attr in node.attribute:
            if attr.type == onnx.AttributeProto.GRAPH:
                yield attr.g
            elif attr.type == onnx.AttributeProto.GRAPHS:
                yield from attr.graphs


def _check_size(proto: onnx.ModelProto) -> None:
    """Count the nodes as they will be once functions are inlined, and stop counting at the limit."""
    functions = {(function.domain, function.name, function.overload): function for function in proto.functions}
    pending, count = [(proto.graph.node, 0)], 0
    while pending:
        nodes, nesting = pending.pop()
        count += len(nodes)
        check_graph_size(count, nesting)
        inner = [body.node for body in _bodies(nodes)]
        if functions:
            called = (functions.get((node.domain, node.op_type, node.overload)) for node in nodes)
            inner += [function.node for function in called if function is not None]
        pending += [(nodes, nesting + 1) for nodes in inner]


def _check_fields(graph: onnx.GraphProto) -> None:
    for node in graph.node:
        # Protobuf hands over bytes in the place of a text that it cannot decode.
        for text in (node.name, node.op_type, node.domain, *node.output, *(attr.name for attr in node.attribute)):
            if not isinstance(text, str):
                raise ModelError(f"The model is not valid ONNX: the name {text!r} is not UTF-8. Export it again.")
        for attr in node.attribute:
            if attr.type == onnx.AttributeProto.UNDEFINED:
                raise ModelError(f"The model is not valid ONNX: attribute {attr.name!r} has no type. Export it again.")


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for body in _bodies(graph.node):
        yield from _graphs(body)


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    name, shape = sparse.values.name, tuple(sparse.dims)
    check_tensor_size(name, shape)
    if any(map(onnx.external_data_helper.uses_external_data, (sparse.values, sparse.indices))):
        raise ModelError(f"Sparse tensor {name!r} is stored as external data. Save it inside the model, or dense.")
    values, indices = onnx.numpy_helper.to_array(sparse.values), onnx.numpy_helper.to_array(sparse.indices)
    dense = np.zeros(math.prod(shape), values.dtype)
    dense[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), shape)] = values
    return onnx.numpy_helper.from_array(dense.reshape(shape), name)


def _sparse_constants(graph: onnx.GraphProto) -> list[onnx.AttributeProto]:
    constants = (node for node in graph.node if node.op_type == "Constant")
    return [attr for node in constants for attr in node.attribute if attr.name == "sparse_value"]


def _without_sparse_tensors(proto: onnx.ModelProto) -> onnx.ModelProto:
    if not any(graph.sparse_initializer or _sparse_constants(graph) for graph in _graphs(proto.graph)):
        return proto
    expanded = onnx.ModelProto()
    expanded.CopyFrom(proto)
    for graph in _graphs(expanded.graph):
        graph.initializer.extend(map(_dense, graph.sparse_initializer))
        graph.ClearField("sparse_initializer")
        for attr in _sparse_constants(graph):
            attr.CopyFrom(onnx.helper.make_attribute("value", _dense(attr.sparse_tensor)))
    return expanded


def from_proto(proto: onnx.ModelProto) -> ir.Model:
    """The model in a message, which is left as it was."""
    _check_size(proto)
    for graph in _graphs(proto.graph):
        _check_fields(graph)
    try:
        return ir.serde.deserialize_model(_without_sparse_tensors(proto))
    except ModelError:
        raise
    except (ir.serde.SerdeError, IndexError, TypeError, ValueError) as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise ModelError(f"The model is not valid ONNX: {cause}. Export it again.") from error

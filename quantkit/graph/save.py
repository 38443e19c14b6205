"""Writes a model: the same bytes for the same model, and either the whole file or nothing."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir

from quantkit.errors import ModelError
from quantkit.files import atomic_write
from quantkit.graph.edit import all_nodes
from quantkit.graph.load import source_files
from quantkit.graph.serialize import add_initializer, bare_model, is_large

# Protobuf stops at 2 GB, and the nodes need some of that.
MAX_INLINE_BYTES = 2**31 - 2**26
_ALIGNMENT = 4096


def fits_one_file(model: ir.Model) -> bool:
    """Whether the weights fit inside a protobuf message."""
    tensors = (value.const_value for value in model.graph.initializers.values())
    return sum(tensor.nbytes for tensor in tensors if tensor is not None) <= MAX_INLINE_BYTES


def saved_bytes(model: ir.Model) -> int:
    """The size of what `save` writes, to within a few bytes a tensor, found without copying the weights."""
    weights = _weights(model)
    return int(_message(model, {value: {} for value in weights}).ByteSize()) + sum(
        tensor.nbytes for tensor in weights.values()
    )


def _weights(model: ir.Model) -> dict[ir.Value, ir.TensorProtocol]:
    large = filter(is_large, model.graph.initializers.values())
    return {value: value.const_value for value in large if value.const_value is not None}


def _message(model: ir.Model, external: Mapping[ir.Value, Mapping[str, object]]) -> onnx.ModelProto:
    graph = model.graph
    domains = {"", *(node.domain for node in all_nodes(graph))}
    proto = bare_model(list(graph), {domain: model.opset_imports.get(domain, 1) for domain in sorted(domains)})
    for field in ("producer_name", "producer_version", "domain", "model_version", "doc_string"):
        if entry := getattr(model, field):
            setattr(proto, field, entry)
    for target, source in ((proto, model), (proto.graph, graph)):
        for key, text in source.metadata_props.items():
            target.metadata_props.add(key=key, value=text)
    proto.graph.name = graph.name or proto.graph.name
    if graph.doc_string:
        proto.graph.doc_string = graph.doc_string
    proto.graph.input.extend(map(ir.serde.serialize_value, graph.inputs))
    proto.graph.output.extend(map(ir.serde.serialize_value, graph.outputs))
    # Any reader can infer the other inner shapes again.
    custom = [value for node in graph if node.domain for value in node.outputs if not value.is_graph_output()]
    proto.graph.value_info.extend(ir.serde.serialize_value(value) for value in custom if value.type is not None)
    for value in graph.initializers.values():
        add_initializer(proto.graph, value, external.get(value))
    return proto


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """The model as one message, exactly as `save` writes it."""
    if not fits_one_file(model):
        raise ModelError("The model is over 2 GB and does not fit an onnx.ModelProto. Save it to a file instead.")
    return _message(model, {})


def save(model: ir.Model, path: str | os.PathLike[str], inputs: Iterable[str | os.PathLike[str]] = ()) -> None:
    """Write the model, but never over `inputs` or its own source. Over 2 GB, the weights go in a file beside it."""
    path, protected = Path(path), [*map(Path, inputs), *source_files(model)]
    with atomic_write(path, inputs=protected) as file:
        if fits_one_file(model):
            file.write(to_proto(model).SerializeToString(deterministic=True))
            return
        tensors = _weights(model)
        location = _data_file_name(path, tensors.values())
        with atomic_write(path.with_name(location), inputs=protected) as data:
            external = {value: {"location": location} | _append(data, tensor) for value, tensor in tensors.items()}
            file.write(_message(model, external).SerializeToString(deterministic=True))
            file.flush()  # A full disk must show before the data file appears.


def _data_file_name(path: Path, tensors: Iterable[ir.TensorProtocol]) -> str:
    """Two files cannot be replaced at once, so the name follows the contents and an earlier model keeps its weights."""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.tobytes())
    return f"{path.name}.{digest.hexdigest()[:12]}.data"


def _append(data: BinaryIO, tensor: ir.TensorProtocol) -> dict[str, object]:
    data.write(bytes(-data.tell() % _ALIGNMENT))
    offset = data.tell()
    return {"offset": offset, "length": data.write(tensor.tobytes())}

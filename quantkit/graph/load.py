"""Loads a model, and refuses with the reason what cannot be one."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from quantkit.data.dataset import InputSpec
from quantkit.errors import ModelError
from quantkit.graph.cutting import cut
from quantkit.graph.downgrade import downgrade
from quantkit.graph.edit import all_graphs, all_nodes, attribute, constant, is_op, name_of, rank, values_read
from quantkit.graph.fixing import named_shapes, set_input_shapes
from quantkit.graph.limits import check_graph_size, check_tensor_size
from quantkit.graph.names import make_names_unique
from quantkit.graph.patterns import integers
from quantkit.graph.pixels import recorded_pixels
from quantkit.graph.qdq import is_qdq, qoperator_of
from quantkit.graph.read import from_proto, read_file
from quantkit.graph.shapes import infer_shapes
from quantkit.graph.tflite.read import TfliteFile, cut_to_model, is_tflite, tflite_file, to_model
from quantkit.graph.traits import PREPARING_OPS
from quantkit.graph.weights import read_weights

ModelSource = str | os.PathLike[str] | onnx.ModelProto | ir.Model

OLDEST_OPSET = 7
_SOURCE_FILES = "quantkit.source_files"
# These scale their activations at run time, or not at all.
UNSCALED_INTEGER_OPS = ("ConvInteger", "DynamicQuantize", "MatMulInteger", "MatMulNBits")


def load(source: ModelSource, outputs: Sequence[str] = (), shapes: Sequence[str] = ()) -> ir.Model:
    """A validated copy of a model, which shares its weights with the source where it can.

    Functions are inlined, nodes are sorted, names are unique, constants are dense initializers and not inputs, and
    types and shapes are inferred. The ops and the opset stay as they were, unless ONNX Runtime needs a lower one.
    `outputs` and `shapes` are those of --outputs and --shape.
    """
    path = None
    if isinstance(source, ir.Model):
        model = source.clone()
        check_graph_size(len(all_nodes(model.graph)), 0)
    elif isinstance(source, onnx.ModelProto):
        model = from_proto(source)
    elif isinstance(source, str | os.PathLike):
        path = Path(source)
        model = _from_tflite(path, outputs, shapes) if is_tflite(path) else from_proto(read_file(path))
    else:
        raise ModelError(f"A model is a path, an onnx.ModelProto or an onnx_ir.Model, not {type(source).__name__}.")
    _inline_functions(model)
    _settle_opsets(model)
    files = read_weights(model, path)
    model.graph.meta[_SOURCE_FILES] = [*([path] if path else source_files(model)), *files]
    _settle_interface(model.graph)
    _sort(model.graph)
    make_names_unique(model.graph)
    infer_shapes(model)
    downgrade(model)
    if model.functions:
        return load(model, outputs, shapes)
    if shapes:
        set_input_shapes(model, named_shapes(shapes, list(map(name_of, model.graph.inputs))))
    return cut(model, outputs) if outputs else model


def _from_tflite(path: Path, outputs: Sequence[str], shapes: Sequence[str]) -> ir.Model:
    file = TfliteFile.of(path.read_bytes(), str(path), shapes)
    return cut_to_model(file, outputs) if outputs else to_model(file)


def _settle_opsets(model: ir.Model) -> None:
    opsets = model.opset_imports
    if "ai.onnx" in opsets:
        opsets[""] = opsets.pop("ai.onnx")
    if opsets.get("", 0) < OLDEST_OPSET:
        raise ModelError(
            f"The model has opset {opsets.get('', 'none')}, and the oldest that can be run is {OLDEST_OPSET}. "
            "Export it again, or upgrade it with onnx.version_converter."
        )


def _inline_functions(model: ir.Model) -> None:
    if not model.functions:
        return
    for function in model.functions.values():
        # ONNX requires the ops of a function to mean the same under the model's opsets.
        function.opset_imports.update(model.opset_imports)
    try:
        InlinePass()(model)
    except (ir.passes.PassError, ValueError) as error:
        raise ModelError(f"The model's functions cannot be inlined: {error}. Export it without them.") from error
    model.functions.clear()


def _settle_interface(graph: ir.Graph) -> None:
    inputs = [value for value in graph.inputs if not value.is_initializer()]
    graph.inputs.clear()
    graph.inputs.extend(inputs)
    if not graph.outputs:
        raise ModelError("The model has no outputs. Export it again.")
    for value in inputs:
        if value.dtype in (None, ir.DataType.UNDEFINED):
            raise ModelError(f"The model does not give the type of its input {value.name!r}. Export it again.")
        check_tensor_size(value.name, value.shape or ())
    for value in [*inputs, *graph.outputs]:
        # Paddle's exporter writes -1 for a free size.
        if value.shape is not None and any(isinstance(size, int) and size < 0 for size in value.shape):
            value.shape = ir.Shape([None if isinstance(size, int) and size < 0 else size for size in value.shape])


def _sort(graph: ir.Graph) -> None:
    in_order = True
    for inner in all_graphs(graph):
        seen: set[ir.Node | None] = {None}
        for node in inner:
            read = values_read(node)
            _check_defined(read)
            in_order &= all(value.producer() in seen for value in read if value.graph is inner)
            seen.add(node)
        _check_defined(list(inner.outputs))
    try:
        if not in_order:
            graph.sort()
    except ValueError as error:
        raise ModelError("The model is not valid ONNX: its nodes form a cycle. Export it again.") from error


def _check_defined(values: list[ir.Value]) -> None:
    for value in values:
        if value.producer() is None and not value.is_graph_input() and not value.is_initializer():
            raise ModelError(f"The model is not valid ONNX: nothing computes {value.name!r}. Export it again.")


def source_files(model: ir.Model) -> list[Path]:
    """The model file and the external data files that a model was loaded from. No output may replace them."""
    return list(model.graph.meta.get(_SOURCE_FILES, ()))


def input_specs(model: ir.Model) -> list[InputSpec]:
    """The inputs that a sample must feed, with None for each free size."""
    specs, file, pixels = [], tflite_file(model), recorded_pixels(model.metadata_props)
    for value in model.graph.inputs:
        if not isinstance(value.type, ir.TensorType):
            raise ModelError(f"Input {value.name!r} is not a tensor. Export the model with tensors as inputs.")
        shape = None if value.shape is None else tuple(n if isinstance(n, int) else None for n in value.shape)
        if shape is not None and len(shape) == 3 and shape[0] != 1 and _gains_batch_axis(value):
            specs.append(InputSpec(name_of(value), value.type.dtype.numpy(), (1, *shape), batched=False))
        else:
            levels = file.inputs[name_of(value)].levels if file else None
            specs.append(InputSpec(name_of(value), value.type.dtype.numpy(), shape, True, _batch_axis(value), levels))
    return [replace(spec, pixels=pixels.get(spec.name)) for spec in specs]


def _batch_axis(value: ir.Value) -> int:
    """1 for what a recurrent op reads steps or layers first, or if axis 1 is as long as another input's axis 0."""
    if value.shape is None or len(value.shape) < 3 or value.graph is None:
        return 0
    if any(is_op(node, "GRU", "LSTM", "RNN") and not attribute(node, "layout") for node in value.consumers()):
        return 1
    first, second = value.shape[:2]
    # A size that is fixed or has no name may match by chance, as that of an image's one channel does.
    telling = len(value.shape) != 4 or (isinstance(second, ir.SymbolicDim) and second.value is not None)
    fronts = [other.shape[0] for other in value.graph.inputs if other is not value and other.shape and rank(other) != 1]
    return int(telling and isinstance(first, int) and second in fronts and first not in fronts)


def _gains_batch_axis(image: ir.Value) -> bool:
    """Whether the model itself puts an axis in front of this input, as detectors that take one image do."""
    pending, seen = [image], set[ir.Node]()
    while pending:
        for node in set(pending.pop().consumers()) - seen:
            seen.add(node)
            if is_op(node, "Unsqueeze") and integers(node, 1, "axes") in ((0,), (-4,)):
                return True
            if is_op(node, "Reshape") and (sizes := integers(node, 1)) and len(sizes) == 4 and sizes[0] == 1:
                return True
            if (is_op(node, *PREPARING_OPS) or is_qdq(node)) and rank(node.outputs[0]) == 3:
                pending.append(node.outputs[0])
    return False


def is_quantized(model: ir.Model) -> bool:
    """Whether the model has QDQ or integer operators, whichever tool put them there."""
    nodes = all_nodes(model.graph)
    return any(is_qdq(node) or qoperator_of(node) or node.op_type.startswith(UNSCALED_INTEGER_OPS) for node in nodes)


def fingerprint(model: ir.Model) -> str:
    """A SHA-256 of the ops, tensor names and weights of a loaded model. Metadata and storage do not count."""
    digest = hashlib.sha256()
    for graph in all_graphs(model.graph):
        for node in graph:
            wiring = [[value and value.name for value in values] for values in (node.inputs, node.outputs)]
            digest.update(repr((node.domain, node.op_type, wiring)).encode())
            for _, attr in sorted(node.attributes.items()):
                if attr.type not in (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS):
                    digest.update(ir.serde.serialize_attribute(attr).SerializeToString(deterministic=True))
        for name, value in sorted(graph.initializers.items()):
            array = np.asarray(constant(value))
            digest.update(repr((name, array.shape)).encode())
            is_text = value.dtype == ir.DataType.STRING
            digest.update(repr(array.tolist()).encode() if is_text else array.ravel().view(np.uint8).data)
    return digest.hexdigest()

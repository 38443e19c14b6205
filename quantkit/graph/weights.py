"""Makes every constant of a model an initializer that is backed by a numpy array."""

from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass

from quantkit.errors import ModelError
from quantkit.graph.edit import all_graphs, all_nodes, describe, is_op
from quantkit.graph.limits import check_tensor_size

_CONSTANT_TYPES = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}


def _data_file(tensor: ir.ExternalTensor, model_file: Path | None) -> Path:
    where = f"Tensor {tensor.name!r} is stored in {str(tensor.location)!r}"
    if model_file is None and not tensor.base_dir:
        raise ModelError(f"{where}, and a model in memory does not say in which folder. Give the model's path.")
    folder = model_file.parent if model_file else Path(tensor.base_dir)
    path = (folder / tensor.location).resolve()
    # A download cache, such as Hugging Face's, links both the model and its data into one store.
    homes = [folder.resolve(), *([model_file.resolve().parent] if model_file else [])]
    if not any(map(path.is_relative_to, homes)):
        raise ModelError(f"{where}, which is outside the model's folder. Save the model with its data beside it.")
    if not path.is_file():
        raise ModelError(f"{where}, which is missing from {folder}. Copy it there with the model.")
    if path.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
        raise ModelError(f"{where}, which is truncated or a Git LFS pointer. Download it again, or `git lfs pull`.")
    return path


class _Reader:
    """Reads each tensor once: protobuf would copy the bytes on every access. External data is mapped, not copied."""

    def __init__(self, model_file: Path | None) -> None:
        self._model_file = model_file
        self._mapped: dict[Path, np.memmap] = {}

    @property
    def files(self) -> list[Path]:
        return list(self._mapped)

    def read(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        check_tensor_size(tensor.name, tensor.shape)
        if tensor.dtype == ir.DataType.STRING:
            return tensor
        try:
            array = self._map(tensor) if isinstance(tensor, ir.ExternalTensor) else tensor.numpy()
            if array.shape != tensor.shape.numpy():
                raise ValueError(f"its data does not fill the shape {tensor.shape}")
        except ModelError:
            raise
        except (AssertionError, OSError, TypeError, ValueError) as error:
            raise ModelError(f"Tensor {tensor.name!r} cannot be read: {error}. Export the model again.") from error
        return ir.Tensor(array, tensor.dtype, name=tensor.name)

    def _map(self, tensor: ir.ExternalTensor) -> np.ndarray:
        path, start = _data_file(tensor, self._model_file), tensor.offset or 0
        if tensor.size == 0:
            return np.zeros(tensor.shape.numpy(), tensor.dtype.numpy())
        if path not in self._mapped:
            self._mapped[path] = np.memmap(path, mode="r")
        data = np.asarray(self._mapped[path][start : start + tensor.nbytes])
        if tensor.dtype.bitwidth < 8:
            return ir.PackedTensor(data, tensor.dtype, shape=tensor.shape).numpy()
        return np.require(data.view(tensor.dtype.numpy()).reshape(tensor.shape.numpy()), requirements="A")


def _hold_as_tensor(node: ir.Node) -> None:
    """The pass could lift numbers too, but would then also take strings, and fail on those that are not ASCII."""
    if len(node.attributes) != 1 or len(node.outputs) != 1:
        raise ModelError(f"The model is not valid ONNX: {describe(node)} must hold one value. Export it again.")
    if (name := next(iter(node.attributes))) in _CONSTANT_TYPES and not node.outputs[0].is_graph_output():
        array = np.array(node.attributes.pop(name).value, _CONSTANT_TYPES[name])
        node.attributes["value"] = ir.AttrTensor("value", ir.Tensor(array))


def read_weights(model: ir.Model, model_file: Path | None) -> list[Path]:
    """Read the model's tensors, and return the external data files that they came from."""
    reader = _Reader(model_file)
    for node in all_nodes(model.graph):
        if is_op(node, "Constant"):
            _hold_as_tensor(node)
        for attr in [attr for attr in node.attributes.values() if attr.type == ir.AttributeType.TENSOR]:
            node.attributes[attr.name] = ir.AttrTensor(attr.name, reader.read(attr.as_tensor()))
    LiftConstantsToInitializersPass(size_limit=0)(model)
    for graph in all_graphs(model.graph):
        for value in graph.initializers.values():
            if value.const_value is None:
                raise ModelError(f"Initializer {value.name!r} has no data. Load the model with its weights.")
            value.const_value = tensor = reader.read(value.const_value)
            value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
    return reader.files

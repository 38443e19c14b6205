"""From a .tflite file to a QDQ model that computes the same."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from quantkit.errors import ModelError
from quantkit.graph.edit import remove_unused
from quantkit.graph.record import TARGET_KEY
from quantkit.graph.shapes import infer_node
from quantkit.graph.tflite.flatbuffer import MAGIC, as_damage, decode
from quantkit.graph.tflite.network import CHANNELS_FIRST, CHANNELS_LAST, Network, Tensor, needed
from quantkit.graph.tflite.operators import RULES
from quantkit.graph.tflite.reading import Reading, held_order
from quantkit.numerics.affine import Affine

_FILE_KEY = "quantkit.tflite_file"
_OPSETS = {"": 20}


@dataclass(frozen=True)
class End:
    """What a model makes of one input or output of a file.

    `moved` puts the file's last axis second. With `real`, levels become the float32 values that they stand for.
    """

    key: str
    tensor: Tensor
    shape: tuple[int, ...]
    moved: bool = False
    real: bool = False

    @property
    def levels(self) -> Affine | None:
        """The quantizer, if the model has this end as levels."""
        return None if self.real else self.tensor.affine

    @property
    def dtype(self) -> str:
        return "float32" if self.real and self.tensor.affine else self.tensor.dtype


@dataclass(frozen=True)
class TfliteFile:
    """The file behind a model, and its ends by the model's names for them."""

    name: str
    contents: bytes
    network: Network
    inputs: Mapping[str, End]
    outputs: Mapping[str, End]

    @classmethod
    def of(cls, contents: bytes, name: str) -> "TfliteFile":
        """With the ends as the file has them."""
        network = decode(contents, name)
        sides = network.inputs, network.outputs
        return cls(name, contents, network, *({key: End(key, t, t.shape) for key, t in side.items()} for side in sides))


def is_tflite(path: Path) -> bool:
    """By its first bytes, or else by its name."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(8)[4:] == MAGIC or path.suffix.lower() == ".tflite"


def tflite_file(model: ir.Model) -> TfliteFile | None:
    """The file that a model was read from, if that is a .tflite one."""
    return model.graph.meta.get(_FILE_KEY)


def to_model(file: TfliteFile) -> ir.Model:
    """Inner tensors keep their names, and have their channels first."""
    with as_damage(file.name):
        graph = _graph(file)
    graph.meta[_FILE_KEY] = file
    # Of the runtimes that read such files, the engine follows Arm NN.
    return ir.Model(graph, ir_version=9, metadata_props={TARGET_KEY: "acl"} | file.network.metadata)


def _graph(file: TfliteFile) -> ir.Graph:
    operators, ends = needed(file.network.operators, file.network.outputs.values()), {*file.inputs, *file.outputs}
    state, unnamed = Reading([*ends, *(t.name for each in operators for t in each.outputs)]), set(ends)
    inputs = [_input(state, name, end) for name, end in file.inputs.items()]
    for operator in operators:
        if operator.kind not in RULES:
            raise ModelError(f"{file.name} has the operator {operator.kind}, which quantkit cannot read.")
        state.stem, first = operator.outputs[0].name, len(state.nodes)
        results = RULES[operator.kind](state, operator)
        for tensor, result in zip(operator.outputs, results if isinstance(results, list) else [results], strict=True):
            result = state.clamped(result, operator.options.get("fusedActivationFunction", 0))
            if tensor.name and tensor.name not in unnamed and result.producer() in state.nodes[first:]:
                result.name = tensor.name
                unnamed.add(tensor.name)
            state.values[tensor], state.sources[tensor] = state.rounded(result, tensor), operator
    outputs = [_output(state, name, end) for name, end in file.outputs.items()]
    graph = ir.Graph(inputs, outputs, nodes=state.nodes, initializers=state.constants, opset_imports=_OPSETS)
    try:
        for node in graph:
            infer_node(node, _OPSETS)
    except ModelError as error:
        raise ValueError("an operator has operands of the wrong type") from error
    for tensor, value in state.values.items():
        if value.shape is None or list(value.shape) != held_order(tensor.shape).tolist():
            raise ValueError(f"{tensor.name} does not have the shape that its operator gives")
    remove_unused(graph)
    return graph


def _input(state: Reading, name: str, end: End) -> ir.Value:
    tensor, state.stem = end.tensor, name
    x = given = ir.Value(
        name=name, type=ir.TensorType(ir.DataType.from_numpy(np.dtype(end.dtype))), shape=ir.Shape(end.shape)
    )
    if end.levels and tensor.quantization:
        x = state.levels("DequantizeLinear", x, tensor.quantization, tensor.dtype)
    if end.moved and len(end.shape) != 4:
        x = state.op("Transpose", x, perm=(0, *range(2, len(end.shape)), 1))
    elif len(end.shape) == 4 and not end.moved:
        x = state.op("Transpose", x, perm=CHANNELS_FIRST)
    state.values[tensor] = x if x is given and not end.real else state.rounded(x, tensor)
    return given


def _output(state: Reading, name: str, end: End) -> ir.Value:
    tensor, state.stem, rank = end.tensor, name, len(end.tensor.shape)
    x = state.value(tensor)
    if rank == 4 and not end.moved:
        x = state.op("Transpose", x, perm=CHANNELS_LAST)
    elif rank != 4 and end.moved:
        x = state.op("Transpose", x, perm=(0, rank - 1, *range(1, rank - 1)))
    if len(end.shape) != rank:
        x = state.op("Reshape", x, end.shape)
    if end.levels and tensor.quantization:
        x = state.levels("QuantizeLinear", x, tensor.quantization, tensor.dtype)
    if x.producer() is None or (x.uses() and x is state.values[tensor]) or x.meta.get("is_output"):
        x = state.op("Identity", x)
    x.name, x.meta["is_output"] = name, True
    return x

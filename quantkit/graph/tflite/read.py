"""From a .tflite file to a model that computes the same: a QDQ one, or a float one."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from quantkit.data.pixels import Pixels, channel_axis
from quantkit.errors import ModelError
from quantkit.graph.cutting import check_names
from quantkit.graph.edit import remove_unused
from quantkit.graph.fixing import named_shapes
from quantkit.graph.pixels import recorded_pixels
from quantkit.graph.record import TARGET_KEY
from quantkit.graph.rescaling import read_factors
from quantkit.graph.tflite.flatbuffer import MAGIC, as_damage, decode
from quantkit.graph.tflite.layouts import Layout, recorded_layouts
from quantkit.graph.tflite.network import CHANNELS_FIRST, CHANNELS_LAST, Network, Operator, Tensor, needed
from quantkit.graph.tflite.operators import RULES
from quantkit.graph.tflite.reading import Reading, Unreadable, held_axis, held_order
from quantkit.graph.tflite.simplify import simplified
from quantkit.graph.tflite.sizes import settle_sizes
from quantkit.numerics.affine import Affine, Array

_FILE_KEY = "quantkit.tflite_file"
_ENDS_KEY = "quantkit.tflite_ends.v1"
_OPSET, _INT16_OPSET = 20, 21


@dataclass(frozen=True)
class End:
    """What a model makes of one input or output of a file.

    `moved` puts the file's last axis second. With `real`, levels become the float32 values that they stand for. For
    an input that takes the camera's bytes, those are the values that `pixels` makes of them.
    """

    key: str
    tensor: Tensor
    shape: tuple[int, ...]
    moved: bool = False
    real: bool = False
    pixels: Pixels | None = None

    @property
    def levels(self) -> Affine | None:
        """The quantizer, if the model has this end as levels."""
        return None if self.real else self.tensor.affine

    @property
    def dtype(self) -> str:
        return "float32" if self.real and self.tensor.affine else self.tensor.dtype

    def to_file(self, x: Array) -> Array:
        """The model's input as the file takes it."""
        x = np.moveaxis(x, 1, -1) if self.moved else x
        if self.real and self.tensor.affine:
            x = self.tensor.affine.quantize(self.pixels.as_real(x) if self.pixels else x)
        return np.asarray(x, order="C")

    def from_file(self, y: Array) -> Array:
        """The file's output as the model gives it. Its size may depend on the data."""
        y = self.tensor.affine.dequantize(y) if self.real and self.tensor.affine else y
        y = np.moveaxis(y, -1, 1) if self.moved else y
        return y.reshape(self.shape) if y.size == math.prod(self.shape) else y


@dataclass(frozen=True)
class TfliteFile:
    """The file behind a model, and its ends by the model's names for them."""

    name: str
    contents: bytes
    network: Network
    inputs: Mapping[str, End]
    outputs: Mapping[str, End]

    @classmethod
    def of(cls, contents: bytes, name: str, shapes: Sequence[str] = ()) -> "TfliteFile":
        """With the ends as the file has them. `shapes` fix free sizes, and are spelled as for --shape."""
        network = decode(contents, name)
        with as_damage(name):
            settle_sizes(network, contents, named_shapes(shapes, list(network.inputs)), name)
            pixels = recorded_pixels(network.metadata)
        read_factors(network.metadata)  # Where that record is damaged, the weights may be too.
        inputs = {key: End(key, t, t.shape, pixels=pixels.get(key)) for key, t in network.inputs.items()}
        return cls(name, contents, network, inputs, {key: End(key, t, t.shape) for key, t in network.outputs.items()})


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
    return ir.Model(graph, ir_version=10, metadata_props={TARGET_KEY: "acl"} | file.network.metadata)


def cut_to_model(file: TfliteFile, names: Sequence[str]) -> ir.Model:
    """A float file up to these tensors, which have their axes as the file has them. The rest need not be readable."""
    network = file.network
    operators = simplified(network)
    computed = {tensor.name: tensor for each in operators for tensor in each.outputs} | network.outputs
    check_names(names, computed, {*network.inputs, *(t.name for each in operators for t in each.inputs if t)})
    outputs = {name: computed[name] for name in names}
    ends = {name: End(name, tensor, tensor.shape) for name, tensor in outputs.items()}
    model = to_model(replace(file, network=replace(network, outputs=outputs), outputs=ends))
    detach(model)
    return model


def detach(model: ir.Model) -> None:
    """Make a model that was read from a float file stand on its own, with a record of the ends that it must keep."""
    file = model.graph.meta.pop(_FILE_KEY)
    model.metadata_props.pop(TARGET_KEY)
    for key in file.network.metadata:  # They state what that file needs of a runtime.
        model.metadata_props.pop(key, None)
    ends = {**file.inputs, **file.outputs}
    model.metadata_props[_ENDS_KEY] = json.dumps({name: end.tensor.name for name, end in ends.items()})


def kept_ends(model: ir.Model) -> dict[str, str] | None:
    """For a model that stems from a .tflite file: the name of the tensor that each end had there."""
    return json.loads(model.metadata_props[_ENDS_KEY]) if _ENDS_KEY in model.metadata_props else None


def _graph(file: TfliteFile) -> ir.Graph:
    operators = simplified(file.network)
    tensors = [tensor for each in operators for tensor in (*each.inputs, *each.outputs) if tensor]
    opsets = {"": _INT16_OPSET if any(tensor.dtype == "int16" for tensor in tensors) else _OPSET}
    ends = {*file.inputs, *file.outputs}
    state, taken = Reading([*ends, *(tensor.name for tensor in tensors)], opsets), set(ends)
    inputs = [_input(state, name, end) for name, end in file.inputs.items()]
    for operator in operators:
        try:
            _read(state, operator, taken)
        except Unreadable as reason:
            found = f"{file.name} has the operator {operator.kind}, which quantkit cannot read"
            raise ModelError(f"{': '.join([found, *reason.args])}.{_way_out(file.network, operators)}") from None
    outputs = [_output(state, name, file) for name in file.outputs]
    graph = ir.Graph(inputs, outputs, nodes=state.nodes, initializers=state.constants, opset_imports=opsets)
    remove_unused(graph)
    return graph


def _read(state: Reading, operator: Operator, taken: set[str]) -> None:
    """A result takes its tensor's name, unless that is `taken`."""
    if operator.kind not in RULES:
        raise Unreadable
    state.stem, first = operator.outputs[0].name, len(state.nodes)
    results = RULES[operator.kind](state, operator)
    for tensor, result in zip(operator.outputs, results if isinstance(results, list) else [results], strict=True):
        result = state.clamped(result, operator.options.get("fusedActivationFunction", 0))
        if result.shape is None or list(result.shape) != held_order(tensor.shape).tolist():
            raise ValueError(f"{tensor.name} does not have the shape that its operator gives")
        if tensor.name and tensor.name not in taken and result.producer() in state.nodes[first:]:
            result.name = tensor.name
            taken.add(tensor.name)
        state.values[tensor], state.sources[tensor] = state.rounded(result, tensor), operator


def _way_out(network: Network, operators: list[Operator]) -> str:
    """The outputs that need no unknown operator, if there are any."""
    known = [
        key
        for key, tensor in network.outputs.items()
        if all(each.kind in RULES for each in needed(operators, [tensor]))
    ]
    some = 0 < len(known) < len(network.outputs)
    return f" `quantize --outputs {','.join(known)}` takes the outputs that do without it." if some else ""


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
    if end.real and end.pixels and not end.pixels.is_plain:
        x = _as_real(state, x, end.pixels, tensor.shape)
    state.values[tensor] = x if x is given and not end.real else state.rounded(x, tensor)
    return given


def _as_real(state: Reading, x: ir.Value, pixels: Pixels, shape: tuple[int, ...]) -> ir.Value:
    """`Pixels.as_real` as nodes."""
    axis, rank = channel_axis(shape), len(shape)
    for op_type, numbers in zip(("Mul", "Add"), pixels.to_real, strict=True):
        x = state.op(op_type, x, numbers.reshape(-1, *(1,) * (rank - 1 - held_axis(axis, rank))))
    return state.op("Gather", x, [2, 1, 0], axis=held_axis(axis, rank)) if pixels.bgr else x


def _output(state: Reading, name: str, file: TfliteFile) -> ir.Value:
    end = file.outputs[name]
    tensor, state.stem, rank = end.tensor, name, len(end.tensor.shape)
    x, layout = state.value(tensor), recorded_layouts(file.network.metadata).get(end.key, Layout())
    # Without the output that says how much of a padded one counts, the model gives only that much.
    if layout.count and layout.padded_axis is not None and layout.count not in file.outputs:
        count = state.op("Reshape", state.cast(state.value(file.network.outputs[layout.count]), "int64"), [1])
        x = state.op("Slice", x, [0], count, [held_axis(layout.padded_axis, rank)])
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

"""A file's inputs and outputs: their names, orders of axes and types."""

from collections.abc import Container
from dataclasses import replace

import onnx_ir as ir

from quantkit.data.pixels import Pixels
from quantkit.graph.edit import name_of
from quantkit.graph.levels import signed
from quantkit.graph.tflite.network import CHANNELS_LAST, Network, Quantization, Tensor
from quantkit.options.quantization import IoType
from quantkit.targets.tflite.conversion import INNER_TYPES, Conversion, shape_of
from quantkit.targets.tflite.emitter import Held


def add_input(state: Conversion, value: ir.Value, moved: bool, pixels: Pixels | None) -> Tensor:
    """With `moved`, the channels go last. With `pixels`, it takes the camera's bytes, whatever reads it."""
    state.stem, shape, dtype = name_of(value), shape_of(value), _type_of(value)
    order = CHANNELS_LAST if moved else tuple(range(len(shape)))
    tensor = Tensor(name_of(value), tuple(shape[axis] for axis in order), dtype)
    if pixels:
        tensor.dtype, tensor.quantization = "uint8", Quantization.of(pixels.affine)
    inner = (
        state.converted(tensor, signed(pixels.affine)) if pixels else state.cast(tensor, INNER_TYPES.get(dtype, dtype))
    )
    state.held[value] = Held(inner, order)
    state.named.add(tensor)
    return tensor


def add_output(state: Conversion, value: ir.Value, moved: bool, ends: Container[str]) -> Tensor:
    """`ends` are the names of all inputs and outputs."""
    x, state.stem = state.operand(value), name_of(value)
    tensor = state.arranged(x, CHANNELS_LAST if moved else range(len(x.order)))
    if (affine := tensor.affine) is None:
        # Neither LiteRT Micro nor an Ethos-U can make int64.
        narrow = state.io_type != "float32" and tensor.dtype == "int32"
        tensor = tensor if narrow else state.cast(tensor, _type_of(value))
    elif state.io_type == "float32":
        tensor = state.converted(tensor, None)
    elif state.io_type == "uint8" and affine.dtype == "int8":
        tensor = state.converted(tensor, replace(affine, zero_point=affine.zero_point + 128, dtype="uint8"))
    # An input, a constant or another output cannot take the name.
    if tensor.data is not None or (tensor.name != value.name and tensor.name in ends):
        tensor = state.copy(tensor, tensor.shape)
    tensor.name = name_of(value)
    state.named.add(tensor)
    return tensor


def _type_of(value: ir.Value) -> str:
    return value.dtype.numpy().name if value.dtype else "float32"


def take_levels(network: Network, name: str, io_type: IoType) -> None:
    """Let the caller do what the input's QUANTIZE does, if nothing else reads the input."""
    tensor = network.inputs[name]
    if io_type == "float32" or tensor.quantization:
        return
    readers = [operator for operator in network.operators if tensor in operator.inputs]
    if [operator.kind for operator in readers] != ["QUANTIZE"] or readers[0].outputs[0] in network.outputs.values():
        return
    (levels,) = readers[0].outputs
    if io_type == "int8" or levels.dtype == "int16":
        network.operators.remove(readers[0])
        network.inputs[name], levels.name = levels, name
    elif levels.quantization:
        tensor.dtype = io_type
        tensor.quantization = replace(levels.quantization, zero_point=levels.quantization.zero_point + 128)

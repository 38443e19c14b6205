"""From a QDQ model with fixed shapes to a network of builtin operators."""

from collections.abc import Collection, Container, Mapping
from dataclasses import replace

import onnx_ir as ir

from quantkit.data.inputs import CHANNEL_COUNTS
from quantkit.errors import ModelError
from quantkit.graph.edit import describe, is_op, name_of
from quantkit.graph.tflite.network import CHANNELS_LAST, Network, Tensor, needed
from quantkit.options.quantization import IoType
from quantkit.targets.tflite import elementwise, layers, movement, pools, quantizers, reductions, resize, selection
from quantkit.targets.tflite.concatenations import with_safe_concatenations
from quantkit.targets.tflite.conversion import Conversion, Rule, shape_of
from quantkit.targets.tflite.emitter import Held, NoForm, require
from quantkit.targets.tflite.runtimes import ARM_NN, DeviceRuntime

_MODULES = (elementwise, layers, movement, pools, quantizers, reductions, resize, selection)
RULES: Mapping[str, Rule] = {
    "Conv": layers.conv,
    "ConvTranspose": layers.conv_transpose,
    "Gemm": layers.fully_connected,
    "MatMul": layers.mat_mul,
    **dict.fromkeys(elementwise.BINARY, elementwise.binary),
    **dict.fromkeys(elementwise.FLOAT_FORMS, elementwise.in_float),
    **dict.fromkeys(("Sigmoid", "Softmax", "Tanh"), elementwise.squash),
    **dict.fromkeys(("Clip", "Relu"), elementwise.clip),
    "LeakyRelu": elementwise.leaky_relu,
    "PRelu": elementwise.prelu,
    "GlobalAveragePool": reductions.global_average_pool,
    **dict.fromkeys((*reductions.REDUCTIONS, "ReduceL2"), reductions.reduce),
    **dict.fromkeys(("InstanceNormalization", "LayerNormalization"), reductions.normalization),
    "ArgMax": reductions.arg_max,
    **{op: rule for module in _MODULES for op, rule in getattr(module, "RULES", {}).items()},
}


def to_network(
    model: ir.Model,
    io_type: IoType = "float32",
    runtimes: Collection[DeviceRuntime] = tuple(DeviceRuntime),
    rules: Mapping[str, Rule] = RULES,
) -> Network:
    """The network in forms that suit these runtimes. Images come in and go out with their channels last.

    An end that float nodes compute on stays float32, and with an integer `io_type` one of 16 bits stays int16.
    """
    graph, state = model.graph, Conversion(model.graph, runtimes)
    inputs = {name_of(value): _input(state, value) for value in graph.inputs}
    for node in graph:
        state.stem = name_of(node.outputs[0])
        try:
            require(not node.domain and node.op_type in rules, "no builtin operator computes it")
            if node.outputs[0] not in state.held:  # It is, if the operator before took this node in.
                rules[node.op_type](state, node)
        except NoForm as reason:
            raise ModelError(
                f"A .tflite file cannot hold {describe(node)}: {reason}. Cut the model before that node, as "
                "onnx.utils.extract_model does, and do the rest in your program; or write an .onnx file."
            ) from None
    ends = {*inputs, *map(name_of, graph.outputs)}
    outputs = {name_of(value): _output(state, value, io_type, ends) for value in graph.outputs}
    operators = needed(state.operators, outputs.values())
    if state.serves(ARM_NN):
        operators = with_safe_concatenations(state, operators, outputs.values())
    network = Network(inputs, outputs, operators, dict(model.metadata_props))
    if io_type != "float32":
        for name in inputs:
            _take_levels(network, name, io_type)
    return network


def _input(state: Conversion, value: ir.Value) -> Tensor:
    shape, dtype = shape_of(value), value.dtype.numpy().name if value.dtype else "float32"
    order = CHANNELS_LAST if _has_other_shape(shape) and _is_channels_first(value) else tuple(range(len(shape)))
    tensor = Tensor(name_of(value), tuple(shape[axis] for axis in order), dtype)
    state.held[value] = Held(tensor, order)
    state.named.add(tensor)
    return tensor


def _has_other_shape(shape: tuple[int, ...]) -> bool:
    """Whether moving the channels would show. Where it would not, nobody could tell which layout a file has."""
    return len(shape) == 4 and len(set(shape[1:])) > 1


def _is_channels_first(image: ir.Value) -> bool:
    """Whether a convolution reads the input in its own order of axes, or else whether its shape looks so."""
    pending, seen = [image], set[ir.Node]()
    while pending:
        for node in (node for node in pending.pop().consumers() if node not in seen):
            seen.add(node)
            if is_op(node, "Conv", "ConvTranspose"):
                return True
            pending += () if is_op(node, "Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze") else node.outputs
    return shape_of(image)[1] in CHANNEL_COUNTS and shape_of(image)[3] not in CHANNEL_COUNTS


def _output(state: Conversion, value: ir.Value, io_type: IoType, ends: Container[str]) -> Tensor:
    x, state.stem = state.operand(value), name_of(value)
    is_image = x.order == CHANNELS_LAST and _has_other_shape(x.shape)
    tensor = x.tensor if is_image else state.arranged(x, range(len(x.order)))
    if io_type == "float32":
        tensor = state.converted(tensor, None)
    elif io_type == "uint8" and (affine := tensor.affine) and affine.dtype == "int8":
        tensor = state.converted(tensor, replace(affine, zero_point=affine.zero_point + 128, dtype="uint8"))
    # An input, a constant or another output cannot take the name.
    if tensor.data is not None or (tensor.name != value.name and tensor.name in ends):
        tensor = state.move("RESHAPE", tensor, [state.integers(tensor.shape)], tensor.shape, newShape=tensor.shape)
    tensor.name = name_of(value)
    state.named.add(tensor)
    return tensor


def _take_levels(network: Network, name: str, io_type: IoType) -> None:
    """Let the caller do what the input's QUANTIZE does, if nothing else reads the input."""
    tensor = network.inputs[name]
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

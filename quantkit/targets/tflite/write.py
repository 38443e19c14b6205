"""From a QDQ model with fixed shapes to a network of builtin operators."""

from collections.abc import Collection, Mapping

import onnx_ir as ir

from quantkit.graph.edit import name_of
from quantkit.graph.pixels import recorded_pixels
from quantkit.graph.tflite.layouts import Layout, layouts_record
from quantkit.graph.tflite.network import Network, needed
from quantkit.graph.tflite.read import kept_ends
from quantkit.options.quantization import IoType
from quantkit.targets.tflite import (
    elementwise,
    indexing,
    layers,
    logic,
    movement,
    norms,
    pools,
    products,
    quantizers,
    reductions,
    resize,
    selection,
    sorting,
)
from quantkit.targets.tflite.arm_nn import with_safeguards
from quantkit.targets.tflite.conversion import Conversion, Rule
from quantkit.targets.tflite.emitter import require
from quantkit.targets.tflite.ends import add_input, add_output, take_levels
from quantkit.targets.tflite.images import image_layouts
from quantkit.targets.tflite.kept_tokens import with_early_slices
from quantkit.targets.tflite.refusal import refusal
from quantkit.targets.tflite.runtimes import ARM_NN, DeviceRuntime
from quantkit.targets.tflite.spelling.spell import spell

_MODULES = (
    *(elementwise, indexing, layers, logic, movement, norms, pools, products, quantizers, reductions),
    *(resize, selection, sorting),
)
RULES: Mapping[str, Rule] = {op: rule for module in _MODULES for op, rule in module.RULES.items()}


def to_network(
    model: ir.Model,
    io_type: IoType = "float32",
    runtimes: Collection[DeviceRuntime] = tuple(DeviceRuntime),
    rules: Mapping[str, Rule] = RULES,
) -> Network:
    """The network in forms that suit these runtimes. Images come in and go out with their channels last.

    An end that float nodes compute on stays float32, and with an integer `io_type` one of 16 bits stays int16.
    """
    spelled, tensor_names = spell(model, runtimes), kept_ends(model)
    graph, written = spelled.model.graph, set[ir.Node]()
    state = Conversion(graph, runtimes, io_type)
    # A model that was read from a .tflite file keeps that file's ends. Few of those have their channels first.
    images = {name: own for name, own in image_layouts(graph).items() if own == "NHWC" or not tensor_names}
    layouts = {name: Layout("NHWC", own) for name, own in images.items()} | spelled.padded_outputs
    moved = {name for name, layout in layouts.items() if layout.moved}
    pixels = recorded_pixels(model.metadata_props)
    inputs = {name_of(x): add_input(state, x, x.name in moved, pixels.get(name_of(x))) for x in graph.inputs}
    for node in spelled.nodes():
        state.stem = name_of(node.outputs[0])
        with spelled.trying(node):
            require(not node.domain and node.op_type in rules, "no builtin operator computes it")
            if node.outputs[0] not in state.held:  # It is, if the operator before took this node in.
                rules[node.op_type](state, node)
            written.add(node)
    if len(written) < len(graph):
        raise refusal(graph, spelled.refused, written)
    ends = {*inputs, *map(name_of, graph.outputs)}
    outputs = {name_of(value): add_output(state, value, value.name in moved, ends) for value in graph.outputs}
    operators = needed(state.operators, outputs.values())
    operators = needed(with_early_slices(state, operators, outputs.values()), outputs.values())
    if state.serves(ARM_NN):
        operators = with_safeguards(state, operators, outputs.values())
    network = Network(inputs, outputs, operators, model.metadata_props | layouts_record(layouts))
    for name in inputs:
        take_levels(network, name, io_type)
    for name, tensor in (network.inputs | network.outputs).items():
        tensor.name = (tensor_names or {}).get(name, name)
    return network

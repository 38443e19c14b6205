"""Decides which nodes run in integers, and so which tensors are quantized."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

import onnx_ir as ir

from quantkit.graph.edit import (
    attribute,
    bodies,
    constant,
    is_float,
    is_op,
    name_of,
    optional_input,
    rank,
    sole_consumer,
    values_read,
)
from quantkit.quantization.layers import LAYER_OPS, Layer, why_not_a_layer
from quantkit.quantization.pointwise import Activation, activation_after, clamp_bounds, pointwise_nodes, variables
from quantkit.quantization.targets import Target

MOVING_OPS = (
    *("DepthToSpace", "Flatten", "Gather", "MaxPool", "Pad", "Reshape", "Resize", "Slice", "SpaceToDepth", "Split"),
    *("Squeeze", "Transpose", "Unsqueeze"),
)
HEAD = "it comes before the first integer layer"
TAIL = "it comes after the last integer layer"
NO_KERNEL = "it has no integer form"
ACTIVATION = "an activation between integer layers, which the engine runs as a table"


class Role(Enum):
    """How a node runs in integers."""

    LAYER = auto()  # Multiplies by integer weights.
    ARITHMETIC = auto()  # Computes new values, and rounds them to a scale of its own.
    MOVE = auto()  # Selects and arranges values, so that inputs and outputs share one scale.
    CLAMP = auto()  # A Relu or Clip that is merged into the node before it.


@dataclass
class Placement:
    """The integer nodes and the quantized tensors, each in the graph's order."""

    roles: dict[ir.Node, Role] = field(default_factory=dict)
    layers: list[Layer] = field(default_factory=list)
    tensors: dict[ir.Value, None] = field(default_factory=dict)
    activations: dict[ir.Value, Activation] = field(default_factory=dict)
    float_reasons: dict[ir.Node, str] = field(default_factory=dict)

    def operands(self, node: ir.Node) -> list[ir.Value]:
        """The inputs that a node reads as 8-bit levels."""
        return _operands(node) if self.roles.get(node) not in (None, Role.CLAMP) else []

    def result(self, value: ir.Value) -> ir.Value:
        """A node's output after the clamp that is merged into it, if any."""
        reader = sole_consumer(value)
        return reader.outputs[0] if reader is not None and self.roles.get(reader) is Role.CLAMP else value

    def before_clamp(self, value: ir.Value) -> ir.Value:
        """The inverse of `result`."""
        node = value.producer()
        return variables(node)[0] if node is not None and self.roles.get(node) is Role.CLAMP else value

    def rounds(self, value: ir.Value) -> bool:
        """Whether quantizing this tensor loses anything. What is only moved has been rounded before."""
        node = value.producer()
        return node is None or self.roles.get(node) is not Role.MOVE


def place(graph: ir.Graph, target: Target, excluded: Mapping[str, str]) -> Placement:
    """Quantize the layers and what lies between them. `excluded` gives, by node name, why a node must stay float.

    Whatever follows the last layers stays float. That is where detectors join boxes and scores, which no one scale
    could hold, and where little time is left to gain.
    """
    placement = Placement()
    pointwise = pointwise_nodes(graph)
    layers = {n for n in graph if is_op(n, *LAYER_OPS) and n.name not in excluded and why_not_a_layer(n) is None}
    leading = _values_leading_to(graph, layers)
    fed: set[ir.Value] = set()
    for node in graph:
        follows_layer = not fed.isdisjoint(values_read(node))
        if node in layers or follows_layer:
            fed.update(node.outputs)
        if node.name in excluded:
            placement.float_reasons[node] = excluded[name_of(node)]
        elif node in layers:
            placement.layers.append(Layer(node))
            _add(placement, node, Role.LAYER, excluded, _ends_in_float(placement.layers[-1], target, leading))
        elif node in placement.roles:
            continue
        elif is_op(node, *LAYER_OPS) or any(bodies(node)):
            placement.float_reasons[node] = "its bodies stay float" if any(bodies(node)) else str(why_not_a_layer(node))
        elif not follows_layer or leading.isdisjoint(node.outputs):
            placement.float_reasons[node] = TAIL if follows_layer else HEAD
        elif node not in pointwise and (role := _role(node)) and _worth_integers(placement, node, pointwise):
            _add(placement, node, role, excluded)
        else:
            placement.float_reasons[node] = ACTIVATION if node in pointwise else NO_KERNEL
    allowed = pointwise - placement.roles.keys()
    found = (activation_after(value, allowed) for value in placement.tensors)
    placement.activations = {activation.input: activation for activation in found if activation}
    return placement


def _values_leading_to(graph: ir.Graph, layers: set[ir.Node]) -> set[ir.Value]:
    leading: set[ir.Value] = set()
    for node in reversed(graph):
        if node in layers or not (leading.isdisjoint(node.outputs) or is_op(node, "Shape", "Size")):
            leading.update(values_read(node))
    return leading


def _ends_in_float(layer: Layer, target: Target, leading: set[ir.Value]) -> bool:
    if layer.channels_last:
        return True  # Its bias is a separate float Add, so rounding here would only add noise.
    depthwise = layer.groups > 1
    return layer.node.op_type in target.float_output_ops and layer.output not in leading and not depthwise


def _add(placement: Placement, node: ir.Node, role: Role, excluded: Mapping[str, str], to_float: bool = False) -> None:
    placement.roles[node] = role
    placement.tensors.update(dict.fromkeys(_operands(node)))
    if to_float:
        return
    clamp = sole_consumer(node.outputs[0])
    merges = role is Role.LAYER or is_op(node, "Add")
    if merges and clamp is not None and clamp_bounds(clamp) and clamp.name not in excluded:
        placement.roles[clamp] = Role.CLAMP
    placement.tensors.update(dict.fromkeys(map(placement.result, node.outputs)))


def _operands(node: ir.Node) -> list[ir.Value]:
    inputs = node.inputs if is_op(node, "Add", "Mul", "Concat") else node.inputs[:1]
    return [value for value in inputs if value is not None]


def _role(node: ir.Node) -> Role | None:
    """The role of a node between layers, if it has an integer form."""
    if node.domain or not all(is_float(value) and value.const_value is None for value in _operands(node)):
        return None
    if is_op(node, "Add", "Mul", "GlobalAveragePool"):
        return Role.ARITHMETIC
    if is_op(node, "AveragePool"):
        return Role.ARITHMETIC if set(attribute(node, "dilations", (1,))) == {1} else None
    if is_op(node, "Concat"):
        return Role.MOVE if attribute(node, "axis") in (1, 1 - (rank(node.outputs[0]) or 0)) else Role.ARITHMETIC
    if not is_op(node, *MOVING_OPS) or (is_op(node, "MaxPool") and len(node.outputs) > 1):
        return None
    if is_op(node, "Resize") and (attribute(node, "mode") == "cubic" or attribute(node, "extrapolation_value")):
        return None
    if is_op(node, "Pad") and (fill := optional_input(node, 2)) is not None:
        return Role.MOVE if (array := constant(fill)) is not None and not array.any() else None
    return Role.MOVE


def _worth_integers(placement: Placement, node: ir.Node, pointwise: set[ir.Node]) -> bool:
    """Between float nodes, an integer op would add rounding and conversions, and save nothing."""

    def is_near_integers(value: ir.Value) -> bool:
        while value not in placement.tensors and (source := value.producer()) in pointwise and source is not None:
            value = variables(source)[0]
        return value in placement.tensors

    return any(map(is_near_integers, _operands(node)))

"""Which nodes run in integers, and so which tensors are quantized."""

from dataclasses import dataclass, field
from enum import Enum, auto

import onnx_ir as ir

from quantkit.graph.activations import Activation, variables
from quantkit.graph.edit import is_op, sole_consumer
from quantkit.graph.layers import Layer
from quantkit.graph.traits import data_inputs
from quantkit.plan.activations import IntegerActivation
from quantkit.plan.upgrades import Kind


class Role(Enum):
    """How a node runs in integers."""

    LAYER = auto()  # Multiplies by integer weights.
    ARITHMETIC = auto()  # Computes new values, and rounds them to a scale of its own.
    MOVE = auto()  # Selects and arranges values, so that inputs and outputs share one scale.
    CLAMP = auto()  # A Relu or Clip that is merged into the node before it.


def operands_of(node: ir.Node) -> list[ir.Value]:
    """The tensors that a node would read as levels. In attention, both sides of a MatMul are."""
    return variables(node) if is_op(node, "MatMul") and len(variables(node)) == 2 else data_inputs(node)


@dataclass
class Placement:
    """The integer nodes and the quantized tensors, each in the graph's order."""

    roles: dict[ir.Node, Role] = field(default_factory=dict)
    layers: list[Layer] = field(default_factory=list)
    tensors: dict[ir.Value, None] = field(default_factory=dict)
    activations: dict[ir.Value, Activation] = field(default_factory=dict)
    float_reasons: dict[ir.Node, str] = field(default_factory=dict)
    # By output, the activations that run in integers, on a target that leaves none to tables.
    integer_activations: dict[ir.Value, IntegerActivation] = field(default_factory=dict)
    # The tensors that must hold their true values, with no channel factors.
    unscaled: set[ir.Value] = field(default_factory=set)
    # On such a target, the nodes between layers that are float only for want of an integer form.
    formless: list[ir.Node] = field(default_factory=list)
    # The tensors that must have 8 bits.
    narrow: set[ir.Value] = field(default_factory=set)
    # The tensors that have no static scale, since the layers that read them compute one at run time.
    run_time_scales: dict[ir.Value, Kind] = field(default_factory=dict)
    # The layers that do so although their input has a static scale for others. They read it as float nodes do.
    rescaling: set[ir.Node] = field(default_factory=set)

    def operands(self, node: ir.Node) -> list[ir.Value]:
        """The inputs that a node reads as levels."""
        return [] if self.roles.get(node) in (None, Role.CLAMP) or node in self.rescaling else operands_of(node)

    def result(self, value: ir.Value) -> ir.Value:
        """A node's output after the clamp that is merged into it, if any."""
        reader = sole_consumer(value)
        return reader.outputs[0] if reader is not None and self.roles.get(reader) is Role.CLAMP else value

    def before_clamp(self, value: ir.Value) -> ir.Value:
        """The inverse of `result`."""
        node = value.producer()
        return variables(node)[0] if node is not None and self.roles.get(node) is Role.CLAMP else value

    def comes_as_levels(self, value: ir.Value) -> bool:
        """Whether an integer node computes the tensor, so that it never exists in float."""
        node = value.producer()
        return node in self.roles and not (is_op(node, "MatMul") and self.roles[node] is Role.LAYER)

    def rounds(self, value: ir.Value) -> bool:
        """Whether quantizing this tensor loses anything. What is only moved has been rounded before."""
        node = value.producer()
        return node is None or self.roles.get(node) is not Role.MOVE

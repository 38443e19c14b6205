"""The forms in which activation functions run on runtimes that have no table for each channel."""

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
import onnx_ir as ir

from quantkit.graph.activations import Activation, clamp_bounds, variables
from quantkit.graph.edit import attribute, constant, dims, is_op, private_producer, required_input
from quantkit.graph.patterns import per_channel, with_constant
from quantkit.numerics.affine import Affine, Array, LevelType, level_range

# x * Sigmoid(slope * x + offset) is SiLU itself, and is within 0.032 of Mish. GELU's gate has thinner tails, so
# its Sigmoid is stretched past 0 and 1, and clipped. That is within 0.007, and without it within 0.021.
_SIGMOID_GATES = {"SiLU": (1.0, 0.0), "Gelu": (1.6646, 0.0), "Mish": (1.26, 0.57)}
_GELU_STRETCH = 0.00916


def pinned_affine(node: ir.Node | None, dtype: LevelType) -> Affine | None:
    """The only output quantizer with which integer runtimes take a Sigmoid, Softmax or Tanh."""
    low, high = level_range(dtype)
    count = high - low + 1
    if is_op(node, "Tanh"):
        return Affine(2 / count, low + count // 2, dtype)
    return _below_one(dtype) if is_op(node, "Sigmoid", "Softmax") else None


def _below_one(dtype: LevelType) -> Affine:
    """From 0 to a step below 1."""
    zero_point = Affine.covering(0, 1, dtype).zero_point
    return Affine(1 / (level_range(dtype)[1] - zero_point + 1), zero_point, dtype)


class Form(Enum):
    """What an activation is made of, and so what becomes of its input's channel factors."""

    LINEAR = auto()  # A 1x1 depthwise Conv, and perhaps a clamp. The Conv takes any factors to any others.
    HARD_GATE = auto()  # x times a gate that such a Conv makes and its quantizer clips. The factors pass through.
    SIGMOID_GATE = auto()  # x times the Sigmoid of such a Conv. The factors pass through.
    HOMOGENEOUS = auto()  # One op with f(a x) = a f(x), so the factors pass through.
    NORM = auto()  # A norm, and the move that puts its channels on axis 1. Its gain gives the output any factors.
    PLAIN = auto()  # One op, which needs the true values.


@dataclass(frozen=True, eq=False)
class IntegerActivation:
    """`slope * x + offset`, by channel, is what the form's Conv computes. A LINEAR form clamps that to `bounds`."""

    activation: Activation
    form: Form
    slope: Array | float = 1.0
    offset: Array | float = 0.0
    bounds: tuple[float, float] | None = None
    # How far a Sigmoid is stretched below 0 and above 1, by one more Conv.
    stretch: float = 0.0

    @property
    def input(self) -> ir.Value:
        return self.activation.input

    @property
    def output(self) -> ir.Value:
        return self.activation.output

    @property
    def keeps_factors(self) -> bool:
        """Whether the output has the input's factors."""
        return self.form in (Form.HARD_GATE, Form.SIGMOID_GATE, Form.HOMOGENEOUS)

    @property
    def unscaled(self) -> list[ir.Value]:
        """The ends that can take no factors."""
        if self.form is Form.PLAIN:
            return [self.input, self.output]
        if self.form is Form.NORM:
            return [self.input]
        return [] if self.bounds in (None, (0, np.inf)) else [self.output]

    def gate_affine(self, dtype: LevelType) -> Affine | None:
        """The quantizer of the gate, if the form has one."""
        if self.form is Form.HARD_GATE or self.stretch:
            return Affine.covering(0, 1, dtype)
        return _below_one(dtype) if self.form is Form.SIGMOID_GATE else None


def hard_swish(activation: Activation) -> IntegerActivation:
    """HardSwish(x) = x * Clip(x / 6 + 1/2, 0, 1)."""
    return IntegerActivation(activation, Form.HARD_GATE, 1 / 6, 0.5)


def integer_activation(node: ir.Node) -> IntegerActivation | None:
    """The form of the shortest run of elementwise nodes on one tensor that ends in this one, if it has any."""
    if not (sources := variables(node)):
        return None
    alone = Activation(sources[0], (node,), node.outputs[0])
    if _channels(node.outputs[0]):
        if is_op(node, "HardSwish"):
            return hard_swish(alone)
        if is_op(node, "Gelu", "Mish"):
            stretch = _GELU_STRETCH if is_op(node, "Gelu") else 0
            return IntegerActivation(alone, Form.SIGMOID_GATE, *_SIGMOID_GATES[node.op_type], stretch=stretch)
        if found := _spelled_gate(node) or _linear(node):
            return found
    # An output may declare other names for its free sizes, so only a constant that can broadcast is held to the shape.
    if len(sources) > 1 or (is_op(node, "Add", "Mul") and dims(alone.input) != dims(alone.output)):
        return None
    if is_op(node, "Relu", "LeakyRelu") or (is_op(node, "PRelu") and _by_channel(node) is not None):
        return IntegerActivation(alone, Form.HOMOGENEOUS)
    plain = is_op(node, "Sigmoid", "Tanh") or clamp_bounds(node) or (is_op(node, "Add", "Mul") and with_constant(node))
    return IntegerActivation(alone, Form.PLAIN) if plain else None


def _channels(value: ir.Value) -> int:
    """The size of axis 1, if a Conv can run along it; or else 0."""
    shape = dims(value) or ()
    return shape[1] if len(shape) in (2, 3, 4) and isinstance(shape[1], int) else 0


def _by_channel(node: ir.Node) -> Array | None:
    """The constant of a node with two operands, as one number for each channel."""
    x, array = variables(node)[0], constant(node.inputs[1] if node.inputs[0] in variables(node) else node.inputs[0])
    fits = array is not None and _channels(x) and dims(x) == dims(node.outputs[0]) and np.isfinite(array).all()
    return per_channel(array, len(dims(x) or ()), _channels(x)) if array is not None and fits else None


def _spelled_gate(node: ir.Node) -> IntegerActivation | None:
    """x * Sigmoid(x), or x * Tanh(Softplus(x))."""
    for x, gate in (node.inputs, node.inputs[::-1]) if is_op(node, "Mul") else ():
        last = private_producer(gate, "Sigmoid", "Tanh")
        first = private_producer(last.inputs[0], "Softplus") if last is not None and is_op(last, "Tanh") else last
        if x is not None and last is not None and first is not None and first.inputs[0] is x:
            activation = Activation(x, tuple(dict.fromkeys((first, last, node))), node.outputs[0])
            return IntegerActivation(
                activation, Form.SIGMOID_GATE, *_SIGMOID_GATES["SiLU" if first is last else "Mish"]
            )
    return None


def _linear(node: ir.Node) -> IntegerActivation | None:
    """A Mul, an Add and a clamp or HardSigmoid, any of which may be missing. A clamp alone needs no Conv."""
    slope: Array | float = 1.0
    offset: Array | float = 0.0
    nodes, bounds = list[ir.Node](), clamp_bounds(node)
    if is_op(node, "HardSigmoid"):
        slope, offset, bounds = attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5), (0.0, 1.0)
    before: ir.Node | None = node
    if bounds:
        nodes, before = [node], private_producer(required_input(node), "Add", "Mul")
    for op_type in ("Add", "Mul"):
        if before is not None and is_op(before, op_type) and (numbers := _by_channel(before)) is not None:
            slope, offset = (slope, offset + slope * numbers) if op_type == "Add" else (slope * numbers, offset)
            nodes, before = [before, *nodes], private_producer(variables(before)[0], "Mul")
    if all(is_op(each, "Relu", "Clip") for each in nodes):
        return None
    activation = Activation(variables(nodes[0])[0], tuple(nodes), node.outputs[0])
    return IntegerActivation(activation, Form.LINEAR, slope, offset, bounds)

"""What both Vela, which compiles for Ethos-U NPUs, and LiteRT Micro take: integers of 8 and 16 bits."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from types import MappingProxyType

import onnx_ir as ir

from quantkit.graph.activations import Activation, clamp_bounds, variables
from quantkit.graph.edit import attribute, is_op, required_input
from quantkit.graph.tflite.network import Network
from quantkit.numerics.affine import Affine
from quantkit.options.quantization import IoType
from quantkit.plan.activations import Form, IntegerActivation
from quantkit.plan.placement import Placement, Role
from quantkit.plan.upgrades import Cost, Kind
from quantkit.targets.ethos_u.memory import with_low_peak
from quantkit.targets.ethos_u.writer import EthosUWriter
from quantkit.targets.qdq.norm_gains import norm_before
from quantkit.targets.target import Target
from quantkit.targets.tflite.runtimes import ETHOS_U, LITERT, MICRO
from quantkit.targets.tflite.target import NORMS, SCARCE_MEMORY, Tflite, as_it_is, attends_to_many, softmax_length

# LiteRT Micro has these only in 8 bits.
_NARROW_OPS = "Elu", "ReduceMax", "ReduceMin"
# An int16 SOFTMAX gives each class at least exp(-10) of what the best gets. Over more, that sums to more than 1%.
_MOST_WIDE_CLASSES = 256
# A norm computes in 16 bits anyway. Were that free, its neighbours would all follow it.
_WIDE_NORM = Cost(0, 1)
# And 8 bits are too few for the networks that have norms, so there a higher peak is only given a fair price.
_MEMORY_WITH_NORMS = 0.5


class EthosU(Tflite):
    name = "ethos-u"
    writer = EthosUWriter
    runtimes = LITERT, MICRO, ETHOS_U
    usual_io_type = "int8"
    opset = 21
    further_ops = (*Tflite.further_ops, "MatMul", "ReduceSum", "Softmax")
    wide_activations = "int16"
    # The NPU takes two cycles for a product of 16 bits by 8.
    costs = MappingProxyType({Kind.WIDE: Cost(1, 25), Kind.COPIES: Cost(1, 25)})
    memory_cost = SCARCE_MEMORY
    fragile = Kind.WIDE

    def __init__(self, io_type: IoType | None) -> None:
        super().__init__(io_type)
        # Unless their type is given, inputs and outputs may get 16 bits as any tensor may.
        self._has_narrow_ends = io_type in ("int8", "uint8")

    def for_model(self, place: Callable[[Target], Placement]) -> Target:
        placement, target = place(self), copy(self)
        nodes = *placement.roles, *(each.activation.nodes[0] for each in placement.integer_activations.values())
        if any(is_op(node, *NORMS) for node in nodes):
            target.memory_cost = _MEMORY_WITH_NORMS
        return target

    def network(self, model: ir.Model) -> Network:
        return with_low_peak(super().network(model))

    def role(self, node: ir.Node) -> Role | None:
        if is_op(node, *NORMS):
            has_form = len(variables(node)) == 1 and attribute(node, "p", 2) == 2
            return Role.ARITHMETIC if has_form and not any(map(norm_before, node.outputs[0].consumers())) else None
        return None if norm_before(node) else super().role(node)

    def integer_activation(self, node: ir.Node) -> IntegerActivation | None:
        if norm := norm_before(node):
            return IntegerActivation(Activation(required_input(norm), (norm, node), node.outputs[0]), Form.NORM)
        joins_constants = is_op(node, "Concat") and len(variables(node)) == 1
        if joins_constants or is_op(node, "Abs") or (is_op(node, "Elu") and attribute(node, "alpha", 1) == 1):
            return as_it_is(node)
        return super().integer_activation(node)

    def narrow_operand(self, node: ir.Node, index: int) -> bool:
        return _has_many_classes(node) or (self._has_narrow_ends and required_input(node, index).is_graph_input())

    def cost(self, kind: Kind, node: ir.Node) -> Cost | None:
        clamps = filter(clamp_bounds, node.outputs[0].consumers())
        is_narrow_end = self._has_narrow_ends and any(each.outputs[0].is_graph_output() for each in (node, *clamps))
        if kind is Kind.WIDE and (is_narrow_end or is_op(node, *_NARROW_OPS)):
            return None
        is_norm = is_op(node, *NORMS) or norm_before(node)
        return _WIDE_NORM if kind is Kind.WIDE and is_norm else super().cost(kind, node)

    def affine(
        self, rounded: Sequence[ir.Value], covering: Affine, placement: Placement, earlier: Mapping[ir.Value, Affine]
    ) -> Affine:
        """A long Softmax computes in 16 bits, so its 8-bit result can have steps that fit its range."""
        if any(_has_many_classes(value.producer()) for value in rounded):
            covering = Affine.covering(0, 1, "int8")
        is_free = covering.bits == 8 and any(attends_to_many(value.producer()) for value in rounded)
        return covering if is_free else super().affine(rounded, covering, placement, earlier)


def _has_many_classes(node: ir.Node | None) -> bool:
    """Attention is exempt, since its many small weights need the fine steps."""
    if node is None or not is_op(node, "Softmax") or attends_to_many(node):
        return False
    return (softmax_length(node) or 0) > _MOST_WIDE_CLASSES

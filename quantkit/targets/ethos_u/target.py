"""What both Vela, which compiles for Ethos-U NPUs, and LiteRT Micro take: integers of 8 and 16 bits."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType

import onnx_ir as ir

from quantkit.graph.activations import Activation, variables
from quantkit.graph.edit import attribute, is_op, required_input
from quantkit.graph.tflite.network import Network
from quantkit.numerics.affine import Affine
from quantkit.plan.activations import Form, IntegerActivation
from quantkit.plan.placement import Placement, Role
from quantkit.plan.upgrades import Cost, Kind
from quantkit.targets.ethos_u.memory import with_low_peak
from quantkit.targets.ethos_u.writer import EthosUWriter
from quantkit.targets.qdq.norm_gains import norm_before
from quantkit.targets.target import Target
from quantkit.targets.tflite.runtimes import ETHOS_U, LITERT, MICRO
from quantkit.targets.tflite.target import NORMS, Tflite, as_it_is, attends_to_many

# LiteRT Micro has these only in 8 bits.
_NARROW_OPS = "Elu", "ReduceMax", "ReduceMin"
# A norm computes in 16 bits anyway. Were that free, its neighbours would all follow it.
_WIDE_NORM = Cost(0, 1)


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
    # So dear that only a budget or a broken result raises the peak.
    memory_cost = 1000.0
    fragile = Kind.WIDE

    def for_model(self, place: Callable[[Target], Placement]) -> Target:
        placement = place(self)
        nodes = *placement.roles, *(each.activation.nodes[0] for each in placement.integer_activations.values())
        return _EthosUWithNorms(self.io_type) if any(is_op(node, *NORMS) for node in nodes) else self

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

    def cost(self, kind: Kind, node: ir.Node) -> Cost | None:
        if kind is Kind.WIDE and is_op(node, *_NARROW_OPS):
            return None
        is_norm = is_op(node, *NORMS) or norm_before(node)
        return _WIDE_NORM if kind is Kind.WIDE and is_norm else super().cost(kind, node)

    def affine(
        self, rounded: Sequence[ir.Value], covering: Affine, placement: Placement, earlier: Mapping[ir.Value, Affine]
    ) -> Affine:
        """A long Softmax computes in 16 bits, so its 8-bit result can have steps that fit its range."""
        is_free = covering.bits == 8 and any(attends_to_many(value.producer()) for value in rounded)
        return covering if is_free else super().affine(rounded, covering, placement, earlier)


class _EthosUWithNorms(EthosU):
    """Norms compute in 16 bits, and 8 are too few for the networks that have them, so the peak has a fair price."""

    memory_cost = 0.5

"""What Arm Compute Library takes. The engine computes what it would."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType

import onnx_ir as ir

from quantkit.errors import OptionError
from quantkit.graph.edit import is_op
from quantkit.graph.layers import Layer
from quantkit.numerics.affine import Affine
from quantkit.options.quantization import QuantizationOptions
from quantkit.plan.placement import Placement, Role
from quantkit.plan.upgrades import Cost, Kind
from quantkit.plan.weights import Encoding
from quantkit.targets.acl import scales
from quantkit.targets.acl.groups import split_groups
from quantkit.targets.acl.hard_sigmoids import fold_hard_sigmoids
from quantkit.targets.acl.writer import AclWriter
from quantkit.targets.ort_writer import is_odd_pool
from quantkit.targets.target import ChannelGroup, Target


class Acl(Target):
    name = "acl"
    runtime = "engine"
    rounding = "acl"
    writer = AclWriter
    all_integer = True
    stored_bits = (8, 16)
    costs = MappingProxyType({Kind.FLOAT: Cost(4, 150)})

    def check(self, options: QuantizationOptions) -> None:
        if options.activations == "uint8":
            raise OptionError("ACL refuses some layers with uint8 activations, so --target acl takes only int8.")

    def refusal(self, node: ir.Node) -> str | None:
        return "the target has no integer kernel for it" if is_op(node, "ConvTranspose") else None

    def role(self, node: ir.Node) -> Role | None:
        return None if is_odd_pool(node) else super().role(node)

    def ends_in_float(self, layer: Layer, is_last: bool) -> bool:
        return is_last and layer.groups == 1

    def affine(
        self, rounded: Sequence[ir.Value], covering: Affine, placement: Placement, earlier: Mapping[ir.Value, Affine]
    ) -> Affine:
        usual = super().affine(rounded, covering, placement, earlier)
        node = rounded[0].producer() if len(rounded) == 1 else None
        if node is None:
            return usual
        if (step := placement.integer_activations.get(rounded[0])) and step.input in earlier:
            gate = step.gate_affine(usual.dtype)
            return scales.for_product(earlier[step.input], gate, usual) if gate else usual
        sources = [earlier[value] for value in placement.operands(node) if value in earlier]
        if is_op(node, "AveragePool", "GlobalAveragePool") and sources:
            return scales.for_pool(sources[0], usual)
        return scales.for_product(sources[0], sources[1], usual) if is_op(node, "Mul") and len(sources) == 2 else usual

    def encoding(self, layer: Layer, options: QuantizationOptions, ends_in_float: bool) -> Encoding:
        usual = super().encoding(layer, options, ends_in_float)
        per_channel = usual.per_channel and not ends_in_float and is_op(layer.node, "Conv")
        return replace(usual, per_channel=per_channel, float_bias=ends_in_float)

    def rewrite(self, model: ir.Model, excluded: Collection[str]) -> None:
        fold_hard_sigmoids(model, excluded)

    def prepare(self, model: ir.Model, excluded: Collection[str]) -> dict[str, ChannelGroup]:
        return split_groups(model, excluded)

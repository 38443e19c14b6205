"""What Arm Compute Library takes. The engine computes what it would."""

from collections.abc import Collection
from dataclasses import replace

import onnx_ir as ir

from quantkit.errors import OptionError
from quantkit.graph.edit import is_op
from quantkit.graph.layers import Layer
from quantkit.options.quantization import QuantizationOptions
from quantkit.plan.weights import Encoding
from quantkit.targets.acl.groups import split_groups
from quantkit.targets.ort_writer import OrtWriter, is_odd_pool
from quantkit.targets.portable import Portable
from quantkit.targets.target import ChannelGroup, Target


class Acl(Target):
    name = "acl"
    runtime = "engine"
    writer = OrtWriter

    @property
    def rated_as(self) -> Target:
        """With the same layers in float, the finer weights cannot make for a less accurate model."""
        return Portable()

    def check(self, options: QuantizationOptions) -> None:
        if options.activations == "uint8":
            raise OptionError("ACL refuses some layers with uint8 activations, so --target acl takes only int8.")

    def refusal(self, node: ir.Node) -> str | None:
        return "the target has no integer kernel for it" if is_op(node, "ConvTranspose") else None

    def has_kernel(self, node: ir.Node) -> bool:
        return not is_odd_pool(node)

    def may_end_in_float(self, layer: Layer) -> bool:
        return layer.groups == 1

    def encoding(self, layer: Layer, options: QuantizationOptions, ends_in_float: bool) -> Encoding:
        usual = super().encoding(layer, options, ends_in_float)
        per_channel = usual.per_channel and not ends_in_float and is_op(layer.node, "Conv")
        return replace(usual, per_channel=per_channel, float_bias=ends_in_float)

    def prepare(self, model: ir.Model, excluded: Collection[str]) -> dict[str, ChannelGroup]:
        return split_groups(model, excluded)

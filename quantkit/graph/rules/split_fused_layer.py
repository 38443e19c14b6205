"""The fused layers in a model that ONNX Runtime has optimized are standard ops again.

FusedConv(x, W, b, z) = activation(Conv(x, W, b) + z),  FusedGemm(x, W, b) = activation(Gemm(x, W, b))
"""

import onnx_ir as ir

from quantkit.graph.builder import Builder
from quantkit.graph.edit import attribute, optional_input
from quantkit.graph.registry import Refusal, Replacement, rewrite_rule

# The attributes that each activation's parameters stand for. Clip takes them as inputs.
_PARAMETERS = {
    "Clip": (),
    "HardSigmoid": ("alpha", "beta"),
    "LeakyRelu": ("alpha",),
    "Relu": (),
    "Sigmoid": (),
    "Tanh": (),
}


@rewrite_rule("FusedConv", "FusedGemm", domain="com.microsoft")
def split_fused_layer(node: ir.Node, build: Builder) -> Replacement:
    activation = attribute(node, "activation")
    if activation and activation not in _PARAMETERS:
        raise Refusal(f"its activation {activation!r} is unknown")
    settings = {name: attr for name, attr in node.attributes.items() if not name.startswith("activation")}
    y = build.node(node.op_type.removeprefix("Fused"), node.inputs[:3], settings, successor_of=node).outputs[0]
    if (residual := optional_input(node, 3)) is not None:
        y = build.op("Add", y, residual)
    if not activation:
        return y
    numbers = attribute(node, "activation_params") or [
        attribute(node, f"activation_{name}") for name in ("alpha", "beta")
    ]
    if activation == "Clip":
        return build.op("Clip", y, *numbers)
    return build.op(activation, y, **dict(zip(_PARAMETERS[activation], numbers, strict=False)))

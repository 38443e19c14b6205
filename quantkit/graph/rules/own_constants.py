"""Each Conv, ConvTranspose and Gemm has weights and a bias of its own, since each gets scales of its own.

W x = W x + 0
"""

import numpy as np
import onnx_ir as ir

from quantkit.graph.builder import Builder
from quantkit.graph.edit import attribute, constant, is_float, optional_input, sole_consumer
from quantkit.graph.registry import Replacement, rewrite_rule


@rewrite_rule("Conv", "ConvTranspose", "Gemm", late=True)
def own_constants(node: ir.Node, build: Builder) -> Replacement:
    x, weights, bias = node.inputs[0], node.inputs[1], optional_input(node, 2)
    if (array := constant(weights)) is None or not is_float(weights):
        return None
    own_weights, own_bias = _own(weights, f"{node.name}.weight", build), _own(bias, f"{node.name}.bias", build)
    if bias is None and node.op_type != "Gemm":
        channels = array.shape[1] * attribute(node, "group", 1) if node.op_type == "ConvTranspose" else len(array)
        own_bias = build.constant(np.zeros(channels, np.float32), f"{node.name}.bias")
    return None if own_weights is weights and own_bias is bias else build.like(node, x, own_weights, own_bias)


def _own(value: ir.Value | None, name: str, build: Builder) -> ir.Value | None:
    array = constant(value)
    return value if value is None or array is None or sole_consumer(value) else build.constant(array, name)

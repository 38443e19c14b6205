"""QuantizeLinear and DequantizeLinear."""

import onnx_ir as ir

from quantkit.graph.edit import required_input
from quantkit.graph.qdq import quantizer_of
from quantkit.targets.tflite.conversion import Conversion, Rule
from quantkit.targets.tflite.emitter import Held, require


def quantize(state: Conversion, node: ir.Node) -> None:
    x, affine = state.operand(node.inputs[0]), quantizer_of(node, types=("int8", "int16"))
    require(affine, "its levels are not int8 or int16 under one scale")
    require(affine and (affine.bits == 8 or not affine.zero_point), "its int16 levels have a zero point")
    state.held[node.outputs[0]] = Held(state.converted(x.tensor, affine), x.order)


def dequantize(state: Conversion, node: ir.Node) -> None:
    if node.inputs[0] in state.held:
        state.held[node.outputs[0]] = state.held[required_input(node)]


RULES: dict[str, Rule] = {"QuantizeLinear": quantize, "DequantizeLinear": dequantize}

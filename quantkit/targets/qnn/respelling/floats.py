"""Float nodes, which the NPU computes in float16 if it has that."""

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import constant, is_float, is_op, optional_input
from quantkit.graph.editor import Editor
from quantkit.graph.norms import is_pointwise_conv
from quantkit.graph.qdq import LEVEL_TYPES, quantizer_of
from quantkit.graph.traits import REARRANGING_OPS
from quantkit.targets.qnn.respelling.chain import Chain


def subtraction(chain: Chain) -> None:
    """The compiler fails on one whose result is multiplied."""
    node = chain.node
    if is_float(node.outputs[0]):
        chain.then("Add", chain.editor.add("Neg", f"{node.name}_negative", [node.inputs[1]])).finish()


def layer_norm(chain: Chain) -> None:
    """A 16-bit layer straight after one garbles it, so half the norm is computed, and doubled."""
    node = chain.node
    operands = [constant(value) for value in node.inputs[1:] if value is not None]
    halves = [array / 2 for array in operands if array is not None]
    if len(halves) == len(operands) and len(node.outputs) == 1 and _is_rounded_to_16_bits(node.outputs[0]):
        chain.then("LayerNormalization", *halves, **node.attributes).then("Mul", np.array(2, np.float32)).finish()


def weighted_sum(chain: Chain) -> None:
    """A chip without float16 refuses a whole file for a float Conv. That which decodes YOLO's boxes is only a sum.

    It is written as a mean, since on some chips the compiler runs out of memory on a ReduceSum there.
    """
    node = chain.node
    weights, bias = constant(node.inputs[1]), constant(optional_input(node, 2))
    if weights is not None and bias is not None and len(weights) == 1 and is_pointwise_conv(node):
        chain.then("Mul", weights * weights.size).then("ReduceMean", [1])
        (chain.then("Add", bias) if bias.any() else chain).finish()


def part_inputs(graph: ir.Graph, editor: Editor) -> None:
    """The provider quantizes an input on the CPU, and then loses it if the NPU reads it in float too."""
    for value in graph.inputs:
        uses = [use for use in value.uses() if not is_op(use.node, "QuantizeLinear")]
        if 0 < len(uses) < len(value.uses()):
            copy = editor.add("Sum", f"{value.name}_float", [value])
            for node, index in uses:
                node.replace_input_with(index, copy)


def _is_rounded_to_16_bits(value: ir.Value) -> bool:
    affines = (quantizer_of(node, types=LEVEL_TYPES) for node in value.consumers() if is_op(node, "QuantizeLinear"))
    moved = (result for node in value.consumers() if is_op(node, *REARRANGING_OPS) for result in node.outputs)
    return any(affine and affine.bits == 16 for affine in affines) or any(map(_is_rounded_to_16_bits, moved))

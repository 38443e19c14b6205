"""Folds channel factors into the gain and bias of the layer normalization that makes a tensor."""

import onnx_ir as ir

from quantkit.graph.edit import attribute, constant, is_op, name_of, private_producer, rank
from quantkit.graph.editor import Editor
from quantkit.graph.patterns import permutation, to_channel_first
from quantkit.numerics.affine import Array


def fold_into_norm(editor: Editor, value: ir.Value, factors: Array) -> bool:
    """Multiply a norm's result, flattened or transposed so that its channels are on axis 1. False if it is none."""
    move = value.producer()
    if move is None or not is_op(move, "Flatten", "Transpose") or not (nodes := _gain_and_bias(move.inputs[0])):
        return False
    last = (rank(nodes[0].inputs[0]) or 0) - 1
    operands = {(node, at): constant(each) for node in nodes for at, each in enumerate(node.inputs) if at and each}
    moves_channels = (
        attribute(move, "axis", 1) == last
        if is_op(move, "Flatten")
        else permutation(move) == to_channel_first(last + 1)
    )
    if not moves_channels or any(array is None or array.shape != factors.shape for array in operands.values()):
        return False
    for (node, index), array in operands.items():
        assert array is not None
        node.replace_input_with(index, editor.constant(f"{name_of(node)}_rescaled", array * factors))
    for node in nodes:
        editor.rename(node.outputs[0], "rescaled")
    return True


def _gain_and_bias(result: ir.Value | None) -> list[ir.Node]:
    """The nodes that apply them: the norm itself, or the last of those that spell it out."""
    if norm := private_producer(result, "LayerNormalization"):
        return [norm]
    bias = private_producer(result, "Add")
    gain = private_producer(bias.inputs[0] if bias else result, "Mul")
    return [node for node in (gain, bias) if node] if gain and private_producer(gain.inputs[0], "Div") else []

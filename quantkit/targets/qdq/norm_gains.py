"""Folds channel factors into the gain and bias of the layer normalization that makes a tensor."""

import onnx_ir as ir

from quantkit.graph.edit import attribute, constant, is_op, name_of, private_producer, rank
from quantkit.graph.editor import Editor
from quantkit.graph.patterns import permutation, to_channel_first
from quantkit.numerics.affine import Array


def fold_into_norm(editor: Editor, value: ir.Value, factors: Array) -> bool:
    """Multiply a norm's result, flattened or transposed so that its channels are on axis 1. False if it is none."""
    move = value.producer()
    norm = private_producer(move.inputs[0], "LayerNormalization") if move is not None else None
    if move is None or norm is None or not is_op(move, "Flatten", "Transpose"):
        return False
    last, operands = (rank(norm.inputs[0]) or 0) - 1, [constant(each) for each in norm.inputs[1:] if each]
    moves_channels = (
        attribute(move, "axis", 1) == last
        if is_op(move, "Flatten")
        else permutation(move) == to_channel_first(last + 1)
    )
    if not moves_channels or any(array is None or array.shape != factors.shape for array in operands):
        return False
    for index, array in enumerate(operands, 1):
        assert array is not None
        norm.replace_input_with(index, editor.constant(f"{name_of(norm)}_rescaled", array * factors))
    editor.rename(norm.outputs[0], "rescaled")
    return True

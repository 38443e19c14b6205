"""Folds channel factors into the gain and bias of the layer normalization that makes a tensor."""

import onnx_ir as ir

from quantkit.graph.edit import attribute, constant, dims, is_op, name_of, private_producer
from quantkit.graph.editor import Editor
from quantkit.graph.patterns import permutation, to_channel_first
from quantkit.numerics.affine import Array

_NORMS = "LayerNormalization", "RMSNormalization"


def norm_before(move: ir.Node | None) -> ir.Node | None:
    """The norm, with constants along its last axis, whose result only this node reads, to put that axis second."""
    norm = (
        private_producer(move.inputs[0], *_NORMS) if move is not None and is_op(move, "Flatten", "Transpose") else None
    )
    if move is None or norm is None:
        return None
    shape, operands = dims(norm.outputs[0]) or (), [constant(each) for each in norm.inputs[1:] if each]
    moves_channels = (
        attribute(move, "axis", 1) == len(shape) - 1
        if is_op(move, "Flatten")
        else permutation(move) == to_channel_first(len(shape))
    )
    return norm if moves_channels and all(each is not None and each.shape == shape[-1:] for each in operands) else None


def fold_into_norm(editor: Editor, value: ir.Value, factors: Array) -> bool:
    """Multiply the channels of what `norm_before` finds. False if it finds nothing."""
    if (norm := norm_before(value.producer())) is None:
        return False
    for index, array in enumerate(map(constant, norm.inputs)):
        if index and array is not None:
            norm.replace_input_with(index, editor.constant(f"{name_of(norm)}_rescaled", array * factors))
    editor.rename(norm.outputs[0], "rescaled")
    return True

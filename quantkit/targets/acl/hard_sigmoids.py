"""Folds the slope and offset of a HardSigmoid into the layer before it, which saves an operator and a rounding."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import attribute, is_op, private_producer, remove_unused
from quantkit.graph.editor import Editor
from quantkit.graph.patterns import layer_constants


def fold_hard_sigmoids(model: ir.Model, excluded: Collection[str]) -> None:
    """HardSigmoid(W x + b) = Clip(alpha W x + alpha b + beta, 0, 1), in place."""
    editor = Editor(model)
    for node in (node for node in model.graph if is_op(node, "HardSigmoid")):
        layer = private_producer(node.inputs[0], "Conv", "Gemm")
        constants = layer_constants(layer)
        if layer is None or constants is None or node.name in excluded or layer.name in excluded:
            continue
        alpha, beta = np.float32(attribute(node, "alpha", 0.2)), np.float32(attribute(node, "beta", 0.5))
        for index, array in enumerate((constants[0] * alpha, constants[1] * alpha + beta), 1):
            layer.replace_input_with(index, editor.constant(f"{layer.name}_folded", array))
        editor.rename(layer.outputs[0], "folded")
        node.op_type = "Clip"
        node.attributes.clear()
        node.resize_inputs(3)
        for index, bound in ((1, 0), (2, 1)):
            node.replace_input_with(index, editor.constant(f"{node.name}_bound", np.float32(bound)))
    remove_unused(model.graph)

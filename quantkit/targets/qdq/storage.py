"""Stores as integers the weights of a node that computes in float: a layer, a recurrence or a look-up table."""

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import become, is_op, name_of
from quantkit.graph.editor import Editor
from quantkit.graph.layers import output_axis, stored_weights
from quantkit.graph.traits import RECURRENT_OPS
from quantkit.numerics.affine import Array
from quantkit.targets.qdq.weight_nodes import dequantized


def store_dequantized(editor: Editor, node: ir.Node, bits: int) -> None:
    """Behind a DequantizeLinear, with a scale for each output channel or row."""
    for index, weights in stored_weights(node).items():
        axis = 1 if is_op(node, *RECURRENT_OPS) else output_axis(node, weights.ndim) if index else 0
        levels, (scale,) = _rounded(weights, (axis,), bits)
        node.replace_input_with(index, dequantized(editor, f"{node.name}_weight", levels, scale.ravel(), 0, axis, node))


def store_folded(editor: Editor, node: ir.Node, bits: int) -> None:
    """Behind Cast and Mul, which runtimes fold on loading. ONNX Runtime would run a DequantizeLinear on every call.

    Outputs and inputs both have scales, so that both can be uneven. A table stays in integers until it is looked up.
    """
    name = f"{name_of(node)}_weight"
    for index, weights in stored_weights(node).items():
        levels, scales = _rounded(weights, (1, 2) if is_op(node, *RECURRENT_OPS) else (0, 1), bits)
        stored = editor.constant(f"{name}_quantized", levels)
        first, second = (editor.constant(f"{name}_scale", scale) for scale in scales)
        if is_op(node, "Gather"):
            stored, first = (editor.add("Gather", name, [table, node.inputs[1]], {}, node) for table in (stored, first))
            second = editor.constant(f"{name}_scale", scales[1].ravel())
        real = editor.add("Cast", f"{name}_levels", [stored], {"to": ir.DataType.FLOAT}, node)
        real = editor.add("Mul", name, [real, second], {}, node)
        if is_op(node, "Gather"):
            become(node, "Mul", [real, first])
        else:
            node.replace_input_with(index, editor.add("Mul", name, [real, first], {}, node))


def _rounded(weights: Array, axes: tuple[int, ...], bits: int) -> tuple[Array, list[Array]]:
    """Levels, and for each of the axes the scales that they are to be multiplied by."""
    limit, scales = 2 ** (bits - 1) - 1, []
    for kept in axes:
        largest = np.abs(weights).max(axis=tuple(axis for axis in range(weights.ndim) if axis != kept), keepdims=True)
        scales.append(np.maximum(largest, np.float32(1e-20)) / np.float32(limit if kept == axes[-1] else 1))
        weights = weights / scales[-1]
    return np.rint(weights).clip(-limit, limit).astype(f"int{bits}"), scales

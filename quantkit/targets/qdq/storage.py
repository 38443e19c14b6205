"""Stores the weights of a layer that computes in float as integers.

They are read through Cast and Mul, which runtimes fold when they load the file. ONNX Runtime would run a
DequantizeLinear on every call.
"""

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import constant, name_of
from quantkit.graph.editor import Editor


def store_as_integers(editor: Editor, node: ir.Node, bits: int) -> None:
    """With a scale for each index of the first axis and another for the second, so that both can be uneven."""
    weights, name = constant(node.inputs[1]), f"{name_of(node)}_weight"
    assert weights is not None
    limit, scales = 2 ** (bits - 1) - 1, []
    for kept in (0, 1):
        largest = np.abs(weights).max(axis=tuple(axis for axis in range(weights.ndim) if axis != kept), keepdims=True)
        scales.append(np.maximum(largest, np.float32(1e-20)) / np.float32(limit if kept else 1))
        weights = weights / scales[-1]
    levels = editor.constant(f"{name}_quantized", np.rint(weights).clip(-limit, limit).astype(f"int{bits}"))
    real = editor.add("Cast", f"{name}_levels", [levels], {"to": ir.DataType.FLOAT}, node)
    for scale in scales[::-1]:
        real = editor.add("Mul", name, [real, editor.constant(f"{name}_scale", scale)], {}, node)
    node.replace_input_with(1, real)

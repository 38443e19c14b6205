"""Products of two computed tensors, as attention has them."""

import onnx_ir as ir

from quantkit.targets.tflite.conversion import Conversion, Rule, shape_of
from quantkit.targets.tflite.emitter import Held, require
from quantkit.targets.tflite.layers import fully_connected, has_matrix
from quantkit.targets.tflite.runtimes import ARM_NN


def mat_mul(state: Conversion, node: ir.Node) -> None:
    if has_matrix(state, node):
        return fully_connected(state, node)
    operands = list(map(state.operand, node.inputs))
    ending = state.ending(node.outputs[0], operands)
    a, b = operands if ending.affine else map(state.real, operands)
    # A vector is a row on the left, and a column on the right.
    a = state.reshaped(a, (1, *a.shape)) if len(a.shape) == 1 else a
    b = state.reshaped(b, (*b.shape, 1)) if len(b.shape) == 1 else b
    require(a.tensor.dtype == b.tensor.dtype and (a.affine or a.tensor.dtype == "float32"), "it multiplies integers")
    rank = max(len(a.shape), len(b.shape))
    a, b = (state.reshaped(x, (1,) * (rank - len(x.shape)) + x.shape) if len(x.shape) < rank else x for x in (a, b))
    shape = (*map(max, a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    # XNNPACK reads a transposed right side in place. Arm NN gets that wrong in int8.
    turned = b.order[-1] == rank - 2 and not state.serves(ARM_NN)
    order = (*range(rank - 2), rank - 1, rank - 2) if turned else range(rank)
    inputs = [state.arranged(a, range(rank)), state.arranged(b, order)]
    result = state.emit("BATCH_MATMUL", inputs, shape, ending.affine or "float32", adjY=turned)
    state.define(node.outputs[0], Held.plain(state.view(result, shape_of(node.outputs[0]))))


RULES: dict[str, Rule] = {"MatMul": mat_mul}

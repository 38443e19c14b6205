"""MatMul of two activations."""

from math import prod

import numpy as np
import onnx_ir as ir

from quantkit.engine.lowering.layers import fully_connected
from quantkit.engine.lowering.quantizers import operand
from quantkit.engine.lowering.state import Lowering
from quantkit.engine.ops.operator import Shape, supported
from quantkit.engine.ops.products import MatMul
from quantkit.engine.plan import NEEDS_ORIGINAL, Operation
from quantkit.graph.edit import name_of


def mat_mul(state: Lowering, node: ir.Node) -> None:
    """A layer if the right side is constant. Otherwise the result is float32, and a quantizer is a step of its own."""
    if node.inputs[1] in state.constants:
        fully_connected(state, node)
        return
    supported(all(value in state.quantized for value in node.inputs), "Its inputs are not both quantized.")
    left, right = (operand(state, value) for value in node.inputs)
    operator, shapes = MatMul(left.affine, right.affine), stacked(left.levels.shape, right.levels.shape)
    shape = *np.broadcast_shapes(left.levels.shape[:-2], right.levels.shape[:-2]), shapes[0][2], shapes[1][3]
    action = Operation.of(operator, NEEDS_ORIGINAL, (*shapes, operator.output_shape(*shapes)))
    state.tensors[node.outputs[0]] = state.add(name_of(node), action, [left.levels, right.levels], shape, "float32")


def stacked(*shapes: Shape) -> list[Shape]:
    """The shapes of a MatMul's inputs, with two axes in front of the matrices."""
    supported(min(map(len, shapes)) > 1, "It multiplies by a vector.")
    left, right = ((1,) * (max(4, *map(len, shapes)) - len(shape)) + shape for shape in shapes)
    alike = left[1:-2] == right[1:-2] or 1 in (prod(left[1:-2]), prod(right[1:-2])) or len(left) == 4
    supported(alike, "It broadcasts over more than two axes.")
    return [(shape[0], prod(shape[1:-2]), *shape[-2:]) for shape in (left, right)]

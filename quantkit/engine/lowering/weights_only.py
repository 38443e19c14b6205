"""Layers with quantized weights and float inputs. In normal memory mode they are ordinary float nodes."""

from functools import partial
from math import prod

import numpy as np
import onnx_ir as ir

from quantkit.engine.lowering.floats import infer_outputs
from quantkit.engine.lowering.packed_layer import PackedMatrix, convolve, multiply
from quantkit.engine.lowering.state import Lowering
from quantkit.engine.lowering.windows import window_of
from quantkit.engine.plan import HostCall, HostNode, Step, Tensor
from quantkit.graph.edit import attribute, is_op, name_of, optional_input, required_input
from quantkit.graph.layers import output_axis
from quantkit.numerics.affine import Array


def pack_nibbles(graph: ir.Graph) -> None:
    """Hold 4-bit weights two to a byte, as the file does."""
    for value in graph.initializers.values():
        tensor = value.const_value
        if tensor is not None and tensor.dtype in (ir.DataType.INT4, ir.DataType.UINT4):
            packed = np.frombuffer(tensor.tobytes(), np.uint8)
            value.const_value = ir.PackedTensor(packed, tensor.dtype, shape=tensor.shape.numpy(), name=tensor.name)


def keep_weights_packed(state: Lowering, node: ir.Node) -> bool:
    """In low memory mode, add a step that expands the node's weights a tile at a time. False if there is none."""
    if state.source.options.memory != "low" or not is_op(node, "Conv", "Gemm", "MatMul"):
        return False
    x, bias_value = state.tensors.get(required_input(node)), optional_input(node, 2)
    weights, bias = state.constants.quantized(node.inputs[1]), state.constants.array(bias_value)
    matrix = None if weights is None else PackedMatrix.of(weights, output_axis(node))
    if x is None or weights is None or matrix is None or (bias is None and bias_value is not None):
        return False
    if is_op(node, "Conv"):
        if len(weights.shape) not in (3, 4) or prod(weights.shape[1:]) == 0 or attribute(node, "group", 1) > 1:
            return False
        skips = max(attribute(node, "strides", (1,))) > min(weights.shape[2:])
        if skips and attribute(node, "auto_pad", "").startswith("SAME"):
            return False  # For some sizes of input, its padding is negative.
        function = partial(_convolve, node, weights.shape[2:], matrix, bias)
    elif len(weights.shape) == 2 and not attribute(node, "transA", 0):
        scaled = None if bias is None else np.float32(attribute(node, "beta", 1.0)) * bias
        function = partial(multiply, matrix, attribute(node, "alpha", 1.0), scaled)
    else:
        return False
    output = Tensor(name_of(node.outputs[0]), infer_outputs(state, node)[0][0], "float32")
    call = HostCall(function, f"{node.op_type}, with {weights.levels.dtype.name.lower()} weights expanded tile by tile")
    state.steps.append(Step(name_of(node), HostNode(node, call), (x,), (output,)))
    state.tensors[node.outputs[0]] = output
    return True


def _convolve(node: ir.Node, kernel: tuple[int, ...], matrix: PackedMatrix, bias: Array | None, x: Array) -> Array:
    window = window_of(node, kernel, x.shape)
    return convolve(matrix, bias, window, x) if x.ndim == 4 else convolve(matrix, bias, window, x[:, :, None])[:, :, 0]

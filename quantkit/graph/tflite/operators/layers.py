"""Convolutions, matrix products and pools."""

from typing import Any

import numpy as np
import onnx_ir as ir

from quantkit.graph.row_scales import IMAGE_AXES, round_rows
from quantkit.graph.tflite.network import CHANNELS_FIRST, SAME, Operator, Tensor, same_pads
from quantkit.graph.tflite.reading import Reading, Rule, Unreadable, data, operand

_INPUTS_FIRST = 3, 0, 1, 2


def _bias(state: Reading, operator: Operator, index: int) -> list[ir.Value]:
    return [state.value(tensor) for tensor in operator.inputs[index : index + 1] if tensor]


def _scales_at_run_time(layer: Operator) -> bool:
    """Whether the runtime rounds a float input to 8 bits, to multiply it by integer weights."""
    return (operand(layer).dtype, operand(layer, 1).dtype) == ("float32", "int8")


def _window(x: Tensor, kernel: tuple[int, ...], options: dict[str, Any]) -> dict[str, Any]:
    strides = options["strideH"], options["strideW"]
    dilations = options.get("dilationHFactor", 1), options.get("dilationWFactor", 1)
    pads = [
        same_pads(size, (taps - 1) * gap + 1, stride) if options["padding"] == SAME else (0, 0)
        for size, taps, gap, stride in zip(x.shape[1:3], kernel, dilations, strides, strict=True)
    ]
    return {
        "kernel_shape": kernel,
        "strides": strides,
        "dilations": dilations,
        "pads": np.transpose(pads).ravel().tolist(),
    }


def _conv(state: Reading, operator: Operator) -> ir.Value:
    """It takes in a PAD before it, as runtimes do."""
    x, weights, depthwise = operand(operator), operand(operator, 1), operator.kind == "DEPTHWISE_CONV_2D"
    window = _window(x, weights.shape[1:3], operator.options)
    if (pad := state.sources.get(x)) and pad.kind == "PAD" and operand(pad).affine == x.affine:
        widths = data(pad.inputs[1])
        if not widths[[0, 3]].any():
            x, window["pads"] = operand(pad), (window["pads"] + widths[1:3].T.ravel()).tolist()
    stored = state.stored(weights, _INPUTS_FIRST if depthwise else CHANNELS_FIRST)
    groups = x.shape[3] // (1 if depthwise else weights.shape[3])
    image = state.value(x)
    if _scales_at_run_time(operator) and not depthwise:
        image = round_rows(state.op, image, IMAGE_AXES)
    return state.op("Conv", image, stored, *_bias(state, operator, 2), group=groups, **window)


def _transposed(state: Reading, operator: Operator, x: Tensor, strides: Any, bias: list[ir.Value]) -> ir.Value:
    weights, strides = operand(operator, 1), np.array(strides, np.int64)
    spare = (np.array(x.shape[1:3]) - 1) * strides + weights.shape[1:3] - operator.outputs[0].shape[1:3]
    cut = np.maximum(spare, 0)
    window = {"strides": strides, "pads": np.append(cut // 2, cut - cut // 2), "output_padding": cut - spare}
    operands = state.value(x), state.stored(weights, _INPUTS_FIRST), *bias
    return state.op("ConvTranspose", *operands, **{name: sizes.tolist() for name, sizes in window.items()})


def _transpose_conv(state: Reading, operator: Operator) -> ir.Value:
    strides = operator.options["strideH"], operator.options["strideW"]
    return _transposed(state, operator, operand(operator, 2), strides, _bias(state, operator, 3))


def _mediapipe_transpose_conv(state: Reading, operator: Operator) -> ir.Value:
    """Its options are three int32: the padding, and the strides across and down."""
    _, across, down = np.frombuffer(operator.options["custom"], "<i4", 3)
    return _transposed(state, operator, operand(operator), (down, across), _bias(state, operator, 2))


def _fully_connected(state: Reading, operator: Operator) -> ir.Value:
    x, weights, (output,) = operand(operator), operand(operator, 1), operator.outputs
    if operator.options.get("weightsFormat"):
        raise Unreadable("its weights are shuffled")
    rows = state.op("Reshape", state.native(x), (-1, weights.shape[1]))
    if _scales_at_run_time(operator):
        rows = round_rows(state.op, rows)
    result = state.op("Gemm", rows, state.value(weights), *_bias(state, operator, 2), transB=1)
    return result if len(output.shape) == 2 else state.shaped(result, output)


def _batch_matmul(state: Reading, operator: Operator) -> ir.Value:
    operands = []
    for tensor, flag in ((operand(operator), "adjX"), (operand(operator, 1), "adjY")):
        x, last = state.native(tensor), len(tensor.shape) - 1
        operands.append(
            state.op("Transpose", x, perm=[*range(last - 1), last, last - 1]) if operator.options.get(flag) else x
        )
    return state.as_held(state.op("MatMul", *operands), len(operator.outputs[0].shape))


def _pool(state: Reading, operator: Operator) -> ir.Value:
    x, options = operand(operator), operator.options
    window = _window(x, (options["filterHeight"], options["filterWidth"]), options)
    return state.op("MaxPool" if operator.kind == "MAX_POOL_2D" else "AveragePool", state.value(x), **window)


RULES: dict[str, Rule] = {
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D"), _conv),
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D"), _pool),
    "BATCH_MATMUL": _batch_matmul,
    "Convolution2DTransposeBias": _mediapipe_transpose_conv,
    "FULLY_CONNECTED": _fully_connected,
    "TRANSPOSE_CONV": _transpose_conv,
}

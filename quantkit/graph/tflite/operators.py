"""Each builtin operator that the reader knows, as float ONNX nodes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from quantkit.errors import ModelError
from quantkit.graph.tflite.network import CHANNELS_FIRST, SAME, Operator, Tensor, same_pads
from quantkit.graph.tflite.reading import Reading, data, held_axis, held_order

Rule = Callable[[Reading, Operator], ir.Value | list[ir.Value]]

_UNARY = (
    "Abs",
    "Ceil",
    "Cos",
    "Elu",
    "Exp",
    "Floor",
    "HardSwish",
    "Log",
    "Neg",
    "Relu",
    "Round",
    "Sin",
    "Sqrt",
    "Tanh",
)
_SAME_AS = {op.upper().replace("HARD", "HARD_"): op for op in (*_UNARY, "Add", "Div", "Mul", "Pow", "PRelu", "Sub")}
_SAME_AS |= {"LOGISTIC": "Sigmoid", "MAXIMUM": "Max", "MINIMUM": "Min"}
_CLIPS = {"RELU6": (0, 6), "RELU_0_TO_1": (0, 1), "RELU_N1_TO_1": (-1, 1)}
_REDUCTIONS = {"MEAN": "ReduceMean", "SUM": "ReduceSum", "REDUCE_MAX": "ReduceMax", "REDUCE_MIN": "ReduceMin"}


def _input(operator: Operator, index: int = 0) -> Tensor:
    tensor = operator.inputs[index]
    if tensor is None:
        raise IndexError(index)
    return tensor


def _bias(state: Reading, operator: Operator, index: int) -> list[ir.Value]:
    return [state.stored(tensor) for tensor in operator.inputs[index : index + 1] if tensor]


def _elementwise(state: Reading, operator: Operator) -> ir.Value:
    rank = len(operator.outputs[0].shape)
    return state.op(_SAME_AS[operator.kind], *(state.value(tensor, rank) for tensor in operator.inputs))


def _squared_difference(state: Reading, operator: Operator) -> ir.Value:
    difference = _elementwise(state, Operator("SUB", operator.inputs, operator.outputs))
    return state.op("Mul", difference, difference)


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
    x, weights, depthwise = _input(operator), _input(operator, 1), operator.kind == "DEPTHWISE_CONV_2D"
    window = _window(x, weights.shape[1:3], operator.options)
    if (pad := state.sources.get(x)) and pad.kind == "PAD" and _input(pad).affine == x.affine:
        widths = data(pad.inputs[1])
        if not widths[[0, 3]].any():
            x, window["pads"] = _input(pad), (window["pads"] + widths[1:3].T.ravel()).tolist()
    stored = _weights(state, weights, (3, 0, 1, 2) if depthwise else CHANNELS_FIRST)
    groups = x.shape[3] // (1 if depthwise else weights.shape[3])
    return state.op("Conv", state.value(x), stored, *_bias(state, operator, 2), group=groups, **window)


def _weights(state: Reading, tensor: Tensor, order: tuple[int, ...]) -> ir.Value:
    """Files with float16 weights put a DEQUANTIZE before each layer."""
    source = state.sources.get(tensor)
    return state.stored(source.inputs[0] if source and source.kind == "DEQUANTIZE" else tensor, order)


def _transpose_conv(state: Reading, operator: Operator) -> ir.Value:
    weights, x, options = _input(operator, 1), _input(operator, 2), operator.options
    strides, sizes = np.array([options["strideH"], options["strideW"]]), operator.outputs[0].shape[1:3]
    spare = (np.array(x.shape[1:3]) - 1) * strides + weights.shape[1:3] - sizes
    cut = np.maximum(spare, 0)
    window = {"strides": strides, "pads": np.append(cut // 2, cut - cut // 2), "output_padding": cut - spare}
    operands = state.value(x), _weights(state, weights, (3, 0, 1, 2)), *_bias(state, operator, 3)
    return state.op("ConvTranspose", *operands, **{name: sizes.tolist() for name, sizes in window.items()})


def _fully_connected(state: Reading, operator: Operator) -> ir.Value:
    weights = _input(operator, 1)
    rows = state.op("Reshape", state.native(operator.inputs[0]), (-1, weights.shape[1]))
    result = state.op("Gemm", rows, _weights(state, weights, (0, 1)), *_bias(state, operator, 2), transB=1)
    return result if len(operator.outputs[0].shape) == 2 else _shaped(state, result, operator.outputs[0])


def _batch_matmul(state: Reading, operator: Operator) -> ir.Value:
    operands = []
    for tensor, flag in ((_input(operator), "adjX"), (_input(operator, 1), "adjY")):
        x, last = state.native(tensor), len(tensor.shape) - 1
        operands.append(
            state.op("Transpose", x, perm=[*range(last - 1), last, last - 1]) if operator.options.get(flag) else x
        )
    return state.as_held(state.op("MatMul", *operands), len(operator.outputs[0].shape))


def _pool(state: Reading, operator: Operator) -> ir.Value:
    x, options = _input(operator), operator.options
    window = _window(x, (options["filterHeight"], options["filterWidth"]), options)
    return state.op("MaxPool" if operator.kind == "MAX_POOL_2D" else "AveragePool", state.value(x), **window)


def _reduce(state: Reading, operator: Operator) -> ir.Value:
    x, (output,) = _input(operator), operator.outputs
    axes = [held_axis(axis, len(x.shape)) for axis in data(operator.inputs[1]).ravel().tolist()]
    return _without_axes(state, state.op(_REDUCTIONS[operator.kind], state.value(x), axes), x, output)


def _without_axes(state: Reading, result: ir.Value, x: Tensor, output: Tensor) -> ir.Value:
    """Give the output's shape to a result that has kept all the axes of x."""
    if len(output.shape) == len(x.shape):
        return result
    return _shaped(state, state.op("Transpose", result, perm=(0, 2, 3, 1)) if len(x.shape) == 4 else result, output)


def _arg_max(state: Reading, operator: Operator) -> ir.Value:
    x, (output,) = _input(operator), operator.outputs
    found = state.op("ArgMax", state.value(x), axis=held_axis(data(operator.inputs[1]).item(), len(x.shape)))
    return _cast(state, _without_axes(state, found, x, output), output)


def _cast(state: Reading, x: ir.Value, output: Tensor) -> ir.Value:
    return state.op("Cast", x, to=ir.DataType.from_numpy(np.dtype(output.dtype)).value)


def _shaped(state: Reading, native: ir.Value, output: Tensor) -> ir.Value:
    return state.as_held(state.op("Reshape", native, np.array(output.shape, np.int64)), len(output.shape))


def _transpose(state: Reading, operator: Operator) -> ir.Value:
    order = data(operator.inputs[1]).tolist()
    held = held_order([held_axis(axis, len(order)) for axis in order])
    return state.op("Transpose", state.value(operator.inputs[0]), perm=held.tolist())


def _sliced(state: Reading, x: Tensor, ranges: list[range], output: Tensor) -> ir.Value:
    starts, ends, steps = (held_order(each) for each in zip(*((r.start, r.stop, r.step) for r in ranges), strict=True))
    ends = np.where(ends < 0, np.iinfo(np.int64).min, ends)
    return _without_axes(state, state.op("Slice", state.value(x), starts, ends, range(len(ranges)), steps), x, output)


def _slice(state: Reading, operator: Operator) -> ir.Value:
    starts, (output,) = data(operator.inputs[1]).tolist(), operator.outputs
    return _sliced(
        state, _input(operator), [range(a, a + n) for a, n in zip(starts, output.shape, strict=True)], output
    )


def _strided_slice(state: Reading, operator: Operator) -> ir.Value:
    x, options = _input(operator), operator.options
    if options.get("ellipsisMask") or options.get("newAxisMask") or options.get("offset"):
        raise ModelError(f"The STRIDED_SLICE {state.stem!r} has an ellipsis or a new axis, which quantkit cannot read.")
    ranges = [range(size) for size in x.shape]
    for axis, (start, end, step) in enumerate(zip(*(data(t).tolist() for t in operator.inputs[1:]), strict=True)):
        from_edge, to_edge, single = (
            options.get(f"{mask}Mask", 0) >> axis & 1 for mask in ("begin", "end", "shrinkAxis")
        )
        start = None if from_edge else start
        ranges[axis] = ranges[axis][start:][:1] if single else ranges[axis][start : None if to_edge else end : step]
    return _sliced(state, x, ranges, operator.outputs[0])


def _split(state: Reading, operator: Operator) -> list[ir.Value]:
    """SPLIT, SPLIT_V or UNPACK."""
    x, unpacks = _input(operator, int(operator.kind == "SPLIT")), operator.kind == "UNPACK"
    axis = operator.options["axis"] if unpacks else data(operator.inputs[0 if operator.kind == "SPLIT" else 2]).item()
    ranges, parts, start = [range(size) for size in x.shape], [], 0
    for output in operator.outputs:
        ranges[axis] = range(start, start := start + (1 if unpacks else output.shape[axis]))
        parts.append(_sliced(state, x, ranges, output))
    return parts


def _concatenation(state: Reading, operator: Operator) -> ir.Value:
    axis = held_axis(operator.options["axis"], len(operator.outputs[0].shape))
    return state.op("Concat", *map(state.value, operator.inputs), axis=axis)


def _pack(state: Reading, operator: Operator) -> ir.Value:
    axis = operator.options["axis"]
    parts = (state.op("Unsqueeze", state.native(tensor), [axis]) for tensor in operator.inputs)
    return state.as_held(state.op("Concat", *parts, axis=axis), len(operator.outputs[0].shape))


def _pad(state: Reading, operator: Operator) -> ir.Value:
    widths, mirrors = held_order(data(operator.inputs[1])).T.ravel(), operator.kind == "MIRROR_PAD"
    symmetric = mirrors and operator.options.get("mode")
    if symmetric and widths.max() > 1:
        raise ModelError(f"The MIRROR_PAD {state.stem!r} is symmetric, which quantkit cannot read.")
    fill = [np.reshape(t.affine.dequantize(data(t)) if t.affine else data(t), ()) for t in operator.inputs[2:] if t]
    mode = "edge" if symmetric else "reflect" if mirrors else "constant"
    return state.op("Pad", state.value(operator.inputs[0]), widths, *fill, mode=mode)


def _resize(state: Reading, operator: Operator) -> ir.Value:
    corners, centres = operator.options.get("alignCorners"), operator.options.get("halfPixelCenters")
    return state.op(
        "Resize",
        *(state.value(operator.inputs[0]), None, None, held_order(operator.outputs[0].shape)),
        mode="linear" if operator.kind == "RESIZE_BILINEAR" else "nearest",
        coordinate_transformation_mode="align_corners" if corners else "half_pixel" if centres else "asymmetric",
        nearest_mode="round_prefer_ceil" if corners or centres else "floor",
    )


def _gather(state: Reading, operator: Operator) -> ir.Value:
    x, indices, axis = _input(operator), _input(operator, 1), operator.options.get("axis", 0)
    if len(indices.shape) == 1:
        return state.op("Gather", state.value(x), state.value(indices), axis=held_axis(axis, len(x.shape)))
    return state.as_held(
        state.op("Gather", state.native(x), state.native(indices), axis=axis), len(operator.outputs[0].shape)
    )


def _softmax(state: Reading, operator: Operator) -> ir.Value:
    x, beta = state.value(operator.inputs[0]), operator.options.get("beta", 1.0)
    x = x if beta == 1 else state.op("Mul", x, np.array(beta, np.float32))
    op_type = "Softmax" if operator.kind == "SOFTMAX" else "LogSoftmax"
    return state.op(op_type, x, axis=held_axis(-1, len(operator.outputs[0].shape)))


def _with(op_type: str, settings: Callable[[dict[str, Any]], dict[str, Any]]) -> Rule:
    return lambda state, operator: state.op(op_type, state.value(operator.inputs[0]), **settings(operator.options))


RULES: dict[str, Rule] = {
    **dict.fromkeys(_SAME_AS, _elementwise),
    **dict.fromkeys(_CLIPS, lambda s, o: s.op("Clip", s.value(o.inputs[0]), *np.array(_CLIPS[o.kind], np.float32))),
    **dict.fromkeys(_REDUCTIONS, _reduce),
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D"), _conv),
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D"), _pool),
    **dict.fromkeys(
        ("EXPAND_DIMS", "RESHAPE", "SQUEEZE"), lambda s, o: _shaped(s, s.native(o.inputs[0]), o.outputs[0])
    ),
    **dict.fromkeys(("SPLIT", "SPLIT_V", "UNPACK"), _split),
    **dict.fromkeys(("MIRROR_PAD", "PAD", "PADV2"), _pad),
    **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), _resize),
    **dict.fromkeys(("LOG_SOFTMAX", "SOFTMAX"), _softmax),
    **dict.fromkeys(("DEQUANTIZE", "QUANTIZE"), lambda s, o: s.value(o.inputs[0])),
    "ARG_MAX": _arg_max,
    "BATCH_MATMUL": _batch_matmul,
    "CAST": lambda s, o: _cast(s, s.value(o.inputs[0]), o.outputs[0]),
    "CONCATENATION": _concatenation,
    "DEPTH_TO_SPACE": _with("DepthToSpace", lambda options: {"blocksize": options["blockSize"]}),
    "FULLY_CONNECTED": _fully_connected,
    "GATHER": _gather,
    "GELU": _with("Gelu", lambda options: {"approximate": "tanh" if options.get("approximate") else "none"}),
    "LEAKY_RELU": _with("LeakyRelu", lambda options: {"alpha": options["alpha"]}),
    "PACK": _pack,
    "RSQRT": lambda s, o: s.op("Reciprocal", s.op("Sqrt", s.value(o.inputs[0]))),
    "SLICE": _slice,
    "SPACE_TO_DEPTH": _with("SpaceToDepth", lambda options: {"blocksize": options["blockSize"]}),
    "SQUARED_DIFFERENCE": _squared_difference,
    "STRIDED_SLICE": _strided_slice,
    "TILE": lambda s, o: s.op("Tile", s.value(o.inputs[0]), held_order(data(o.inputs[1]))),
    "TRANSPOSE": _transpose,
    "TRANSPOSE_CONV": _transpose_conv,
}

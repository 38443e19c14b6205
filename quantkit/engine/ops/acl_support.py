"""Which operators Arm Compute Library itself would run. quantkit runs the others with the same arithmetic."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from quantkit.engine.ops.acl_tables import ACTIVATIONS
from quantkit.engine.ops.conv_transpose import ConvTranspose
from quantkit.engine.ops.convolution import Convolution
from quantkit.engine.ops.operator import Operator, Shape
from quantkit.engine.ops.pooling import AveragePool, MaxPool
from quantkit.engine.ops.resize import Coordinates, Nearest, Resize
from quantkit.numerics.affine import Affine

_EIGHT_BIT_OPS = (*ACTIVATIONS, "Add", "Max", "Min", "Mul", "PRelu", "Relu", "Sub")
_FLOAT_OPS = (
    *_EIGHT_BIT_OPS,
    *("Abs", "ArgMax", "ArgMin", "AveragePool", "BatchNormalization", "Cast", "Concat", "Conv", "ConvTranspose"),
    *("DepthToSpace", "Div", "Elu", "Exp", "Flatten", "Floor", "Gather", "Gemm", "GlobalAveragePool", "GlobalMaxPool"),
    *("Identity", "InstanceNormalization", "Log", "LogSoftmax", "LRN", "MatMul", "MaxPool", "Neg", "Pad", "Pow"),
    *("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum", "Reshape", "Resize", "Round", "Sin", "Slice"),
    *("Softmax", "Softplus", "SpaceToDepth", "Split", "Sqrt", "Squeeze", "Swish", "Tile", "Transpose", "Unsqueeze"),
)
_NEAREST_RULES: dict[Coordinates, Nearest] = {
    "asymmetric": "floor",
    "half_pixel": "round_prefer_ceil",
    "align_corners": "round_prefer_ceil",
}


def acl_refusal(operator: Operator, image: Shape = ()) -> str | None:
    """Why ACL would refuse a layer, a pool, or a Resize of an image of this size. None if it would accept it."""
    if isinstance(operator, Convolution):
        return _layer_refusal(operator)
    if len(set(operator.types)) > 1:
        return "inputs and output must have the same signedness"
    if isinstance(operator, MaxPool | AveragePool) and operator.window.dilations != (1, 1):
        return "a pool has no dilation"
    if isinstance(operator, AveragePool) and operator.count_include_pad and any(operator.window.pads):
        return "a pool cannot count its padding"
    if isinstance(operator, Resize) and not _has_positions(operator, image):
        return "it resizes from other positions"
    return None


def elementwise_refusal(op_type: str, operands: Sequence[Affine | None], output: Affine | None) -> str | None:
    """The same for an elementwise op among 8-bit tensors. None stands for a tensor that has no single 8-bit scale."""
    if op_type not in _EIGHT_BIT_OPS:
        return f"it has no 8-bit {op_type}"
    if output is None or None in operands:
        return "it has no table for several ops or for each channel, so operands and result must be 8-bit"
    if any(operand and operand.dtype != output.dtype for operand in operands):
        return "inputs and output must have the same signedness"
    if op_type == "Sigmoid" and (output.scale, output.zero_point) != (1 / 256, output.levels[0]):
        return "a Sigmoid's output needs the scale 1/256 and the least zero point"
    if op_type == "Tanh" and (output.scale, output.zero_point) != (1 / 128, output.levels[0] + 128):
        return "a Tanh's output needs the scale 1/128 and the middle zero point"
    return None


def float_refusal(op_type: str) -> str | None:
    """The same for a node in float32, by its op alone."""
    return None if op_type in _FLOAT_OPS else f"it has no {op_type}"


def _has_positions(resize: Resize, image: Shape) -> bool:
    """ACL knows only the two sizes, and has one way to pick the nearest pixel for each kind of coordinates."""

    def positions(own: Resize) -> np.ndarray:
        if own.mode == "nearest":
            return np.concatenate([own.nearest_sources(axis, size) for axis, size in enumerate(image)])
        return np.concatenate([own.positions(axis, size) for axis, size in enumerate(image)])

    forms = (replace(resize, scales=None, coordinates=kind, nearest=rule) for kind, rule in _NEAREST_RULES.items())
    return any(np.allclose(positions(form), positions(resize), 0, 1e-3) for form in forms)


def _layer_refusal(layer: Convolution) -> str | None:
    source, target = layer.types
    weights, to_float = layer.weights, target == "float32"
    int32_bias = layer.bias is not None and layer.bias.dtype == "int32"
    refusals = {
        "a transposed convolution has one group, no dilation and an 8-bit output": isinstance(layer, ConvTranspose)
        and (layer.groups > 1 or layer.window.dilations != (1, 1) or to_float),
        "a convolution has one group, unless it is depthwise": layer.groups > 1 and layer.kind != "depthwise",
        "the output cannot be int32": target == "int32",
        "per-channel weights must be int8 with zero point 0": (weights.per_channel or weights.zero_point.size > 1)
        and (weights.dtype != "int8" or weights.zero_point.any()),
        "an int8 input needs int8 weights": source == "int8" and weights.dtype == "uint8",
        "input and output must have the same signedness": not to_float and source != target,
        "a fully connected layer cannot have per-channel weights": layer.kind == "fully connected"
        and weights.per_channel,
        f"per-tensor weights of a {layer.kind} layer must have the input's type": layer.kind != "convolution"
        and not weights.per_channel
        and weights.dtype != source,
        "release 24.11 has no float32 output": to_float and layer.rounding == "acl-24",
        f"a {layer.kind} layer has no float32 output": to_float and layer.kind != "convolution",
        "a float32 output needs an int8 input": to_float and source != "int8",
        "a float32 output needs one weight scale": to_float and weights.per_channel,
        "a float32 output needs a float32 bias": to_float and int32_bias,
    }
    return next((reason for reason, applies in refusals.items() if applies), None)

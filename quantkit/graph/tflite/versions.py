"""The version that an operator needs for its operands, as LiteRT's own converter counts.

One too low lets an old runtime start on what it cannot compute. One too high makes delegates pass the operator by.
"""

from collections.abc import Callable

from quantkit.graph.tflite.network import Operator, Tensor

_BOTH_WIDTHS = (
    *("AVERAGE_POOL_2D", "BATCH_MATMUL", "CONCATENATION", "GREATER_EQUAL", "LESS", "LOGISTIC", "MAX_POOL_2D"),
    *("MEAN", "MIRROR_PAD", "PACK", "REDUCE_MAX", "REDUCE_MIN", "RELU", "RELU6", "RSQRT", "SOFTMAX", "TANH"),
)
_INT8_ONLY = (
    *("DEPTH_TO_SPACE", "GELU", "GREATER", "L2_NORMALIZATION", "LESS_EQUAL", "LOG_SOFTMAX", "SPACE_TO_DEPTH"),
    *("SPLIT_V", "SQUARED_DIFFERENCE", "SUM"),
)
# By the type of the first input.
_BY_TYPE: dict[str, dict[str, int]] = {
    **{key: {"int8": 2, "int16": 3} for key in _BOTH_WIDTHS},
    **{key: {"int8": 2} for key in _INT8_ONLY},
    **{key: {"int8": 2, "bool": 3} for key in ("ARG_MAX", "ARG_MIN", "STRIDED_SLICE")},
    **{key: {"int8": 2, "int16": 2} for key in ("EXP", "FLOOR_MOD", "LOG", "REDUCE_PROD", "SQRT")},
    **{key: {"int8": 2, "int16": 4} for key in ("MAXIMUM", "MINIMUM", "NOT_EQUAL", "SLICE")},
    **{key: {"int8": 2, "int16": 3, "bool": 5} for key in ("PAD", "PADV2")},
    **{key: {"int8": 2, "int16": 4} for key in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")},
    **{key: {"int8": 3} for key in ("CONV_2D", "DEPTHWISE_CONV_2D", "TILE")},
    "ABS": {"int8": 2, "int16": 3, "int32": 5},
    "ADD": {"int8": 2, "int64": 4},
    "DEQUANTIZE": {"int8": 2, "int16": 3, "float16": 3},
    "EQUAL": {"int8": 2, "int16": 5},
    "FLOOR_DIV": {"float32": 2, "int8": 3, "int16": 3},
    "FULLY_CONNECTED": {"int8": 4},
    "GATHER": {"int8": 2, "bool": 3, "int16": 4},
    "GATHER_ND": {"int16": 3, "bool": 5},
    "LEAKY_RELU": {"int16": 2},
    "MUL": {"int8": 2, "int16": 4, "int64": 5},
    "REVERSE_V2": {"bool": 2, "int8": 3},
    "SIGN": {"int32": 2},
    "SUB": {"int8": 2, "int64": 4},
    "TOPK_V2": {"int8": 2, "int16": 3},
    "TRANSPOSE": {"int8": 2, "bool": 3, "int16": 5},
    "UNPACK": {"int8": 2, "bool": 3, "int16": 4},
}
# Where the first input has more than four axes.
_FOR_MANY_AXES = {"PAD": 4, "PADV2": 4, "SLICE": 5, "STRIDED_SLICE": 4, "TRANSPOSE": 4}
_FOR_BROADCASTS_OF_MANY_AXES = {"DIV": 2, "MAXIMUM": 3, "MINIMUM": 3, "SUB": 3}
# Where an option is set.
_BY_OPTION = {
    "BATCH_MATMUL": {"asymmetricQuantizeInputs": 4},
    "CONV_2D": {"quantizedBiasType": 8},
    "FULLY_CONNECTED": {"keepNumDims": 5, "asymmetricQuantizeInputs": 9, "quantizedBiasType": 11},
    "GATHER": {"batchDims": 5},
    "RESIZE_BILINEAR": {"halfPixelCenters": 3},
    "RESIZE_NEAREST_NEIGHBOR": {"alignCorners": 3, "halfPixelCenters": 3},
    "TRANSPOSE_CONV": {"fusedActivationFunction": 4, "quantizedBiasType": 5},
}
# For float inputs and int8 weights: with one scale, and with one for each channel.
_FOR_INT8_WEIGHTS = {"CONV_2D": (2, 5), "DEPTHWISE_CONV_2D": (4, 6), "FULLY_CONNECTED": (3, 12)}


def _has_many_scales(tensor: Tensor) -> bool:
    return tensor.quantization is not None and tensor.quantization.scale.size > 1


def _is_dilated(operator: Operator) -> bool:
    return any(operator.options.get(f"dilation{axis}Factor", 1) > 1 for axis in "HW")


def _has_free_int16_scales(operator: Operator, x: list[Tensor]) -> bool:
    return x[0].dtype == "int16" and not operator.options.get("potScaleInt16", True)


def _enlarges(operator: Operator, x: list[Tensor]) -> bool:
    a, b, result = x[0].affine, x[1].affine, operator.outputs[0].affine
    return bool(a and b and result and a.scale * b.scale >= result.scale)


def _has_type(operator: Operator, dtype: str) -> bool:
    return any(tensor and tensor.dtype == dtype for tensor in (*operator.inputs, *operator.outputs))


# The rest, given the operator and the inputs that it has.
_BY_CASE: dict[str, Callable[[Operator, list[Tensor]], int]] = {
    "ADD": lambda operator, x: 3 * _has_free_int16_scales(operator, x),
    "BROADCAST_TO": lambda _, x: 3 if x[0].dtype in ("int8", "int16") else 2,
    "CAST": lambda operator, _: max(3 * _has_type(operator, "int8"), 5 * _has_type(operator, "float16")),
    "CONV_2D": lambda _, x: 6 * (x[0].shape[3] != x[1].shape[3]),
    "DEPTHWISE_CONV_2D": lambda operator, _: 2 * _is_dilated(operator),
    "DEQUANTIZE": lambda _, x: 5 * _has_many_scales(x[0]),
    "FULLY_CONNECTED": lambda operator, _: 6 * (len(operator.inputs) == 2),
    "MUL": lambda operator, x: 3 * _enlarges(operator, x),
    "QUANTIZE": lambda operator, _: 2 * (operator.outputs[0].dtype == "int16"),
    "SUB": lambda operator, x: 5 * _has_free_int16_scales(operator, x),
    "TRANSPOSE": lambda _, x: 6 * (len(x[0].shape) > 5),
    "TRANSPOSE_CONV": lambda _, x: max(2 * (x[1].dtype == "int8"), 3 * (len(x) > 3)),
}


def version_of(operator: Operator) -> int:
    """The latest of the versions that brought something which the operator uses."""
    kind, x = operator.kind, [tensor for tensor in operator.inputs if tensor]
    if not x:
        return 1
    needs = [1, _BY_TYPE.get(kind, {}).get(x[0].dtype, 1)]
    needs += [version for option, version in _BY_OPTION.get(kind, {}).items() if operator.options.get(option)]
    if len(x[0].shape) > 4:
        needs.append(_FOR_MANY_AXES.get(kind, 1))
    if max(len(tensor.shape) for tensor in x) > 4 and x[0].shape != x[-1].shape:
        needs.append(_FOR_BROADCASTS_OF_MANY_AXES.get(kind, 1))
    if kind in _FOR_INT8_WEIGHTS and (x[0].dtype, x[1].dtype) == ("float32", "int8"):
        needs.append(_FOR_INT8_WEIGHTS[kind][_has_many_scales(x[1])])
    if kind in _BY_CASE:
        needs.append(_BY_CASE[kind](operator, x))
    return max(needs)

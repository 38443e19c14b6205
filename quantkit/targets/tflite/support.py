"""What each runtime cannot compute, as found with Arm NN 23.08 on ACL, LiteRT Micro's Python build and Vela 5.2."""

import math
from collections.abc import Callable
from itertools import permutations
from typing import NamedTuple

from quantkit.graph.tflite.network import FUSED_BOUNDS, SAME, Operator, Tensor

_LAYERS = "CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED TRANSPOSE_CONV"
_COMPARISONS = "EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL"
_CONVERSIONS = ("CAST", "QUANTIZE")
# Where the input that gives an operator its type is not the first.
_TYPED_INPUT = {"SCATTER_ND": 1, "SELECT_V2": 1, "TRANSPOSE_CONV": 2}


def _table(by_types: dict[str, str]) -> set[tuple[str, str]]:
    """Pairs of an operator and a type. That of a conversion is written `from>to`."""
    return {(kind, dtype) for types, kinds in by_types.items() for dtype in types.split() for kind in kinds.split()}


_ARM_NN = _table(
    {
        # It opens an int8 PADV2 too, but fills in the wrong level.
        "float32": "ELU LOCAL_RESPONSE_NORMALIZATION LOG_SOFTMAX PADV2 POW SIN SQRT SQUARE",
        "float32 int8": f"""{_LAYERS} AVERAGE_POOL_2D BATCH_MATMUL EXP HARD_SWISH LEAKY_RELU LOG MAX_POOL_2D MEAN
            MIRROR_PAD PRELU RELU RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR RSQRT SOFTMAX""",
        "float32 int8 int16": "LOGISTIC RELU6 STRIDED_SLICE TANH",
        "float32 int32": "DIV FLOOR_DIV",
        "float32 int8 int32": """ABS ARG_MAX ARG_MIN MAXIMUM MINIMUM NEG REDUCE_MAX REDUCE_MIN REDUCE_PROD
            SQUARED_DIFFERENCE SUM""",
        "float32 int8 int16 int32": "ADD CONCATENATION GATHER GATHER_ND MUL PAD RESHAPE SLICE SUB TILE TRANSPOSE",
        "uint8": "RESHAPE TRANSPOSE",
        "int8 uint8 int16": "DEQUANTIZE",
        "float32>int8 float32>uint8 int8>int8 int8>uint8 uint8>int8 uint8>uint8": "QUANTIZE",
        "float32>int32 float32>uint8 int32>float32 int32>uint8 uint8>float32 uint8>int32": "CAST",
    }
)
_MICRO = _table(
    {
        "float32": "CEIL COS CUMSUM EXP FLOOR FLOOR_DIV FLOOR_MOD LOG NEG ROUND SIN SQRT SQUARE",
        "float32 int8": """ARG_MAX ARG_MIN ELU GATHER GATHER_ND HARD_SWISH LOG_SOFTMAX MIRROR_PAD PRELU REDUCE_MAX
            REDUCE_MIN RESIZE_BILINEAR""",
        "float32 int8 int16": f"""{_LAYERS} ABS AVERAGE_POOL_2D BATCH_MATMUL LEAKY_RELU LOGISTIC MAX_POOL_2D MEAN RELU
            RELU6 RESIZE_NEAREST_NEIGHBOR RSQRT SELECT_V2 SOFTMAX SUM TANH TRANSPOSE""",
        "float32 int8 int32": "DIV SQUARED_DIFFERENCE",
        "float32 int8 int32 int64": _COMPARISONS,
        "float32 int8 int16 int32": "ADD MUL PAD PADV2 SLICE STRIDED_SLICE SUB",
        "float32 int8 int16 int32 int64": "CONCATENATION MAXIMUM MINIMUM RESHAPE REVERSE_V2",
        "bool": """CONCATENATION EQUAL LOGICAL_AND LOGICAL_NOT LOGICAL_OR NOT_EQUAL RESHAPE REVERSE_V2 SLICE
            STRIDED_SLICE""",
        "uint8": "RESHAPE",
        "int8 uint8 int16": "DEQUANTIZE",
        "float32>int8 float32>int16 int8>int8 int8>uint8 int8>int16 uint8>int8 int16>int8 int16>int16": "QUANTIZE",
        " ".join(map(">".join, permutations(("float32", "int32", "int8", "bool"), 2))): "CAST",
    }
)
_ETHOS_U55 = _table(
    {
        "int8": "ARG_MAX BATCH_MATMUL ELU GELU HARD_SWISH SQUARED_DIFFERENCE",
        "int8 int16": f"""{_LAYERS} ABS AVERAGE_POOL_2D CONCATENATION EXP LEAKY_RELU LOG LOGISTIC MAXIMUM MAX_POOL_2D
            MEAN MINIMUM PAD PADV2 PRELU REDUCE_MAX REDUCE_MIN RELU RELU6 RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR RSQRT
            SLICE SOFTMAX STRIDED_SLICE TANH TILE""",
        "int8 int16 int32": "ADD MIRROR_PAD MUL NEG RESHAPE SUB SUM TRANSPOSE",
        "uint8": "RESHAPE TRANSPOSE",
        "int8>int8 int8>uint8 int8>int16 uint8>int8 uint8>uint8 uint8>int16 int16>int8 int16>int16": "QUANTIZE",
    }
)
_ETHOS_U85 = _ETHOS_U55 | _table(
    {
        "int16": "BATCH_MATMUL",
        "int8 int16 int32": f"{_COMPARISONS} DIV GATHER REVERSE_V2 SELECT_V2",
        "int32": "ABS CONCATENATION MAXIMUM MINIMUM PAD PADV2 REDUCE_MAX REDUCE_MIN SLICE STRIDED_SLICE TILE",
    }
)

# Says how an operator, whose type the runtime has, goes beyond what it can do.
Limit = Callable[[Operator, list[Tensor], Tensor], str | None]


def _strides(operator: Operator) -> tuple[int, int]:
    return operator.options.get("strideH", 1), operator.options.get("strideW", 1)


def _arm_nn_limit(operator: Operator, x: list[Tensor], result: Tensor) -> str | None:
    kind, axes = operator.kind, max(len(each.shape) for each in (*x, result))
    if axes > (5 if kind == "RESHAPE" else 4):
        return f"with {axes} axes"
    if operator.options.get("fusedActivationFunction") == FUSED_BOUNDS.index((-1, 1)):
        return "with a clamp to [-1, 1]"
    if result.dtype == "int64":
        return "to int64"
    if kind == "CONV_2D" and x[0].shape[3] != x[1].shape[3]:
        return "in groups"
    if kind == "FULLY_CONNECTED" and x[1].quantization and x[1].quantization.scale.size > 1:
        return "with a scale for each channel"
    return None


def _micro_limit(operator: Operator, x: list[Tensor], result: Tensor) -> str | None:
    kind = operator.kind
    if kind == "CONCATENATION" and len(x) > 10:
        return "of over 10 parts"
    if kind in ("ARG_MAX", "ARG_MIN") and result.dtype == "int64":
        return "to int64"
    return None


def _reduced_axes(x: list[Tensor]) -> list[int]:
    """As those of a tensor with four axes."""
    rank = len(x[0].shape)
    return [] if x[1].data is None else [axis % rank + 4 - rank for axis in x[1].data.ravel().tolist()]


def _resize_factors(operator: Operator, x: Tensor, result: Tensor) -> set[float]:
    less = operator.options.get("alignCorners", 0)
    pairs = zip(x.shape[1:3], result.shape[1:3], strict=True)
    return {(new - less) / max(old - less, 1) for old, new in pairs if (old, new) != (1, 1)}


def _ethos_u85_limit(operator: Operator, x: list[Tensor], result: Tensor) -> str | None:
    kind, options, shape = operator.kind, operator.options, (1,) * (4 - len(x[0].shape)) + x[0].shape
    window = options.get("filterHeight", 1), options.get("filterWidth", 1)
    if kind == "AVERAGE_POOL_2D" and options["padding"] == SAME and max(window) > 8:
        return "with padding and a window over 8"
    if window[0] > 256 or math.prod(window) > 2**16:
        return "with so large a window"
    if kind == "MEAN":
        axes = _reduced_axes(x)
        if shape[0] > 1:
            return "of a batch"
        if max(shape[axis] for axis in axes) > 4096:
            return "over more than 4096 values of an axis"
        if 3 in axes and min(shape[1:]) > 1:
            return "over channels"
    if kind == "SOFTMAX" and math.prod(shape[1:-1]) > 2**16:
        return "of over 65536 rows"
    if kind == "STRIDED_SLICE" and x[3].data is not None:
        steps = (1,) * (4 - x[3].data.size) + tuple(x[3].data.tolist())
        if min(steps) < 1 or max(steps[0], steps[-1]) > 1:
            return "with a step other than along the height or width"
    if kind == "GATHER" and options.get("axis", 0) != options.get("batchDims", 0):
        return "along an inner axis"
    if kind == "RESIZE_BILINEAR" and shape[1:3] != (1, 1):
        return None if _resize_factors(operator, x[0], result) <= {2**n for n in range(11)} else "by no power of two"
    return None


def _ethos_u55_limit(operator: Operator, x: list[Tensor], result: Tensor) -> str | None:
    kind, options, strides = operator.kind, operator.options, _strides(operator)
    is_dilated = max(options.get("dilationHFactor", 1), options.get("dilationWFactor", 1)) > 1
    if kind == "TRANSPOSE_CONV":
        flat = [size == taps == 1 for size, taps in zip(x[2].shape[1:3], x[1].shape[1:3], strict=True)]
        fits = strides in ((1, 1), (2, 2)) or (strides == (1, 2) and flat[0]) or (strides == (2, 1) and flat[1])
        return None if fits else "with a stride other than 1 or 2"
    if max(strides) > 3 and (kind == "DEPTHWISE_CONV_2D" or is_dilated or options["padding"] == SAME):
        return "with a stride over 3"
    if kind.startswith("RESIZE") and x[0].shape[0] > 1:
        return "of a batch"
    if kind.startswith("RESIZE") and x[0].shape[1:3] != (1, 1):
        return None if _resize_factors(operator, x[0], result) in ({1}, {2}, {4}, {8}) else "by other than 2, 4 or 8"
    if kind == "ARG_MAX" and (x[0].shape[-1] > 127 or _reduced_axes(x) != [3]):
        return "other than over at most 127 channels"
    if kind == "TRANSPOSE" and len(x[0].shape) == 4 and x[0].shape[0] > 1 and math.prod(sorted(x[0].shape)[2:]) > 2**16:
        return "of so large a batch"
    return _ethos_u85_limit(operator, x, result)


class Support(NamedTuple):
    """The operators and types that a runtime has, and their limits."""

    operators: set[tuple[str, str]]
    limit: Limit

    def obstacle(self, operator: Operator) -> str | None:
        """What it lacks for this operator, if anything."""
        kind, x, result = operator.kind, [each for each in operator.inputs if each], operator.outputs[0]
        dtype = x[_TYPED_INPUT.get(kind, 0)].dtype
        if kind in _CONVERSIONS:
            return (
                None if (kind, f"{dtype}>{result.dtype}") in self.operators else f"{kind} of {dtype} to {result.dtype}"
            )
        if (kind, dtype) not in self.operators:
            return f"{dtype} {kind}" if any(kind == own for own, _ in self.operators) else kind
        # Arm NN opens a file with these, but computes some of them wrongly.
        if kind in _LAYERS.split() and (dtype, x[1].dtype) == ("float32", "int8"):
            return f"float32 {kind} with int8 weights"
        return (beyond := self.limit(operator, x, result)) and f"{kind} {beyond}"


SUPPORT = {
    "Arm NN": Support(_ARM_NN, _arm_nn_limit),
    "LiteRT Micro": Support(_MICRO, _micro_limit),
    "Ethos-U55": Support(_ETHOS_U55, _ethos_u55_limit),
    "Ethos-U85": Support(_ETHOS_U85, _ethos_u85_limit),
}

"""Networks of one builtin operator, in each type, to ask the real runtimes about."""

import numpy as np

from quantkit.graph.tflite.network import VALID, Network, Operator, Quantization, Tensor

TYPES = ("float32", "int8", "int16", "int32", "int64", "bool")
_SHAPE = 1, 4, 6, 8
_STEPS = {"int8": 1 / 32, "int16": 1 / 4096}
_WINDOW = {"padding": VALID, "strideH": 1, "strideW": 1}
_UNARY = """ABS CEIL COS ELU EXP FLOOR GELU HARD_SWISH LEAKY_RELU LOG LOGICAL_NOT NEG RELU RELU6 ROUND RSQRT SIGN SIN
    SQRT SQUARE"""
_BINARY = "ADD DIV FLOOR_DIV FLOOR_MOD LOGICAL_AND LOGICAL_OR MAXIMUM MINIMUM MUL POW SQUARED_DIFFERENCE SUB"
_COMPARISONS = "EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL"
_REDUCTIONS = "MEAN REDUCE_MAX REDUCE_MIN REDUCE_PROD SUM"


def tensor(dtype, shape=_SHAPE, scale=None, zero_point=0):
    levels = Quantization(np.float32([scale or _STEPS[dtype]]), np.int64([zero_point])) if dtype in _STEPS else None
    return Tensor("", tuple(shape), dtype, levels)


def integers(*numbers):
    array = np.int32(numbers)
    return Tensor("", array.shape, "int32", None, array)


def scalar(number, dtype):
    constant = tensor(dtype, ())
    constant.data = np.array(number, dtype)
    return constant


def network(kind, inputs, outputs, **options):
    outputs = outputs if isinstance(outputs, list) else [outputs]
    for place, each in enumerate((*inputs, *outputs)):
        each.name = f"t{place}"
    ends = ({each.name: each for each in side if each.data is None} for side in (inputs, outputs))
    return Network(*ends, [Operator(kind, inputs, outputs, options)])


def weights(dtype, shape, axis=0, scales=8, stored=None):
    """And a bias, for eight outputs."""
    levels = np.random.default_rng(0).integers(-100, 100, shape)
    scale, zeros = np.geomspace(1e-3, 2e-3, scales, dtype=np.float32), np.zeros(scales, np.int64)
    bias_type = {"int8": "int32", "int16": "int64"}.get(dtype, "float32")
    unit = Quantization(scale * np.float32(_STEPS[dtype]), zeros) if dtype in _STEPS else None
    bias = Tensor("", (8,), bias_type, unit, np.zeros(8, bias_type))
    if dtype not in _STEPS and stored != "int8":
        return Tensor("", shape, "float32", None, np.float32(levels / 500)), bias
    return Tensor("", shape, "int8", Quantization(scale, zeros, axis), np.int8(levels)), bias


def _layers(dtype):
    def x(*shape):
        return tensor(dtype, shape or _SHAPE)

    yield "CONV_2D", [x(), *weights(dtype, (8, 1, 1, 8))], x(), _WINDOW
    yield "DEPTHWISE_CONV_2D", [x(), *weights(dtype, (1, 1, 1, 8), 3)], x(), _WINDOW | {"depthMultiplier": 1}
    yield "FULLY_CONNECTED", [x(4, 8), *weights(dtype, (8, 8), scales=1)], x(4, 8), {}
    (filters, bias), doubled = weights(dtype, (8, 2, 2, 8)), (1, 8, 12, 8)
    strides = {"strideH": 2, "strideW": 2}
    yield "TRANSPOSE_CONV", [integers(*doubled), filters, x(), bias], x(*doubled), _WINDOW | strides
    yield "BATCH_MATMUL", [x(), x(1, 4, 8, 8)], x(), {}


def _others(dtype):
    def x(*shape):
        return tensor(dtype, shape or _SHAPE)

    def fixed(span, zero_point):
        return tensor(dtype, _SHAPE, *((span / 256, zero_point) if dtype == "int8" else (2**-15, 0)))

    free_scales = {"potScaleInt16": False}
    yield from ((kind, [x()], x(), {"alpha": 0.1} if kind == "LEAKY_RELU" else {}) for kind in _UNARY.split())
    yield from ((kind, [x(), x()], x(), free_scales if kind in ("ADD", "SUB") else {}) for kind in _BINARY.split())
    yield from ((kind, [x(), x()], tensor("bool"), {}) for kind in _COMPARISONS.split())
    yield from ((kind, [x(), integers(1)], x(1, 1, 6, 8), {"keepDims": True}) for kind in _REDUCTIONS.split())
    for kind in ("ARG_MAX", "ARG_MIN"):
        yield kind, [x(), integers(3)], tensor("int32", _SHAPE[:3]), {"outputType": 2}
    for kind in ("AVERAGE_POOL_2D", "MAX_POOL_2D"):
        yield kind, [x()], x(1, 3, 5, 8), _WINDOW | {"filterHeight": 2, "filterWidth": 2}
    for kind in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"):
        yield kind, [x(), integers(8, 12)], x(1, 8, 12, 8), {}
    for kind, fill in (("PAD", []), ("PADV2", [scalar(1, dtype)]), ("MIRROR_PAD", [])):
        yield kind, [x(), integers((0, 0), (1, 1), (1, 1), (0, 0)), *fill], x(1, 6, 8, 8), {}
    yield "LOGISTIC", [x()], fixed(1, -128), {}
    yield "SOFTMAX", [x()], fixed(1, -128), {"beta": 1.0}
    yield "TANH", [x()], fixed(2, 0), {}
    yield "LOG_SOFTMAX", [x()], fixed(16, 127), {}
    yield "PRELU", [x(), x(1, 1, 8)], x(), {}
    yield "CONCATENATION", [x(), x()], x(1, 4, 6, 16), {"axis": 3}
    yield "RESHAPE", [x(), integers(24, 8)], x(24, 8), {"newShape": [24, 8]}
    yield "TRANSPOSE", [x(), integers(0, 2, 1, 3)], x(1, 6, 4, 8), {}
    yield "SLICE", [x(), integers(0, 1, 0, 0), integers(1, 2, 6, 8)], x(1, 2, 6, 8), {}
    yield "STRIDED_SLICE", [x(), integers(0, 0, 0, 0), integers(*_SHAPE), integers(1, 2, 1, 1)], x(1, 2, 6, 8), {}
    yield "REVERSE_V2", [x(), integers(1)], x(), {}
    yield "TILE", [x(), integers(1, 2, 1, 1)], x(1, 8, 6, 8), {}
    yield "GATHER", [x(6, 8), integers(3, 0, 1)], x(3, 8), {"axis": 0}
    yield "GATHER_ND", [x(6, 8), integers((3,), (0,))], x(2, 8), {}
    yield "SELECT_V2", [tensor("bool"), x(), x()], x(), {}
    yield "CUMSUM", [x(), scalar(1, "int32")], x(), {}
    yield "TOPK_V2", [x(6, 8), scalar(3, "int32")], [x(6, 3), tensor("int32", (6, 3))], {}
    yield "LOCAL_RESPONSE_NORMALIZATION", [x()], x(), {"radius": 1, "bias": 1.0, "alpha": 0.1, "beta": 0.75}


def of_each_type():
    """By operator and type. LiteRT itself lacks many of these."""
    return {
        f"{kind} {dtype}": network(kind, inputs, outputs, **options)
        for dtype in TYPES
        for kind, inputs, outputs, options in (*(_layers(dtype) if dtype in TYPES[:3] else ()), *_others(dtype))
    }


def conversions():
    def plain(dtype):
        return Tensor("", _SHAPE, dtype)

    def levels(dtype):
        return (
            Tensor("", _SHAPE, dtype, tensor("int8", zero_point=128).quantization)
            if dtype == "uint8"
            else tensor(dtype)
        )

    widths, numbers = ("int8", "uint8", "int16"), ("float32", "int32", "int64", "uint8", "int8", "bool")
    found = {
        f"QUANTIZE {a} to {b}": network("QUANTIZE", [levels(a)], levels(b))
        for a in ("float32", *widths)
        for b in widths
    }
    found |= {f"DEQUANTIZE {a}": network("DEQUANTIZE", [levels(a)], plain("float32")) for a in widths}
    return found | {
        f"CAST {a} to {b}": network("CAST", [plain(a)], plain(b)) for a in numbers for b in numbers if a != b
    }


def feed_for(network):
    """Positive values, which every operator takes."""
    rng = np.random.default_rng(0)
    tops = {"float32": 4, "int8": 100, "uint8": 200, "int16": 12000, "int32": 5, "int64": 5}
    return {
        name: rng.random(x.shape) > 0.5 if x.dtype == "bool" else rng.uniform(1, tops[x.dtype], x.shape).astype(x.dtype)
        for name, x in network.inputs.items()
    }

"""The references against ONNX Runtime, whose layout is NCHW."""

from itertools import product
from typing import get_args

import numpy as np
import onnx
import onnxruntime
import pytest

from quantkit.engine.ops.activation import Clamp
from quantkit.engine.ops.arithmetic import Add, Mul
from quantkit.engine.ops.conv_transpose import ConvTranspose, output_first
from quantkit.engine.ops.conversion import Quantize
from quantkit.engine.ops.convolution import Convolution
from quantkit.engine.ops.floats import FloatConvolution, FloatMean
from quantkit.engine.ops.pooling import AveragePool, MaxPool
from quantkit.engine.ops.resize import Coordinates, Nearest, Resize
from quantkit.engine.ops.weights import Weights
from quantkit.engine.ops.window import Window
from quantkit.numerics.affine import Affine
from tests.engine.kernels.harness import affine, convolution, levels, numbers, pick, run_kernel, window


def onnx_runtime(op_type, *inputs, domain="", **attributes):
    feed = {f"x{index}": np.asarray(x) for index, x in enumerate(inputs) if x is not None}
    names = ["" if x is None else f"x{index}" for index, x in enumerate(inputs)]
    infos = [
        onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feed.items()
    ]
    node = onnx.helper.make_node(op_type, names, ["y"], domain=domain, **attributes)
    graph = onnx.helper.make_graph([node], op_type, infos, [onnx.helper.make_empty_tensor_value_info("y")])
    opsets = [onnx.helper.make_opsetid("", 19), onnx.helper.make_opsetid("com.microsoft", 1)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=9)
    return nhwc(onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)[0])


def nhwc(x):
    return x.transpose(0, 2, 3, 1)


def quantization(own):
    return np.float32(own.scale), np.array(own.zero_point, own.dtype)


def geometry(own):
    return {"kernel_shape": own.kernel, "strides": own.strides, "pads": own.pads, "dilations": own.dilations}


def assert_nearest_level(actual, real, output):
    """Equal to the rounded float result, or either neighbour where that is a half to within float error."""
    assert np.abs(actual - np.clip(real / output.scale + output.zero_point, *output.levels)).max() < 0.501


def test_onnx_rounding_equals_qlinear_conv():
    rng = np.random.default_rng(0)
    for _ in range(30):
        groups, own = pick(rng, 1, 1, 2, 12), window(rng)
        source, output = affine(rng, dtype="uint8"), affine(rng, pick(rng, 0.3, 0.001), "uint8")
        w, x = levels(rng, (12, 12 // groups, *own.kernel), "uint8"), levels(rng, (2, 12, 13, 14), "uint8")
        weights = Weights.of(w, rng.uniform(0.002, 0.02, pick(rng, 1, 12)), 131)
        bias = rng.integers(-9999, 9999, 12, np.int32)
        layer = Convolution(source, weights, bias, output, own, groups, rounding="onnx")
        operands = *quantization(source), w, weights.scale, np.uint8(131), *quantization(output), bias
        expected = onnx_runtime("QLinearConv", x, *operands, group=groups, **geometry(own))
        np.testing.assert_array_equal(layer.reference(nhwc(x)), expected)
        np.testing.assert_array_equal(run_kernel(layer, [nhwc(x)])[0], expected)


def test_transposed_convolution_sums():
    rng = np.random.default_rng(1)
    for _ in range(20):
        groups, own = pick(rng, 1, 2), window(rng)
        extra = tuple(int(rng.integers(stride)) for stride in own.strides)
        w, x = levels(rng, (4, 3, *own.kernel), "int8"), levels(rng, (1, 4, 6, 7), "uint8")
        weights = Weights.of(output_first(w, groups), 1)
        layer = ConvTranspose(Affine(1, 9, "uint8"), weights, None, "int32", own, groups, output_padding=extra)
        operands = x - np.float32(9), w.astype(np.float32)
        expected = onnx_runtime("ConvTranspose", *operands, group=groups, output_padding=extra, **geometry(own))
        np.testing.assert_array_equal(layer.reference(nhwc(x)), expected)


def test_float_output_with_per_channel_weights_and_int32_bias():
    rng = np.random.default_rng(2)
    layer = convolution(rng, 5, 7, Window((3, 3)), weights="8-bit", output="float32", activation=Clamp(0))
    x, scale = levels(rng, (1, 5, 6, 6), layer.input.dtype), layer.weights.scale
    w, bias = layer.weights.levels * scale.reshape(-1, 1, 1, 1), np.float32(layer.bias * scale * layer.input.scale)
    expected = onnx_runtime("Conv", layer.input.dequantize(x), w, bias).clip(0)
    np.testing.assert_allclose(layer.reference(nhwc(x)), expected, atol=1e-5 * expected.max())


@pytest.mark.parametrize(("operator", "function"), [(Add, np.add), (Mul, np.multiply)])
def test_add_and_mul_give_the_nearest_level(operator, function):
    rng = np.random.default_rng(3)
    for _ in range(20):
        first, second, output = affine(rng), affine(rng), affine(rng, pick(rng, 0.002, 0.2))
        a, b = levels(rng, (2, 5, 5, 9), first.dtype), levels(rng, (2, 1, 1, 9), second.dtype)
        actual = operator(first, second, output, rounding="onnx").reference(a, b)
        assert_nearest_level(actual, function(first.dequantize(a), second.dequantize(b)), output)


def test_pools():
    rng = np.random.default_rng(4)
    for _ in range(30):
        own = Window(numbers(rng, 2, 4, 2), numbers(rng, 1, 3, 2), numbers(rng, 0, 1, 4), ceil_mode=pick(rng, 0, 1))
        source, output, include = affine(rng), affine(rng), pick(rng, 0, 1)
        x, attributes = levels(rng, (1, 3, *numbers(rng, 5, 12, 2)), source.dtype), geometry(own)
        largest = onnx_runtime("MaxPool", x, ceil_mode=own.ceil_mode, **attributes)
        np.testing.assert_array_equal(MaxPool(source.dtype, own).reference(nhwc(x)), largest)
        real = source.dequantize(x)
        mean = onnx_runtime("AveragePool", real, ceil_mode=own.ceil_mode, count_include_pad=include, **attributes)
        pool = AveragePool(source, output, own, include, rounding="onnx")
        assert_nearest_level(pool.reference(nhwc(x)), mean, output)


@pytest.mark.parametrize(("mode", "coordinates"), list(product(("nearest", "linear"), get_args(Coordinates))))
def test_resize(mode, coordinates):
    rng = np.random.default_rng(5)
    for nearest, size in zip(get_args(Nearest), ((10, 14), (3, 1), (13, 9), (20, 4)), strict=True):
        source, output = affine(rng), affine(rng)
        x = levels(rng, (1, 2, 5, 7), source.dtype)
        how = {"mode": mode, "coordinate_transformation_mode": coordinates, "nearest_mode": nearest}
        real = onnx_runtime("Resize", source.dequantize(x), None, None, np.array([1, 2, *size]), **how)
        actual = Resize(source, output, size, mode, None, coordinates, nearest).reference(nhwc(x))
        assert_nearest_level(actual, real, output)


def test_float_operators():
    rng = np.random.default_rng(6)
    x = rng.normal(0, 3, (2, 6, 11, 12)).astype(np.float32)
    for groups in (1, 2, 6):
        own = window(rng)
        w, bias = (rng.normal(size=shape).astype(np.float32) for shape in ((12, 6 // groups, *own.kernel), 12))
        expected = onnx_runtime("Conv", x, w, bias, group=groups, **geometry(own))
        np.testing.assert_allclose(FloatConvolution(w, bias, own, groups).reference(nhwc(x)), expected, atol=1e-4)
    np.testing.assert_allclose(FloatMean().reference(nhwc(x)), onnx_runtime("GlobalAveragePool", x), atol=1e-6)


def test_quantize_with_onnx_rounding():
    output = Affine(0.0123, 7, "int8")
    x = (np.arange(-300, 300).reshape(2, 3, 10, 10) * output.scale / 2).astype(np.float32)
    expected = onnx_runtime("QuantizeLinear", x, *quantization(output))
    np.testing.assert_array_equal(Quantize(output, channels_first=True, rounding="onnx").reference(x), expected)

"""Each combination of options gives the encodings that were asked for, in a form that its target runs."""

from itertools import product

import numpy as np
import onnx
import pytest

import quantkit
from quantkit.errors import OptionError
from quantkit.graph.load import load
from quantkit.graph.work import integer_share
from tests.graph.support import arrays, attributes
from tests.quantization.networks import (
    classifier,
    error_db,
    float_kernels,
    images,
    network,
    outputs_of,
    quantizers,
    stored,
)
from tests.quantized_models import sqnr_db

WEIGHTS = {"per-channel": {}, "per-tensor": {"per_channel": False}, "asymmetric": {"symmetric_weights": False}}
COMBINATIONS = list(product(WEIGHTS, [False, True], ["uint8", "int8"]))


def checked(model, weights, symmetric, activations, **options):
    """The result, once it is valid, accurate and encoded as asked."""
    options |= WEIGHTS[weights] | {"symmetric_activations": symmetric, "activations": activations}
    result = quantkit.quantize(model, images(8), **options)
    proto = result.model
    onnx.checker.check_model(proto, full_check=True)
    assert error_db(model, proto) > 30
    zero_points = [zero_point for _, zero_point in quantizers(proto).values()]
    assert {point.dtype.name for point in zero_points} == {activations}
    assert ({int(point) for point in zero_points} == {128 if activations == "uint8" else 0}) == symmetric
    encodings = stored(proto, 1).values()
    assert all(scale.size == 1 for _, scale, _ in encodings) == (weights != "per-channel")
    centred = all((point == (128 if point.dtype == np.uint8 else 0)).all() for _, _, point in encodings)
    assert centred == (weights != "asymmetric")
    return result


def assert_cannot_saturate(proto):
    """Without VNNI, x86 adds two products of uint8 and int8 in 16 bits, except in depthwise layers."""
    groups = {node.name: attributes(node).get("group", 1) for node in proto.graph.node}
    for name, (levels, *_) in stored(proto, 1).items():
        depthwise = groups[name] > 1 and levels.shape[:2] == (groups[name], 1)
        assert depthwise or levels.dtype == np.uint8 or 2 * 255 * np.abs(levels.astype(int)).max() < 2**15, name


def assert_acl_accepts(model, proto):
    engine, samples = quantkit.Engine(proto, threads=1), images(8)
    found = engine.inspect()
    assert [(node.name, node.acl_refusal) for node in found.nodes if not node.acl_accepts] == []
    assert not [node.name for node in found.float_nodes if node.op_type in ("Conv", "Gemm", "MatMul")]
    assert all(levels.dtype == np.int8 and levels.min() >= -127 for levels, *_ in stored(proto, 1).values())
    assert sqnr_db(outputs_of(model, samples), engine.run(None, {"x": np.concatenate(samples)})) > 30
    return {layer.name: layer for layer in found.layers}


@pytest.mark.parametrize(("weights", "symmetric", "activations"), COMBINATIONS)
def test_portable(weights, symmetric, activations):
    model = classifier()
    result = checked(model, weights, symmetric, activations)
    assert_cannot_saturate(result.model)
    assert error_db(model, result.model, optimize=True) > 30
    assert result.summary.int8_share == pytest.approx(integer_share(load(result.model), {"x": images(1)[0]}))
    if activations == "uint8":
        assert float_kernels(result.model) == []


@pytest.mark.parametrize(("weights", "symmetric"), list(product(WEIGHTS, [False, True])))
def test_acl(weights, symmetric):
    model = classifier()
    assert_acl_accepts(model, checked(model, weights, symmetric, "int8", target="acl").model)


@pytest.mark.parametrize(("target", "activations"), [("portable", np.uint8), ("acl", np.int8)])
def test_each_target_has_its_own_activations(target, activations):
    proto = quantkit.quantize(classifier(), images(4), target=target, effort="fast").model
    assert all(point.dtype == activations for _, point in quantizers(proto).values())


@pytest.mark.parametrize("target", ["portable", "acl"])
def test_a_bias_is_int32_in_units_of_the_input_scale_times_the_weight_scale(target):
    proto = quantkit.quantize(classifier(), images(8), target=target).model
    producers, constants, weights = {n.output[0]: n for n in proto.graph.node}, arrays(proto), stored(proto, 1)
    inputs = {node.name: producers.get(node.input[0]) for node in proto.graph.node}
    biases = stored(proto, 2)
    assert {"stem", "expand", "depthwise", "project"} <= biases.keys()
    for name, (levels, scale) in biases.items():
        assert levels.dtype == np.int32
        np.testing.assert_array_equal(scale, constants[inputs[name].input[1]] * weights[name][1])


ODD_LAYERS = {
    "multiplier": ("c = Conv<group=8>(x, twice) r = Relu(c) y = Conv(r, merge)", {"twice": (16, 1, 3, 3)}),
    "one output a group": ("c = Conv<group=4>(x, pairs) y = Conv(c, narrow)", {"pairs": (4, 2, 3, 3)}),
    "one channel": ("c = Conv(x, single) d = Conv(c, lone) y = Conv(d, lone)", {"single": (1, 8, 1, 1)}),
    "dilated": ("c = Conv<dilations=[2,2], group=2>(x, halves) y = Conv<dilations=[1,2], group=8>(c, thin)", {}),
    "matmul": ("c = Conv(x, point) m = MatMul(c, square) r = Relu(m) y = Conv(r, point2)", {"square": (8, 8)}),
    "last grouped": ("c = Conv(x, point) y = Conv<group=2>(c, halves, b)", {}),
    "clip": ("c = Conv(x, point) k = Clip(c, low, six) y = Conv(k, point2)", {"low": -1.0}),
    "shared input": ("c = Conv(x, point) r = Relu(c) d = Conv(c, point2) e = Conv(r, point2) y = Add(d, e)", {}),
}
ODD_WEIGHTS = {"merge": (4, 16, 1, 1), "narrow": (4, 4, 1, 1), "lone": (1, 1, 3, 3), "thin": (8, 1, 1, 2)}


@pytest.mark.parametrize("kind", ODD_LAYERS)
def test_less_usual_layers_run_in_integers_on_both_targets(kind):
    model = network(ODD_LAYERS[kind][0], **ODD_LAYERS[kind][1], **ODD_WEIGHTS)
    portable = quantkit.quantize(model, images(8))
    assert_cannot_saturate(portable.model)
    assert float_kernels(portable.model) == []
    assert portable.summary.int8_share == pytest.approx(1)
    assert error_db(model, portable.model, optimize=True) > 30
    assert_acl_accepts(model, quantkit.quantize(model, images(8), target="acl").model)


def test_the_share_leaves_out_what_onnx_runtime_multiplies_in_float():
    model = network("c = Conv(x, point) t = ConvTranspose(c, full) y = Conv(t, point2)")
    result = quantkit.quantize(model, images(8))
    assert [node.op_type for node in float_kernels(result.model)] == ["ConvTranspose"]
    assert result.summary.int8_share == pytest.approx((64 + 100) / (64 + 64 * 9 + 100))
    assert "ConvTranspose" in [node.op_type for node in result.summary.float_nodes]


def test_acl_leaves_a_transposed_convolution_in_float():
    model = network("c = Conv(x, point) [up] t = ConvTranspose(c, full) y = Conv(t, point2)")
    result = quantkit.quantize(model, images(8), target="acl")
    assert len(assert_acl_accepts(model, result.model)) == 2
    assert [node.name for node in result.summary.float_nodes] == ["up"]


def test_acl_gets_a_convolution_for_each_group_and_a_last_layer_that_ends_in_float():
    model = classifier()
    layers = assert_acl_accepts(model, quantkit.quantize(model, images(8), target="acl").model)
    assert [layer.weight_shape[0] for name, layer in layers.items() if name.startswith("grouped")] == [4, 4]
    assert [name for name, layer in layers.items() if layer.path == "dequantize"] == ["head"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"per_channel": True, "symmetric_weights": False}, "zero point for each channel"),
        ({"weight_bits": 4}, "needs --weights-only"),
        ({"weights_only": True, "activations": "int8"}, "leaves activations in float"),
        ({"target": "acl", "activations": "uint8"}, "int8"),
        ({"target": "acll"}, "acl"),
    ],
)
def test_combinations_that_nothing_runs_are_refused(options, message):
    with pytest.raises(OptionError, match=message):
        quantkit.quantize(classifier(), images(1), **options)


@pytest.mark.parametrize("tail", ["r = Relu(g) y = Softmax(r)", "r = Clip(g, zero, six) y = Mul(r, six)"])
def test_a_last_layer_runs_in_integers_before_a_clamp_that_stays_float(tail):
    body = f"c = Conv(x, point) v = GlobalAveragePool(c) f = Flatten(v) g = Gemm<transB=1>(f, dense, b10) {tail}"
    model = network(body, "float[N,10] y")
    proto = quantkit.quantize(model, images(8), effort="fast").model
    assert float_kernels(proto) == []
    assert error_db(model, proto, optimize=True) > 25


@pytest.mark.parametrize("last", ["y = Conv(r, uneven)", "c = Conv(r, uneven) y = Relu(c)"])
def test_a_last_layer_under_one_weight_scale_keeps_its_small_channels(last):
    sizes = np.geomspace(0.02, 1, 8, dtype=np.float32).reshape(8, 1, 1, 1)
    uneven = np.abs(np.random.default_rng(0).normal(size=(8, 8, 1, 1))).astype(np.float32) * sizes
    model = network(f"s = Conv(x, point) r = Relu(s) {last}", uneven=uneven)
    proto = quantkit.quantize(model, images(8), target="acl").model
    assert [layer.path for layer in assert_acl_accepts(model, proto).values()][-1] == "dequantize"
    (expected,), (actual,) = outputs_of(model, images(8)), outputs_of(proto, images(8))
    assert sqnr_db(expected[:, 0], actual[:, 0]) > 35


def test_factors_that_are_repeated_along_a_row_still_make_one_table_in_the_engine():
    sizes = np.geomspace(0.05, 20, 8, dtype=np.float32).reshape(8, 1, 1, 1)
    uneven = np.random.default_rng(0).normal(size=(8, 8, 1, 1)).astype(np.float32) * sizes
    body = "c = Conv(x, uneven) s = Sigmoid(c) m = Mul(c, s) y = Conv<group=8>(m, evening)"
    model = network(body, uneven=uneven, evening=1 / sizes)
    proto = quantkit.quantize(model, images(8)).model
    engine, samples = quantkit.Engine(proto, rounding="onnx"), images(8)
    assert "Expand" in {node.op_type for node in proto.graph.node}
    assert all(node.name.startswith("y_") for node in engine.inspect().float_nodes)
    assert sqnr_db(outputs_of(proto, samples)[0], engine.run(None, {"x": np.concatenate(samples)})[0]) > 50


def test_a_model_that_returns_only_pixels_is_scored_on_them():
    model = network("c = Conv(x, point) a = Abs(c) m = Mul(a, six) y = Cast<to=2>(m)", "uint8[N,8,8,8] y")
    result = quantkit.quantize(model, images(64))
    assert result.summary.sqnr_db == pytest.approx(error_db(model, result.model, images(64, 9), optimize=True), abs=2)

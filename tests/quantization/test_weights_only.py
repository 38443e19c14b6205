"""Files with integer weights and float activations."""

import numpy as np
import onnx
import pytest

import quantkit
from tests.graph.support import arrays, attributes, ops
from tests.quantization.networks import classifier, error_db, images, network, outputs_of, stored
from tests.quantized_models import sqnr_db


def deep_network():
    """Rows long enough for blocks, and of lengths that the block does not divide."""
    body = """[first] c = Conv(x, wide, b40) r = Relu(c) [second] d = Conv<group=2>(r, grouped) f = Flatten(d)
              [third] g = Gemm<transB=1>(f, rows) u = Unsqueeze(g, one) [fourth] y = MatMul(u, columns)"""
    shapes = {"wide": (40, 8, 3, 3), "b40": (40,), "grouped": (10, 20, 3, 3), "rows": (70, 160), "columns": (70, 50)}
    return network(body, "float[N,1,50] y", one=np.array([1]), **shapes)


def test_without_data_each_weight_is_within_a_step_or_two_of_the_float_one():
    model = classifier()
    proto = quantkit.quantize(model, weights_only=True).model
    onnx.checker.check_model(proto, full_check=True)
    assert "QuantizeLinear" not in ops(proto).split()
    originals = {
        node.name: arrays(model).get(node.input[-1 if len(node.input) < 3 else 1]) for node in model.graph.node
    }
    assert stored(proto, 1).keys() == {"stem", "expand", "depthwise", "project", "grouped", "head"}
    for name, (levels, scale, _) in stored(proto, 1).items():
        weights = originals[name].reshape(len(levels), -1)
        assert levels.dtype == np.int8
        np.testing.assert_allclose(scale, np.abs(weights).max(axis=1) / 127, rtol=1e-6)
        assert np.abs(weights / scale[:, None] - levels.reshape(weights.shape)).max() < 2
    assert error_db(model, proto, optimize=True) > 38


def test_four_bits_are_blocked_and_smaller():
    model = deep_network()
    eight, four = (quantkit.quantize(model, images(2), weights_only=True, weight_bits=bits).model for bits in (8, 4))
    onnx.checker.check_model(four, full_check=True)
    types = {tensor.name: tensor.data_type for tensor in four.graph.initializer}
    readers = [node for node in four.graph.node if node.op_type == "DequantizeLinear"]
    assert [(types[n.input[0]], attributes(n)["block_size"]) for n in readers] == [(onnx.TensorProto.INT4, 32)] * 4
    assert eight.ByteSize() < 0.3 * model.ByteSize()
    assert four.ByteSize() < 0.2 * model.ByteSize()


@pytest.mark.parametrize(("bits", "least_db"), [(8, 36), (4, 12)])
def test_data_improves_the_rounding_and_both_runtimes_agree(bits, least_db):
    model, unseen = deep_network(), images(8, seed=99)
    blind, fitted = (
        quantkit.quantize(model, d, weights_only=True, weight_bits=bits).model for d in (images(1), images(64))
    )
    assert least_db < error_db(model, blind, unseen, True) < error_db(model, fitted, unseen, True) - 2
    found = quantkit.Engine(fitted, threads=1).run(None, {"x": np.concatenate(unseen)})
    assert sqnr_db(outputs_of(fitted, unseen), found) > 80


@pytest.mark.parametrize("source", ["data", "fast", "one sample", "table"])
def test_the_bias_takes_up_the_mean_error(source):
    model = network("y = Conv(x, point, b)")
    data, unseen = ([x + 20 for x in images(32, seed)] for seed in (0, 99))
    options = {
        "data": {"data": data},
        "fast": {"data": data, "effort": "fast"},
        "one sample": {"data": data[:1]},
        "table": {"calibration": quantkit.calibrate(model, data)},
    }[source]
    blind, corrected = (quantkit.quantize(model, weights_only=True, **given).model for given in ({}, options))
    assert error_db(model, corrected, unseen) > error_db(model, blind, unseen) + 10


def test_options_for_weights_still_hold():
    model = classifier()
    result = quantkit.quantize(model, weights_only=True, symmetric_weights=False, exclude=["stem"])
    assert {scale.size for _, scale, _ in stored(result.model, 1).values()} == {1}
    assert "stem" not in stored(result.model, 1)
    assert [node.name for node in result.summary.float_nodes] == ["stem"]
    assert error_db(model, result.model, optimize=True) > 35

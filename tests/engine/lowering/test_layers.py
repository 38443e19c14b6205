from dataclasses import replace

import numpy as np
import pytest

from quantkit import Engine
from tests.engine.models import Dequantized, check, dyadic, qdq_model, sessions, steps, weights
from tests.graph.support import random_feed, run


def one_layer(node, shape="N, 4, 7, 6", **constants):
    return qdq_model(
        f"(float[{shape}] x) => (float[] y) {{ a = QDQ<4, 100>(x) b = {node} y = QDQ<3, 128>(b) }}", **constants
    )


@pytest.mark.parametrize(
    ("node", "shape", "w"),
    [
        ("Conv<pads=[1, 0, 2, 1], strides=[2, 1], dilations=[1, 2]>", "N, 4, 7, 6", weights(6, 4, 3, 2)),
        ('Conv<auto_pad="SAME_UPPER", strides=[2, 2]>', "N, 4, 7, 6", weights(6, 4, 2, 3)),
        ('Conv<auto_pad="SAME_LOWER", strides=[2, 2]>', "N, 4, 7, 6", weights(6, 4, 2, 3)),
        ('Conv<auto_pad="VALID", group=2>', "N, 4, 7, 6", weights(6, 2, 3, 3)),
        ("Conv<pads=[2, 1], strides=[2]>", "N, 4, 9", weights(6, 4, 3)),
        ("Conv<group=3>", "N, 3, 5, 5", Dequantized(weights(6, 1, 2, 2).levels.view(np.uint8), 2**-9, 30)),
        (
            "ConvTranspose<strides=[2, 3], pads=[1, 0, 0, 1], output_padding=[1, 0]>",
            "N, 4, 3, 3",
            weights(4, 6, 3, 2, axis=1),
        ),
        ("ConvTranspose<group=2, strides=[2]>", "N, 4, 5", weights(4, 3, 2, axis=1)),
        ("Gemm", "N, 9", weights(9, 6, axis=1)),
        ("Gemm<transB=1>", "N, 9", weights(6, 9)),
    ],
)
def test_layers_run_in_integers(node, shape, w):
    found = check(one_layer(f"{node}(a, w, bias)", shape, w=w, bias=dyadic(6)))
    assert len(found.layers) == 1 and not found.float_nodes


@pytest.mark.parametrize(
    ("node", "shape", "w", "reason"),
    [
        ("Conv(a, w)", "N, 2, 3, 4, 4", weights(3, 2, 2, 2, 2), "one or two image axes"),
        ("Conv(a, w)", "N, 4, 7, 6", weights(6, 4, 1, 1, axis=1), "another axis"),
        ("Conv(a, w)", "N, 4, 7, 6", dyadic(6, 4, 1, 1), "not quantized"),
        ("Gemm<alpha=0.5>(a, w)", "N, 9", weights(9, 6, axis=1), "alpha"),
        (
            "ConvTranspose<output_shape=[8, 8], strides=[2, 2]>(a, w)",
            "N, 4, 3, 3",
            weights(4, 2, 3, 3, axis=1),
            "negative",
        ),
    ],
)
def test_other_layers_run_in_float_and_say_why(node, shape, w, reason):
    in_float = check(one_layer(node, shape, w=w)).float_nodes[0]
    assert reason in in_float.reason


def test_matmul_takes_in_its_bias_and_transposed_weights():
    model = qdq_model(
        """(float[N, 3, 9] x) => (float[] y) {
            a = QDQ<4, -6>(x)  t = Transpose(w)  b = MatMul(a, t)  c = Add(bias, b)  d = Relu(c)  y = QDQ<3, -2>(d)
        }""",
        w=weights(6, 9),
        bias=dyadic(6),
    )
    assert steps(check(model)) == {"Quantize": 1, "fully connected": 1, "Dequantize": 1}


def test_a_last_layer_writes_clamped_floats():
    text = "(float[N, 4, 3, 3] x) => (float[] y) { a = QDQ<4, -6>(x) b = Conv(a, w, bias) y = Clip(b, low, high) }"
    found = check(qdq_model(text, w=weights(6, 4, 3, 3), bias=dyadic(6), low=np.float32(-1), high=np.float32(2)))
    assert (found.layers[0].path, found.layers[0].clamp, found.float_nodes) == ("dequantize", [-1, 2], [])


def test_a_quantizer_far_behind_the_layer_and_weights_through_one():
    model = qdq_model(
        """(float[N, 4, 6, 6] x) => (float[] y) {
            a = QDQ<4, 128>(x)  k = QDQ<5, -2>(w)
            b = Conv(a, k, bias)  c = Clip(b, low, high)  d = MaxPool<kernel_shape=[2, 2]>(c)  e = Relu(d)
            f = Flatten(e)  y = QDQ<3, 20>(f)
        }""",
        **{"w": (6, 4, 3, 3), "bias": dyadic(6), "low": np.float32(-1), "high": np.float32(2)},
    )
    found = check(model)
    assert found.layers[0].clamp == [20, 36]
    assert steps(found) == {"Quantize": 1, "convolution": 1, "MaxPool": 1, "GatherChannels": 1, "Dequantize": 1}


def test_a_merged_bound_on_a_half_step_rounds_as_acl_does():
    text = (
        "(float[1, 1, 1, 1] x) => (float[] y) { a = QDQ<0, 0>(x) b = Conv(a, w) c = Clip(b, , high) y = QDQ<0, 0>(c) }"
    )
    model = qdq_model(text, w=Dequantized(np.ones((1, 1, 1, 1), np.int8), 1.0), high=np.float32(2.5))
    feed = {"x": np.full((1, 1, 1, 1), 9, np.float32)}
    assert [Engine(model, 1, rounding).run(None, feed)[0].item() for rounding in ("acl", "onnx")] == [3, 2]


@pytest.mark.parametrize("zero_points", [[8, 8, 8, 8], [0, 30, 128, 6]])
@pytest.mark.parametrize("before", ["Conv(a, first)", "Abs(a)"])
def test_a_depthwise_layer_on_channels_with_scales_of_their_own(zero_points, before):
    model = qdq_model(
        f"""(float[N, 4, 5, 5] x) => (float[] y) {{
            a = QDQ<4, 128>(x)  b = {before}  c = BatchNormalization<epsilon=0.0>(b, gain, bias, bias, variance)
            d = Relu(c)  e = QuantizeLinear(d, s, z)  f = DequantizeLinear(e, s, z)
            g = Conv<group=4, pads=[1, 0, 1, 2]>(f, w, bias8)  y = QDQ<3, 128>(g)
        }}""",
        **{"first": weights(4, 4, 1, 1), "gain": dyadic(4), "bias": dyadic(4, seed=1), "variance": np.float32([4] * 4)},
        **{"s": np.float32([0.125, 0.25, 0.0625, 0.5]), "z": np.uint8(zero_points)},
        **{"w": weights(8, 1, 3, 3), "bias8": dyadic(8)},
    )
    assert not check(model).float_nodes


def test_a_dead_channel_with_a_bias_at_the_edge_of_int32_stays_in_integers():
    w = replace(weights(3, 4, 3, 3), scale=[2**-7, 2**-25, 2**-40])
    found = check(one_layer("Conv(a, w, bias)", w=w, bias=np.float32([1, 4 - 2**-20, -5])))
    assert len(found.layers) == 1


def test_weights_that_arrive_at_run_time_may_change():
    model = qdq_model(
        """(float[1, 4, 5, 5] x, int8[6, 4, 3, 3] w) => (float[] y) {
            a = QDQ<4, 128>(x)  k = DequantizeLinear(w, s)  b = Conv(a, k)  y = QDQ<3, 128>(b)
        }""",
        s=np.float32(2**-7),
    )
    engine, feed = Engine(model, 1, "onnx"), random_feed(model)
    for seed in (1, 2, 1):
        feed["w"][...] = weights(6, 4, 3, 3, seed=seed).levels
        np.testing.assert_array_equal(engine.run(None, feed)[0], run(model, feed)[0])
    assert engine.integer_share(feed) == 1
    assert len(engine.inspect().layers) == 1


def test_a_network_of_float_layers_between_quantizers_is_one_session():
    layers = " ".join(f"b{i} = Conv(a{i}, w) c{i} = Relu(b{i}) a{i + 1} = QDQ<3, 0>(c{i})" for i in range(4))
    model = qdq_model(
        f"(float[N, 2, 3, 3, 3] x) => (float[] a4) {{ a0 = QDQ<4, 128>(x) {layers} }}", w=weights(2, 2, 1, 1, 1)
    )
    assert sessions(check(model)) == 1

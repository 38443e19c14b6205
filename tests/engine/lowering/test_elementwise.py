import numpy as np
import pytest

from quantkit import Engine
from tests.engine.models import check, dyadic, integers, qdq_model, steps, weights
from tests.graph.support import random_feed

EVERY_LEVEL = {"x": np.broadcast_to(np.arange(-128, 128, dtype=np.float32) / 16, (1, 3, 1, 256)).copy()}


def between_quantizers(nodes, opset=20, **constants):
    return qdq_model(
        f"(float[1, 3, 1, 256] x) => (float[] y) {{ a = QDQ<4, 128>(x) {nodes} y = QDQ<4, 100>(b) }}",
        opset,
        **constants,
    )


@pytest.mark.parametrize(
    "nodes",
    [
        *(f"b = {op}(a)" for op in ("HardSwish", "HardSigmoid", "Tanh", "Gelu", "Elu", "LeakyRelu", "Softplus")),
        "c = Mul(a, k) d = Sigmoid(c) e = Mul(c, d) b = Sub(k, e)",
        "c = Sigmoid(a) d = QDQ<8, 0>(c) b = Mul(a, d)",
        "c = Add(a, three) d = Clip(c, , three) e = Mul(d, a) b = Div(e, three)",
        "c = PRelu(a, k) b = Max(c, k)",
        "b = BatchNormalization(a, v, v, v, v)",
        "c = HardSwish(a) d = QDQ<4, 10>(c) e = Conv<group=3>(d, w, v) f = QDQ<4, -8>(e) b = Relu(f)",
    ],
)
def test_a_function_of_one_tensor_and_its_channel_is_one_table(nodes):
    constants = {"k": dyadic(3, 1, 1), "three": np.float32(3), "v": np.float32([1, 2, 0.25]), "w": weights(3, 1, 1, 1)}
    found = check(between_quantizers(nodes, **constants), EVERY_LEVEL)
    assert steps(found) == {"Quantize": 1, "Table": 1, "Dequantize": 1}


def test_a_constant_that_differs_along_two_axes_is_no_table():
    assert steps(check(between_quantizers("b = Mul(a, k)", k=dyadic(3, 1, 256)), EVERY_LEVEL))["mul"] == 1


def test_a_relu_before_a_symmetric_quantizer_still_clamps():
    assert steps(check(between_quantizers("b = Relu(a)"), EVERY_LEVEL))["Table"] == 1


def test_bytes_that_are_cast_and_normalized_go_through_a_table():
    model = qdq_model(
        """(uint8[1, 4, 64, 3] x) => (float[] y) {
            a = Cast<to=1>(x)  b = Sub(a, mean)  c = Div(b, std)  y = QDQ<5, 128>(c)
        }""",
        mean=np.float32([123.7, 116.3, 103.5]),
        std=np.float32([58.4, 57.1, 57.4]),
    )
    found = check(model, {"x": np.arange(256, dtype=np.uint8).repeat(3).reshape(1, 4, 64, 3)})
    assert steps(found) == {"Table": 1, "Dequantize": 1}


@pytest.mark.parametrize(
    "nodes",
    [
        "a = Pad(x, pads) b = Mul(a, k) c = Add(b, m)",
        "a = Mul(k, x) b = Sub(a, m) c = Pad(b, pads, fill)",
        "a = Mul(x, k) b = Pad(a, pads, fill) c = Add(m, b)",
    ],
)
def test_scaling_and_padding_before_the_first_quantizer_need_no_session(nodes):
    model = qdq_model(
        f"(float[N, 3, 5, 4] x) => (float[] y) {{ {nodes} d = QDQ<4, 128>(c) e = Conv(d, w) y = QDQ<3, 128>(e) }}",
        **{"pads": integers(0, 0, 1, 2, 0, 0, 1, 0), "fill": np.float32(0.7), "k": (3, 1, 1), "m": (1, 3, 1, 1)},
        w=weights(4, 3, 3, 3),
    )
    assert steps(check(model)) == {"Quantize": 1, "Pad": 1, "convolution": 1, "Dequantize": 1}


@pytest.mark.parametrize("other", ["N, 4, 3, 5", "N, 4, 1, 1", "N, 1, 3, 5", "4, 1, 5", "5"])
@pytest.mark.parametrize("op", ["Add", "Mul"])
def test_two_tensors_broadcast(op, other):
    model = qdq_model(
        f"""(float[N, 4, 3, 5] x, float[{other}] z) => (float[] y) {{
            a = QDQ<4, 128>(x)  b = QDQ<3, -4>(z)  c = {op}(b, a)  d = Relu(c)  y = QDQ<3, 10>(d)
        }}"""
    )
    found = check(model)
    assert steps(found)[op] == 1 and not found.float_nodes


def test_a_chain_of_thousands_of_nodes_is_one_table():
    chain = " ".join(f"b{i} = Sub(zero, a{i}) a{i + 1} = Mul(b{i}, one)" for i in range(1000))
    model = qdq_model(
        f"(float[1, 8] x) => (float[] y) {{ a0 = QDQ<4, 128>(x) {chain} y = QDQ<3, 128>(a1000) }}",
        zero=np.float32(0),
        one=np.float32(1),
    )
    feed = random_feed(model)
    expected = np.rint(np.clip(np.rint(feed["x"] * 16), -128, 127) / 2) / 8
    np.testing.assert_array_equal(Engine(model, 1).run(None, feed)[0], expected)

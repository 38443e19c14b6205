"""Float nodes on the engine's own operators, against ONNX Runtime."""

import numpy as np
import pytest

from quantkit import Engine
from tests.engine.models import Dequantized, check, dyadic, integers, qdq_model, sessions, steps, weights
from tests.graph.support import random_feed

CONSTANTS = {
    "w": weights(6, 4, 1, 1),
    "gains": dyadic(6, 1, 1),
    "row": dyadic(20),
    "whole": dyadic(1, 6, 5, 20),
    "positive": np.abs(dyadic(6)) + 1,
    "matrix": dyadic(20, 7),
    "blocked": Dequantized(
        np.arange(-70, 70, dtype=np.int8).reshape(20, 7), dyadic(5, 7) / 16, 0, "axis=0, block_size=4"
    ),
    "scales": np.float32([1, 1, 2.5, 0.7]),
    "blocks": dyadic(6, 6, 2, 3),
    "grouped": dyadic(10, 3, 3, 2),
    "one_column": integers(-1, 1),
    "one": np.ones((1, 1), np.float32),
    "levels": np.arange(15, dtype=np.uint8).reshape(5, 3),
    "middle": integers(1, 2),
    "widths": integers(0, 1, 0, 2, 1, 0, 0, 1),
    "windows": integers(2, 3, 2, 5, 20),
    "mask": dyadic(1, 3, 1, 5, 20),
    "token": dyadic(2, 6, 1, 20),
    "minus_three": np.float32(-3),
    "apart": integers(0, 2),
    "cropping": integers(0, -1, 0, 2, 0, 0, -2, -1),
    "up": dyadic(6, 2, 3, 4),
    "left": dyadic(3, 5),
    "tall": dyadic(18, 3) / 64,
    "two": np.float32(2),
    "last": integers(-1),
    "channels": integers(1),
    "image": integers(2, 3),
    "flat": integers(2, 3, 2, 100),
    "across": integers(2, 4, 150),
    "step": np.float32(2**-9),
    "wide": np.int16(-7),
    "steps": np.float32(2.0 ** -np.arange(6)),
    "zeros": np.arange(6, dtype=np.uint8),
}


def behind_a_layer(nodes, opset=21):
    text = f"(float[2, 4, 5, 20] x) => (float[] y) {{ a = QDQ<4, 128>(x)  b = Conv(a, w)  {nodes} }}"
    return qdq_model(text, opset, **{name: own for name, own in CONSTANTS.items() if name != "blocked" or opset > 20})


BY_TOKEN = """c = Abs(b)  d = ReduceMax(c, last)  e = Add(d, step)  f = Div(b, e)
    q, s, z = DynamicQuantizeLinear(f)  g = DequantizeLinear(q, s, z)  y = Mul(g, e)"""
FLOAT_NODES = [
    *(f"y = {op}(b)" for op in ["Abs", "Erf", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Neg", "Round"]),
    *(f"y = {op}(b)" for op in ["Sigmoid", "Tanh", "Softmax", "Softmax<axis=1>", 'Gelu<approximate="tanh">']),
    *(f"y = {op}(b, {k})" for op, k in [("Sub", "row"), ("Mul", "gains"), ("Max", "whole"), ("PRelu", "gains")]),
    "c = Abs(b)  d = Neg(c)  e = Exp(d)  f = Sqrt(e)  g = Pow(f, two)  h = Min(g, b, row)  y = Clip(h, , two)",
    "y = BatchNormalization(b, positive, positive, positive, positive)",
    "y = LayerNormalization(b, row, row)",
    "c = Transpose<perm=[0, 2, 3, 1]>(b)  d = LayerNormalization(c, positive)  y = Transpose<perm=[0, 3, 1, 2]>(d)",
    "m = ReduceMean(b, last)  c = Sub(b, m)  d = Mul(c, c)  v = ReduceMean(d, last)  s = Sqrt(v)  y = Div(c, s)",
    "c = ReduceL2(b, image)  d = ReduceMean(c, channels)  e = Div(c, d)  y = Mul(b, e)",
    "c = ReduceMax<keepdims=0>(b, channels)  y = ReduceMin(c)",
    "c = ReduceSum(b, last)  d = Sigmoid(c)  y = Add(d, whole)",
    "c = Transpose<perm=[0, 2, 3, 1]>(b)  d = ReduceL2(c, middle)  e = ReduceSum(c, channels)  y = Div(e, d)",
    "c = AveragePool<kernel_shape=[3, 2], pads=[1, 0, 1, 1]>(b)  y = GlobalAveragePool(c)",
    "c = Abs(b)  d = InstanceNormalization(c, positive, positive)  y = Pad(d, widths, two)",
    "c = Reshape(b, windows)  d = Add(c, mask)  y = Softmax(d)",
    "c = Elu(b)  d = Selu(c)  e = Celu<alpha=2.0>(d)  f = Softsign(e)  y = Mish(f)",
    "c = Floor(b)  d = Ceil(b)  e = Sign(b)  f = Sin(b)  g = Cos(b)  y = Mean(c, d, e, f, g)",
    "c = Softplus(b)  d = Pow(c, step)  e = Pow(two, d)  f = Pow(e, minus_three)  y = Log(f)",
    "c = LogSoftmax<axis=2>(b)  d = LpNormalization<axis=1>(c)  y = LayerNormalization<axis=2>(d, row)",
    "c = ReduceMax(b, middle)  d = ReduceL1<keepdims=0>(c, apart)  y = Tile(d, image)",
    "y = MaxPool<kernel_shape=[3, 2], strides=[2, 3], pads=[1, 0, 1, 1], ceil_mode=1>(b)",
    "y = AveragePool<kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1>(b)",
    "y = Pad(b, cropping, two)",
    "y = ConvTranspose<strides=[2, 3], pads=[1, 0, 2, 1], output_padding=[1, 0], dilations=[3, 1], group=3>(b, up)",
    "c = MatMul(left, b)  d = MatMul(c, row)  e = Flatten(d)  y = Gemm<alpha=0.5, beta=2.0>(e, tall, two)",
    "c = ReduceMax<keepdims=0>(b)  d = Unsqueeze(c, last)  y = Expand(d, image)",
    "y = MatMul(b, matrix)",
    BY_TOKEN,
    'y = Resize<mode="linear">(b, "", scales)',
    'c = Transpose<perm=[0, 2, 3, 1]>(b)  y = Resize<mode="linear", axes=[1, 2]>(c, "", "", image)',
    'c = Abs(b)  y = Resize(c, "", scales)',
    "y = ConvTranspose<strides=[2, 3]>(b, blocks, positive)",
    "y = MatMul(b, blocked)",
    "c = Transpose<perm=[0, 1, 3, 2]>(b)  d = MatMul(b, c)  y = Softmax(d)",
    "y = Concat<axis=2>(token, b, b)",
    "c = Concat<axis=1>(b, b)  d, e = Split<axis=1, num_outputs=2>(c)  y = Add(d, e)",
    "c = Reshape(b, flat)  d = Transpose<perm=[0, 2, 1, 3]>(c)  e = Reshape(d, across)  y = Gather(e, last)",
    "c = Abs(b)  q = QuantizeLinear(c, step, wide)  y = DequantizeLinear(q, step, wide)",
    "c = Abs(b)  q = QuantizeLinear(c, steps, zeros)  d = DequantizeLinear(q, steps, zeros)  y = Softmax(d)",
    "q, s, z = DynamicQuantizeLinear(b)  y = DequantizeLinear(q, s, z)",
]


@pytest.mark.parametrize("nodes", FLOAT_NODES)
def test_float_nodes_need_no_session(nodes):
    found = check(behind_a_layer(nodes), tolerance=2e-5)
    assert sessions(found) == 0 and not steps(found)["layout"]


def test_a_chain_of_formulas_and_its_quantizer_are_one_kernel():
    spelled = "c = Div(b, two)  d = Erf(c)  e = Add(d, two)  f = Mul(b, e)  g = Mul(f, gains)  h = QDQ<3, 128>(g)"
    found = steps(check(behind_a_layer(spelled + "  y = GlobalMaxPool(h)")))
    assert (found["FloatMap"], found["Quantize"], found["erf"]) == (1, 1, 1)


def test_a_spelled_out_norm_over_the_channels_is_one_kernel():
    spelled = """m = ReduceMean(b, channels)  c = Sub(b, m)  d = Mul(c, c)  v = ReduceMean(d, channels)
        e = Add(v, two)  s = Sqrt(e)  r = Reciprocal(s)  n = Mul(c, r)  y = Conv<group=2>(n, grouped)"""
    assert steps(check(behind_a_layer(spelled), tolerance=2e-5))["FloatMap"] == 1


def test_only_what_lies_between_two_nodes_of_a_session_joins_it():
    found = check(behind_a_layer("c = Abs(b)  d = Atan(c)  e = Neg(d)  f = Atan(e)  y = Abs(f)"), tolerance=1e-6)
    assert [node.session for node in found.float_nodes] == [None, 1, 1, 1, None]


def test_outputs_that_are_the_same_bytes_share_no_memory():
    text = """(float[2, 4, 5, 20] x) => (float[] y, float[] z, float[] same) {
        a = QDQ<4, 128>(x)  b = Conv(a, w)  y = Abs(b)  z = Reshape(y, flat)  same = Flatten(x)
    }"""
    model = qdq_model(text, w=CONSTANTS["w"], flat=CONSTANTS["flat"])
    feed = random_feed(model)
    check(model, feed)
    y, z, same = Engine(model, 1).run(None, feed)
    assert not np.shares_memory(y, z) and not np.shares_memory(same, feed["x"])


@pytest.mark.parametrize("layer", ["MatMulInteger(q, levels, z, offset)", "ConvInteger(q, filters, z)"])
def test_layers_behind_a_dynamic_quantizer_run_in_integers(layer):
    text = f"""(float[2, 4, 5, 20] x) => (float[] y) {{
        q, s, z = DynamicQuantizeLinear(x)  sums = {layer}  a = Cast<to=1>(sums)
        scales = Mul(s, two)  b = Mul(a, scales)  y = Add(b, two)
    }}"""
    rng = np.random.default_rng(0)
    levels, filters = rng.integers(0, 256, (20, 7), np.uint8), rng.integers(0, 99, (3, 4, 2, 2), np.uint8)
    model = qdq_model(text, levels=levels, filters=filters, offset=np.uint8(120), two=np.float32(2))
    for low, high in ((-1, 3), (2, 3), (-3, -2), (0, 0)):
        found = check(model, {"x": rng.uniform(low, high, (2, 4, 5, 20)).astype(np.float32)})
        assert (len(found.layers), sessions(found)) == (1, 0)


def test_attention_in_integers():
    heads = """c = QDQ<2, -4>(b)  d = Transpose<perm=[0, 1, 3, 2]>(b)  e = QDQ<1, 100>(d)  f = MatMul(c, e)
        g = Relu(f)  h = QDQ<0, 0>(g)  i = MatMul(h, c)  j = Transpose<perm=[0, 2, 1, 3]>(i)  y = Reshape(j, across)"""
    found = steps(check(behind_a_layer(heads)))
    assert (found["MatMul"], found["matmul"]) == (2, 0)


def test_a_scale_for_each_token_by_its_reciprocal():
    model = behind_a_layer(BY_TOKEN)
    feed = random_feed(model)
    (expected,), (actual,) = (Engine(model, 1, rounding).run(None, feed) for rounding in ("onnx", "acl"))
    assert np.mean(actual != expected) < 0.01
    np.testing.assert_allclose(actual, expected, atol=np.abs(expected).max() / 100)

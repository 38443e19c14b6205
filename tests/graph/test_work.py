import numpy as np
import pytest

from quantkit.graph.load import load
from quantkit.graph.work import integer_share, macs, measure_shapes, measure_work
from tests.graph.support import parse, random_feed


def test_multiply_adds_of_each_kind_of_layer():
    text = """(float[N,4,H,6] x) => (float[N,5] y) {
        c = Conv<group=2>(x, w) t = ConvTranspose<strides=[2,2]>(c, up) p = GlobalAveragePool(t) f = Flatten(p)
        y = Gemm(f, dense)
    }"""
    model = parse(text, w=(8, 2, 3, 3), up=(8, 3, 2, 2), dense=(3, 5))
    loaded = load(model)
    shapes = measure_shapes(loaded, random_feed(model, N=2, H=5))
    positions = 2 * 3 * 4
    assert [macs(node, shapes) for node in loaded.graph] == [positions * 8 * 18, positions * 8 * 12, 0, 0, 2 * 15]


def test_integer_share_counts_what_onnx_runtime_fuses():
    text = """(float[N,32,4,4] x) => (float[N,96,4,4] y) {
        xq = QuantizeLinear(x, s, z) xd = DequantizeLinear(xq, s, z) wd = DequantizeLinear(w, s, z)
        c = Conv(xd, wd) cq = QuantizeLinear(c, s, z) cd = DequantizeLinear(cq, s, z)
        f = Conv(cd, v) y = Relu(f)
    }"""
    model = parse(text, s=0.1, z=np.uint8(128), w=np.ones((32, 32, 1, 1), np.uint8), v=(96, 32, 1, 1))
    assert integer_share(load(model), random_feed(model)) == pytest.approx(0.25)


@pytest.mark.parametrize(
    ("inputs", "node", "weights", "expected"),
    [
        ("float[5,N,8] x", "y = LSTM<hidden_size=3>(x, w, r)", {"w": (1, 12, 8), "r": (1, 12, 3)}, 5 * 2 * 12 * 11),
        ("float[5,N,8] x", '"", y = GRU<hidden_size=3>(x, w, r)', {"w": (1, 9, 8), "r": (1, 9, 3)}, 5 * 2 * 9 * 11),
        ("float[N,3,4] x", 'y = Einsum<equation="...ij,jk->...ik">(x, w)', {"w": (4, 5)}, 2 * 3 * 4 * 5),
        ("float[N,3] x", 'y = Einsum<equation="ij,jk,kl">(x, w, v)', {"w": (3, 4), "v": (4, 5)}, 2 * 3 * 4 + 2 * 4 * 5),
        ("float[N,3,5,4] x, float[N,3,7,4] k", "y = Attention(x, k, k)", {}, 2 * (2 * 3 * 5 * 7 * 4)),
        ("float[N,3,5,4] x, float[N,3,4,7] k", "y = MatMul(x, k)", {}, 2 * 3 * 5 * 7 * 4),
        (
            "float[N,5,8] x",
            "y = com.microsoft.Attention<num_heads=2>(x, w, b)",
            {"w": (8, 24), "b": (24,)},
            2 * 5 * 8 * 24 + 2 * (2 * 5 * 5 * 8),
        ),
    ],
)
def test_multiply_adds_of_recurrences_einsum_and_attention(inputs, node, weights, expected):
    model = parse(f"({inputs}) => (float[] y) {{ {node} }}", opset=23, **weights)
    loaded, feed = load(model), random_feed(model)
    assert macs(loaded.graph[0], measure_shapes(loaded, feed)) == expected
    assert [count for _, count in measure_work(loaded, feed)] == [expected]


@pytest.mark.parametrize(("turns", "taken", "expected"), [(0, False, 1), (3, False, 1 / 4), (3, True, 1 / 5)])
def test_bodies_count_as_often_as_they_run(turns, taken, expected):
    text = """(uint8[1,8] x, int64 turns, bool taken) => (float[1,8] y) {
        sums = MatMulInteger(x, levels) start = Cast<to=1>(sums)
        looped = Loop(turns, "", start) <body = turn (int64 i, bool go, float[1,8] a) => (bool on, float[1,8] b) {
            on = Identity(go) b = MatMul(a, w)
        }>
        y = If(taken) <
            then_branch = yes () => (float[1,8] more) { more = MatMul(looped, w) },
            else_branch = no () => (float[1,8] same) { same = Relu(looped) }
        >
    }"""
    model = parse(text, levels=np.ones((8, 8), np.uint8), w=(8, 8))
    model.graph.node[0].name = 'a "quoted" \\ name\n'
    feed = {"x": np.ones((1, 8), np.uint8), "turns": np.array(turns), "taken": np.array(taken)}
    assert integer_share(load(model), feed) == pytest.approx(expected)


@pytest.mark.parametrize(("level", "expected"), [(0, 0), (4, 1)])
def test_blocked_weights_count_as_integer_where_the_activations_are_quantized_too(level, expected):
    node = f"com.microsoft.MatMulNBits<K=32, N=4, bits=4, block_size=32, accuracy_level={level}>(x, w, s)"
    model = parse(f"(float[1,32] x) => (float[1,4] y) {{ y = {node} }}", w=np.ones((4, 1, 16), np.uint8), s=(4,))
    assert integer_share(load(model), random_feed(model)) == expected

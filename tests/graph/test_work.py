import numpy as np
import pytest

from quantkit.graph.load import load
from quantkit.graph.work import integer_share, macs, measure_shapes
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
